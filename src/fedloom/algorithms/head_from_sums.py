"""Set the closed-form head from its sums. The server does so, and in low-rank rounds each site does too."""

from torch import Tensor

from fedloom.algorithms import calibration, ridge_head
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.protocol.sums import CalibrationSum, RidgeSum

RAW_SCALES = [2 ** (step / 3) for step in range(19)]  # 1 to 64
# Calibrated outputs are each label's log-odds against the rest. In a softmax they count up to twice.
CALIBRATED_SCALES = [2 ** (-step / 6) for step in range(13)]  # 1 to 1/4
# Cross-validation counts the shrinking of the outputs as an error, but calibration undoes that. A larger penalty then
# gives a lower validation loss, and smaller weights, which magnify the rounds' steps less.
_PENALTY_FACTOR = 4.0


def is_calibrated(layout: ParamLayout, plan: Plan) -> bool:
    """Return whether each label's output gets a slope and an intercept of its own."""
    return plan.release.sees_rare_labels and layout.bias is not None


def write_ridge(layout: ParamLayout, plan: Plan, weights: Tensor, sums: RidgeSum) -> ridge_head.Solution:
    """Write the ridge solution into the last layer of `weights`, and return it."""
    penalty_factor = _PENALTY_FACTOR if is_calibrated(layout, plan) else 1.0
    has_bias = layout.bias is not None
    solution = ridge_head.solve(sums.xx, sums.xy, sums.yy, has_bias, penalty_factor)
    write_head(layout, weights, solution.weight, solution.bias)
    return solution


def standardising(solution: ridge_head.Solution) -> calibration.Affine:
    """Return the map that gives each of the solution's outputs a mean of 0 and a variance of 1."""
    return calibration.standardising(solution.output_means, solution.output_deviations)


def log_odds(solution: ridge_head.Solution, counts: Tensor, rate: float) -> calibration.Affine:
    """Return the map from the solution's outputs to log-odds, given their histograms over a sample of this rate."""
    return standardising(solution).then(calibration.fit(counts / rate))


def write_calibrated(layout: ParamLayout, weights: Tensor, solution: ridge_head.Solution, sums: CalibrationSum) -> None:
    """Turn the ridge solution that `weights` hold into a head whose outputs serve as logits."""
    scales = RAW_SCALES
    if sums.counts is not None:
        scales = CALIBRATED_SCALES
        affine = log_odds(solution, sums.counts, sums.rate)
        weight = solution.weight * affine.slopes[:, None]
        bias = solution.bias * affine.slopes + affine.intercepts
        write_head(layout, weights, weight, bias)
    best_scale = scales[int(sums.losses.argmin())]
    for slot in layout.head or ():
        slot.of(weights).mul_(best_scale)


def write_head(layout: ParamLayout, weights: Tensor, *values: Tensor) -> None:
    """Set the last layer's weight, and its bias if it has one."""
    assert layout.head
    for slot, new_values in zip(layout.head, values, strict=False):
        slot.of(weights).copy_(new_values)
