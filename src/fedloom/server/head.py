"""The server's part in the closed-form head: the last layer is set by ridge regression, and not by gradient steps.

It takes three sums over the clients: for the regression, for each label's calibration, and for the logits' scale.
"""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from fedloom.algorithms import calibration, head_from_sums
from fedloom.config.plan import Plan
from fedloom.errors import FedloomError
from fedloom.protocol.messages import CountOutputs, SumFeatures, TryScales
from fedloom.protocol.sums import CalibrationSum, RidgeSum
from fedloom.server.accumulators import Sum
from fedloom.server.federation import Federation
from fedloom.tasks.base import Scores


def solve_head(
    federation: Federation, weights: Tensor, plan: Plan, round: int
) -> tuple[Scores | None, dict[str, Scores]]:
    """Write the ridge solution into the last layer of `weights`, calibrated so that its outputs serve as logits.

    Return how it fits, and each client's leave-one-out loss under it. If a secure sum is given up, the head stays as it
    was, and the first result is None.
    """
    assert federation.layout.head
    old_values = [slot.of(weights).clone() for slot in federation.layout.head]  # the weight, and any bias
    old_position = federation.sums.position
    result = _solve(federation, weights, plan, round)
    if result is None:
        head_from_sums.write_head(federation.layout, weights, *old_values)
        federation.sums.position = old_position
        return None, {}
    return result


def _solve(federation: Federation, weights: Tensor, plan: Plan, round: int) -> tuple[Scores, dict[str, Scores]] | None:
    """Do the work of `solve_head`. Return None as soon as a sum is given up."""
    sampling = federation.head_sample(plan)
    sample: dict[str, Any] = {"round": round, "rate": sampling.rate, "label_rates": sampling.label_rates}
    layout = federation.layout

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
    ridge_sum = RidgeSum(round, **sums)
    solution = head_from_sums.write_ridge(layout, plan, weights, ridge_sum)
    federation.sums.append(ridge_sum)

    request = TryScales(**sample, weights=weights, scales=head_from_sums.RAW_SCALES, leverage=solution.leverage)
    loss_weights = feature_sums.records  # by client, the total weight of the rows in its loss
    record: Scores = {"rows": rows, "penalty": solution.penalty, "fit": solution.fit}
    counts = None
    if head_from_sums.is_calibrated(layout, plan):
        standard = head_from_sums.standardising(solution)
        output_sums = Sum(record=lambda reply: float(reply.counts[0].sum()))
        counting = CountOutputs(**sample, weights=weights, leverage=solution.leverage, **vars(standard))
        sums = sum_over_clients(counting, output_sums)
        if sums is None:
            return None
        counts = sums["counts"]
        log_odds = head_from_sums.log_odds(solution, counts, sampling.rate)
        request = replace(request, scales=head_from_sums.CALIBRATED_SCALES, **vars(log_odds))
        loss_weights = output_sums.records
        record["rarest_f1"] = calibration.rarest_f1(counts)

    losses = Sum(record=lambda reply: reply.losses)
    sums = sum_over_clients(request, losses)
    if sums is None:
        return None
    calibration_sum = CalibrationSum(round, counts, sampling.rate, sums["losses"])
    head_from_sums.write_calibrated(layout, weights, solution, calibration_sum)
    federation.sums.append(calibration_sum)

    best = int(sums["losses"].argmin())
    losses_by_client = {}
    if not plan.secure:
        for name, client_losses in losses.records.items():
            count = feature_sums.records.get(name)
            if count and loss_weights.get(name):
                mean_loss = float(client_losses[best]) / loss_weights[name]
                losses_by_client[name] = {"head_count": _whole_rows(count), "head_loss": mean_loss}
    return record | {"scale": request.scales[best]}, losses_by_client


def unsolved_head_error(federation: Federation) -> FedloomError:
    """Return the error for a run that has no head, since the secure sum for its first one was given up."""
    return FedloomError(f"The head could not be solved, since {federation.abandoned}. Remove the cause, and resume.")


def _whole_rows(weighted_rows: float) -> int:
    """Round up a count that duplicates' weights or fixed-point sums have made fractional."""
    return math.ceil(weighted_rows - 1e-6)
