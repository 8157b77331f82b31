"""Forecast the disk that a run's folder takes when it is largest.

Tensors are counted exactly. JSON is counted by the most that each record can take, and a file by whole blocks.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from transformers.pytorch_utils import Conv1D

from fedloom.algorithms.base import server_state_vectors
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.models.runner import ModelRunner
from fedloom.models.trainable import head_parts
from fedloom.server import diagnostics
from fedloom.server.traffic import PART
from fedloom.simulation.simulation import Simulation
from fedloom.tasks.base import MOST_MATRIX_LABELS
from fedloom.training.personalization import personal_tune

BLOCK = 4096  # what a folder takes, and the most that a file takes beyond its length

# The most bytes of each kind of record, without the names in it.
_TENSOR_ENTRY = 110  # in a safetensors header
_ROUND = 900  # in events.jsonl, as are the next two
_CLIENT_UPDATE = 200
_CLIENT_SCORES = 450
_JOURNAL_LINE = 150
_REPORT = 2500  # in results.json, as are the next three
_LABEL_SCORES = 650
_CONFUSION_CELL = 70
_CANARY = 500
_MATRIX_ENTRY = 12
_SETTINGS = 12_000  # in run.json and config.toml, as are the next two
_SOURCE = 2000
_CLIENT = 400


@dataclass(frozen=True)
class DiskForecast:
    least: int  # bytes without which the run cannot do its rounds and save its model
    most: int


def forecast_disk(config: Config, plan: Plan, simulation: Simulation) -> DiskForecast:
    """Return bounds on the size of a new run's folder, with the files that are only there while one is replaced."""
    runner = simulation.runner
    clients = len(simulation.dataset.clients)
    trainers = clients if plan.dp == "client" else plan.clients_a_round(clients)
    weights = 4 * runner.layout.size
    update = 4 * runner.layout.trained
    optimizer = server_state_vectors(plan) * update
    saves = plan.rounds + 1
    states = 0
    if plan.keeps_state:  # a client keeps its last two
        states = min(2 * clients, plan.rounds * trainers)
    waiting = 0
    if plan.aggregate != "mean" and plan.rounds:  # a round's updates wait on disk
        waiting = trainers * update
    model = sum(parameter.nbytes for parameter in runner.model.parameters())
    if config.tune == "lora":  # adapter/ holds the base model too
        model *= 2
    least = min(saves, 2) * (weights + optimizer) + states * update + max(waiting, model)

    checkpoint = weights + _header(runner.layout.slots) + _server_state(plan, simulation)
    optimizer_file = optimizer + BLOCK
    manifest = _manifest(simulation)
    results = results_bytes(config, simulation)
    # The last two rounds stay, and the best with the round before it.
    kept = min(saves, 4) * checkpoint + min(saves, 2) * optimizer_file
    kept += states * (update + 2 * BLOCK) + 2 * manifest + _partition(simulation) + 8 * BLOCK
    kept += _events(plan, simulation, trainers) + _diagnostics(plan, runner, trainers)
    kept += _journals(plan, simulation, trainers)
    # A round's files are written before older ones are deleted, and all of that is over before the model is saved.
    while_saving_a_round = (min(saves, 5) - min(saves, 4)) * checkpoint
    while_saving_a_round += (min(saves, 3) - min(saves, 2)) * optimizer_file
    at_the_end = _model(config, runner) + clients * personal_bytes(config, runner) + results
    if config.baselines:  # each of these adds to results.json, whose old version stays until the new one is whole
        at_the_end += results
    elif config.has_personal_models:
        at_the_end += results_bytes(config.model_copy(update={"personalize": "none", "algorithm": "auto"}), simulation)
    else:
        at_the_end += _thresholds(simulation) + BLOCK
    return DiskForecast(least, kept + max(while_saving_a_round, waiting, at_the_end))


def _json_bytes(names: Iterable[str]) -> int:
    return sum(len(json.dumps(name)) + 2 for name in names)


def _longest(names: Iterable[str]) -> int:
    return max((_json_bytes([name]) for name in names), default=0)


def _header(tensor_names: Iterable[str]) -> int:
    return sum(len(name) + _TENSOR_ENTRY for name in tensor_names) + BLOCK


def _server_state(plan: Plan, simulation: Simulation) -> int:
    """Return the bytes in a checkpoint's header: each client's turns and failures, and the parts that it holds."""
    names = simulation.dataset.clients
    parts = 2 * math.ceil(4 * simulation.runner.layout.size / PART)  # with SCAFFOLD's control variate
    versions = min(len(names), 3 * (plan.rounds + 1))
    return 6 * _json_bytes(names) + 10 * len(names) + versions * (22 * parts + 50)


def _checks(plan: Plan) -> int:
    return math.ceil(plan.rounds / plan.eval_every) + 1


def _events(plan: Plan, simulation: Simulation, trainers: int) -> int:
    names = simulation.dataset.clients
    each_round = _ROUND + trainers * (_CLIENT_UPDATE + 2 * _longest(names))
    each_check = len(names) * _CLIENT_SCORES + 2 * _json_bytes(names)
    return (plan.rounds + 1) * each_round + _checks(plan) * each_check + BLOCK


def _diagnostics(plan: Plan, runner: ModelRunner, trainers: int) -> int:
    """Return the bytes in updates/, which has a sample of each update, and its norm by layer, for every round."""
    if plan.hides_clients:
        return 0
    layers = {diagnostics.layer_of(name) for name in runner.layout.slots}
    values = trainers * 2 * (diagnostics.sample_size(runner.layout, trainers) + 1)  # in fp16; the size is rounded down
    return plan.rounds * (values + trainers * 4 * len(layers) + 2 * _json_bytes(layers) + 400 + BLOCK)


def _journals(plan: Plan, simulation: Simulation, trainers: int) -> int:
    """Return the bytes that the server and all clients record of ε and of secure sums."""
    if plan.dp == "none" and not plan.secure:
        return 0
    names = simulation.dataset.clients
    total = (len(names) + 1) * 2 * BLOCK
    if plan.dp != "none":
        total += (plan.rounds + 2) * (len(names) + 1) * _JOURNAL_LINE
    if plan.secure:  # every member of a sum lists them all
        total += plan.rounds * (trainers + 1) * (_JOURNAL_LINE + trainers * _longest(names))
        if simulation.runner.layout.head:
            total += 2 * _checks(plan) * (len(names) + 1) * (_JOURNAL_LINE + _json_bytes(names))
    return total


def _manifest(simulation: Simulation) -> int:
    """Return the bytes of run.json and config.toml."""
    dataset = simulation.dataset
    outputs = simulation.task.head.labels
    each_client = _CLIENT + _json_bytes(dataset.label_names) + _MATRIX_ENTRY * len(dataset.label_names)
    if dataset.task == "tag" and len(outputs) <= MOST_MATRIX_LABELS:  # which tag follows which
        each_client += _MATRIX_ENTRY * (len(outputs) + 2) * len(outputs)
    names = 3 * _json_bytes(dataset.clients) + 3 * _json_bytes(outputs)
    return _SETTINGS + _SOURCE * len(dataset.all_files) + len(dataset.clients) * each_client + names


def _partition(simulation: Simulation) -> int:
    owners = simulation.dataset.owners
    return len(owners.places) * (len(str(len(owners.names))) + 2) + BLOCK


def results_bytes(config: Config, simulation: Simulation) -> int:
    """Return the bytes of results.json."""
    dataset = simulation.dataset
    whole = _report(simulation, len(dataset.rows_of("test")))
    own = sorted((_report(simulation, len(held["test"])) for held in dataset.clients.values()), reverse=True)
    total = whole + sum(own) + 4 * _json_bytes(dataset.clients) + BLOCK
    if config.unseen:  # such clients are scored on all their rows, alone and together
        rows = [sum(map(len, held.values())) for held in dataset.clients.values()]
        total += sum(_report(simulation, count) for count in [*rows, sum(rows)])
    if config.has_personal_models:
        total += sum(own)
    if config.baselines:  # the untouched model, the pooled one on the same rows twice, and each client's own
        alone = own[: config.baseline_clients]
        total += (3 + len(alone)) * whole + sum(alone)
    return total + _thresholds(simulation) + config.canaries * _CANARY


def _thresholds(simulation: Simulation) -> int:
    labels = simulation.dataset.label_names
    return _json_bytes(labels) + 30 * len(labels)


def _report(simulation: Simulation, rows: int) -> int:
    """Return the bytes of the test scores over this many rows."""
    labels = simulation.dataset.label_names
    each_label = _LABEL_SCORES + _longest(labels)
    if not rows:
        return _REPORT
    if simulation.dataset.form != "label":
        return _REPORT + len(labels) * each_label
    if len(labels) <= MOST_MATRIX_LABELS:
        confusion = _MATRIX_ENTRY * (len(labels) + 2) * len(labels)
    else:
        confusion = _CONFUSION_CELL * min(rows, len(labels) ** 2)
    # A label is listed if a row has it or is given it.
    return _REPORT + min(len(labels), 2 * rows) * each_label + confusion


def _model(config: Config, runner: ModelRunner) -> int:
    """Return the bytes of model/, and of adapter/ under LoRA."""
    model = runner.model
    stays_halved = runner.bf16_weights and runner.trainable.is_generative
    tensors = 0
    for tensor in [*model.parameters(), *model.buffers()]:
        tensors += tensor.nbytes if stays_halved else tensor.numel() * max(tensor.element_size(), 4)
    small_files = _tokenizer(runner) + len(model.config.to_json_string(use_diff=False)) + 8 * BLOCK
    total = tensors + _header(model.state_dict()) + small_files
    if config.tune == "lora":
        # The adapters lie beside a copy of the base model.
        return 2 * total + 4 * runner.layout.size + 2 * _header(runner.layout.slots)
    return total


def _tokenizer(runner: ModelRunner) -> int:
    tokenizer = runner.tokenizer
    if tokenizer.is_fast:
        total = len(tokenizer.backend_tokenizer.to_str(pretty=True).encode())
    else:  # a vocabulary, and merges or a second vocabulary
        total = 2 * len(json.dumps(tokenizer.get_vocab(), indent=2))
    for key in tokenizer.vocab_files_names.keys() - {"tokenizer_file"}:
        file = getattr(tokenizer, key, None)  # such as a sentencepiece model, which is copied
        if isinstance(file, str) and Path(file).is_file():
            total += Path(file).stat().st_size
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    return total + 2 * _json_bytes(added) + 200 * len(added) + len(json.dumps(tokenizer.chat_template))


def personal_bytes(config: Config, runner: ModelRunner) -> int:
    """Return the bytes of one client's personal weights, with their folder."""
    if not config.has_personal_models:
        return 0
    tune = personal_tune(config)
    model = runner.model
    if tune == config.tune:
        return 4 * runner.layout.size + _header(runner.layout.slots) + BLOCK
    if tune == "linear:1":
        return 4 * sum(parameter.numel() for parameter in runner.trainable.last.parameters()) + 2 * BLOCK
    # Adapters, on every linear layer at most, and a classifier's head.
    linear = {name: part for name, part in model.named_modules() if isinstance(part, nn.Linear | Conv1D)}
    values = config.lora_rank * sum(sum(part.weight.shape) for part in linear.values())
    if not runner.trainable.is_generative:
        values += sum(parameter.numel() for part in head_parts(model).values() for parameter in part.parameters())
    return 4 * values + 3 * _header(linear) + BLOCK
