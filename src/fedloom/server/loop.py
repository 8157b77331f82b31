"""The round loop. It sees no row, and knows neither which algorithm runs nor how the clients are reached."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from fedloom.algorithms.aggregators import find_aggregator
from fedloom.algorithms.base import CONTROL, MeanUpdate, ServerRound, create_algorithm
from fedloom.config.decoding import ROUGES
from fedloom.config.plan import Plan
from fedloom.models.flat_params import zeros
from fedloom.protocol.messages import Train
from fedloom.reasons import StopReason
from fedloom.server.diagnostics import UpdateSketcher
from fedloom.server.divergence import check_divergence, diverged_result
from fedloom.server.dp import DPServer
from fedloom.server.federation import Diverged, Federation
from fedloom.server.head import solve_head, unsolved_head_error
from fedloom.server.state import RoundResult, RunResult, ServerState
from fedloom.server.traffic import Downloads
from fedloom.server.updates import RunningMean, StoredUpdates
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
        self._algorithm = create_algorithm(plan)
        self.algorithm_state = self._algorithm.initial_server_state(self._trained_weights)
        self._aggregator = find_aggregator(plan.aggregate)
        self._dp = DPServer(federation, plan) if plan.dp != "none" else None
        self._sketcher = sketcher

    def run(self, state: ServerState, commit: Commit) -> RunResult:
        """Run the rounds after `state.round`, and commit each. Round 0 trains no client."""
        self.federation.downloads = Downloads(state.held_parts)
        sum_buffer = zeros(len(self._trained_weights), self.weights.device)
        for round in range(state.round + 1, self.plan.rounds + 1):
            early_stop = self._early_stop(round, state)
            if early_stop:
                return early_stop
            updates = self._new_accumulator(sum_buffer)
            try:
                state, result = self._run_round(round, state, updates)
            except Diverged as error:
                return diverged_result(error, round, self._best_before_divergence(state), updates)
            commit(state, result)
        return RunResult("finished", state.best_round)

    def _run_round(self, round: int, state: ServerState, updates: RunningMean) -> tuple[ServerState, RoundResult]:
        """Run one round, and return the new state and what is recorded of the round."""
        self.federation.clear()
        started = time.perf_counter()

        selected = self._select_clients(round)
        trained = self._train_clients(round, selected, state, updates)
        mean = updates.finish()
        if self._dp and round > 0:
            mean = self._dp.add_central_noise(
                mean, sum(record.count for record in updates.records.values()), self.weights
            )
        if mean:
            self._algorithm.server_update(self._server_round(round, mean, trained))
        update_stats, sketches = self._diagnose(updates)
        head, head_losses = self._solve_head(round)
        check_divergence(self.federation, self.weights, mean, head, state.first_fit)
        seconds = time.perf_counter() - started

        val, val_by_client = self._validate(round)
        state = self._next_state(state, round, selected, trained, head, val)
        record = self._record(round, seconds, mean, head, val)
        record["clients"] = _client_records(update_stats, head_losses, val_by_client)
        layers = self._sketcher.layers if self._sketcher else []
        return state, RoundResult(record, sketches, {"clients": list(update_stats), "layers": layers})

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

    def _new_accumulator(self, sum_buffer: Tensor) -> RunningMean:
        layout = self.federation.layout
        if self._aggregator is None:
            return RunningMean(layout, sum_buffer, self._sketcher)
        folder = self.federation.folder.path
        return StoredUpdates(layout, sum_buffer, self._sketcher, self._aggregator, self.weights, folder)

    def _select_clients(self, round: int) -> list[str]:
        if round == 0:
            return []
        if self._dp:
            return self._dp.begin_round(round)
        return self.federation.select(self.plan, round)

    def _train_clients(self, round: int, selected: list[str], state: ServerState, updates: RunningMean) -> list[str]:
        """Send the weights to the selected clients, add their updates to `updates`, and return who answered."""
        control = self.algorithm_state.get(CONTROL)
        label_shares = self.federation.label_shares(self.plan)
        release = self._dp.release if self._dp else None
        requests = {
            name: Train(round, state.turns.get(name, 0), self.plan, self.weights, control, label_shares, release)
            for name in selected
        }
        failing_if_all_fail = len({*state.failing, *selected})
        has_others = failing_if_all_fail < min(len(self.federation.clients.holding("train")), _MOST_FAILING)
        return self.federation.sum_replies(self.plan, requests, updates, has_others=has_others)

    def _server_round(self, round: int, mean: MeanUpdate, trained: list[str]) -> ServerRound:
        total_size = self.federation.total_size(self.plan, self.federation.clients.holding("train"))
        trained_size = self.federation.total_size(self.plan, trained)
        return ServerRound(round, self._trained_weights, mean, self.algorithm_state, total_size, trained_size)

    def _diagnose(self, updates: RunningMean) -> tuple[ScoresByClient, dict[str, Tensor]]:
        """Return the statistics and the sketch of each client's update, unless the plan hides them."""
        if self.plan.hides_clients:
            return {}, {}
        return updates.diagnostics()

    def _solve_head(self, round: int) -> tuple[Scores | None, ScoresByClient]:
        """Solve the closed-form head if this round is evaluated. Return how it fits, and each client's loss."""
        if not self.federation.layout.head or not self.plan.is_eval_round(round):
            return None, {}
        if self._dp:
            if round == 0:  # each solution spends privacy
                self._dp.solve_head(self.weights)
            return None, {}
        head, losses = solve_head(self.federation, self.weights, self.plan, round)
        if head is None and round == 0:
            raise unsolved_head_error(self.federation)
        return head, losses

    def _validate(self, round: int) -> tuple[Scores | None, ScoresByClient]:
        if not self.plan.is_eval_round(round):
            return None, {}
        with_rouge = self.plan.best_by in ROUGES
        return self.federation.evaluate(self.weights, self.federation.evaluators["val"], "val", with_rouge=with_rouge)

    def _is_model_checked(self) -> bool:
        """Return whether validation, or solving the head, tests the model in the rounds that are evaluated."""
        has_validation = bool(self.federation.evaluators["val"].holding("val"))
        solves_head_again = self.federation.layout.head is not None and self._dp is None
        return has_validation or solves_head_again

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
        if head and round == 0:
            state = replace(state, first_fit=head["fit"], first_f1=head.get("rarest_f1"))
        if self._is_model_checked():
            can_be_best = self.plan.is_eval_round(round)
        else:
            can_be_best = not failing
        if can_be_best:
            state = state.with_validation(val, self.plan.best_by)
        return state

    def _record(
        self, round: int, seconds: float, mean: MeanUpdate | None, head: Scores | None, val: Scores | None
    ) -> dict[str, Any]:
        """Return the round's line of events.jsonl, without its clients."""
        federation = self.federation
        record: dict[str, Any] = {
            "round": round,
            "train_seconds": seconds,
            "train_loss": mean.loss if mean and not self._dp else None,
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


def _client_records(update_stats: ScoresByClient, head_losses: ScoresByClient, val: ScoresByClient) -> ScoresByClient:
    """Return what is recorded of each client that took any part in the round."""
    records = {}
    for name in update_stats | head_losses | val:
        records[name] = update_stats.get(name, {}) | head_losses.get(name, {}) | {"val": val.get(name)}
    return records
