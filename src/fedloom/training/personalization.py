"""Personal models in a simulation: each client in turn, from the run's exported model."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedloom.algorithms.planning import plan_personal
from fedloom.client.personalize import personalize
from fedloom.config import Config
from fedloom.models import memory
from fedloom.models.build import build_runner
from fedloom.models.fast.runner import FastModelRunner
from fedloom.models.runner import ModelRunner
from fedloom.reporting.progress import Progress
from fedloom.runs.client_state import StateStore
from fedloom.runs.folder import RunFolder
from fedloom.runs.writer import RunWriter
from fedloom.server.thresholds import apply_thresholds
from fedloom.simulation.simulation import Simulation
from fedloom.tasks.base import Examples, Task


def personal_tune(config: Config) -> str:
    """The part that a client trains for itself, as --tune names it."""
    if config.personalize == "adapter":
        return "lora"
    return "linear:1" if config.personalize == "head" or config.only_solves_head else config.tune


def check_personal(config: Config, simulation: Simulation) -> None:
    """Refuse adapters that cannot be made before the rounds, and not after them."""
    if config.personalize == "adapter" and config.tune != "lora":
        from fedloom.models import lora  # peft takes seconds to import

        lora.targets(simulation.runner.model, config, simulation.task.head)


def personal_runner(config: Config, folder: RunFolder, tokenizer: Any, task: Task) -> tuple[Config, ModelRunner]:
    """The exported model with the personal part trainable, and the configuration that says which part that is."""
    changes: dict[str, Any] = {"model": str(folder.model.absolute()), "scratch": False, "tune": personal_tune(config)}
    if changes["tune"] == "linear:1" and task.head.labels:  # dropout would drown a solved head's logits
        changes |= {"head_init": "random", "dropout": 0.0}
    if task.head.labels:  # and in bf16 its large weights would no longer cancel
        changes["base_precision"] = "fp32"
    own = config.model_copy(update=changes)
    return own, build_runner(own, tokenizer, task.head, keeps_head=True)


def train_personal_models(
    config: Config,
    simulation: Simulation,
    state_folders: Mapping[str, Path],
    writer: RunWriter,
    progress: Progress,
) -> None:
    """Make, store and score a personal model for each client in `state_folders`, unless the run has them already."""
    if writer.folder.results().get("personal"):
        return
    if config.algorithm_info.is_personal:
        _keep_models_from_rounds(config, simulation, state_folders, writer)
    else:
        _fine_tune(config, simulation, state_folders, writer, progress)


def _keep_models_from_rounds(
    config: Config, simulation: Simulation, state_folders: Mapping[str, Path], writer: RunWriter
) -> None:
    """Take each client's state as its personal model, unless the global model does better on its validation rows."""
    assert config.algorithm_info.client_state and config.epochs
    runner = simulation.runner
    task = simulation.task
    results = writer.folder.results()
    global_weights = runner.weights
    personal_weights = torch.empty_like(global_weights)

    def validation_loss(weights: Tensor, examples: Examples) -> float:
        runner.bind(weights)
        return float(task.scores(task.metric_counts(runner, examples, full=False))["loss"])

    found = {}
    for name, state_folder in state_folders.items():
        examples = simulation.holding(simulation.dataset.clients[name])
        store = StateStore(state_folder)
        turns = store.last_turn()
        store.load(turns, {config.algorithm_info.client_state: personal_weights})
        apply_thresholds(personal_weights, runner.layout, task.head.labels, results.get("thresholds", {}))
        # A client that has had no batch yet has a state of zeros.
        is_kept = (
            turns > 0
            and bool(personal_weights[: runner.layout.trained].any())
            and bool(personal_weights.isfinite().all())
        )
        if is_kept and len(examples["val"]):
            global_loss = validation_loss(global_weights, examples["val"])
            is_kept = validation_loss(personal_weights, examples["val"]) < global_loss
        runner.bind(personal_weights if is_kept else global_weights)
        writer.write_tensors(writer.folder.personal_path(name), runner.layout.named(runner.weights), {})
        test = results["clients"].get(name)
        if is_kept and test:
            test = task.report(task.metric_counts(runner, examples["test"], full=True))
        found[name] = {"passes": math.ceil(turns * config.epochs) if is_kept else 0, "test": test}
    runner.bind(global_weights)
    writer.add_results(personal=found)


def _fine_tune(
    config: Config, simulation: Simulation, names: Iterable[str], writer: RunWriter, progress: Progress
) -> None:
    """Fine-tune the run's exported model on each client's own rows."""
    folder, task, results = writer.folder, simulation.task, writer.folder.results()
    own, runner = personal_runner(config, folder, simulation.runner.tokenizer, task)
    own = plan_personal(own, simulation.task_defaults, runner.trainable.shape)
    memory.fit_to_memory(runner, own, simulation.examples.tokens)
    # A loss would undo the thresholds that moved the biases, so they are taken out while a client trains.
    cuts = torch.tensor([results.get("thresholds", {}).get(label, 0.5) for label in task.head.labels]).double().logit()
    shared, found = runner.weights.clone(), {}
    for name in names:
        progress.describe(f"The personal model of {name}")
        examples, bias = simulation.holding(simulation.dataset.clients[name]), runner.layout.bias
        if isinstance(runner, FastModelRunner):
            runner.caches_frozen = (
                0 < sum(runner.frozen_bytes(each.tokens) for each in examples.values()) <= own.cache_mb * 1e6
            )
        runner.weights.copy_(shared)
        if bias:
            bias.of(runner.weights).add_(cuts.to(runner.device))
        passes, test = personalize(runner, task, name, examples, own), results["clients"].get(name)
        if bias:
            bias.of(runner.weights).sub_(cuts.to(runner.device))
        if passes:
            writer.write_tensors(folder.personal_path(name), runner.layout.named(runner.weights), {})
            test = test and task.report(task.metric_counts(runner, examples["test"], full=True))
        found[name] = {"passes": passes, "test": test}
    writer.add_results(personal=found)
