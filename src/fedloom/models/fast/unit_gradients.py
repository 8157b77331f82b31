"""The gradient of each privacy unit in a packed batch, from one backward pass.

A layer's gradient for one unit is Gᵀ A, where A holds the layer's inputs at that unit's tokens and G its output
gradients. The squared norm of that is the sum of (A Aᵀ) ∘ (G Gᵀ), which needs no matrix of the weight's size (ghost
clipping, Li et al. 2022). A and G are kept until all norms are known, and then give the clipped sum in one product
(book-keeping, Bu et al. 2023).
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.models.fast import cpu_kernels
from fedloom.models.fast.recording import LayerRecorder, Segments
from fedloom.models.tokens import Indices, Tokens

# A ghost norm is a sum of terms that may cancel, and its rounding error grows with the square of their sizes.
_MAX_CANCELLATION = 100.0
_MIN_ROW_NORM = 1e-12  # the square of a much smaller one would underflow


def _padded(matrix: Tensor, rows: Tensor) -> Tensor:
    return matrix.index_select(0, rows.flatten()).view(*rows.shape, matrix.shape[1])


class UnitGradients(LayerRecorder):
    """Finds the norm of each unit's gradient in a recorded pass, and then adds up the clipped gradients."""

    def __init__(self, parameters: Sequence[Tensor], tokens: Tokens, units: Indices, kernel: str) -> None:
        super().__init__(parameters, tokens, units)
        self._kernel = kernel
        self._squared_norms = torch.zeros(int(units[-1]) + 1, dtype=torch.float64, device=parameters[0].device)
        self._squared_bounds = torch.zeros_like(self._squared_norms)  # of the ghost norms, had nothing cancelled
        self._adders: list[Callable[[Tensor], None]] = []  # each takes the units' factors

    def add_clipped(self, clip: float) -> Indices:
        """Add each unit's gradient to the weights' `grad`, clipped to this L2 norm and divided by it.

        Return the units that are left out, since their norm is not finite or cannot be trusted.
        """
        scales = self._squared_norms.clamp(min=0).sqrt().clamp(min=clip)
        is_trusted = scales.isfinite() & (self._squared_bounds.sqrt() <= _MAX_CANCELLATION * scales)
        factors = torch.where(is_trusted, 1 / scales, 0).float()
        for add in self._adders:
            add(factors)
        self._adders.clear()
        return np.flatnonzero(~is_trusted.cpu().numpy())

    # The backward pass. Each keeper adds to the norms, and leaves a function that adds to the weight's `grad`.

    def _keep_vector(self, weight: Any, inputs: Tensor | None, segments: Segments, gradient: Tensor) -> None:
        if inputs is not None:
            gradient = gradient * inputs
        self._keep_formed(weight, segments.sums(gradient))

    def _keep_formed(self, weight: Any, by_unit: Tensor) -> None:
        """Keep each unit's whole gradient of one weight."""
        by_unit = by_unit.flatten(1)
        self._squared_norms += torch.linalg.vector_norm(by_unit, dim=1).double().square()

        def add(factors: Tensor) -> None:
            kept_factors, kept = _without_zeros(factors, by_unit)
            weight.grad.view(-1).addmv_(kept.t(), kept_factors)

        self._adders.append(add)

    def _keep_matrix(
        self, weight: Any, inputs: Tensor, is_transposed: bool, segments: Segments, gradient: Tensor
    ) -> None:
        left, right = (inputs, gradient) if is_transposed else (gradient, inputs)  # the gradient is leftᵀ right
        unit_count = len(segments.counts)
        if unit_count * weight.numel() <= left.numel() + right.numel():  # as for LoRA, or for long rows
            by_unit = left.new_zeros(unit_count, *weight.shape)
            for units, rows, mask in segments.buckets:
                padded_left = _padded(left, rows).mul_(mask[:, :, None])
                by_unit[units] = padded_left.transpose(1, 2) @ _padded(right, rows)
            self._keep_formed(weight, by_unit)
            return

        for units, rows, mask in segments.buckets:
            left_gram, left_norms = _gram(left, rows)
            right_gram, right_norms = _gram(right, rows)
            terms = left_gram.mul_(right_gram).mul_(mask[:, :, None]).mul_(mask[:, None, :])
            self._squared_norms[units] += terms.sum((1, 2), dtype=torch.float64)
            self._squared_bounds[units] += (left_norms * right_norms * mask).sum(1).square()

        def add(factors: Tensor) -> None:
            row_factors, kept_left, kept_right = _without_zeros(factors[segments.units], left, right)
            if kept_left.shape[1] <= kept_right.shape[1]:
                kept_left = kept_left * row_factors[:, None]
            else:
                kept_right = kept_right * row_factors[:, None]
            if len(row_factors):
                cpu_kernels.accumulate_product(weight, kept_left, kept_right, self._kernel)

        self._adders.append(add)

    def _keep_table(self, weight: Any, ids: Tensor, segments: Segments, gradient: Tensor) -> None:
        pairs, pair_of_row = torch.unique(segments.units * len(weight) + ids, return_inverse=True)
        by_pair = gradient.new_zeros(len(pairs), gradient.shape[1]).index_add_(0, pair_of_row, gradient)
        units = pairs // len(weight)
        self._squared_norms.index_add_(0, units, torch.linalg.vector_norm(by_pair, dim=1).double().square())

        def add(factors: Tensor) -> None:
            pair_factors, kept_pairs, kept = _without_zeros(factors[units], pairs, by_pair)
            weight.grad.index_add_(0, kept_pairs % len(weight), kept * pair_factors[:, None])

        self._adders.append(add)


def _gram(matrix: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inner products among each unit's rows, and an upper bound on each row's norm."""
    padded = _padded(matrix, rows)
    gram = padded @ padded.transpose(1, 2)
    return gram, gram.diagonal(dim1=1, dim2=2).double().sqrt() + _MIN_ROW_NORM


def _without_zeros(factors: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Drop the rows whose factor is 0. They may hold a NaN, which no factor would remove."""
    is_kept = factors > 0
    if is_kept.all():
        return [factors, *tensors]
    return [each[is_kept] for each in (factors, *tensors)]
