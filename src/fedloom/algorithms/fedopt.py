"""FedOpt, Algorithm 2 of Reddi et al. 2021: the server steps an optimiser on the clients' mean change Δ.

With `sgd` it is FedAvgM (Hsu et al. 2019); the others are FedAdam, FedAdagrad and FedYogi.

Unlike a client's Adam, m starts at 0 and v at τ², neither is corrected for bias, and τ is as large as a typical
change. With the usual ε of 1e-8, every weight would move by the whole learning rate, however little the clients moved
it.
"""

import torch
from torch import Tensor

from fedloom.config.plan import Plan
from fedloom.models.flat_params import zeros
from fedloom.models.optim import in_chunks, lr_at, update_yogi_moment

_BETA2 = 0.99  # Reddi et al.'s


def initial_state(plan: Plan, weights: Tensor) -> dict[str, Tensor]:
    """Return the first moment m and, for an adaptive optimiser, the second moment v."""
    state = {"first": zeros(len(weights), weights.device)}
    if plan.server_epsilon:
        state["second"] = torch.full_like(weights, plan.server_epsilon**2)
    return state


def step(plan: Plan, weights: Tensor, change: Tensor, state: dict[str, Tensor], round: int) -> None:
    """Update the moments and the weights in place."""
    assert plan.server_lr and plan.server_schedule
    lr = lr_at(plan.server_lr, plan.server_schedule, (round - 0.5) / plan.rounds)
    beta1 = plan.server_momentum or 0.0
    if plan.server_optimizer == "sgd":
        for x, delta, m in in_chunks(weights, change, state["first"]):
            m.mul_(beta1).add_(delta)
            x.add_(m, alpha=lr)
        return
    tau = plan.server_epsilon or 0.0
    for x, delta, m, v in in_chunks(weights, change, state["first"], state["second"]):
        m.lerp_(delta, 1 - beta1)
        if plan.server_optimizer == "adagrad":
            v.add_(delta.square())
        elif plan.server_optimizer == "yogi":
            update_yogi_moment(v, delta.square(), _BETA2)
        else:
            v.lerp_(delta.square(), 1 - _BETA2)
        if plan.server_optimizer == "adamw":
            x.mul_(1 - lr * plan.weight_decay)
        x.addcdiv_(m, v.sqrt().add_(tau), value=lr)
