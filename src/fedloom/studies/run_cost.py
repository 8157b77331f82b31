"""Estimate one run's time and memory, from its plan and from a few steps timed on this machine.

Each run is prepared as `train` would prepare it. So a run that would be refused is refused before the study starts.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedloom.algorithms.local_training import LocalTrainer
from fedloom.config import AnalysisOptions, Config, DataOptions, ReadOptions
from fedloom.config.plan import Plan
from fedloom.config.task_defaults import with_task_defaults
from fedloom.data.dataset import FederatedDataset
from fedloom.data.trainability import why_untrainable
from fedloom.errors import FedloomError
from fedloom.models.flat_params import zeros
from fedloom.models.runner import TRAINING_COST
from fedloom.runs.folder import RunFolder
from fedloom.server.federation import ClientGroup, Federation
from fedloom.server.roles import Roster, assign_roles
from fedloom.simulation.inputs import Inputs, gather_inputs
from fedloom.simulation.simulation import Simulation, build_simulation
from fedloom.studies.jobs import StudyJob
from fedloom.studies.queue import JobQueue
from fedloom.studies.spec import Settings
from fedloom.training.analyses.analyze import check_possible
from fedloom.training.forecast.memory import memory_to_come, model_bytes
from fedloom.training.forecast.resources import training_work
from fedloom.training.prepare import prepare_run

STARTUP_SECONDS = 10.0  # to import the libraries, read the data and load the model
_PROCESS_BYTES = 7e8  # the interpreter, the libraries and the rows
_DISK_BYTES_PER_SECOND = 5e8
_MAUVE_SECONDS_PER_ROW = 0.1
_PERSONAL_EPOCHS = 3
_SLOPE_TRAINING_PASSES = 4  # the cost of replaying a client's training, in forward passes over its rows
_TIMED_BATCH_TOKENS = 600

# Runs that agree on these options tokenise the same rows and compute with the same model.
_MODEL_OPTIONS = {
    *ReadOptions.model_fields,
    *("data", "task", "limit", "sample", "labels", "tag_map", "unannotated", "val", "test", "client_column"),
    *("label_map", "client_name"),
    *("model", "max_length", "windows", "context", "tag_tokens", "max_target_length", "prefix"),
    *("tune", "lora_rank", "lora_targets", "device", "precision", "base_precision", "reference"),
}
_PARTITION_OPTIONS = DataOptions.model_fields.keys() - {"seed"}
_TIMING_OVERRIDES = {"duplicates": 0.0, "canaries": 0, "cache_mb": 0, "head_init": "random"}


@dataclass(frozen=True)
class _Timings:
    """The seconds that the basic operations take on this machine."""

    token: float  # one token in a forward pass
    step: float  # the part of a gradient's cost that does not grow with its rows
    vector_add: float  # adding one vector of trainable weights to another


@dataclass(frozen=True)
class _TimedModel:
    key: str
    simulation: Simulation
    timings: _Timings


class _InputsWithoutEmbedder(Inputs):
    """Inputs that cluster on random embeddings, since any clusters cost the same to train on."""

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        return np.random.default_rng(0).normal(size=(len(texts), 8))


def model_key(job: StudyJob) -> str:
    """Return a key that is equal for runs which can be estimated with one loaded model."""
    return _options_key(job.options, _MODEL_OPTIONS)


class RunEstimator:
    """Estimates runs one after another. It holds one model at a time, so they should be sorted by `model_key`."""

    def __init__(self, queue: JobQueue, threads: int) -> None:
        self.peak_memory = _PROCESS_BYTES  # of the largest run so far, in bytes
        self._queue = queue
        self._threads = threads
        self._datasets: dict[str, FederatedDataset] = {}
        self._model: _TimedModel | None = None

    def seconds(self, job: StudyJob) -> float:
        """Return the run's expected seconds, or raise the error that would refuse it."""
        try:
            return self._estimate(job)
        except FedloomError as error:
            raise FedloomError(f"For {job.title}: {error}") from None

    def _estimate(self, job: StudyJob) -> float:
        given = gather_inputs(None, None, {"threads": self._threads} | job.options).config
        dataset_key = _options_key(job.options, _PARTITION_OPTIONS)
        if dataset_key not in self._datasets:
            _, self._datasets[dataset_key] = _InputsWithoutEmbedder(given, {}).load_dataset()
        dataset = self._datasets[dataset_key]
        has_pairs = dataset.corpus.pairs is not None
        config = with_task_defaults(given, dataset.task, dataset.form, dataset.label_names, has_pairs=has_pairs)
        self._check(job, config, dataset)

        if self._model is None or self._model.key != model_key(job):
            self._model = None  # free the last model before the next is loaded
            self._datasets = {dataset_key: dataset}
            simulation = build_simulation(config.model_copy(update=_TIMING_OVERRIDES), dataset)
            self._model = _TimedModel(model_key(job), simulation, _measure_timings(simulation))
        simulation = replace(self._model.simulation, dataset=dataset)
        federation, plan = _plan_run(given, config, simulation)
        memory = _PROCESS_BYTES + model_bytes(simulation) + memory_to_come(config, plan, simulation)
        self.peak_memory = max(self.peak_memory, memory)

        timings = self._model.timings
        analyses = self._queue.analyses[job.name]
        analysis_options = AnalysisOptions(mauve=True, **self._queue.spec.analyze)
        tokens = _run_tokens(config, federation, plan)
        if "slope" in analyses:
            tokens += _slope_tokens(federation, analysis_options.most_clients)
        seconds = STARTUP_SECONDS + tokens * timings.token + plan.rounds * _round_overhead(federation, plan, timings)
        if "mauve" in analyses:
            seconds += analysis_options.mauve_rows * _MAUVE_SECONDS_PER_ROW
        return float(seconds)

    def _check(self, job: StudyJob, config: Config, dataset: FederatedDataset) -> None:
        analyses = dict.fromkeys(self._queue.analyses[job.name], True)
        check_possible(config, AnalysisOptions.model_validate(analyses))
        problem = why_untrainable(config, dataset)
        if problem:
            raise FedloomError(problem)
        if job.name in self._queue.search_jobs and not len(dataset.rows_of("val")):
            raise FedloomError("a search chooses on validation data, and there is none. Give `val`.")


def _plan_run(given: Config, config: Config, simulation: Simulation) -> tuple[Federation, Plan]:
    """Prepare the run as `train` would, but count no duplicates and load no fork."""

    def connect(config: Config) -> tuple[Federation, Roster]:
        dataset = simulation.dataset
        everyone = simulation.parties(dataset.clients)
        training_rows = {name: client.rows["train"] for name, client in everyone.described.items()}
        roster = Roster(assign_roles(config, training_rows), everyone.described)
        members = ClientGroup(everyone.runtime, roster.members())
        return simulation.federation(members, dataset.server, RunFolder(Path())), roster

    run = prepare_run(config.model_copy(update={"fork": None}), simulation, connect, given=given)
    return run.federation, run.plan


def _run_tokens(config: Config, federation: Federation, plan: Plan) -> float:
    """Return the model's work in the whole run, as a number of tokens in a forward pass."""
    train_tokens = _train_tokens(federation)
    round_tokens = training_work(federation, plan)
    tokens = round_tokens * (1 + config.duplicates)
    if config.baselines:
        tokens *= 2
    if config.solves_head:
        solutions = 2 if plan.skips_head_solves else plan.rounds // plan.eval_every + 1
        head_share = min(plan.head_rows * plan.epochs / _rows_per_round(federation, plan).sum(), 1)
        tokens += solutions * train_tokens * head_share
    if plan.algorithm_info.is_personal:  # in each round, a client also trains its personal model
        tokens += round_tokens
    elif config.has_personal_models:
        tokens += _PERSONAL_EPOCHS * TRAINING_COST * train_tokens
    return float(tokens + _test_tokens(federation))


def _slope_tokens(federation: Federation, max_clients: int) -> float:
    """Return the work of retraining some clients' models, and of testing each on all test rows."""
    client_count = len(federation.clients.described)
    all_clients = client_count * _test_tokens(federation) + _SLOPE_TRAINING_PASSES * _train_tokens(federation)
    return min(max_clients / client_count, 1) * all_clients


def _round_overhead(federation: Federation, plan: Plan, timings: _Timings) -> float:
    """Return the seconds of a round that do not grow with its tokens: optimiser steps, aggregation and checkpoint."""
    rows = _rows_per_round(federation, plan)
    updates = np.minimum(rows, 1).sum()
    if plan.algorithm_info.sends_gradient:
        if plan.needs_only_the_sum:
            steps = 1
        else:
            steps = updates
        updates = min(updates, steps)
    else:
        steps = np.ceil(rows / plan.batch_size).sum()

    step_seconds = timings.step
    if plan.algorithm_info.sends_gradient or plan.server_optimizer:
        server_vectors = 3  # the weights, and the server optimiser's two moments
    else:
        server_vectors = 1
        step_seconds += 2 * timings.vector_add  # the client's optimiser
    client_seconds = plan.fraction * (steps * step_seconds + 3 * updates * timings.vector_add)
    if plan.rank:  # the errors are added to, multiplied twice and subtracted from, and the gradient is expanded
        return float(client_seconds + (2 * server_vectors + 5) * timings.vector_add)
    write_seconds = 4 * federation.layout.trained / _DISK_BYTES_PER_SECOND  # of one fp32 vector
    return float(client_seconds + server_vectors * (2 * timings.vector_add + write_seconds))


def _rows_per_round(federation: Federation, plan: Plan) -> np.ndarray:
    return np.array([client.examples * plan.epochs for client in federation.clients.described.values()])


def _train_tokens(federation: Federation) -> int:
    return sum(client.tokens["train"] for client in federation.clients.described.values())


def _test_tokens(federation: Federation) -> int:
    return sum(client.tokens["test"] for client in federation.evaluators["test"].described.values())


def _options_key(options: Settings, keys: Iterable[str]) -> str:
    return repr(sorted((key, options[key]) for key in options.keys() & set(keys)))


def _measure_timings(simulation: Simulation) -> _Timings:
    """Time the gradient of the shortest row, the gradient of a batch, and the sum of two vectors."""
    runner = simulation.runner
    trainer = LocalTrainer(runner, simulation.examples, simulation.task.loss)
    row_tokens = simulation.examples.tokens.sizes
    shortest_row = np.array([row_tokens.argmin()])
    shuffled = np.random.default_rng(0).permutation(len(simulation.examples))
    batch_size = np.searchsorted(np.cumsum(row_tokens[shuffled]), _TIMED_BATCH_TOKENS) + 2
    batch = shuffled[:batch_size]
    buffer = zeros(runner.layout.trained, runner.device)

    def best_of_two(operation: Callable[[], object]) -> float:
        best = math.inf
        for _ in range(2):
            start = time.perf_counter()
            operation()
            float(buffer[0])  # reading a number waits for a GPU to finish
            best = min(best, time.perf_counter() - start)
        return best

    with runner.training(0):
        step_seconds = best_of_two(lambda: trainer.gradient(shortest_row))
        batch_seconds = best_of_two(lambda: trainer.gradient(batch))
    token_seconds = max(batch_seconds - step_seconds, batch_seconds / 4) / TRAINING_COST / row_tokens[batch].sum()
    return _Timings(float(token_seconds), step_seconds, best_of_two(lambda: buffer.add_(runner.gradient)))
