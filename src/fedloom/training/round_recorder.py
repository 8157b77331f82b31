"""Commit each finished round to the run's folder, and tell the user about it."""

from dataclasses import replace
from functools import partial
from typing import Any

from fedloom.algorithms.head_from_sums import can_solve_head_again
from fedloom.reporting.format import headline
from fedloom.reporting.progress import Progress
from fedloom.server.federation import Federation
from fedloom.server.state import RoundResult, ServerState
from fedloom.training.checkpointing import Checkpointer
from fedloom.training.forecast.resources import training_work
from fedloom.training.prepare import PreparedRun
from fedloom.training.trackers.tracking import Tracking


class RoundRecorder:
    """Gives the round loop its `commit`, and keeps the last state that was committed."""

    def __init__(
        self, run: PreparedRun, state: ServerState, checkpointer: Checkpointer, progress: Progress, tracking: Tracking
    ) -> None:
        self.state = state
        self._tracking = tracking
        self._plan = run.plan
        self._checkpointer = checkpointer
        self._progress = progress
        self._federation = _federation_with_token_counts(run)
        self.total_work = self._work_left()

    def commit(self, state: ServerState, result: RoundResult) -> None:
        """Begin to save a round. The user is told of it only once it is saved."""
        self.state = state
        self._progress.reach(self.total_work - self._work_left())
        if state.round < self._plan.rounds:
            self._progress.describe(f"Round {state.round + 1} of {self._plan.rounds}")
        else:
            self._progress.describe("Saving")
        self._checkpointer.save(state, result, on_saved=partial(self._report, result.record))

    def _report(self, record: dict[str, Any]) -> None:
        self._report_failures(record)
        self._report_scores(record)
        self._tracking.log_round(record)

    def _work_left(self) -> float:
        return training_work(self._federation, self._plan, self.state.round + 1)

    def _report_failures(self, record: dict[str, Any]) -> None:
        say = self._progress.say
        round = record["round"]
        for name, reason in record["dropped"].items():
            say(f"Round {round} went on without {name}: {reason}.")
        if record.get("abandoned"):
            say(f"Round {round} gave up a secure sum and made no use of it, since {record['abandoned']}.")

    def _report_scores(self, record: dict[str, Any]) -> None:
        plan = self._plan
        round = record["round"]
        figures = []
        if record["train_loss"] is not None:
            figures.append(f"training loss {record['train_loss']:.3f}")
        if record["val"]:
            validation = f"validation {headline(record['val'], plan.best_by)}"
            if self._has_old_head(record):
                validation += " with an earlier round's head"
            figures.append(validation)
        if record.get("epsilon"):
            figures.append(f"ε {record['epsilon']:.3g} of {plan.epsilon:g}")
        if figures and (plan.is_eval_round(round) or "epsilon" in record):
            time_left = self._progress.time_left().capitalize()
            self._progress.say(f"Round {round} of {plan.rounds}: {', '.join(figures)}. {time_left}".strip())

    def _has_old_head(self, record: dict[str, Any]) -> bool:
        """Return whether this round did without a solution of the head, which would probably have scored higher."""
        return can_solve_head_again(self._federation.layout, self._plan) and not record["head"]


def _federation_with_token_counts(run: PreparedRun) -> Federation:
    """Return the federation by which the progress bar measures work.

    Under --dp the clients keep their numbers of tokens back, so a simulation counts those itself.
    """
    client_rows = run.simulation.dataset.clients
    if run.plan.dp == "none" or not client_rows:
        return run.federation
    clients = run.simulation.parties({name: client_rows[name] for name in run.roster.members()})
    return replace(run.federation, clients=clients, evaluators={**run.federation.evaluators, "train": clients})
