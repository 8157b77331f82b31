"""Optimisers over flat buffers, with torch's default β and ε, and their schedule.

Only AdamW (Loshchilov and Hutter 2019) decays weights. Yogi (Zaheer et al. 2018) is Adam with another second moment.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fedloom.config.plan import Plan

_BETAS = 0.9, 0.999
_WARM_UP = 0.1
_CACHED = 2**18  # floats that stay in a CPU's cache from one operation to the next


def lr_at(peak: float, schedule: str, progress: float) -> float:
    """The learning rate when this share of the run is done."""
    return peak if schedule == "constant" else peak * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))


def in_chunks(*flats: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same stretch of each vector in turn, so that temporaries are small."""
    return zip(*(flat.split(_CACHED) if flat.is_cpu else [flat] for flat in flats), strict=True)


def l2_norm(flat: Tensor) -> float:
    """The L2 norm. In pieces, since one fp32 sum over tens of millions of squares loses digits."""
    return float(torch.stack([part @ part for part in flat.split(2**18)]).double().sum().sqrt())


@dataclass(frozen=True)
class FlatOptimizer:
    name: str
    momentum: float = 0.0  # SGD's
    decay: float = 0.0  # AdamW's

    @property
    def moments(self) -> int:
        """How many vectors of state it keeps. They start at 0."""
        return 1 if self.name in ("sgd", "adagrad") else 2

    @property
    def _epsilon(self) -> float:
        return 1e-10 if self.name == "adagrad" else 1e-8

    def step(self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], done: int, rate: float) -> None:
        """One step in place, after `done` earlier ones."""
        (beta1, beta2), epsilon = _BETAS, self._epsilon
        if self.name in ("adam", "adamw"):
            steps = [torch.tensor(float(done), device=weights.device)]
            settings = {"beta1": beta1, "beta2": beta2, "lr": rate, "weight_decay": self.decay, "eps": epsilon}
            switches = {"fused": True, "amsgrad": False, "maximize": False}
            adamw([weights], [gradient], [moments[0]], [moments[1]], [], steps, **settings, **switches)  # type: ignore[arg-type]
            return
        for w, g, first, *rest in in_chunks(weights, gradient, *moments):
            if self.name == "sgd":
                w.sub_(first.mul_(self.momentum).add_(g), alpha=rate)
            elif self.name == "adagrad":
                w.addcdiv_(g, first.addcmul_(g, g).sqrt().add_(epsilon), value=-rate)
            else:
                second = yogi(rest[0], g.square(), beta2) / (1 - beta2 ** (done + 1))
                w.addcdiv_(
                    first.lerp_(g, 1 - beta1), second.sqrt_().add_(epsilon), value=-rate / (1 - beta1 ** (done + 1))
                )

    def first_step(self, gradient: Tensor, rate: float) -> Tensor:
        """Turn a gradient, in place, into the first change. The adaptive rules' moments are then g and g²."""
        if self.name == "sgd":
            return gradient.mul_(-rate)
        nothing = gradient.new_zeros(())
        for (part,) in in_chunks(gradient):
            torch.addcdiv(nothing, part, part.abs().add_(self._epsilon), value=-rate, out=part)
        return gradient


def optimizer_for(plan: Plan) -> FlatOptimizer:
    return FlatOptimizer(plan.optimizer, plan.momentum or 0.0, plan.weight_decay if plan.optimizer == "adamw" else 0.0)


def yogi(second: Tensor, square: Tensor, beta: float) -> Tensor:
    """Move the second moment in place, by an amount that does not depend on how far off it is."""
    return second.addcmul_(square, (square - second).sign_(), value=1 - beta)
