"""Fine-tune the global model on one client's rows, after the rounds. Nothing of the result leaves the client."""

import math
from collections.abc import Mapping

from fedloom import seeds
from fedloom.algorithms.local_training import LocalTrainer
from fedloom.client import sampler
from fedloom.config import Config, Split
from fedloom.models.optim import FlatOptimizer
from fedloom.models.runner import ModelRunner
from fedloom.tasks.base import Examples, Task


def personalize(runner: ModelRunner, task: Task, name: str, examples: Mapping[Split, Examples], config: Config) -> int:
    """Train the runner's weights in place, keep the epoch with the lowest validation loss, and return its number.

    That is 0 if the global model was best, so a client that cannot gain keeps it. With no validation rows, the last
    epoch whose weights are finite is kept.
    """
    assert config.personal_epochs and config.personal_lr
    weights = runner.weights
    rows = len(examples["train"])
    if not rows:
        return 0
    trainer = LocalTrainer(runner, examples["train"], task.loss)

    def loss_after(epochs: int) -> float:
        if len(examples["val"]):
            return float(task.scores(task.metric_counts(runner, examples["val"], full=False))["loss"])
        return -epochs if math.isfinite(weights.sum()) else math.inf

    best_epochs = 0
    best_loss = loss_after(0)
    best_weights = weights.clone()
    for epoch in range(config.personal_epochs):
        order = seeds.generator(config.seed, "personal", name, epoch).permutation(rows)
        batches = sampler.batches([order], config.batch_size)
        with runner.training(seeds.derive(config.seed, "personal dropout", name, epoch)):
            change = trainer.steps(batches, [config.personal_lr] * len(batches), FlatOptimizer("adamw"))
        runner.layout.add_into(weights[: runner.layout.trained], change.values, change.token_ids)
        loss = loss_after(epoch + 1)
        if loss < best_loss:
            best_epochs = epoch + 1
            best_loss = loss
            best_weights.copy_(weights)
    weights.copy_(best_weights)
    return best_epochs
