"""The solved head: ridge regression from summed statistics (Fed3R, arXiv 2406.01116).

The penalty comes from generalised cross-validation (Golub, Heath and Wahba 1979), which needs nothing but the sums.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_PENALTIES = torch.logspace(-5, 3, 33, dtype=torch.float64)  # times the features' mean variance
_MOST_LEVERAGE = 0.75  # nearer to interpolation the estimate is a ratio of two tiny numbers, and repeats fool it


@dataclass(frozen=True)
class Solution:
    weight: Tensor  # (outputs, features)
    bias: Tensor
    penalty: float
    leverage: float  # degrees of freedom for each row
    fit: float  # the cross-validated share of the targets' variance that the features explain


def solve(xx: Tensor, xy: Tensor, yy: Tensor) -> Solution:
    """The arguments are those of `FeatureSums`, over at least one row. The bias is not penalised."""
    upper = torch.ones(len(xy), len(xy), dtype=torch.bool).triu()
    gram = xx.new_zeros(upper.shape).masked_scatter_(upper, xx)
    gram = gram + gram.triu(1).T
    rows = gram[-1, -1]
    x_mean, y_mean = gram[-1, :-1] / rows, xy[-1] / rows
    spread, axes = torch.linalg.eigh(gram[:-1, :-1] - rows * x_mean.outer(x_mean))
    spread = spread.clamp(min=0)
    along = axes.T @ (xy[:-1] - rows * x_mean.outer(y_mean))  # (features, outputs)

    # Features that do not vary leave only rounding in `spread`, which must not be fitted.
    penalties = _PENALTIES[:, None] * (spread.mean() + 1e-9 * gram.diagonal().mean())
    explained = (along.square().sum(1) * (spread + 2 * penalties) / (spread + penalties) ** 2).sum(1)
    variance = yy - rows * y_mean.square().sum()
    leverage = (1 + (spread / (spread + penalties)).sum(1)) / rows
    risk = ((variance - explained) / (1 - leverage) ** 2).where(leverage <= _MOST_LEVERAGE, torch.inf)
    best = int(risk.argmin()) if risk.isfinite().any() else -1

    weight = axes @ (along / (spread + penalties[best])[:, None])
    return Solution(
        weight=weight.T,
        bias=y_mean - x_mean @ weight,
        penalty=float(penalties[best]),
        leverage=min(float(leverage[best]), _MOST_LEVERAGE),
        fit=max(float(1 - risk[best] / variance), 0.0) if variance > 1e-9 else 0.0,
    )
