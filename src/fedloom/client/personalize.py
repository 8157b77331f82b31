"""A client's own model: the shared one, trained further on its rows alone. Nothing of it leaves the client."""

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
    """Train the network's weights in place, and return the passes after which the validation loss was least.

    That is 0 if the shared model was best, so a client that cannot gain keeps it. With no validation rows the last
    pass is kept.
    """
    assert config.personal_epochs and config.personal_lr
    weights, layout, rows = runner.weights, runner.layout, len(examples["train"])
    trainer = LocalTrainer(runner, examples["train"], task.loss)

    def risk(passes: int) -> float:
        if not len(examples["val"]):
            return -passes if math.isfinite(weights.sum()) else math.inf
        return float(task.scores(task.metric_counts(runner, examples["val"], full=False))["loss"])

    best, kept = (risk(0), 0), weights.clone()
    for done in range(config.personal_epochs if rows else 0):
        batches = sampler.batches(
            [seeds.generator(config.seed, "personal", name, done).permutation(rows)], config.batch_size
        )
        with runner.training(seeds.derive(config.seed, "personal dropout", name, done)):
            change = trainer.steps(batches, [config.personal_lr] * len(batches), FlatOptimizer("adamw"))
        layout.add_into(weights[: layout.trained], change.values, change.token_ids)
        if (found := (risk(done + 1), done + 1)) < best:
            best = found
            kept.copy_(weights)
    weights.copy_(kept)
    return best[1]
