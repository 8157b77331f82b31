"""Optimisers over flat buffers, with torch's default β and ε, and their learning rate schedule.

Only AdamW (Loshchilov and Hutter 2019) decays weights. Yogi (Zaheer et al. 2018) is Adam with another second moment.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fedloom.config.plan import Plan

_BETA1 = 0.9
_BETA2 = 0.999
_ADAM_EPSILON = 1e-8
_ADAGRAD_EPSILON = 1e-10
_WARMUP_SHARE = 0.1  # of the run
_CHUNK_SIZE = 2**18  # floats that stay in a CPU's cache from one operation to the next
_NORM_CHUNK_SIZE = 2**18  # squares that are summed in fp32


def lr_at(peak: float, schedule: str, progress: float) -> float:
    """Return the learning rate when this share of the run is done: constant, or a linear warm-up and decay."""
    if schedule == "constant":
        return peak
    warmup = progress / _WARMUP_SHARE
    decay = (1 - progress) / (1 - _WARMUP_SHARE)
    return peak * min(warmup, decay)


def in_chunks(*vectors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the same slice of each vector in turn, so that temporaries are small. On a GPU there is one slice."""
    chunks = (vector.split(_CHUNK_SIZE) if vector.is_cpu else [vector] for vector in vectors)
    return zip(*chunks, strict=True)


def l2_norm(flat: Tensor) -> float:
    """Return the L2 norm."""
    return float(l2_norm_on_device(flat))


def l2_norm_on_device(flat: Tensor) -> Tensor:
    """Return the L2 norm as a tensor, without waiting for a GPU.

    A CPU sums it in chunks, since its one fp32 sum over tens of millions of squares loses digits. A GPU sums in a tree.
    """
    if not flat.is_cpu:
        norm: Tensor = torch.linalg.vector_norm(flat)
        return norm
    squared_norms = torch.stack([chunk @ chunk for chunk in flat.split(_NORM_CHUNK_SIZE)])
    return squared_norms.double().sum().sqrt()


@dataclass(frozen=True)
class FlatOptimizer:
    """An update rule for a flat vector of weights. The caller keeps its state."""

    name: str  # sgd, adagrad, adam, adamw or yogi
    momentum: float = 0.0  # SGD's
    decay: float = 0.0  # AdamW's weight decay

    @property
    def moments(self) -> int:
        """Return how many vectors of state the rule needs. They start at 0."""
        if self.name in ("sgd", "adagrad"):
            return 1
        return 2

    @property
    def _epsilon(self) -> float:
        if self.name == "adagrad":
            return _ADAGRAD_EPSILON
        return _ADAM_EPSILON

    def step(self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], steps_done: int, lr: float) -> None:
        """Take one step in place, after `steps_done` earlier ones."""
        if self.name == "sgd":
            self._sgd_step(weights, gradient, moments, lr)
        elif self.name == "adagrad":
            self._adagrad_step(weights, gradient, moments, lr)
        elif self.name == "yogi":
            self._yogi_step(weights, gradient, moments, steps_done, lr)
        else:
            self._adamw_step(weights, gradient, moments, steps_done, lr)

    def first_step(self, gradient: Tensor, lr: float) -> float:
        """Turn a gradient, in place, into the first step's change in the weights, apart from weight decay.

        It needs no state, since the adaptive rules' moments are then g and g².
        Return the `shrink`: weight decay adds this multiple of each weight to it, so it is 0 or negative.
        """
        if self.name == "sgd":
            gradient.mul_(-lr)
        else:
            zero = gradient.new_zeros(())
            for (chunk,) in in_chunks(gradient):
                denominator = chunk.abs().add_(self._epsilon)
                torch.addcdiv(zero, chunk, denominator, value=-lr, out=chunk)
        return -lr * self.decay

    def _sgd_step(self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], lr: float) -> None:
        for weight, grad, velocity in in_chunks(weights, gradient, moments[0]):
            velocity.mul_(self.momentum).add_(grad)
            weight.sub_(velocity, alpha=lr)

    def _adagrad_step(self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], lr: float) -> None:
        for weight, grad, sum_of_squares in in_chunks(weights, gradient, moments[0]):
            sum_of_squares.addcmul_(grad, grad)
            denominator = sum_of_squares.sqrt().add_(self._epsilon)
            weight.addcdiv_(grad, denominator, value=-lr)

    def _yogi_step(
        self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], steps_done: int, lr: float
    ) -> None:
        first_correction = 1 - _BETA1 ** (steps_done + 1)
        second_correction = 1 - _BETA2 ** (steps_done + 1)
        for weight, grad, first, second in in_chunks(weights, gradient, *moments):
            first.lerp_(grad, 1 - _BETA1)
            update_yogi_moment(second, grad.square(), _BETA2)
            denominator = (second / second_correction).sqrt_().add_(self._epsilon)
            weight.addcdiv_(first, denominator, value=-lr / first_correction)

    def _adamw_step(
        self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], steps_done: int, lr: float
    ) -> None:
        adamw(
            params=[weights],
            grads=[gradient],
            exp_avgs=[moments[0]],
            exp_avg_sqs=[moments[1]],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(float(steps_done), device=weights.device)],
            beta1=_BETA1,
            beta2=_BETA2,
            lr=lr,
            weight_decay=self.decay,
            eps=self._epsilon,
            fused=True,
            amsgrad=False,
            maximize=False,
        )


def optimizer_for(plan: Plan) -> FlatOptimizer:
    """Return the clients' optimiser."""
    decay = plan.weight_decay if plan.optimizer == "adamw" else 0.0
    return FlatOptimizer(plan.optimizer, plan.momentum or 0.0, decay)


def update_yogi_moment(second_moment: Tensor, square: Tensor, beta: float) -> Tensor:
    """Move the second moment towards `square` in place, by an amount that does not depend on how far off it is."""
    direction = (square - second_moment).sign_()
    return second_moment.addcmul_(square, direction, value=1 - beta)
