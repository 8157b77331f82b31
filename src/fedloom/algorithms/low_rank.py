"""PowerSGD (Vogels, Karimireddy and Jaggi 2019): send a gradient as two thin factors of each weight matrix.

For a matrix M, a round takes two sums over the clients. The first is of the left factors M Q, and normalising it gives
P. The second is of the right factors Mᵀ P, and normalising that sum R gives the next round's Q. P Rᵀ stands in for the
sum of the matrices. Both factors are linear in M, so the result does not depend on how the rows are partitioned.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from fedloom import seeds
from fedloom.models.flat_params import ParamLayout, ParamSlice

_MIN_SAVING = 2  # a matrix is factored if that makes it at least this many times smaller
_EPSILON = 1e-9  # times the trace. It suppresses a direction that holds little more than fp32's rounding
_TINY = 1e-300


class PowerSGD:
    """The factors of one model's gradient. Each kind of factor is one flat vector for all matrices.

    A vector of right factors ends with the values that are sent whole, such as biases and norms.
    """

    def __init__(self, layout: ParamLayout, rank: int) -> None:
        self.rank = rank
        trained = [slot for slot in layout.slots.values() if slot.start < layout.trained]
        trained.sort(key=lambda slot: slot.start)
        self.matrices = [slot for slot in trained if self._factor_size(slot) * _MIN_SAVING <= math.prod(slot.shape)]
        # A last layer that is trained from random weights needs a direction for each label. It is sent whole, unless
        # it has so many labels that this would more than double the bytes.
        last = layout.classifier
        if last in self.matrices and math.prod(last.shape) <= sum(map(self._factor_size, self.matrices)):
            self.matrices.remove(last)
        factored = set(self.matrices)
        self._whole = [slot for slot in trained if slot not in factored]

        self._left_sizes = [rank * _rows(slot) for slot in self.matrices]
        self._q_sizes = [rank * _columns(slot) for slot in self.matrices]
        self._whole_sizes = [math.prod(slot.shape) for slot in self._whole]
        self.left_size = sum(self._left_sizes)
        self.q_size = sum(self._q_sizes)
        self.right_size = self.q_size + sum(self._whole_sizes)

    @cached_property
    def values_per_round(self) -> int:
        """How many values a client sends in a round. It receives as many."""
        return self.left_size + self.right_size

    def left_factors(self, gradient: Tensor, q: Tensor) -> Tensor:
        """Return M Q for each matrix M of the flat gradient, on the CPU."""
        left = gradient.new_empty(self.left_size)
        factors = zip(self._q_parts(q.to(gradient.device)), self._left_parts(left), strict=True)
        for matrix, (q_part, result) in zip(self._matrices_of(gradient), factors, strict=True):
            torch.mm(matrix, q_part, out=result)
        return left.cpu()

    def right_factors(self, gradient: Tensor, p: Tensor) -> Tensor:
        """Return Mᵀ P for each matrix M of the flat gradient, and then the values that are sent whole, on the CPU."""
        right = gradient.new_empty(self.right_size)
        factors = zip(self._left_parts(p.to(gradient.device)), self._q_parts(right), strict=True)
        for matrix, (p_part, result) in zip(self._matrices_of(gradient), factors, strict=True):
            result.copy_((p_part.T @ matrix).T)  # this reads the matrix along its rows
        for slot, result in zip(self._whole, self._whole_parts(right), strict=True):
            result.copy_(gradient[slot.start : slot.stop])
        return right.cpu()

    def expand(self, p: Tensor, right: Tensor, gradient: Tensor) -> None:
        """Write the gradient that these factors stand for into `gradient`."""
        right = right.to(gradient.device)
        factors = zip(self._left_parts(p.to(gradient.device)), self._q_parts(right), strict=True)
        for matrix, (p_part, right_part) in zip(self._matrices_of(gradient), factors, strict=True):
            torch.mm(p_part, right_part.T, out=matrix)
        for slot, values in zip(self._whole, self._whole_parts(right), strict=True):
            gradient[slot.start : slot.stop] = values

    def subtract(self, gradient: Tensor, p: Tensor, right: Tensor) -> None:
        """Leave in `gradient` only what its own factors miss. That is the error which is fed back."""
        factors = zip(self._left_parts(p.to(gradient.device)), self._q_parts(right.to(gradient.device)), strict=True)
        for matrix, (p_part, right_part) in zip(self._matrices_of(gradient), factors, strict=True):
            matrix.addmm_(p_part, right_part.T, alpha=-1)
        for slot in self._whole:
            gradient[slot.start : slot.stop] = 0

    def first_q(self, seed: int) -> Tensor:
        """Return the Q of round 1, which is random."""
        draws = torch.from_numpy(seeds.generator(seed, "low rank").standard_normal(self.q_size))
        return _joined(_orthonormal(self._q_parts(draws)))

    def p_of(self, left_sum: Tensor) -> Tensor:
        """Return P, given the sum of the left factors."""
        return _joined(_orthonormal(self._left_parts(left_sum.double())))

    def next_q(self, right_sum: Tensor, first_q: Tensor) -> Tensor:
        """Return the next round's Q, given the sum of the right factors.

        A direction that the sum lacks is taken from the first Q, since a column of zeros would stay zero for ever.
        """
        identity = torch.eye(self.rank, dtype=torch.float64)
        completed = []
        found = _orthonormal(self._q_parts(right_sum.double()))
        for q_part, first_part in zip(found, self._q_parts(first_q.double()), strict=True):
            null_space = identity - q_part.T @ q_part
            completed.append(q_part + first_part @ null_space)
        return _joined(completed)

    def _factor_size(self, slot: ParamSlice) -> int:
        return self.rank * (_rows(slot) + _columns(slot))

    def _matrices_of(self, gradient: Tensor) -> list[Tensor]:
        return [slot.of(gradient).flatten(1) for slot in self.matrices]

    def _left_parts(self, left: Tensor) -> list[Tensor]:
        return [part.view(-1, self.rank) for part in left.split(self._left_sizes)]

    def _q_parts(self, right: Tensor) -> list[Tensor]:
        return [part.view(-1, self.rank) for part in right[: self.q_size].split(self._q_sizes)]

    def _whole_parts(self, right: Tensor) -> list[Tensor]:
        return list(right[self.q_size :].split(self._whole_sizes))


def _rows(slot: ParamSlice) -> int:
    return math.prod(slot.shape[:1])


def _columns(slot: ParamSlice) -> int:
    return math.prod(slot.shape[1:])


def _orthonormal(factors: list[Tensor]) -> list[Tensor]:
    """Return S (SᵀS + εI)^(-1/2) for each fp64 factor S. Unlike a QR, that has the same signs on any hardware."""
    if not factors:
        return []
    grams = torch.stack([factor.T @ factor for factor in factors])
    # A factor that is not finite gives a result that is not finite, and no error here.
    eigenvalues, eigenvectors = torch.linalg.eigh(grams.nan_to_num(0, 0, 0))
    eigenvalues = eigenvalues.clamp(min=0)
    epsilons = _EPSILON * eigenvalues.sum(1, keepdim=True) + _TINY
    inverse_roots = (eigenvectors * (eigenvalues + epsilons).rsqrt()[:, None, :]) @ eigenvectors.mT
    return [factor @ inverse_root for factor, inverse_root in zip(factors, inverse_roots, strict=True)]


def _joined(parts: list[Tensor]) -> Tensor:
    """Return the parts as one flat fp32 vector."""
    return torch.cat([torch.empty(0), *(part.float().flatten() for part in parts)])
