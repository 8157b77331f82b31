"""How a run spends its budget of differential privacy: on a solved head once, and then alike on each round."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from fedloom.config.plan import Plan, Release
from fedloom.errors import FedloomError
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.dp.accountant import DEFAULT_DELTA, epsilon_of, smallest_noise_multiplier
from fedloom.protocol.messages import Description

_HEAD_SHARE = 0.7  # of ε, if the head were all. Releases add up about as squares, so that leaves the rounds as much
_CENTRE_NOISE = 3  # times that of the head's other sum


def head_releases(plan: Plan) -> list[Release]:
    """For the features' centre, and for the sums about it."""
    assert plan.epsilon and plan.delta

    def releases(noise: float) -> list[Release]:
        return [Release(_CENTRE_NOISE * noise), Release(noise)]

    return releases(smallest_noise_multiplier(releases, plan.epsilon * (_HEAD_SHARE if plan.rounds else 1), plan.delta))


def round_release(plan: Plan, clients: Collection[Description]) -> Release:
    """All clients draw at one rate and take as many steps, so one account holds for each."""
    noise, units = plan.dp_noise or math.inf, [client.weight for client in clients if client.examples]
    if plan.dp == "client":
        return Release(noise, plan.fraction)
    if plan.algorithm_info.sends_gradient:
        return Release(noise, plan.epochs)
    rate = min(plan.batch_size * len(units) / sum(units), 1.0)
    return Release(noise, rate, max(round(plan.epochs / rate), 1))


def _spending(
    plan: Plan, clients: Collection[Description], layout: ParamLayout
) -> Callable[[float, int], list[Release]]:
    """All that the run releases, given its rounds' noise and their number."""
    head, each = head_releases(plan) if layout.head else [], round_release(plan, clients)
    return lambda noise, rounds: [*head, replace(each, noise=noise, steps=each.steps * rounds)]


def planned_epsilon(plan: Plan, clients: Collection[Description], layout: ParamLayout) -> float:
    assert plan.delta and plan.dp_noise
    return epsilon_of(_spending(plan, clients, layout)(plan.dp_noise, plan.rounds), plan.delta)


def calibrate_noise(plan: Plan, clients: Collection[Description], layout: ParamLayout) -> Plan:
    """The plan with its δ, its clipping norm, and the noise that spends the budget in its last round."""
    if plan.dp == "none":
        return plan
    assert plan.epsilon
    delta = plan.delta or min(DEFAULT_DELTA, 1 / sum(client.weight for client in clients if client.examples))
    # A first step of Adam moves every weight by the rate.
    is_change = plan.dp == "client" and not plan.algorithm_info.sends_gradient
    clip = plan.dp_clip or (float(f"{plan.lr * math.sqrt(layout.trained):.2g}") if is_change else 1.0)
    budget, plan = plan.epsilon, replace(plan, delta=delta, dp_clip=clip)
    if not plan.rounds:
        return replace(plan, dp_clip=None, dp_noise=None)
    releases = _spending(plan, clients, layout)
    if plan.dp_noise:
        if epsilon_of(releases(plan.dp_noise, 1), delta) > budget:
            raise FedloomError(f"At --dp-noise {plan.dp_noise:g}, one round passes the budget. Raise it, or --epsilon.")
        return plan
    return replace(plan, dp_noise=smallest_noise_multiplier(lambda noise: releases(noise, plan.rounds), budget, delta))
