"""The round loop. It sees no row, and knows neither which algorithm runs nor how the clients are reached."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from fedloom.algorithms.aggregators import find_aggregator
from fedloom.algorithms.base import CONTROL, MeanUpdate, ServerRound, create_algorithm
from fedloom.algorithms.clipping import clip_of, largest_median
from fedloom.algorithms.diagnostics import UpdateSketcher
from fedloom.algorithms.head_from_sums import can_solve_head_again, may_set_head_in, must_set_head_in
from fedloom.config.decoding import ROUGES
from fedloom.config.plan import Plan
from fedloom.models.flat_params import zeros
from fedloom.protocol.messages import Train
from fedloom.protocol.sums import LogEntry, RightSum
from fedloom.reasons import StopReason
from fedloom.server.divergence import check_divergence, diverged_result
from fedloom.server.dp import DPServer
from fedloom.server.federation import Diverged, Federation
from fedloom.server.head import SolvedHead, solve_head, unsolved_head_error
from fedloom.server.low_rank import LowRankServer
from fedloom.server.secure_rounds import SecureRounds, SummedContributions
from fedloom.server.state import RoundResult, RunResult, ServerState
from fedloom.server.traffic import open_downloads
from fedloom.server.updates import Contributions, RunningMean, StoredUpdates
from fedloom.tasks.base import Scores

# Once this many clients have failed with no success between, the fault is the model's and not their own.
_MOST_FAILING = 5

Commit = Callable[[ServerState, RoundResult], None]  # makes a round count, as by writing its checkpoint
ScoresByClient = dict[str, Scores]


class RoundLoop:
    """Trains `weights` in place. To resume, fill `weights` and `algorithm_state` from a checkpoint before `run`."""

    def __init__(
        self, federation: Federation, plan: Plan, weights: Tensor, sketcher: UpdateSketcher | None = None
    ) -> None:
        self.federation = federation
        self.plan = plan
        self.weights = weights
        self._trained_weights = weights[: federation.layout.trained]
        self._sum_buffer = zeros(len(self._trained_weights), weights.device)
        self._algorithm = create_algorithm(plan)
        self._dp = DPServer(federation, plan) if plan.dp != "none" else None
        self._secure: SecureRounds | None = None
        self._low_rank: LowRankServer | None = None
        if plan.secure:
            self._secure = SecureRounds(federation, plan, weights, self._sum_buffer, self._dp)
            self.algorithm_state = self._secure.replica.state
        elif plan.rank:
            self._low_rank = LowRankServer(federation, plan, weights, self._sum_buffer)
            self.algorithm_state = self._low_rank.replica.state
        else:
            self.algorithm_state = self._algorithm.initial_server_state(self._trained_weights)
        federation.plan = plan
        federation.sums.begin(plan)
        self._aggregator = find_aggregator(plan.aggregate)
        self._sketcher = sketcher
        self._updates = Contributions()  # of the round that is under way

    def run(self, state: ServerState, commit: Commit, wait_for_commit: Callable[[], None] = lambda: None) -> RunResult:
        """Run the rounds after `state.round`, and commit each. Round 0 trains no client.

        A commit may go on reading the weights and the algorithm's state until `wait_for_commit` returns.
        """
        self.federation.downloads = open_downloads(self.federation.sums, state.held_parts)
        self.federation.left_out_until = dict(state.left_out_until)
        self.federation.round = max(state.round, 0)
        for round in range(state.round + 1, self.plan.rounds + 1):
            early_stop = self._early_stop(round, state)
            if early_stop:
                return early_stop
            try:
                state, result = self._run_round(round, state, wait_for_commit)
            except Diverged as error:
                return diverged_result(error, round, self._best_before_divergence(state), self._updates)
            commit(state, result)
        return RunResult("finished", state.best_round)

    def replay(self, entry: LogEntry) -> None:
        """Move the model by an entry that the run has already logged.

        The clients of a plain simulation compute that round's gradients again, since their errors are not in the log.
        """
        if self._secure:
            self._secure.replica.apply(entry)
            return
        assert self._low_rank
        if isinstance(entry, RightSum) and entry.plan.feeds_errors_back and not self.federation.is_on_sites:
            request = Train(entry.round, 0, entry.plan, self.weights, label_shares=entry.label_shares, clip=entry.clip)
            requests = {name: replace(request, turn=turn) for name, turn in entry.turns.items()}
            updates = RunningMean(self.federation.layout, self._sum_buffer, self._sketcher, entry.clip)
            self.federation.clients.runtime.exchange(requests, updates)
            self._low_rank.rebuild_errors(entry, updates.finish())
        self._low_rank.replica.apply(entry)

    def free_buffers(self) -> None:
        """Give up the algorithm's state and the sum, once no more rounds will run."""
        self.algorithm_state = {}
        self._low_rank = None
        self._secure = None
        self._updates = Contributions()
        self._sum_buffer = self._sum_buffer.new_empty(0)

    def _run_round(
        self, round: int, state: ServerState, wait_for_commit: Callable[[], None]
    ) -> tuple[ServerState, RoundResult]:
        """Run one round, and return the new state and what is recorded of the round."""
        self.federation.clear(round)
        started = time.perf_counter()

        selected = self._select_clients(round)
        requests = self._train_requests(round, selected, state)
        if self._secure:
            self._updates = self._secure.train(requests, state.error_holders, wait_for_commit)
            trained = self._updates.members
        elif self._low_rank and self.federation.is_on_sites:
            trained = self._train_sites(self._low_rank, requests, state, wait_for_commit)
        else:
            trained = self._train_clients(round, requests, state, wait_for_commit)
        loss = self._updates.mean_loss
        solved = self._solve_head(round) if self._needs_head(round, state, loss) else None
        head = solved.record if solved else None
        check_divergence(self.federation, self.weights, loss, head, state.first_fit)
        client_stats, sketches = self._diagnose(round, solved)
        seconds = time.perf_counter() - started

        val, val_by_client = self._validate(round)
        state = self._next_state(state, round, selected, trained, head, val)
        record = self._record(round, seconds, loss, head, val)
        record["clients"] = _client_records(client_stats, val_by_client)
        layers = self._sketcher.layers if self._sketcher else []
        about = {"clients": sorted(self._updates.records), "layers": layers}
        return state, RoundResult(record, sketches, about, self.federation.sums.end_round())

    def _early_stop(self, round: int, state: ServerState) -> RunResult | None:
        """Return the run's result if this round should not begin."""
        plan = self.plan
        if plan.patience and state.waited >= plan.patience:
            reason = f"the validation {plan.best_by} was no better in {plan.patience} checks"
            reason += f" since round {state.best_round}"
            return RunResult("stopped_early", state.best_round, StopReason.PATIENCE, reason)
        if self._dp and round > 0 and not self._dp.account.affords(self._dp.release):
            reason = f"round {round} would have passed the budget of ε = {plan.epsilon:g}"
            return RunResult("stopped_early", state.best_round, StopReason.PRIVACY_BUDGET, reason)
        return None

    def _new_accumulator(self, state: ServerState) -> RunningMean:
        layout = self.federation.layout
        if self._aggregator is None:
            return RunningMean(layout, self._sum_buffer, self._sketcher, clip_of(self.plan, state.median_norm))
        folder = self.federation.folder.path
        return StoredUpdates(layout, self._sum_buffer, self._sketcher, self._aggregator, self.weights, folder)

    def _select_clients(self, round: int) -> list[str]:
        if round == 0:
            return []
        if self._dp:
            return self._dp.begin_round(round)
        return self.federation.select(self.plan, round)

    def _train_requests(self, round: int, selected: list[str], state: ServerState) -> dict[str, Train]:
        control = self.algorithm_state.get(CONTROL)
        label_shares = self.federation.label_shares(self.plan)
        release = self._dp.release if self._dp else None
        clip = clip_of(self.plan, state.median_norm)
        request = Train(round, 0, self.plan, self.weights, control, label_shares, release, clip)
        return {name: replace(request, turn=state.turns.get(name, 0)) for name in selected}

    def _train_clients(
        self, round: int, requests: dict[str, Train], state: ServerState, wait_for_commit: Callable[[], None]
    ) -> list[str]:
        """Ask for the clients' whole updates, move the weights by their aggregate, and return who answered."""
        updates = self._new_accumulator(state)
        self._updates = updates
        has_others = self._has_others(requests, state)
        trained = self.federation.sum_replies(requests, updates, has_others=has_others)
        mean = updates.finish()
        if self._dp and round > 0:
            count = sum(record.count for record in updates.records.values())
            mean = self._dp.add_central_noise(mean, count, self.weights)

        wait_for_commit()
        if self._low_rank and trained:
            answered = {name: requests[name] for name in trained}
            self._low_rank.step_on_mean(answered, mean, updates.total_weight, state.error_holders)
        elif mean:
            self._algorithm.server_update(self._server_round(round, mean, trained))
        return trained

    def _train_sites(
        self,
        low_rank: LowRankServer,
        requests: dict[str, Train],
        state: ServerState,
        wait_for_commit: Callable[[], None],
    ) -> list[str]:
        """Take a low-rank round's two sums from real sites, move the weights by them, and return who is in them."""
        self._updates = Contributions()
        has_others = self._has_others(requests, state)
        trained, right_sum = low_rank.sum_at_sites(requests, state.error_holders, has_others=has_others)
        self._updates = right_sum

        wait_for_commit()
        if trained:
            low_rank.step_on_factors({name: requests[name] for name in trained}, right_sum)
        return trained

    def _has_others(self, selected: Iterable[str], state: ServerState) -> bool:
        """Return whether other clients might still succeed, should all of these fail."""
        failing_if_all_fail = len({*state.failing, *selected})
        return failing_if_all_fail < min(len(self.federation.clients.holding("train")), _MOST_FAILING)

    def _server_round(self, round: int, mean: MeanUpdate, trained: list[str]) -> ServerRound:
        total_size = self.federation.total_size(self.plan, self.federation.clients.holding("train"))
        trained_size = self.federation.total_size(self.plan, trained)
        return ServerRound(round, self._trained_weights, mean, self.algorithm_state, total_size, trained_size)

    def _diagnose(self, round: int, head: SolvedHead | None) -> tuple[ScoresByClient, dict[str, Tensor]]:
        """Return what is recorded of each client's update and of its loss under the head, and the updates' sketches."""
        if not self.federation.layout.head:  # class means are only a start, so the training loss says more
            head = None
        if self._secure:
            assert isinstance(self._updates, SummedContributions)
            return self._secure.diagnose(round, self._updates, head), {}
        stats: ScoresByClient = {}
        sketches: dict[str, Tensor] = {}
        if self.plan.has_diagnostics:
            stats, sketches = self._updates.diagnostics()
        if head:
            for name, losses in head.losses_by_client.items():
                stats[name] = stats.get(name, {}) | losses
        return stats, sketches

    def _needs_head(self, round: int, state: ServerState, train_loss: float | None) -> bool:
        """Return whether the head is set from sums in this round.

        An old head scores lower than a new one would. So it is solved again once validation has failed to improve,
        and at once if it has become worse than guessing.
        """
        is_worse_than_guessing = train_loss is not None and train_loss > self.federation.task.chance_loss
        if state.waited or is_worse_than_guessing or not self._has_validation():
            return may_set_head_in(self.federation.layout, self.plan, round)
        return must_set_head_in(self.federation.layout, self.plan, round)

    def _has_validation(self) -> bool:
        return bool(self.federation.evaluators["val"].holding("val"))

    def _solve_head(self, round: int) -> SolvedHead | None:
        """Set the head from sums."""
        if self._dp:
            self._dp.solve_head(self.weights)
            return None
        solved = solve_head(self.federation, self.weights, self.plan, round)
        if solved is None and round == 0:
            raise unsolved_head_error(self.federation)
        return solved

    def _validate(self, round: int) -> tuple[Scores | None, ScoresByClient]:
        if not self.plan.is_eval_round(round):
            return None, {}
        with_rouge = self.plan.best_by in ROUGES
        return self.federation.evaluate(self.weights, self.federation.evaluators["val"], "val", with_rouge=with_rouge)

    def _is_model_checked(self) -> bool:
        """Return whether validation, or solving the head, tests the model in the rounds that are evaluated."""
        return self._has_validation() or can_solve_head_again(self.federation.layout, self.plan)

    def _best_before_divergence(self, state: ServerState) -> int:
        if self._is_model_checked():
            return state.best_round
        # Nothing tested the last round's model, and the round that diverged began from it.
        return max(state.best_round - 1, 0)

    def _next_state(
        self,
        state: ServerState,
        round: int,
        selected: list[str],
        trained: list[str],
        head: Scores | None,
        val: Scores | None,
    ) -> ServerState:
        turns = state.turns | {name: state.turns.get(name, 0) + 1 for name in trained}
        failing = [] if trained else sorted({*state.failing, *selected})
        state = replace(state, round=round, turns=turns, failing=failing, held_parts=self.federation.downloads.stored())
        median_norm = largest_median(state.median_norm, self._updates.norms())
        state = replace(state, median_norm=median_norm, left_out_until=dict(self.federation.left_out_until))
        if self.plan.keeps_log:
            position = self.federation.sums.position
            state = replace(state, last_sum=position.last_sum, log_bytes=position.bytes)
        if self.plan.rank and trained and self.plan.feeds_errors_back:
            state = replace(state, error_holders=trained)
        if head and round == 0:
            state = replace(state, first_fit=head["fit"], first_f1=head.get("rarest_f1"))
        if self._is_model_checked():
            lacks_scores = val is None and self._has_validation()
            can_be_best = self.plan.is_eval_round(round) and not lacks_scores
        else:
            can_be_best = not failing
        if can_be_best:
            state = state.with_validation(val, self.plan.best_by)
        return state

    def _record(
        self, round: int, seconds: float, loss: float | None, head: Scores | None, val: Scores | None
    ) -> dict[str, Any]:
        """Return the round's line of events.jsonl, without its clients."""
        federation = self.federation
        record: dict[str, Any] = {
            "round": round,
            "train_seconds": seconds,
            "train_loss": None if self._dp else loss,
            "val": val,
            "head": head,
            "bytes_down": federation.bytes_down,
            "bytes_up": federation.bytes_up,
            **federation.dropped_record(),
        }
        if self.plan.secure:
            record["abandoned"] = federation.abandoned
            record["overflows"] = federation.overflows
        if self._dp:
            record["epsilon"] = self._dp.account.spent
        return record


def _client_records(stats: ScoresByClient, val: ScoresByClient) -> ScoresByClient:
    """Return what is recorded of each client that took any part in the round."""
    return {name: stats.get(name, {}) | {"val": val.get(name)} for name in stats | val}
