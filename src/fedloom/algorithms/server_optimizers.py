"""How the server turns a round's mean update into new weights."""

from typing import Protocol

import torch
from torch import Tensor

from fedloom.config.plan import Plan
from fedloom.models.flat_params import zeros
from fedloom.models.optim import in_chunks, l2_norm, lr_at, optimizer_for, yogi
from fedloom.server.updates import MeanUpdate

_LONGEST_GRADIENT = 1.0
_BETA2 = 0.99  # Reddi et al.'s


class ServerOptimizer(Protocol):
    state: dict[str, Tensor]  # what a checkpoint must keep

    def step(self, weights: Tensor, mean: MeanUpdate, round: int) -> None:
        """Change the trained weights in place."""


class Average:
    """FedAvg (McMahan et al. 2017): move by the clients' mean change."""

    def __init__(self, plan: Plan, weights: Tensor) -> None:
        self.state: dict[str, Tensor] = {}

    def step(self, weights: Tensor, mean: MeanUpdate, round: int) -> None:
        weights.add_(mean.values.add_(weights, alpha=mean.shrink))


class FedOpt:
    """Algorithm 2 of Reddi et al. 2021, on the mean change Δ; with `sgd`, FedAvgM (Hsu et al. 2019).

    Unlike a client's Adam: m starts at 0 and v at τ², neither is corrected for bias, and τ is as large as a typical
    change. With the usual ε of 1e-8, every weight would move by the whole rate, however little the clients moved it.
    """

    def __init__(self, plan: Plan, weights: Tensor) -> None:
        self.plan, self.state = plan, {"first": zeros(len(weights), weights.device)}
        if plan.server_epsilon:
            self.state["second"] = torch.full_like(weights, plan.server_epsilon**2)

    def step(self, weights: Tensor, mean: MeanUpdate, round: int) -> None:
        plan, name, beta1 = self.plan, self.plan.server_optimizer, self.plan.server_momentum or 0.0
        assert plan.server_lr and plan.server_schedule
        rate = lr_at(plan.server_lr, plan.server_schedule, (round - 0.5) / plan.rounds)
        moments = (self.state[key] for key in ("first", "second") if key in self.state)
        for x, delta, m, *rest in in_chunks(weights, mean.values.add_(weights, alpha=mean.shrink), *moments):
            if name == "sgd":
                x.add_(m.mul_(beta1).add_(delta), alpha=rate)
                continue
            (v,), square = rest, delta.square()
            if name == "adagrad":
                v.add_(square)
            elif name == "yogi":
                yogi(v, square, _BETA2)
            else:
                v.lerp_(square, 1 - _BETA2)
            if name == "adamw":
                x.mul_(1 - rate * plan.weight_decay)
            x.addcdiv_(m.lerp_(delta, 1 - beta1), v.sqrt().add_(plan.server_epsilon or 0.0), value=rate)


class Descent:
    """FedSGD: clip the clients' mean gradient and take one step, as pooled training does with a large batch."""

    def __init__(self, plan: Plan, weights: Tensor) -> None:
        self.plan, self.rule = plan, optimizer_for(plan)
        self.moments = ("first", "second")[: self.rule.moments]
        self.state = {name: zeros(len(weights), weights.device) for name in self.moments} | {"steps": torch.tensor(0)}

    def step(self, weights: Tensor, mean: MeanUpdate, round: int) -> None:
        plan, gradient, state = self.plan, mean.values, self.state
        if (norm := l2_norm(gradient)) > _LONGEST_GRADIENT:
            gradient.mul_(_LONGEST_GRADIENT / norm)
        rate = lr_at(plan.lr, plan.schedule, (round - 0.5) / plan.rounds)
        self.rule.step(weights, gradient, [state[name] for name in self.moments], int(state["steps"]), rate)
        state["steps"] += 1


def state_vectors(plan: Plan) -> int:
    """Return how many model-sized vectors the server optimiser keeps."""
    state = open_optimizer(plan, torch.zeros(1)).state
    return sum(tensor.dim() == 1 for tensor in state.values())


def open_optimizer(plan: Plan, weights: Tensor) -> ServerOptimizer:
    """`weights` are those that train. SCAFFOLD's control variate is kept with the optimiser's state."""
    kind = Descent if plan.algorithm == "fedsgd" else FedOpt if plan.server_optimizer else Average
    optimizer: ServerOptimizer = kind(plan, weights)
    if plan.algorithm == "scaffold":
        optimizer.state["control"] = zeros(len(weights), weights.device)
    return optimizer
