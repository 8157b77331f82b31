"""Forecast the disk that a run's folder takes when it is largest.

Tensors are counted exactly, and records by their upper bounds in `record_bytes.py`.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from transformers.pytorch_utils import Conv1D

from fedloom.algorithms.base import server_state_vectors
from fedloom.algorithms.head_from_sums import may_set_head_in
from fedloom.algorithms.low_rank import PowerSGD
from fedloom.config import Config
from fedloom.config.decoding import ROUGES
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.models.runner import ModelRunner
from fedloom.models.trainable import head_parts
from fedloom.simulation.simulation import Simulation
from fedloom.training.forecast import record_bytes
from fedloom.training.forecast.record_bytes import BLOCK, header_bytes
from fedloom.training.forecast.sizes import FP32_BYTES, DataSizes, Sites, client_state_bytes, data_sizes
from fedloom.training.forecast.traffic import head_sums_bytes, round_sums_bytes
from fedloom.training.personalization import personal_tune

_KEPT_CHECKPOINTS = 4  # the last two rounds, and the best with the round before it
_KEPT_OPTIMIZERS = 2
_KEPT_CLIENT_STATES = 2


@dataclass(frozen=True)
class DiskForecast:
    """Bounds on the bytes in a run's folder."""

    least: int  # without these the run cannot do its rounds and save its model
    most: int


@dataclass(frozen=True)
class _Checkpoints:
    """The bytes in checkpoints/."""

    least: int
    kept: int  # at most, between two saves
    replaced: int  # of the older files, which stay until the newer ones are whole


def forecast_disk(config: Config, plan: Plan, simulation: Simulation, sites: Sites | None = None) -> DiskForecast:
    """Return bounds on the size of a new run's folder, with the files that are only there while one is replaced.

    With `sites`, the folder is that of their server, which holds none of the clients' files.
    """
    runner = simulation.runner
    layout = runner.layout
    sizes = data_sizes(simulation, sites)
    client_count = len(sizes.client_rows)
    participants = plan.clients_a_round(client_count)
    if plan.dp == "client":  # Poisson sampling may draw them all
        participants = client_count

    if plan.keeps_log:
        checkpoints = _log_checkpoints(plan, layout, sizes, is_fork=bool(config.fork))
    else:
        checkpoints = _dense_checkpoints(plan, layout, sizes)
    client_state = client_state_bytes(plan, layout)
    state_files = 0
    if client_state and sizes.is_simulated:
        state_files = min(_KEPT_CLIENT_STATES * client_count, plan.rounds * participants)
    stored_updates = 0
    holds_gradients = plan.secure and plan.rank and sizes.is_simulated
    if plan.rounds and (plan.aggregate != "mean" or holds_gradients):  # a round's updates wait on disk
        stored_updates = participants * FP32_BYTES * layout.trained
    model = sum(parameter.nbytes for parameter in runner.model.parameters())
    if config.tune == "lora":  # adapter/ holds the base model too
        model *= 2
    least = checkpoints.least + state_files * client_state + max(stored_updates, model)

    kept = checkpoints.kept + state_files * (client_state + 2 * BLOCK)
    kept += _records(plan, simulation, sizes, participants)
    if plan.dp == "sample" and sizes.is_simulated:  # each client keeps the head's sums that it has sent
        kept += client_count * (head_sums_bytes(plan, layout) + 4 * BLOCK)
    final_files = _final_files(config, simulation, sizes)
    if plan.keeps_log:  # the last weights are written while the model is saved
        return DiskForecast(least, kept + checkpoints.replaced + max(stored_updates, final_files))
    return DiskForecast(least, kept + max(checkpoints.replaced, stored_updates, final_files))


def _dense_checkpoints(plan: Plan, layout: ParamLayout, sizes: DataSizes) -> _Checkpoints:
    """Return the bytes of the checkpoints, when each round saves its weights."""
    weights = FP32_BYTES * layout.size
    optimizer = server_state_vectors(plan) * FP32_BYTES * layout.trained
    saves = plan.rounds + 1
    server_state = record_bytes.server_state_bytes(plan, layout, sizes.client_names)
    checkpoint_file = weights + header_bytes(layout.slots) + server_state
    optimizer_file = optimizer + BLOCK
    kept_checkpoints = _KEPT_CHECKPOINTS
    if plan.best_by in ROUGES:  # round 0 stays too
        kept_checkpoints += 1
    kept = min(saves, kept_checkpoints) * checkpoint_file
    kept += min(saves, _KEPT_OPTIMIZERS) * optimizer_file

    replaced = 0
    if saves > kept_checkpoints:
        replaced += checkpoint_file
    if saves > _KEPT_OPTIMIZERS:
        replaced += optimizer_file
    return _Checkpoints(min(saves, 2) * (weights + optimizer), kept, replaced)


def _log_checkpoints(plan: Plan, layout: ParamLayout, sizes: DataSizes, *, is_fork: bool) -> _Checkpoints:
    """Return the bytes of the log of sums, and of the full weights that are saved now and then."""
    sums = plan.rounds * round_sums_bytes(plan, layout)
    most_head_solves = sum(may_set_head_in(layout, plan, round) for round in range(plan.rounds + 1))
    sums += most_head_solves * head_sums_bytes(plan, layout)
    log = sums + (plan.rounds + 1) * record_bytes.logged_round_bytes(plan, layout, sizes.client_names)

    weights = FP32_BYTES * layout.size
    weights_file = weights + 3 * header_bytes(layout.slots)  # it holds the layout too
    vectors = server_state_vectors(plan)
    if sizes.is_simulated and not plan.secure:
        vectors += 1  # what the factors have missed
    optimizer = FP32_BYTES * vectors * layout.trained
    if plan.rank:
        optimizer += FP32_BYTES * PowerSGD(layout, plan.rank).q_size
    base = weights_file + optimizer + BLOCK  # the last round's, from which a run resumes
    best = weights_file if plan.rounds > 1 else 0
    kept = log + weights_file + best + base
    if is_fork:  # its first weights are in the log too
        kept += weights
    replaced = best + base if plan.rounds > 1 else 0
    return _Checkpoints(sums + 2 * weights + optimizer, kept, replaced)


def _records(plan: Plan, simulation: Simulation, sizes: DataSizes, participants: int) -> int:
    """Return the bytes of the folders, and of all that a run records before its test."""
    layout = simulation.runner.layout
    total = 8 * BLOCK
    total += 2 * record_bytes.manifest_bytes(simulation, sizes)  # the old version stays until the new one is whole
    total += record_bytes.partition_bytes(simulation.dataset)
    total += record_bytes.events_bytes(plan, sizes.client_names, participants)
    total += record_bytes.diagnostics_bytes(plan, layout, participants)
    total += record_bytes.journal_bytes(plan, sizes)
    return total


def _final_files(config: Config, simulation: Simulation, sizes: DataSizes) -> int:
    """Return the bytes that are written after the last round: the model, the personal models and the results."""
    dataset = simulation.dataset
    results = record_bytes.results_bytes(config, dataset, sizes)
    total = _saved_model(config, simulation.runner) + results
    if sizes.is_simulated:
        total += len(sizes.client_rows) * personal_bytes(config, simulation.runner)

    # Each step adds to results.json, whose old version stays until the new one is whole.
    personal_results = record_bytes.personal_results_bytes(config, dataset, sizes)
    if config.baselines:
        old_results = results
    elif personal_results:
        old_results = results - personal_results
    else:
        old_results = record_bytes.thresholds_bytes(dataset) + BLOCK
    return total + old_results


def _saved_model(config: Config, runner: ModelRunner) -> int:
    """Return the bytes of model/, and of adapter/ under LoRA."""
    model = runner.model
    is_saved_in_bf16 = runner.bf16_weights and runner.trainable.is_generative
    total = 0
    for tensor in [*model.parameters(), *model.buffers()]:
        if is_saved_in_bf16:
            total += tensor.nbytes
        else:
            total += tensor.numel() * max(tensor.element_size(), FP32_BYTES)
    total += header_bytes(model.state_dict())
    total += _saved_tokenizer(runner) + len(model.config.to_json_string(use_diff=False)) + 8 * BLOCK
    if config.tune == "lora":  # the adapters lie beside a copy of the base model
        adapters = FP32_BYTES * runner.layout.size + 2 * header_bytes(runner.layout.slots)
        return 2 * total + adapters
    return total


def _saved_tokenizer(runner: ModelRunner) -> int:
    """Return the bytes of the tokenizer's files."""
    tokenizer = runner.tokenizer
    if tokenizer.is_fast:
        total = len(tokenizer.backend_tokenizer.to_str(pretty=True).encode())
    else:  # a vocabulary, and merges or a second vocabulary
        total = 2 * len(json.dumps(tokenizer.get_vocab(), indent=2))
    for key in tokenizer.vocab_files_names.keys() - {"tokenizer_file"}:
        file = getattr(tokenizer, key, None)  # such as a sentencepiece model, which is copied
        if isinstance(file, str) and Path(file).is_file():
            total += Path(file).stat().st_size
    added_tokens = [token.content for token in tokenizer.added_tokens_decoder.values()]
    total += 2 * record_bytes.json_bytes(added_tokens) + 200 * len(added_tokens)
    return total + len(json.dumps(tokenizer.chat_template))


def personal_bytes(config: Config, runner: ModelRunner) -> int:
    """Return the bytes of one client's personal weights, with their folder."""
    if not config.has_personal_models:
        return 0
    tune = personal_tune(config)
    if config.algorithm_info.is_personal or tune == config.tune:
        return FP32_BYTES * runner.layout.size + header_bytes(runner.layout.slots) + BLOCK
    if tune == "linear:1":
        return FP32_BYTES * _parameter_count(runner.trainable.last) + 2 * BLOCK

    # Adapters, on every linear layer at most, and a classifier's head.
    model = runner.model
    linear_layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    values = config.lora_rank * sum(sum(layer.weight.shape) for layer in linear_layers.values())
    if not runner.trainable.is_generative:
        values += sum(_parameter_count(part) for part in head_parts(model).values())
    return FP32_BYTES * values + 3 * header_bytes(linear_layers) + BLOCK


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
