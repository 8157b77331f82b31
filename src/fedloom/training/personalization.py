"""Make each client's personal model once the rounds are over.

Under --personalize, a client fine-tunes the run's exported model. An algorithm such as Ditto has trained the personal
models in the rounds, and they are only chosen, stored and scored here.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedloom.algorithms.planning import plan_personal
from fedloom.algorithms.replica import shift_biases
from fedloom.client.personalize import personalize
from fedloom.config import Config
from fedloom.models import memory
from fedloom.models.build import build_runner
from fedloom.models.runner import ModelRunner
from fedloom.reporting.progress import Progress
from fedloom.runs.client_state import StateStore
from fedloom.runs.folder import RunFolder
from fedloom.runs.writer import RunWriter
from fedloom.server.thresholds import stored_shift
from fedloom.simulation.simulation import Simulation
from fedloom.tasks.base import Examples, Task


def personal_tune(config: Config) -> str:
    """Return the part of the model that a client trains for itself, as --tune names it."""
    if config.personalize == "adapter":
        return "lora"
    if config.personalize == "head" or config.only_solves_head:
        return "linear:1"
    return config.tune


def check_personal(config: Config, simulation: Simulation) -> None:
    """Refuse personal adapters that cannot be made, so that the run fails before its rounds and not after them."""
    if config.personalize == "adapter" and config.tune != "lora":
        from fedloom.models import lora  # peft takes seconds to import

        lora.targets(simulation.runner.model, config, simulation.task.head)


def personal_runner(config: Config, folder: RunFolder, tokenizer: Any, task: Task) -> tuple[Config, ModelRunner]:
    """Return the configuration of a personal model, and the exported model with its personal part trainable."""
    tune = personal_tune(config)
    changes: dict[str, Any] = {"model": str(folder.model.absolute()), "scratch": False, "tune": tune}
    if task.head.labels:
        changes["base_precision"] = "fp32"  # in bf16, a closed-form head's large weights would no longer cancel
        if tune == "linear:1":  # and dropout would drown its logits
            changes |= {"head_init": "random", "dropout": 0.0}
    personal_config = config.model_copy(update=folder.decoding() | changes)
    return personal_config, build_runner(personal_config, tokenizer, task.head, keeps_head=True)


def train_personal_models(
    config: Config,
    simulation: Simulation,
    state_folders: Mapping[str, Path],
    writer: RunWriter,
    progress: Progress,
    turns: Mapping[str, int] | None = None,
) -> None:
    """Make, store and score a personal model for each client in `state_folders`.

    `turns` are the rounds that count for each client. A real site does not know them, and takes its newest state.
    """
    if config.algorithm_info.is_personal:  # more rounds change these, even if the best round stays the same
        records = _keep_models_from_rounds(config, simulation, state_folders, turns, writer)
        writer.add_results(personal=records)
    elif not writer.folder.results().get("personal"):
        writer.add_results(personal=_fine_tune(config, simulation, state_folders, writer, progress))


def _keep_models_from_rounds(
    config: Config,
    simulation: Simulation,
    state_folders: Mapping[str, Path],
    turns_by_client: Mapping[str, int] | None,
    writer: RunWriter,
) -> dict[str, Any]:
    """Take each client's state as its personal model, unless the global model does better on its validation rows."""
    state_key = config.algorithm_info.client_state
    assert state_key and config.epochs
    runner = simulation.runner
    task = simulation.task
    results = writer.folder.results()
    global_weights = runner.weights
    personal_weights = torch.empty_like(global_weights)

    def validation_loss(weights: Tensor, examples: Examples) -> float:
        runner.bind(weights)
        return float(task.scores(task.metric_counts(runner, examples, full=False))["loss"])

    records = {}
    for name, state_folder in state_folders.items():
        examples = simulation.client_examples(name)
        store = StateStore(state_folder)
        turns = store.latest_version() if turns_by_client is None else turns_by_client.get(name, 0)
        store.load(turns, {state_key: personal_weights})
        if results.get("thresholds"):
            shift_biases(runner.layout, personal_weights, stored_shift(task.head.labels, results["thresholds"]))
        # A client that has had no batch yet has a state of zeros.
        has_trained = turns > 0 and bool(personal_weights[: runner.layout.trained].any())
        is_kept = has_trained and bool(personal_weights.isfinite().all())
        if is_kept and len(examples["val"]):
            global_loss = validation_loss(global_weights, examples["val"])
            is_kept = validation_loss(personal_weights, examples["val"]) < global_loss

        runner.bind(personal_weights if is_kept else global_weights)
        writer.write_tensors(writer.folder.personal_path(name), runner.layout.named(runner.weights), {})
        test_scores = results["clients"].get(name)
        if is_kept and test_scores:
            test_scores = task.report(task.metric_counts(runner, examples["test"], full=True))
        epochs = math.ceil(turns * config.epochs) if is_kept else 0
        records[name] = {"passes": epochs, "test": test_scores}
    runner.bind(global_weights)
    return records


def _fine_tune(
    config: Config, simulation: Simulation, names: Iterable[str], writer: RunWriter, progress: Progress
) -> dict[str, Any]:
    """Fine-tune the run's exported model on each client's own rows."""
    folder = writer.folder
    task = simulation.task
    results = folder.results()
    personal_config, runner = personal_runner(config, folder, simulation.runner.tokenizer, task)
    personal_config = plan_personal(personal_config, simulation.task_defaults, runner.trainable.shape)
    memory.fit_to_memory(runner, personal_config, simulation.examples.tokens)
    # Training would undo the thresholds that moved the biases, so they are taken out while a client trains.
    shifts = _threshold_logits(task.head.labels, results.get("thresholds", {})).to(runner.device)
    bias = runner.layout.bias
    shared_weights = runner.weights.clone()
    if bias:
        bias.of(shared_weights).add_(shifts)

    records = {}
    for name in names:
        progress.describe(f"The personal model of {name}")
        examples = simulation.client_examples(name)
        runner.decide_frozen_cache([split.tokens for split in examples.values()], personal_config.cache_mb)
        runner.weights.copy_(shared_weights)
        epochs = personalize(runner, task, name, examples, personal_config)
        if bias:
            bias.of(runner.weights).sub_(shifts)

        test_scores = results["clients"].get(name)
        if epochs:  # otherwise the shared model was best, and the client keeps that
            writer.write_tensors(folder.personal_path(name), runner.layout.named(runner.weights), {})
            if test_scores:
                test_scores = task.report(task.metric_counts(runner, examples["test"], full=True))
        records[name] = {"passes": epochs, "test": test_scores}
    return records


def _threshold_logits(labels: Sequence[str], thresholds: Mapping[str, float]) -> Tensor:
    """Return how far each label's threshold has moved its bias.

    The probabilities are rounded to fp32 first, unlike in `stored_shift`. Stored personal models were made so.
    """
    return torch.tensor([thresholds.get(label, 0.5) for label in labels]).double().logit()
