"""Scores and 95% intervals from summed counts, since no party holds every row's prediction.

The definitions are scikit-learn's. Its functions take one sample at a time, and a bootstrap needs a thousand at once.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Z = 1.959964  # the normal quantile that leaves 2.5% above it
_RESAMPLES = 1000
_CELLS_AT_ONCE = 2**19  # of resampled confusion matrices


def confusion_cells(confusion: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the true label, the predicted label and the rows of each filled cell of a sparse confusion matrix."""
    confusion = confusion.coalesce()
    true, predicted = confusion.indices().numpy()
    return true, predicted, confusion.values().numpy()


def margins(confusion: Tensor) -> np.ndarray:
    """Return three counts for each label: the rows rightly given it, the rows that have it, and all rows given it."""
    true, predicted, rows = confusion_cells(confusion)
    return _margins(true, predicted, rows[None], confusion.shape[0])[:, 0]


def _margins(true: np.ndarray, predicted: np.ndarray, samples: np.ndarray, labels: int) -> np.ndarray:
    """`samples` is (samples, filled cells), and the result is (3, samples, labels)."""
    offsets = np.arange(len(samples))[:, None] * labels

    def by_label(label: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.bincount((offsets + label).ravel(), rows.ravel(), len(samples) * labels).reshape(-1, labels)

    right = by_label(true, samples * (true == predicted))
    return np.stack([right, by_label(true, samples), by_label(predicted, samples)]).astype(np.int64)


def macro_f1(right: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The mean F1 of the labels that occur or are predicted, along the last axis."""
    seen = true + predicted
    return np.asarray((2 * right / np.maximum(seen, 1)).sum(-1) / np.maximum((seen > 0).sum(-1), 1))


def macro_scores(right: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """F1, precision and recall, each the mean over the same labels."""
    seen = max(np.count_nonzero(true + predicted), 1)
    return {
        "macro_f1": float(macro_f1(right, true, predicted)),
        "macro_precision": float((right / np.maximum(predicted, 1)).sum() / seen),
        "macro_recall": float((right / np.maximum(true, 1)).sum() / seen),
    }


def wilson(hits: float, rows: int) -> list[float]:
    """The score interval of a proportion (Wilson 1927)."""
    if not rows:
        return [0.0, 1.0]
    centre, reach = hits + _Z**2 / 2, _Z * math.sqrt(hits * (rows - hits) / rows + _Z**2 / 4)
    low, high = (centre - reach) / (rows + _Z**2), (centre + reach) / (rows + _Z**2)
    return [low if hits else 0.0, high if hits < rows else 1.0]


def ratio_sums(above: np.ndarray, below: np.ndarray) -> Tensor:
    """All that `ratio` needs of each row's numerator and denominator. They add up across clients."""
    a, b = above.astype(np.float64), below.astype(np.float64)
    return torch.tensor([len(a), a.sum(), b.sum(), a @ a, a @ b, b @ b], dtype=torch.float64)


def ratio(sums: Tensor) -> float:
    return float(sums[1] / sums[2]) if sums[2] else 0.0


def ratio_interval(sums: Tensor, *, is_share: bool = True) -> list[float]:
    """By the delta method, with rows as the independent units: a row's words or tokens are not."""
    (rows, _, below, aa, ab, bb), found = sums.tolist(), ratio(sums)
    runtime_factory = max(aa - 2 * found * ab + found**2 * bb, 0.0) * rows / max(rows - 1, 1)
    reach = _Z * math.sqrt(runtime_factory) / max(below, 1)
    if not is_share:
        return [found - reach, found + reach]
    if reach < 1e-6:  # as in `_middle`
        return wilson(found * min(rows, below), int(min(rows, below)))
    return [max(found - reach, 0.0), min(found + reach, 1.0)]


def class_scores(hits: int, true: int, predicted: int) -> dict[str, Any]:
    shares = {"precision": hits / max(predicted, 1), "recall": hits / max(true, 1), "f1": 2 * hits / (true + predicted)}
    return shares | {"intervals": {"precision": wilson(hits, predicted), "recall": wilson(hits, true)}}


def macro_f1_interval(confusion: Tensor) -> list[float]:
    """Return the bootstrap interval of macro F1, from a sparse confusion matrix."""
    true, predicted, rows = confusion_cells(confusion)
    seen, renumbered = np.unique(np.concatenate([true, predicted]), return_inverse=True)
    true, predicted = np.split(renumbered, 2)
    total = int(rows.sum())
    random = np.random.default_rng(0)
    at_once = max(_CELLS_AT_ONCE // len(rows), 1)
    resampled = []
    for done in range(0, _RESAMPLES, at_once):
        samples = random.multinomial(total, rows / total, min(at_once, _RESAMPLES - done))
        resampled.append(macro_f1(*_margins(true, predicted, samples, len(seen))))
    return _middle(np.concatenate(resampled), total)


def ranking(histogram: np.ndarray) -> dict[str, tuple[float, list[float]]]:
    """AUROC and AUPRC with their intervals, from one label's (negatives and positives, rising score) counts.

    Empty when either kind of row is missing, since neither is defined then.
    """
    negatives, positives = histogram[:, histogram.any(0)][:, ::-1]
    if not negatives.any() or not positives.any():
        return {}
    # Between two bins that hold a positive, the order of the negatives changes nothing: merge them.
    has = positives > 0
    starts = np.flatnonzero(np.r_[True, has[1:] | has[:-1]])
    negatives, positives = np.add.reduceat(negatives, starts), np.add.reduceat(positives, starts)
    found, resampled = _areas(negatives, positives), _areas(_resample(negatives), _resample(positives))
    fewer = int(min(negatives.sum(), positives.sum()))
    return {name: (float(found[name]), _middle(resampled[name], fewer)) for name in found}


def _areas(negatives: np.ndarray, positives: np.ndarray) -> dict[str, np.ndarray]:
    """The last axis runs from the highest score down. Rows in one bin are ties."""
    false, true = negatives.cumsum(-1), positives.cumsum(-1)
    return {
        "auroc": (negatives * (true - positives / 2)).sum(-1) / (false[..., -1] * true[..., -1]),
        "auprc": (positives * true / np.maximum(true + false, 1)).sum(-1) / true[..., -1],
    }


def _resample(counts: np.ndarray) -> np.ndarray:
    """Drawing rows with replacement is one multinomial draw over the cells that count them."""
    filled = np.flatnonzero(counts)
    drawn = np.zeros((_RESAMPLES, len(counts)), np.int64)
    drawn[:, filled] = np.random.default_rng(0).multinomial(counts.sum(), counts[filled] / counts.sum(), _RESAMPLES)
    return drawn


def _middle(values: np.ndarray, rows: int) -> list[float]:
    """Every resample of a faultless sample is faultless, which is no proof: the score then counts as a proportion."""
    low, high = map(float, np.quantile(values, [0.025, 0.975]))
    return [low, high] if low < high else wilson(low * rows, rows)
