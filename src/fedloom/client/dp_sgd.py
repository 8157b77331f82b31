"""DP-SGD (Abadi et al. 2016): each unit's gradient is clipped, and their sum is noised, before any step is taken."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.local_training import Trainer
from fedloom.config.plan import Release
from fedloom.models.flat_params import zeros
from fedloom.models.optim import length
from fedloom.models.tokens import Indices
from fedloom.privacy.dp.noise import add_noise, drawn
from fedloom.tasks.base import Examples


def count_units(examples: Examples) -> int:
    return int(examples.units.max(initial=-1)) + 1


def poisson_batches(examples: Examples, release: Release) -> list[Indices]:
    """A batch holds all the examples of each unit that is drawn, and may be empty."""
    return [np.flatnonzero(drawn(count_units(examples), release.rate)[examples.units]) for _ in range(release.steps)]


def cut_to(values: Tensor, norm: float) -> Tensor:
    """Shorten a vector to that norm, in place. One that is not finite becomes 0, since to fail would tell of it."""
    found = length(values)
    return values.mul_(norm / max(found, norm)) if math.isfinite(found) else values.zero_()


@dataclass(frozen=True, kw_only=True)
class NoisedTrainer(Trainer):
    release: Release
    clip: float

    def _own_tokens(self, rows: Indices) -> AbstractContextManager[tuple[Tensor | None, int]]:
        return nullcontext((None, self.network.layout.trained))  # noise goes on unused embeddings too

    def _backward(self, rows: Indices, size: int) -> Tensor:
        """The denominator is the batch's expected size. No loss is reported."""
        network, total = self.network, zeros(size, self.network.device)
        rows = rows[np.argsort(self.examples.units[rows], kind="stable")]
        for own in np.split(rows, np.flatnonzero(np.diff(self.examples.units[rows], prepend=-1)))[1:]:
            super()._backward(own, size)
            total.add_(cut_to(network.gradient, self.clip))
        add_noise(total, self.release.noise * self.clip)
        torch.div(total, self.release.rate * count_units(self.examples), out=network.gradient)
        return torch.zeros(())
