"""The round loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from torch import Tensor

from fedloom.algorithms.aggregators import find_aggregator
from fedloom.algorithms.server_optimizers import ServerOptimizer
from fedloom.config.plan import Plan
from fedloom.models.flat_params import zeros
from fedloom.protocol.messages import Train
from fedloom.reasons import StopReason
from fedloom.server.diagnostics import UpdateSketcher
from fedloom.server.dp import DPServer
from fedloom.server.federation import Diverged, Federation
from fedloom.server.traffic import Downloads, Holders
from fedloom.server.updates import MeanUpdate, RunningMean, StoredUpdates
from fedloom.tasks.base import Scores


@dataclass(frozen=True)
class ServerState:
    """Where a run stands after a round. With the weights and the optimiser's state, it is all that a resume needs."""

    round: int = -1
    best_round: int = 0
    best_score: list[float] | None = None  # higher is better; None without validation data
    waited: int = 0  # validations since the best
    first_fit: float = 0.0  # how well round 0's solved head fitted
    failing: list[str] = field(default_factory=list)  # the clients that have failed since any last succeeded
    turns: dict[str, int] = field(default_factory=dict)  # the rounds that each client has trained in
    held_parts: list[Holders] = field(default_factory=list)  # of the weights, which clients need not fetch again


@dataclass(frozen=True)
class RunResult:
    status: str  # finished, stopped_early or diverged
    best_round: int
    code: StopReason | None = None
    reason: str = ""
    outlier: str | None = None  # a client whose update was far larger than the others' in the round that diverged


@dataclass(frozen=True)
class RoundResult:
    """What a round leaves, beside its weights."""

    record: dict[str, Any]
    samples: dict[str, Tensor]  # of the updates, with a row for each of `about["clients"]`; empty without a probe
    about: dict[str, list[str]]


Commit = Callable[[ServerState, RoundResult], None]  # makes a round count


def run_rounds(
    federation: Federation,
    plan: Plan,
    weights: Tensor,
    optimizer: ServerOptimizer,
    state: ServerState,
    commit: Commit,
    sketcher: UpdateSketcher | None = None,
) -> RunResult:
    """Train `weights` in place, from the round after `standing`. Round 0 takes no gradient step."""
    layout, evaluators = federation.layout, federation.evaluators["val"]
    noising = DPServer(federation, plan) if plan.dp != "none" else None
    is_vouched_for = bool((layout.head and not noising) or evaluators.holding("val"))
    room, aggregator = zeros(layout.trained, weights.device), find_aggregator(plan.aggregate)
    shares, release = federation.label_shares(plan), noising.release if noising else None
    federation.downloads = Downloads(state.held_parts)
    for round in range(state.round + 1, plan.rounds + 1):
        if plan.patience and state.waited >= plan.patience:
            reason = f"the validation {plan.best_by} was no better in {plan.patience} checks since round"
            return RunResult("stopped_early", state.best_round, StopReason.PATIENCE, f"{reason} {state.best_round}")
        if noising and round and not noising.account.affords(noising.release):
            reason = f"round {round} would have passed the budget of ε = {plan.epsilon:g}"
            return RunResult("stopped_early", state.best_round, StopReason.PRIVACY_BUDGET, reason)
        federation.clear()
        started, is_checked, control = time.perf_counter(), plan.is_eval_round(round), optimizer.state.get("control")
        chosen = [] if not round else noising.begin(round) if noising else federation.select(plan, round)
        updates = (
            StoredUpdates(layout, room, sketcher, aggregator, weights, federation.folder.path)
            if aggregator
            else RunningMean(layout, room, sketcher)
        )
        try:
            requests = {
                name: Train(round, state.turns.get(name, 0), plan, weights, control, shares, release) for name in chosen
            }
            # The fault is the model's, and not a few clients' own, once five have failed with no success between.
            suspects = sorted({*state.failing, *chosen})
            has_others = len(suspects) < min(len(federation.clients.holding("train")), 5)
            trained, mean = federation.total(plan, requests, updates, has_others=has_others), updates.finish()
            if noising and round:
                mean = noising.noised(mean, sum(each.count for each in updates.records.values()), weights)
            if mean:
                optimizer.step(weights[: layout.trained], mean, round)
                if control is not None and mean.control is not None:
                    control.add_(mean.control, alpha=1 / federation.size(plan))
            clients, samples = ({}, {}) if plan.hides_clients else updates.figures()
            head, fits = _solve_head(federation, noising, weights, plan, round)
            _check_health(federation, weights, mean, head, state.first_fit)
            seconds = time.perf_counter() - started
            val, client_vals = federation.evaluate(weights, evaluators, "val") if is_checked else (None, {})
        except Diverged as error:
            # If nothing has vouched for the last round's model, this round speaks against it.
            best = state.best_round if is_vouched_for else max(state.best_round - 1, 0)
            return _diverged(error, round, best, updates)

        turns = state.turns | {name: state.turns.get(name, 0) + 1 for name in trained}
        state = replace(state, round=round, turns=turns, failing=[] if trained else suspects)
        state = replace(state, held_parts=federation.downloads.stored())
        if head and not round:
            state = replace(state, first_fit=head["fit"])
        if is_checked if is_vouched_for else not state.failing:
            state = _judge(state, val, plan.best_by)
        loss = mean.loss if mean and not noising else None
        record: dict[str, Any] = {"round": round, "train_seconds": seconds}
        record |= {"train_loss": loss, "val": val, "head": head}
        record |= {"bytes_down": federation.bytes_down, "bytes_up": federation.bytes_up}
        record |= federation.dropped_record()
        record |= {"abandoned": federation.abandoned, "overflows": federation.overflows} if plan.secure else {}
        record |= {"epsilon": noising.account.spent} if noising else {}
        record["clients"] = {
            name: clients.get(name, {}) | fits.get(name, {}) | {"val": client_vals.get(name)}
            for name in clients | fits | client_vals
        }
        commit(
            state,
            RoundResult(record, samples, {"clients": list(clients), "layers": sketcher.layers if sketcher else []}),
        )
    return RunResult("finished", state.best_round)


def _solve_head(
    federation: Federation, noising: DPServer | None, weights: Tensor, plan: Plan, round: int
) -> tuple[Scores | None, dict[str, Scores]]:
    """In each round that is checked; or in round 0 alone, where each solution spends privacy."""
    if not federation.layout.head or not plan.is_eval_round(round) or (noising and round):
        return None, {}
    if noising:
        noising.solve_head(weights)
        return None, {}
    head, fits = federation.solve_head(weights, plan, round)
    if not head and not round:
        raise federation.without_head()
    return head, fits


def _check_health(
    federation: Federation, weights: Tensor, mean: MeanUpdate | None, head: dict[str, float] | None, first_fit: float
) -> None:
    """A solved head can go stale and recover, so under one the loss says little, and the next solution is the test."""
    if not math.isfinite(weights.sum().item()):
        raise Diverged(StopReason.NOT_FINITE, "the weights were no longer finite")
    if mean and not federation.layout.head and mean.loss > 20 * federation.task.chance_loss:
        raise Diverged(StopReason.LOSS_TOO_HIGH, f"the training loss reached {mean.loss:.3g}")
    # A fit times the rows is about a χ² statistic: one under 20 may have been luck, and losing it means nothing.
    if head and first_fit * head["rows"] > 20 and head["fit"] < first_fit / 10:
        raise Diverged(StopReason.FEATURES_COLLAPSED, "the model's features no longer told the labels apart")


def _diverged(error: Diverged, round: int, best_round: int, updates: RunningMean) -> RunResult:
    """Return the ending of a run that diverged, and name a client whose update stood out.

    The round that diverges is not recorded, so no flag can name that client later.
    """
    ending = RunResult("diverged", best_round, error.code, f"in round {round} {error}")
    norms = sorted((each.reading.norm, name) for name, each in updates.records.items() if each.reading)
    if len(norms) < 2:
        return ending
    largest_norm, name = norms.pop()
    usual_norm = median(norm for norm, _ in norms)
    if not 0 < usual_norm < largest_norm / 4:
        return ending
    size = f"{largest_norm / usual_norm:,.0f} times the others' median size"
    return replace(ending, reason=f"{ending.reason}, after an update from {name!r} of {size}", outlier=name)


def _judge(state: ServerState, val: Scores | None, best_by: str) -> ServerState:
    """The lower loss breaks a tie. With no validation the last round is the best."""
    score = [-val["loss"] if best_by == "loss" else val[best_by], -val["loss"]] if val else None
    if score and state.best_score and score <= state.best_score:
        return replace(state, waited=state.waited + 1)
    return replace(state, best_round=state.round, best_score=score, waited=0)
