"""Carry a run from its last checkpoint to its end. A new run and a resumed one differ only in what the folder holds."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import Tensor

from fedloom.config import Config
from fedloom.errors import FedloomError, as_fedloom_error, first_line
from fedloom.models.build import save_adapter, save_model
from fedloom.protocol.messages import DeliverModel
from fedloom.reasons import StopReason
from fedloom.reporting.format import headline
from fedloom.reporting.progress import Progress
from fedloom.runs import checkpoints
from fedloom.runs.damage import model_damage
from fedloom.runs.folder import ENDED
from fedloom.runs.recovery import ResumePoint, find_resume_point
from fedloom.runs.writer import RunWriter
from fedloom.server.diagnostics import UpdateSketcher
from fedloom.server.federation import Diverged, Federation
from fedloom.server.loop import RoundLoop
from fedloom.server.roles import UNSEEN
from fedloom.server.state import RoundResult, RunResult, ServerState
from fedloom.server.thresholds import set_thresholds
from fedloom.server.traffic import Downloads, Holders
from fedloom.simulation.simulation import Simulation
from fedloom.training import baselines, canaries, fork, personalization
from fedloom.training.best_model import TrainedModel
from fedloom.training.forecast.resources import peak_memory_mb, training_work
from fedloom.training.prepare import PreparedRun

Deliver = Callable[[DeliverModel], None]


def write_model(writer: RunWriter, source: Simulation | TrainedModel, config: Config) -> None:
    """Write model/, and adapter/ after LoRA, with the weights that the source's network is bound to."""
    runner = source.runner
    writer.write_folder(writer.folder.model, partial(save_model, runner, config))
    if config.tune == "lora":
        writer.write_folder(writer.folder.adapter, partial(save_adapter, runner, config, source.task.head))


class Trainer:
    """Runs the rounds, then saves and tests the best model, and trains the personal models and the baselines."""

    def __init__(self, run: PreparedRun, writer: RunWriter, progress: Progress, deliver: Deliver | None = None) -> None:
        """`deliver` gives the final model to real sites, which make their personal models themselves."""
        self.config = run.resolved_config()
        self.plan = run.plan
        self.simulation = run.simulation
        self.federation = run.federation
        self.roster = run.roster
        self.writer = writer
        self.progress = progress
        self.deliver = deliver

    def run(self) -> None:
        """Train from the last intact checkpoint to the end. If an error stops the run, record why."""
        weights = self.simulation.runner.weights
        start = weights.clone() if self.config.baselines else weights
        loop = RoundLoop(self.federation, self.plan, weights, self._sketcher())
        point = self._load_checkpoint(loop)
        early_ending = self._early_ending(point)
        try:
            self.writer.reopen(self.config, point)
            if self.config.fork and not point:
                fork.load_fork(self.config, self.simulation.runner)
            state = ServerState(**point.state) if point else ServerState()
            self._finish(state, loop, start, early_ending)
        except BaseException as error:
            known = as_fedloom_error(error)
            with contextlib.suppress(FedloomError):  # on a full disk; the free lock still shows that the run stopped
                self._record_stop(known or error)
            if known and known is not error:
                raise known from error
            raise
        if self.deliver:  # the run has ended whether or not this succeeds, and a resume makes up for what is lacking
            folder = self.writer.folder
            thresholds = folder.results().get("thresholds", {})
            self.deliver(DeliverModel(weights, folder.manifest()["best_round"], self.plan, thresholds))

    def _sketcher(self) -> UpdateSketcher | None:
        if self.plan.hides_clients:
            return None
        return UpdateSketcher(self.federation.layout, len(self.federation.select(self.plan, 1)), self.plan.seed)

    def _load_checkpoint(self, loop: RoundLoop) -> ResumePoint | None:
        """Load the last intact round into the loop's weights and its algorithm's state. A new run has none."""
        folder = self.writer.folder
        has_no_rounds_left = folder.manifest()["status"] in ENDED and self.config.rounds == folder.config().rounds
        point = find_resume_point(
            folder,
            needs_optimizer=bool(loop.algorithm_state),
            needs_client_state=self.plan.keeps_state,
            keeps_model=has_no_rounds_left and model_damage(folder, folder.model) is None,
        )
        if point:
            round = point.state["round"]
            checkpoints.load_into(folder.weights_path(round), self.federation.layout.named(loop.weights))
            if loop.algorithm_state:
                checkpoints.load_into(folder.optimizer_path(round), loop.algorithm_state)
        return point

    def _early_ending(self, point: ResumePoint | None) -> RunResult | None:
        """Return the recorded ending of a run that stopped early or diverged, so that a repair trains no further."""
        manifest = self.writer.folder.manifest()
        if manifest["status"] not in ("stopped_early", "diverged"):
            return None
        if not point or point.state["round"] != manifest["last_round"]:
            return None
        code = StopReason(manifest["reason_code"])
        return RunResult(manifest["status"], manifest["best_round"], code, manifest["reason"], manifest.get("outlier"))

    def _record_stop(self, error: BaseException) -> None:
        """Record why the run stopped before its end, and say how to go on."""
        resume_command = self.writer.folder.resume_command()
        if isinstance(error, KeyboardInterrupt):
            self._set_status("interrupted")
            self.progress.say(f"Interrupted. {resume_command} goes on from the last round.")
            return
        if isinstance(error, FedloomError):
            self._set_status("failed", reason=str(error), reason_code=error.code)
        else:
            self._set_status("failed", reason=f"{first_line(error)}.", reason_code=StopReason.UNEXPECTED_ERROR)
        self.progress.say(f"The run has failed. Once the cause is removed, {resume_command} goes on.")

    def _finish(self, state: ServerState, loop: RoundLoop, start: Tensor, early_ending: RunResult | None) -> None:
        runner, folder, plan = self.simulation.runner, self.writer.folder, self.plan
        layout, weights = runner.layout, runner.weights
        pending_baselines = list(
            baselines.pending(self.config, plan, self.simulation, self.federation.clients.described, folder)
        )

        held_parts = state.held_parts

        def commit(state: ServerState, outcome: RoundResult) -> None:
            nonlocal held_parts
            held_parts = state.held_parts
            if outcome.samples:
                self.writer.write_tensors(folder.updates_path(state.round), outcome.samples, outcome.about)
            self.writer.commit(asdict(state), outcome.record, layout.named(weights), loop.algorithm_state)
            self.progress.reach(whole - training_work(counted, plan, state.round + 1))
            self._tell(outcome.record)

        counted = self._with_tokens()
        whole = training_work(counted, plan, state.round + 1)
        runner.on_work = self.progress.advance
        self.progress.describe(f"Round {state.round + 1} of {plan.rounds}")
        with self.progress.working(whole + sum(each.work for each in pending_baselines)):
            ending = early_ending or loop.run(state, commit)
            loop.algorithm_state.clear()
            if folder.last_round() < 0:
                raise FedloomError(f"{self.config.model} gives numbers that are not finite. Use another --model.")
            checkpoints.load_into(folder.weights_path(ending.best_round), layout.named(weights))
            self._save(weights)
            final_bytes_down = self._final_download(held_parts, weights, ending.best_round)
            if folder.results().get("best_round") != ending.best_round:
                ending = self._test(ending, weights)
            if (
                self.config.has_personal_models
                and not self.deliver
                and folder.results().get("best_round") == ending.best_round
            ):
                members = {name: folder.client_folder(name) for name in self.federation.clients.described}
                personalization.train_personal_models(self.config, self.simulation, members, self.writer, self.progress)
            if pending_baselines and runner.trainable.is_generative and "untouched" not in folder.results():
                self.progress.describe("The untouched model")
                untouched, _ = self.federation.evaluate(start, self.federation.evaluators["test"], "test")
                self.writer.add_results(untouched=untouched)
            while pending_baselines:
                baselines.train_baseline(pending_baselines.pop(0), self.config, start, self.writer, self.progress)
        self._set_status(
            ending.status,
            reason=ending.reason or None,
            reason_code=ending.code,
            outlier=ending.outlier,
            best_round=ending.best_round,
            last_round=folder.last_round(),
            final_bytes_down=final_bytes_down,
        )

    def _final_download(self, held_parts: list[Holders], weights: Tensor, best_round: int) -> int:
        """Return the bytes that the clients fetch after the last round, to test the run's model and to keep it."""
        names = [*self.federation.clients.described, *self.roster.having(UNSEEN)]
        return Downloads(held_parts).send(dict.fromkeys(names, DeliverModel(weights, best_round, self.plan, {})))

    def _with_tokens(self) -> Federation:
        """Under --dp the clients keep their numbers of tokens back. The progress bar takes a simulation's own."""
        federation, held = self.federation, self.simulation.dataset.clients
        if self.plan.dp == "none" or not held:
            return federation
        own = self.simulation.parties({name: held[name] for name in self.roster.members()})
        return replace(federation, clients=own, evaluators={**federation.evaluators, "train": own})

    def _save(self, weights: Tensor) -> None:
        runner, writer = self.simulation.runner, self.writer
        with contextlib.suppress(Diverged):  # the test says so
            if thresholds := set_thresholds(self.federation, weights, self.config):
                writer.add_results(thresholds=thresholds)
        runner.bind(weights)
        write_model(writer, self.simulation, self.config)

    def _test(self, ending: RunResult, weights: Tensor) -> RunResult:
        self.progress.describe("Testing")
        federation = self.federation
        federation.dropped = {}
        try:
            test, clients = federation.evaluate(weights, federation.evaluators["test"], "test")
            more = {}
            if strangers := self.roster.having(UNSEEN):
                more["unseen"], own = federation.evaluate_whole(weights, strangers)
                clients |= own
            if self.config.canaries:
                self.simulation.runner.bind(weights)
                more["canaries"] = canaries.measure_canaries(self.config, self.simulation)
        except Diverged as error:
            return RunResult("diverged", ending.best_round, StopReason.TEST_NOT_FINITE, f"on the test rows {error}")
        for name, failure in federation.dropped.items():
            self.progress.say(f"The test scores leave out {name}: {failure.reason}.")
        results = {"best_round": ending.best_round, "test": test, "clients": clients} | federation.dropped_record()
        self.writer.add_results(**results, **more, personal=None)
        return ending

    def _set_status(self, status: str, **more: object) -> None:
        peak = max(peak_memory_mb(), self.writer.folder.manifest().get("peak_memory_mb", 0))
        self.writer.update(status=status, peak_memory_mb=peak, **more)

    def _tell(self, record: dict[str, Any]) -> None:
        round, val, loss = record["round"], record["val"], record["train_loss"]
        for name, reason in record["dropped"].items():
            self.progress.say(f"Round {round} went on without {name}: {reason}.")
        if record.get("abandoned"):
            self.progress.say(f"Round {round} gave up a secure sum and made no use of it, since {record['abandoned']}.")
        if cut := record.get("overflows"):
            self.progress.say(f"In round {round}, {cut:,} values were too large for the secure sum, and were cut.")
        self.progress.describe(f"Round {round + 1} of {self.plan.rounds}" if round < self.plan.rounds else "Saving")
        parts = [] if loss is None else [f"training loss {loss:.3f}"]
        parts += [f"validation {headline(val)}"] if val else []
        parts += [f"ε {record['epsilon']:.3g} of {self.plan.epsilon:g}"] if record.get("epsilon") else []
        if parts and (self.plan.is_eval_round(round) or "epsilon" in record):
            left = self.progress.time_left().capitalize()
            self.progress.say(f"Round {round} of {self.plan.rounds}: {', '.join(parts)}. {left}".strip())
