"""Divide a run's privacy budget: once on the noised head, and then equally on each round."""

import math
from collections.abc import Collection
from dataclasses import replace

from fedloom.config.plan import Plan, Release
from fedloom.errors import FedloomError
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.dp.accountant import DEFAULT_DELTA, epsilon_of, smallest_noise_multiplier
from fedloom.protocol.messages import Description

_HEAD_SHARE = 0.7  # of ε. Releases add up about as squares, so that leaves the rounds as much
_CENTRE_NOISE = 3  # the noise multiplier of the head's first sum, over that of its second


def head_releases(plan: Plan) -> list[Release]:
    """Return the two releases of the noised head: for the features' centre, and for the sums about it."""
    assert plan.epsilon and plan.delta

    def releases(noise_multiplier: float) -> list[Release]:
        return [Release(_CENTRE_NOISE * noise_multiplier), Release(noise_multiplier)]

    epsilon = plan.epsilon * _HEAD_SHARE if plan.rounds else plan.epsilon
    return releases(smallest_noise_multiplier(releases, epsilon, plan.delta))


def round_release(plan: Plan, clients: Collection[Description]) -> Release:
    """Return what one round releases. All clients have one sampling rate and number of steps, so one account serves."""
    noise_multiplier = plan.dp_noise or math.inf
    if plan.dp == "client":
        return Release(noise_multiplier, rate=plan.fraction)
    if plan.algorithm_info.sends_gradient:
        return Release(noise_multiplier, rate=plan.epochs)
    units = _privacy_units(clients)
    sampling_rate = min(plan.batch_size * len(units) / sum(units), 1.0)
    return Release(noise_multiplier, sampling_rate, steps=max(round(plan.epochs / sampling_rate), 1))


def planned_epsilon(plan: Plan, clients: Collection[Description], layout: ParamLayout) -> float:
    """Return the ε that the whole run would spend at the plan's noise multiplier."""
    assert plan.delta and plan.dp_noise
    head = head_releases(plan) if layout.head else []
    return epsilon_of([*head, _repeated(round_release(plan, clients), plan.rounds)], plan.delta)


def calibrate_noise(plan: Plan, clients: Collection[Description], layout: ParamLayout) -> Plan:
    """Return the plan with its δ, its clipping norm, and the noise multiplier that spends the budget exactly."""
    if plan.dp == "none":
        return plan
    assert plan.epsilon
    budget = plan.epsilon
    delta = plan.delta or min(DEFAULT_DELTA, 1 / sum(_privacy_units(clients)))
    if not plan.rounds:
        return replace(plan, delta=delta, dp_clip=None, dp_noise=None)
    plan = replace(plan, delta=delta, dp_clip=plan.dp_clip or _default_clip(plan, layout))

    head = head_releases(plan) if layout.head else []
    one_round = round_release(plan, clients)
    if plan.dp_noise:
        if epsilon_of([*head, one_round], delta) > budget:
            raise FedloomError(f"At --dp-noise {plan.dp_noise:g}, one round passes the budget. Raise it, or --epsilon.")
        return plan

    def releases(noise_multiplier: float) -> list[Release]:
        return [*head, _repeated(replace(one_round, noise=noise_multiplier), plan.rounds)]

    return replace(plan, dp_noise=smallest_noise_multiplier(releases, budget, delta))


def _default_clip(plan: Plan, layout: ParamLayout) -> float:
    """Return the L2 norm that one privacy unit's contribution is clipped to by default."""
    if plan.dp == "sample" or plan.algorithm_info.sends_gradient:
        return 1.0
    # What is clipped is a change to the weights, and Adam's first step moves each by the learning rate.
    return float(f"{plan.lr * math.sqrt(layout.trained):.2g}")


def _privacy_units(clients: Collection[Description]) -> list[int]:
    """Return how many protected units each training client has: rows, groups, or 1 under client-level DP."""
    return [client.weight for client in clients if client.examples]


def _repeated(release: Release, rounds: int) -> Release:
    return replace(release, steps=release.steps * rounds)
