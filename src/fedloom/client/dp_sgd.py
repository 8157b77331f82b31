"""DP-SGD (Abadi et al. 2016): each unit's gradient is clipped, and their sum is noised, before any step is taken."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.local_training import LocalTrainer
from fedloom.config.plan import Release
from fedloom.models.flat_params import zeros
from fedloom.models.optim import l2_norm
from fedloom.models.tokens import Indices
from fedloom.privacy.dp.noise import add_noise, poisson_sample
from fedloom.tasks.base import Examples


def count_units(examples: Examples) -> int:
    return int(examples.units.max(initial=-1)) + 1


def poisson_batches(examples: Examples, release: Release) -> list[Indices]:
    """A batch holds all the examples of each unit that is drawn, and may be empty."""
    return [
        np.flatnonzero(poisson_sample(count_units(examples), release.rate)[examples.units])
        for _ in range(release.steps)
    ]


def clip_by_norm(values: Tensor, norm: float) -> Tensor:
    """Shorten a vector to that norm, in place. One that is not finite becomes 0, since to fail would tell of it."""
    found = l2_norm(values)
    return values.mul_(norm / max(found, norm)) if math.isfinite(found) else values.zero_()


@dataclass(frozen=True, kw_only=True)
class DPSGDTrainer(LocalTrainer):
    release: Release
    clip: float

    def _own_tokens(self, rows: Indices) -> AbstractContextManager[tuple[Tensor | None, int]]:
        return nullcontext((None, self.runner.layout.trained))  # noise goes on unused embeddings too

    def _backward(self, rows: Indices, size: int) -> Tensor:
        """The denominator is the batch's expected size. No loss is reported."""
        runner, total = self.runner, zeros(size, self.runner.device)
        rows = rows[np.argsort(self.examples.units[rows], kind="stable")]
        for own in np.split(rows, np.flatnonzero(np.diff(self.examples.units[rows], prepend=-1)))[1:]:
            super()._backward(own, size)
            total.add_(clip_by_norm(runner.gradient, self.clip))
        add_noise(total, self.release.noise * self.clip)
        torch.div(total, self.release.rate * count_units(self.examples), out=runner.gradient)
        return torch.zeros(())
