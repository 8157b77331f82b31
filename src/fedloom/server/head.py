"""The server's part in the closed-form head: the last layer is set by ridge regression, and not by gradient steps.

It takes three sums over the clients: for the regression, for each label's calibration, and for the logits' scale.
"""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from fedloom.algorithms import calibration, ridge_head
from fedloom.config.plan import Plan
from fedloom.errors import FedloomError
from fedloom.protocol.messages import CountOutputs, SumFeatures, TryScales
from fedloom.server.accumulators import Sum
from fedloom.server.federation import Federation
from fedloom.tasks.base import Scores

_RAW_SCALES = [2 ** (step / 3) for step in range(19)]  # 1 to 64
# Calibrated outputs are each label's log-odds against the rest. In a softmax they count up to twice.
_CALIBRATED_SCALES = [2 ** (-step / 6) for step in range(13)]  # 1 to 1/4
# Cross-validation counts the shrinking of the outputs as an error, but calibration undoes that. A larger penalty then
# gives a lower validation loss, and smaller weights, which magnify the rounds' steps less.
_PENALTY_FACTOR = 4.0


def solve_head(
    federation: Federation, weights: Tensor, plan: Plan, round: int
) -> tuple[Scores | None, dict[str, Scores]]:
    """Write the ridge solution into the last layer of `weights`, calibrated so that its outputs serve as logits.

    Return how it fits, and each client's leave-one-out loss under it. If a secure sum is given up, the head stays as it
    was, and the first result is None.
    """
    assert federation.layout.head
    parameters = [parameter.of(weights) for parameter in federation.layout.head]  # the weight, and any bias
    old_values = [parameter.clone() for parameter in parameters]
    result = _solve(federation, weights, parameters, plan, round)
    if result is None:
        _write(parameters, *old_values)
        return None, {}
    return result


def _solve(
    federation: Federation, weights: Tensor, parameters: list[Tensor], plan: Plan, round: int
) -> tuple[Scores, dict[str, Scores]] | None:
    """Do the work of `solve_head`. Return None as soon as a sum is given up."""
    sampling = federation.head_sample(plan)
    sample: dict[str, Any] = {"round": round, "rate": sampling.rate, "label_rates": sampling.label_rates}
    has_bias = federation.layout.bias is not None

    def sum_over_clients(request: SumFeatures | CountOutputs | TryScales, sums: Sum) -> dict[str, Tensor] | None:
        if not federation.sum_replies(plan, dict.fromkeys(sampling.clients, request), sums):
            return None
        return sums.finish()

    # The last feature is 1, so the last entry of XᵀX counts the rows.
    feature_sums = Sum(record=lambda reply: float(reply.xx[-1]))
    sums = sum_over_clients(SumFeatures(**sample, weights=weights), feature_sums)
    if sums is None:
        return None
    rows = _whole_rows(float(sums["xx"][-1]))
    if not rows:
        raise FedloomError(f"No row fell into the sample of --head-rows {plan.head_rows}. Raise it.")
    is_calibrated = plan.release.sees_rare_labels and has_bias
    penalty_factor = _PENALTY_FACTOR if is_calibrated else 1.0
    solution = ridge_head.solve(**sums, has_bias=has_bias, penalty_factor=penalty_factor)
    _write(parameters, solution.weight, solution.bias)

    request = TryScales(**sample, weights=weights, scales=_RAW_SCALES, leverage=solution.leverage)
    loss_weights = feature_sums.records  # by client, the total weight of the rows in its loss
    record: Scores = {"rows": rows, "penalty": solution.penalty, "fit": solution.fit}
    if is_calibrated:
        standard = calibration.standardising(solution.output_means, solution.output_deviations)
        output_sums = Sum(record=lambda reply: float(reply.counts[0].sum()))
        counting = CountOutputs(**sample, weights=weights, leverage=solution.leverage, **vars(standard))
        sums = sum_over_clients(counting, output_sums)
        if sums is None:
            return None
        log_odds = standard.then(calibration.fit(sums["counts"] / sampling.rate))
        request = replace(request, scales=_CALIBRATED_SCALES, **vars(log_odds))
        loss_weights = output_sums.records
        record["rarest_f1"] = calibration.rarest_f1(sums["counts"])

    losses = Sum(record=lambda reply: reply.losses)
    sums = sum_over_clients(request, losses)
    if sums is None:
        return None
    best = int(sums["losses"].argmin())
    scale = request.scales[best]
    if is_calibrated:
        weight = solution.weight * log_odds.slopes[:, None]
        _write(parameters, weight, solution.bias * log_odds.slopes + log_odds.intercepts)
    for parameter in parameters:
        parameter.mul_(scale)

    losses_by_client = {}
    if not plan.secure:
        for name, client_losses in losses.records.items():
            count = feature_sums.records.get(name)
            if count and loss_weights.get(name):
                mean_loss = float(client_losses[best]) / loss_weights[name]
                losses_by_client[name] = {"head_count": _whole_rows(count), "head_loss": mean_loss}
    return record | {"scale": scale}, losses_by_client


def _write(parameters: list[Tensor], *values: Tensor) -> None:
    """Set the last layer's weight, and its bias if it has one."""
    for parameter, new_values in zip(parameters, values, strict=False):
        parameter.copy_(new_values)


def unsolved_head_error(federation: Federation) -> FedloomError:
    """Return the error for a run that has no head, since the secure sum for its first one was given up."""
    return FedloomError(f"The head could not be solved, since {federation.abandoned}. Remove the cause, and resume.")


def _whole_rows(weighted_rows: float) -> int:
    """Round up a count that duplicates' weights or fixed-point sums have made fractional."""
    return math.ceil(weighted_rows - 1e-6)
