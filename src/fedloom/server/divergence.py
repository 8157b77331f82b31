"""Detect that training has broken the model, and name a client that may have caused it."""

import math
from dataclasses import replace
from statistics import median

from torch import Tensor

from fedloom.reasons import StopReason
from fedloom.server.federation import Diverged, Federation
from fedloom.server.state import RunResult
from fedloom.server.updates import Contributions
from fedloom.tasks.base import Scores

_MAX_LOSS = 20  # times the loss of guessing
_SIGNIFICANT_FIT = 20  # a head's fit times its rows is about a χ² statistic, and a smaller one may have been luck
_COLLAPSED_FIT = 0.1  # times round 0's
_OUTLIER_NORM = 4  # times the median of the other clients'


def check_divergence(
    federation: Federation, weights: Tensor, loss: float | None, head: Scores | None, first_fit: float
) -> None:
    """Raise `Diverged` if the weights, the training loss or the closed-form head show that the model is broken.

    A closed-form head can go stale and recover. So under one the loss says little, and its next solution is the test.
    """
    if not math.isfinite(weights.sum().item()):
        raise Diverged(StopReason.NOT_FINITE, "the weights were no longer finite")
    if loss and not federation.layout.head and loss > _MAX_LOSS * federation.task.chance_loss:
        raise Diverged(StopReason.LOSS_TOO_HIGH, f"the training loss reached {loss:.3g}")
    if head and first_fit * head["rows"] > _SIGNIFICANT_FIT and head["fit"] < _COLLAPSED_FIT * first_fit:
        raise Diverged(StopReason.FEATURES_COLLAPSED, "the model's features no longer told the labels apart")


def diverged_result(error: Diverged, round: int, best_round: int, updates: Contributions) -> RunResult:
    """Return the result of a run that diverged, and name a client whose update stood out.

    The round that diverges is not recorded, so no flag can name that client later.
    """
    result = RunResult("diverged", best_round, error.code, f"in round {round} {error}")
    norms = sorted((record.sketch.norm, name) for name, record in updates.records.items() if record.sketch)
    if len(norms) < 2:
        return result
    largest_norm, name = norms.pop()
    usual_norm = median(norm for norm, _ in norms)
    if not 0 < usual_norm < largest_norm / _OUTLIER_NORM:
        return result
    size = f"{largest_norm / usual_norm:,.0f} times the others' median size"
    return replace(result, reason=f"{result.reason}, after an update from {name!r} of {size}", outlier=name)
