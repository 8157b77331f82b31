"""DP-SGD (Abadi et al. 2016), for sample-level differential privacy.

The privacy unit is a row with its copies, or all the rows of one group. Each unit's gradient is clipped, and Gaussian
noise is added to their sum, before any step is taken.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.local_training import LocalTrainer
from fedloom.algorithms.losses import Loss
from fedloom.config.plan import Release
from fedloom.errors import is_out_of_memory
from fedloom.models.fast.recording import NotCovered
from fedloom.models.fast.unit_gradients import UnitGradients
from fedloom.models.optim import l2_norm
from fedloom.models.tokens import Indices
from fedloom.privacy.dp.noise import add_noise, poisson_sample
from fedloom.tasks.base import Examples

_GHOST_MEMORY = 2  # times that of a plain pass, since every layer's inputs and output gradients are kept

# It is told of an error on one unit, which then adds nothing. An error that reached the server would reveal the unit.
OnUnitError = Callable[[Exception], None]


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


def rows_by_unit(examples: Examples, rows: Indices) -> list[Indices]:
    """Split these examples into those of each privacy unit."""
    rows = rows[np.argsort(examples.units[rows], kind="stable")]
    unit_starts = np.flatnonzero(np.diff(examples.units[rows], prepend=-1))
    return np.split(rows, unit_starts)[1:]


def pack_units(units: list[Indices], sizes: list[int], limit: int) -> Iterator[list[Indices]]:
    """Yield the units in order, in lists whose sizes add up to at most the limit. A larger unit is alone."""
    batch: list[Indices] = []
    batch_size = 0
    for unit, size in zip(units, sizes, strict=True):
        if batch and batch_size + size > limit:
            yield batch
            batch = []
            batch_size = 0
        batch.append(unit)
        batch_size += size
    if batch:
        yield batch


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
    public_units: int  # the number of units that the server has been told
    task_loss: Loss  # it is a sum over outputs. Another loss, such as a plug-in's, may couple the rows of a batch
    on_unit_error: OnUnitError | None = None  # None raises the error

    def _trained_embeddings(self, rows: Indices) -> AbstractContextManager[tuple[Tensor | None, int]]:
        return nullcontext((None, self.runner.layout.trained))  # noise goes on unused embeddings too

    def _backward(self, rows: Indices, size: int) -> Tensor:
        """Fill the runner's gradient with the noised mean of the clipped gradients. No loss is reported."""
        # The sum is in units of the clipping norm, so that its sensitivity is 1 however small or large that is.
        gradient = self.runner.gradient
        units = rows_by_unit(self.examples, rows)
        if self._can_batch():
            units_left = self.runner.within_memory(lambda: self._sum_in_batches(units))
        else:
            units_left = units
            gradient.zero_()
        if units_left:
            self._add_one_by_one(units_left)

        noise_multiplier = self.release.noise
        add_noise(gradient, noise_multiplier)
        expected_batch_size = self.release.rate * self.public_units
        gradient.mul_(self.clip / expected_batch_size)
        return torch.zeros(())

    def _can_batch(self) -> bool:
        runner = self.runner
        is_fp32 = runner.machine.precision == "fp32" and not runner.bf16_weights
        return runner.is_fast and is_fp32 and not runner.gradient_checkpointing and self.loss == self.task_loss

    def _sum_in_batches(self, units: list[Indices]) -> list[Indices]:
        """Set the runner's gradient to the sum of the units' clipped gradients. Return the units that it lacks."""
        self.runner.gradient.zero_()
        units_left = []
        for batch in self._micro_batches(units):
            if len(batch) == 1:  # it may be larger than a micro-batch
                units_left += batch
            else:
                units_left += self._add_batch(batch)
        return units_left

    def _micro_batches(self, units: list[Indices]) -> Iterator[list[Indices]]:
        """Return whole units, largest first, in batches that fit in memory."""
        limit = self.runner.micro_batch_tokens // _GHOST_MEMORY
        sizes = [int(self.examples.tokens.sizes[rows].sum()) for rows in units]
        order = np.argsort(sizes)[::-1]
        return pack_units([units[index] for index in order], [sizes[index] for index in order], limit)

    def _add_batch(self, units: list[Indices]) -> list[Indices]:
        """Add the units' clipped gradients by ghost clipping, in one backward pass. Return the units that it cannot."""
        examples = self.examples
        rows = np.concatenate(units)
        unit_of_row = np.repeat(np.arange(len(units)), [len(own) for own in units])
        weight_of_unit = np.bincount(unit_of_row, examples.tokens.outputs[rows] * examples.output_weights[rows])
        weights_in_own_mean = examples.output_weights[rows] / weight_of_unit[unit_of_row]

        parameters = list(self.runner.trained_parameters())
        gradients = UnitGradients(parameters, examples.tokens.take(rows), unit_of_row, self.runner.machine.kernel)
        loss_sum = torch.zeros((), dtype=torch.float64, device=self.runner.device)
        try:
            with gradients.recording():
                self._add_micro_batch(rows, weights_in_own_mean, 1.0, loss_sum)
        except NotCovered:
            return units
        except Exception as error:
            if self.on_unit_error or is_out_of_memory(error):  # one by one, only the unit at fault is lost
                return units
            raise
        return [units[index] for index in gradients.add_clipped(self.clip)]

    def _add_one_by_one(self, units: list[Indices]) -> None:
        """Add the units' clipped gradients to the runner's, with a backward pass for each."""
        gradient = self.runner.gradient
        total = self.runner.buffer("clipped sum").copy_(gradient)
        for rows in units:
            try:
                super()._backward(rows, len(gradient))
            except Exception as error:
                if not self.on_unit_error:
                    raise
                self.on_unit_error(error)
                continue
            total.add_(clip_by_norm(gradient, self.clip), alpha=1 / self.clip)
        gradient.copy_(total)
