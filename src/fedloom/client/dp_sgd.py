"""DP-SGD (Abadi et al. 2016), for sample-level differential privacy.

The privacy unit is a row, or all the rows of one group. Each unit's gradient is clipped, and Gaussian noise is added to
their sum, before any step is taken.
"""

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
    """Return the number of privacy units."""
    return int(examples.units.max(initial=-1)) + 1


def poisson_batches(examples: Examples, release: Release) -> list[Indices]:
    """Return a batch for each step, by Poisson sampling of the units. A batch may be empty."""
    batches = []
    for _ in range(release.steps):
        is_sampled = poisson_sample(count_units(examples), release.rate)
        batches.append(np.flatnonzero(is_sampled[examples.units]))
    return batches


def clip_by_norm(values: Tensor, max_norm: float) -> Tensor:
    """Clip a vector to this L2 norm, in place. One that is not finite becomes 0, since an error would reveal it."""
    norm = l2_norm(values)
    if not math.isfinite(norm):
        return values.zero_()
    return values.mul_(max_norm / max(norm, max_norm))


@dataclass(frozen=True, kw_only=True)
class DPSGDTrainer(LocalTrainer):
    """A trainer whose every gradient is clipped and noised."""

    release: Release
    clip: float  # the L2 norm that each unit's gradient is clipped to

    def _trained_embeddings(self, rows: Indices) -> AbstractContextManager[tuple[Tensor | None, int]]:
        return nullcontext((None, self.runner.layout.trained))  # noise goes on unused embeddings too

    def _backward(self, rows: Indices, size: int) -> Tensor:
        """Fill the runner's gradient with the noised mean of the clipped gradients. No loss is reported."""
        gradient_sum = zeros(size, self.runner.device)
        for unit_rows in self._rows_by_unit(rows):
            super()._backward(unit_rows, size)
            gradient_sum.add_(clip_by_norm(self.runner.gradient, self.clip))
        noise_multiplier = self.release.noise
        add_noise(gradient_sum, noise_multiplier * self.clip)
        expected_batch_size = self.release.rate * count_units(self.examples)
        torch.div(gradient_sum, expected_batch_size, out=self.runner.gradient)
        return torch.zeros(())

    def _rows_by_unit(self, rows: Indices) -> list[Indices]:
        rows = rows[np.argsort(self.examples.units[rows], kind="stable")]
        unit_starts = np.flatnonzero(np.diff(self.examples.units[rows], prepend=-1))
        return np.split(rows, unit_starts)[1:]
