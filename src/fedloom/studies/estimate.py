"""What a study will take. Each kind of run is set up as far as its plan, so that one which would be refused is, now."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from fedloom import resources
from fedloom.algorithms.local_training import LocalTrainer
from fedloom.api.analyze import check_possible
from fedloom.config import AnalysisOptions, Config, DataOptions, ReadOptions
from fedloom.config.plan import Plan
from fedloom.config.task_defaults import with_task_defaults
from fedloom.data.dataset import FederatedDataset, why_untrainable
from fedloom.errors import FedloomError
from fedloom.models.flat_params import zeros
from fedloom.models.runner import TRAINING_COST
from fedloom.processes import usable_cores
from fedloom.runs.folder import RunFolder
from fedloom.server.federation import ClientGroup, Federation
from fedloom.server.roles import Roster, assign_roles
from fedloom.simulation.inputs import Inputs, gather_inputs
from fedloom.simulation.simulation import Simulation, build_simulation
from fedloom.studies.jobs import Job
from fedloom.studies.queue import JobQueue
from fedloom.studies.spec import Settings
from fedloom.training.forecast.memory import memory_to_come, model_bytes
from fedloom.training.forecast.resources import training_work
from fedloom.training.prepare import prepare_run

_START = 10.0  # seconds to import, read and load
_PROCESS = 7e8  # bytes of the interpreter, the libraries and the rows
_DISK = 5e8  # bytes a second
_COUNTED = 1.2e5  # rows of one pair that a core counts in a second
_TOKENISING = {*ReadOptions.model_fields, "data", "task", "limit", "sample", "labels", "tag_map", "unannotated", "val"}
_TOKENISING |= {"test", "model", "max_length", "windows", "max_target_length", "prefix", "client_column"}
_COMPUTING = {"tune", "lora_rank", "lora_targets", "device", "precision", "base_precision", "reference"}


@dataclass(frozen=True)
class Pace:
    """In seconds, timed on this machine."""

    token: float  # in a forward pass
    step: float  # a gradient's cost that does not grow with its rows
    sweep: float  # adding one vector of trained weights to another


@dataclass(frozen=True)
class Estimate:
    lanes: list[Settings]
    seconds: dict[str, float]  # by job, in a lane
    counts: frozenset[str]  # the jobs that have the machine to themselves

    @property
    def whole(self) -> float:
        return self._span(self.seconds)

    def left(self, spent: Mapping[str, float], finished: Collection[str], pending: Collection[str]) -> float:
        """Seconds, at the pace of the finished jobs, less what those under way have had. 0 if none shows a pace."""
        if not (timed := [name for name in finished if name in self.seconds]):
            return 0.0
        pace = sum(spent[name] for name in timed) / sum(self.seconds[name] for name in timed)
        usual = fmean(self.seconds.values())  # for the runs of a search's winner, which could not be foreseen
        return self._span({name: max(pace * self.seconds.get(name, usual) - spent.get(name, 0), 0) for name in pending})

    def _span(self, seconds: Mapping[str, float]) -> float:
        runs = [each for name, each in seconds.items() if name not in self.counts]
        return max([sum(runs) / len(self.lanes), *runs]) + sum(seconds.get(name, 0) for name in self.counts)


def estimate(agenda: JobQueue, wanted: int | None) -> Estimate:
    """`wanted` is how many jobs to do at once."""
    pending, cores = agenda.pending(guessing=True), usable_cores()
    runs = [job for job in pending if not job.is_count]
    devices = {job.options.get("device", "auto") for job in runs}
    gpus = torch.cuda.device_count() if devices <= {"auto", "cuda"} else 0
    # A run that names its own GPU, or has workers, takes the machine.
    is_whole = any(":" in name for name in devices) or any(job.options.get("workers", 1) > 1 for job in runs)
    threads = max((job.options.get("threads", 1) for job in runs), default=1)
    count = max(min(wanted or (1 if is_whole else gpus or cores // threads), len(runs)), 1)
    before, estimator = torch.get_num_threads(), _Estimator(agenda, max(cores // count, 1))
    try:
        seconds = {job.name: estimator.seconds(job) for job in sorted(runs, key=estimator.kind)}
    finally:
        torch.set_num_threads(before)
    if not wanted and not gpus:
        count = max(min(count, int(resources.available_memory() // estimator.memory)), 1)
    lanes: list[Settings] = [{"threads": max(cores // count, 1)} for _ in range(count)]
    lanes = [lane | {"device": f"cuda:{at % gpus}"} if gpus and not is_whole else lane for at, lane in enumerate(lanes)]
    counts = {job.name: _count_seconds(cores, **job.options) for job in pending if job.is_count}
    return Estimate(lanes, seconds | counts, frozenset(counts))


def _count_seconds(cores: int, parties: int, rows: int) -> float:
    return _START + sum(0.1 + 2 * rows / _COUNTED for _ in combinations(range(parties), 2)) / min(cores, parties)


class _Unembedded(Inputs):
    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        """Any clusters cost the same to train on."""
        return np.random.default_rng(0).normal(size=(len(texts), 8))


class _Estimator:
    """It holds one model at a time, so jobs should come in the order of `kind`."""

    def __init__(self, agenda: JobQueue, threads: int) -> None:
        self._agenda, self._threads, self.memory = agenda, threads, _PROCESS
        self._deals: dict[str, FederatedDataset] = {}
        self._open: tuple[str, Simulation, Pace] | None = None

    def kind(self, job: Job) -> str:
        return _part(job.options, _TOKENISING | _COMPUTING)

    def seconds(self, job: Job) -> float:
        try:
            return self._seconds(job)
        except FedloomError as error:
            raise FedloomError(f"For {job.title}: {error}") from None

    def _seconds(self, job: Job) -> float:
        given = gather_inputs(None, None, {"threads": self._threads} | job.options).config
        if (key := _part(job.options, DataOptions.model_fields.keys() - {"seed"})) not in self._deals:
            self._deals[key] = _Unembedded(given, {}).load_dataset()[1]
        dataset = self._deals[key]
        config = with_task_defaults(given, dataset.task, dataset.form, dataset.label_names)
        check_possible(config, AnalysisOptions.model_validate(dict.fromkeys(self._agenda.needs[job.name], True)))
        if why_not := why_untrainable(config, dataset):
            raise FedloomError(why_not)
        if job.name in self._agenda.searched and not len(dataset.rows_of("val")):
            raise FedloomError("a search chooses on validation data, and there is none. Give `val`.")
        if not self._open or self._open[0] != self.kind(job):
            self._open, self._deals = None, {key: dataset}
            plain = {"duplicates": 0.0, "canaries": 0, "cache_mb": 0, "head_init": "random"}
            simulation = build_simulation(config.model_copy(update=plain), dataset)
            self._open = self.kind(job), simulation, _time(simulation)
        simulation = replace(self._open[1], dataset=dataset)
        federation, plan = _planned(given, config, simulation)
        self.memory = max(self.memory, _PROCESS + model_bytes(simulation) + memory_to_come(config, plan, simulation))
        return self._cost(config, federation, plan, self._open[2], self._agenda.needs[job.name])

    def _cost(self, config: Config, federation: Federation, plan: Plan, pace: Pace, needs: set[str]) -> float:
        members, layout = federation.clients.described, federation.layout
        training, checks = sum(each.tokens["train"] for each in members.values()), plan.rounds // plan.eval_every + 1
        sizes = np.array([each.examples for each in members.values()]) * plan.epochs
        tokens = training_work(federation, plan) * (1 + config.duplicates) * (1 + config.baselines)
        tokens += config.solves_head * checks * training * min(plan.head_rows * plan.epochs / sizes.sum(), 1)
        tokens += (config.personalize != "none") * 3 * TRAINING_COST * training
        tested = sum(each.tokens["test"] for each in federation.evaluators["test"].described.values())
        tokens += tested * (3 if config.task == "seq2seq" else 1)  # the test is in fp32, and may have to write
        analyzing, turns = AnalysisOptions(mauve=True, **self._agenda.design.analyze), np.minimum(sizes, 1).sum()
        if "slope" in needs:
            tokens += min(analyzing.most_clients / len(members), 1) * (len(members) * tested + 4 * training)
        if plan.algorithm_info.sends_gradient:
            steps = sizes.sum() if plan.dp == "sample" else 1 if plan.needs_only_the_sum else turns
            turns, vectors = min(turns, steps), 3
        else:
            steps, vectors = np.ceil(sizes / plan.batch_size).sum(), 1 + 2 * bool(plan.server_optimizer)
        each_round = plan.fraction * (steps * (pace.step + 2 * pace.sweep * (vectors == 1)) + 3 * turns * pace.sweep)
        each_round += vectors * (2 * pace.sweep + 4 * layout.trained / _DISK)
        mauve = ("mauve" in needs) * analyzing.mauve_rows * 0.1
        return float(_START + tokens * pace.token + plan.rounds * each_round + mauve)


def _planned(given: Config, config: Config, simulation: Simulation) -> tuple[Federation, Plan]:
    """Prepare the run as `train` would, but count no duplicates and load no fork."""

    def connect(config: Config) -> tuple[Federation, Roster]:
        dataset = simulation.dataset
        everyone = simulation.parties(dataset.clients)
        roster = Roster(assign_roles(config, everyone.described), everyone.described)
        members = ClientGroup(everyone.runtime, roster.members())
        return simulation.federation(members, dataset.server, RunFolder(Path())), roster

    run = prepare_run(config.model_copy(update={"fork": None}), simulation, connect, given=given)
    return run.federation, run.plan


def _part(options: Settings, keys: Iterable[str]) -> str:
    return repr(sorted((key, options[key]) for key in options.keys() & set(keys)))


def _time(simulation: Simulation) -> Pace:
    runner, examples = simulation.runner, simulation.examples
    trainer, order = (
        LocalTrainer(runner, examples, simulation.task.loss),
        np.random.default_rng(0).permutation(len(examples)),
    )
    sizes = examples.tokens.sizes
    one, many = np.array([sizes.argmin()]), order[: np.searchsorted(np.cumsum(sizes[order]), 600) + 2]
    room = zeros(runner.layout.trained, runner.device)

    def least(act: Callable[[], object]) -> float:
        best = math.inf
        for _ in range(2):
            started = time.perf_counter()
            act()
            float(room[0])  # a GPU has finished once it gives a number
            best = min(best, time.perf_counter() - started)
        return best

    with runner.training(0):
        step, batch = least(lambda: trainer.gradient(one)), least(lambda: trainer.gradient(many))
    token = max(batch - step, batch / 4) / TRAINING_COST / sizes[many].sum()
    return Pace(float(token), step, least(lambda: room.add_(runner.gradient)))
