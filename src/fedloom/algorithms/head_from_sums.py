"""Set the head from its sums. The server does so, and each site that follows the log of sums does too."""

from typing import Any

from torch import Tensor

from fedloom.algorithms import calibration, ridge_head
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.dp import lda_head
from fedloom.protocol.sums import DirectionSum, OutputSum, RidgeSum, ScaleSum

_RAW_SCALES = [2 ** (step / 3) for step in range(19)]  # 1 to 64
# Calibrated outputs are each label's log-odds against the rest. In a softmax they count up to twice.
_CALIBRATED_SCALES = [2 ** (-step / 6) for step in range(13)]  # 1 to 1/4
# Cross-validation counts the shrinking of the outputs as an error, but calibration undoes that. A larger penalty then
# gives a lower validation loss, and smaller weights, which magnify the rounds' steps less.
_PENALTY_FACTOR = 4.0

HeadSum = RidgeSum | OutputSum | ScaleSum | DirectionSum


def is_calibrated(layout: ParamLayout, plan: Plan) -> bool:
    """Return whether each label's output gets a slope and an intercept of its own."""
    return plan.release.sees_rare_labels and layout.bias is not None


def scales_of(layout: ParamLayout, plan: Plan) -> list[float]:
    """Return the scales of the logits that are tried."""
    return _CALIBRATED_SCALES if is_calibrated(layout, plan) else _RAW_SCALES


def can_solve_head_again(layout: ParamLayout, plan: Plan) -> bool:
    """Return whether the head may be solved after round 0. Under differential privacy, each solution would spend ε."""
    return layout.head is not None and plan.dp == "none"


def must_set_head_in(layout: ParamLayout, plan: Plan, round: int) -> bool:
    """Return whether the head is set from sums at the end of this round, whatever validation has shown."""
    if plan.skips_head_solves and round not in (0, plan.rounds):
        return False
    return may_set_head_in(layout, plan, round)


def may_set_head_in(layout: ParamLayout, plan: Plan, round: int) -> bool:
    """Return whether the plan allows the head to be set from sums at the end of this round."""
    if plan.head_init == "means":
        return round == 0
    if can_solve_head_again(layout, plan):
        return plan.is_eval_round(round)
    return layout.head is not None and round == 0


class HeadSolver:
    """Writes the last layer of `weights` as the sums for it come in, and holds what lies between them."""

    def __init__(self, layout: ParamLayout, plan: Plan, weights: Tensor) -> None:
        self.solution: ridge_head.Solution | None = None
        self.centre: Tensor | None = None  # of the features, under differential privacy
        self._layout = layout
        self._plan = plan
        self._weights = weights
        self._log_odds: calibration.Affine | None = None

    def apply(self, entry: HeadSum) -> None:
        """Take in the next sum."""
        match entry:
            case RidgeSum():
                self._write_ridge(entry)
            case OutputSum():
                self._log_odds = self._standardising().then(calibration.fit(entry.counts / entry.rate))
            case ScaleSum():
                self._write_logits(entry)
            case DirectionSum(is_for_centre=True):
                self.centre = lda_head.centre_of(entry.values)
            case DirectionSum():
                self._write_discriminant(entry)

    def for_counting(self) -> dict[str, Any]:
        """Return the `model_fields` of `CountOutputs`."""
        assert self.solution
        return {"weights": self._weights, "leverage": self.solution.leverage, **vars(self._standardising())}

    def for_scaling(self) -> dict[str, Any]:
        """Return the `model_fields` of `TryScales`."""
        assert self.solution
        fields = {"weights": self._weights, "leverage": self.solution.leverage, "slopes": None, "intercepts": None}
        if self._log_odds:
            fields |= vars(self._log_odds)
        return fields

    def _standardising(self) -> calibration.Affine:
        """Return the map that gives each of the solution's outputs a mean of 0 and a variance of 1."""
        assert self.solution
        return calibration.standardising(self.solution.output_means, self.solution.output_deviations)

    def _write_ridge(self, sums: RidgeSum) -> None:
        penalty_factor = _PENALTY_FACTOR if is_calibrated(self._layout, self._plan) else 1.0
        has_bias = self._layout.bias is not None
        self.solution = ridge_head.solve(sums.xx, sums.xy, sums.yy, has_bias, penalty_factor)
        self._log_odds = None
        write_head(self._layout, self._weights, self.solution.weight, self.solution.bias)

    def _write_logits(self, sums: ScaleSum) -> None:
        """Turn the ridge solution into a head whose outputs serve as logits."""
        assert self.solution
        if self._log_odds:
            weight = self.solution.weight * self._log_odds.slopes[:, None]
            bias = self.solution.bias * self._log_odds.slopes + self._log_odds.intercepts
            write_head(self._layout, self._weights, weight, bias)
        best_scale = scales_of(self._layout, self._plan)[int(sums.losses.argmin())]
        for slot in self._layout.last_layer:
            slot.of(self._weights).mul_(best_scale)

    def _write_discriminant(self, sums: DirectionSum) -> None:
        assert self.centre is not None
        weight, bias = lda_head.discriminant(sums.values, self.centre, sums.noise_std)
        if self._layout.bias is None:
            weight = lda_head.without_bias(weight, bias, self.centre)
        write_head(self._layout, self._weights, weight, bias)


def write_head(layout: ParamLayout, weights: Tensor, *values: Tensor) -> None:
    """Set the last layer's weight, and its bias if it has one."""
    for slot, new_values in zip(layout.last_layer, values, strict=False):
        slot.of(weights).copy_(new_values)
