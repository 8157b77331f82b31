"""Turn each output of the ridge head into log-odds, by logistic regression on that output alone (Platt 1999).

Ridge regression shrinks a rare label's output most, so that it would never be the largest. A slope and an intercept
for each label undo that. They are fitted to histograms of leave-one-out outputs, which add up across clients.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedloom.protocol.messages import OUTPUT_BINS

# The bins are even in the asinh of a standardised output. The rows of a rare label lie far above the mean.
_LOWEST_ASINH = -2.5
_BIN_WIDTH = 0.125
_MAX_NEWTON_STEPS = 50
_CONVERGED = 1e-10  # the largest change in any log-odds
_MAX_LOGIT_STEP = 4.0  # Newton's method overshoots where the probabilities are near 0 or 1


@dataclass(frozen=True)
class Affine:
    """A slope and an intercept for each of the head's outputs."""

    slopes: Tensor
    intercepts: Tensor

    def then(self, other: "Affine") -> "Affine":
        """Return the map that applies this one, and then `other`."""
        return Affine(self.slopes * other.slopes, self.intercepts * other.slopes + other.intercepts)


def standardising(means: Tensor, deviations: Tensor) -> Affine:
    """Return the map that gives each output a mean of 0 and a variance of 1. One that does not vary becomes 0."""
    slopes = torch.where(deviations > 1e-6, 1 / deviations, 0)
    return Affine(slopes, -means * slopes)


def histograms(outputs: Tensor, has_label: Tensor, weights: Tensor) -> Tensor:
    """Sum the rows' weights in each (label, whether the row has it, bin). `outputs` are standardised."""
    label_count = outputs.shape[1]
    bins = ((outputs.nan_to_num(0).asinh() - _LOWEST_ASINH) / _BIN_WIDTH).clamp(0, OUTPUT_BINS - 1).long()
    cells = (torch.arange(label_count) * 2 + has_label) * OUTPUT_BINS + bins
    cell_weights = weights[:, None].expand_as(cells)
    counts = torch.bincount(cells.flatten(), cell_weights.flatten(), minlength=label_count * 2 * OUTPUT_BINS)
    return counts.view(label_count, 2, OUTPUT_BINS)


def fit(counts: Tensor) -> Affine:
    """Return the map from standardised outputs to each label's log-odds, given the sum of `histograms`."""
    centres = torch.sinh(_LOWEST_ASINH + _BIN_WIDTH * (torch.arange(OUTPUT_BINS, dtype=torch.float64) + 0.5))
    negatives, positives = counts.clamp(min=0).unbind(1)  # each is (labels, bins)
    negative_count = negatives.sum(1, keepdim=True)
    positive_count = positives.sum(1, keepdim=True)
    # Platt's targets are a little short of 0 and 1, which keeps the slope finite where the rows are separable.
    targets = positives * (positive_count + 1) / (positive_count + 2) + negatives / (negative_count + 2)
    totals = negatives + positives
    prior_log_odds = (targets.sum(1) / totals.sum(1)).logit()

    inputs = torch.stack([centres, torch.ones_like(centres)], dim=1)  # (bins, 2)
    parameters = torch.stack([torch.zeros_like(prior_log_odds), prior_log_odds], dim=1)  # (labels, 2)
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = (parameters @ inputs.T).sigmoid()
        gradient = (totals * probabilities - targets) @ inputs
        curvature = totals * probabilities * (1 - probabilities)
        hessian = torch.einsum("lb,bi,bj->lij", curvature, inputs, inputs) + 1e-6 * torch.eye(2)
        step = torch.linalg.solve(hessian, gradient)
        largest_change = ((step @ inputs.T).abs() * (totals > 0)).amax(1, keepdim=True)
        parameters -= step * (_MAX_LOGIT_STEP / largest_change).clamp(max=1)
        if largest_change.max() < _CONVERGED:
            break

    # A falling slope only shows that the features say nothing of a label, so its output is then its prior.
    slopes, intercepts = parameters.unbind(1)
    is_rising = slopes > 0
    return Affine(slopes.where(is_rising, 0), intercepts.where(is_rising, prior_log_odds))


def rarest_f1(counts: Tensor) -> float:
    """Return the F1 of the rarest label at its best threshold, given the sum of `histograms`."""
    rarest = counts[counts[:, 1].sum(1).argmin()]
    false_positives, true_positives = rarest.flip(1).cumsum(1)
    f1 = 2 * true_positives / (true_positives + false_positives + true_positives[-1])
    return float(f1.nan_to_num(0).max())
