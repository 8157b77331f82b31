"""The server's part in the closed-form head: the last layer is set by ridge regression, and not by gradient steps.

It takes two sums over the clients. The first gives the regression, and the second the scale of its outputs.
"""

import math

from torch import Tensor

from fedloom.algorithms import ridge_head
from fedloom.config.plan import Plan
from fedloom.errors import FedloomError
from fedloom.protocol.messages import SumFeatures, TryScales
from fedloom.server.accumulators import Sum
from fedloom.server.federation import Federation
from fedloom.tasks.base import Scores

_LOGIT_SCALES = [2 ** (step / 3) for step in range(19)]  # 1 to 64


def solve_head(
    federation: Federation, weights: Tensor, plan: Plan, round: int
) -> tuple[Scores | None, dict[str, Scores]]:
    """Write the ridge solution into the last layer of `weights`, scaled so that its outputs serve as logits.

    Return how it fits, and each client's leave-one-out loss under it. If a secure sum is given up, the head stays as it
    was, and the first result is None.
    """
    assert federation.layout.head
    names, rate = federation.head_sample(plan)
    # The last feature is 1, so the last entry of XᵀX counts the rows.
    feature_sums = Sum(record=lambda reply: float(reply.xx[-1]))
    if not federation.sum_replies(plan, dict.fromkeys(names, SumFeatures(round, rate, weights)), feature_sums):
        return None, {}
    sums = feature_sums.finish()
    rows = _whole_rows(float(sums["xx"][-1]))
    if not rows:
        raise FedloomError(f"No row fell into the sample of --head-rows {plan.head_rows}. Raise it.")

    solution = ridge_head.solve(**sums, has_bias=federation.layout.bias is not None)
    parameters = [parameter.of(weights) for parameter in federation.layout.head]  # the weight, and any bias
    old_values = [parameter.clone() for parameter in parameters]
    for parameter, values in zip(parameters, (solution.weight, solution.bias), strict=False):
        parameter.copy_(values)

    losses = Sum(record=lambda reply: reply.losses)
    request = TryScales(round, rate, weights, _LOGIT_SCALES, solution.leverage)
    if not federation.sum_replies(plan, dict.fromkeys(names, request), losses):
        for parameter, values in zip(parameters, old_values, strict=True):
            parameter.copy_(values)
        return None, {}
    best = int(losses.finish()["losses"].argmin())
    scale = _LOGIT_SCALES[best]
    for parameter in parameters:
        parameter.mul_(scale)

    losses_by_client = {}
    if not plan.secure:
        for name, client_losses in losses.records.items():
            count = feature_sums.records.get(name)
            if count:
                mean_loss = float(client_losses[best]) / count
                losses_by_client[name] = {"head_count": _whole_rows(count), "head_loss": mean_loss}
    return {"rows": rows, "penalty": solution.penalty, "scale": scale, "fit": solution.fit}, losses_by_client


def unsolved_head_error(federation: Federation) -> FedloomError:
    """Return the error for a run that has no head, since the secure sum for its first one was given up."""
    return FedloomError(f"The head could not be solved, since {federation.abandoned}. Remove the cause, and resume.")


def _whole_rows(weighted_rows: float) -> int:
    """Round up a count that duplicates' weights or fixed-point sums have made fractional."""
    return math.ceil(weighted_rows - 1e-6)
