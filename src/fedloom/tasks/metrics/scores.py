"""Metrics and their 95% confidence intervals from summed counts, since no party holds every row's prediction.

The definitions are scikit-learn's. Its functions take one sample at a time, and a bootstrap needs a thousand at once.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Z = 1.959964  # the normal quantile that leaves 2.5% above it
_QUANTILES = (0.025, 0.975)
_RESAMPLES = 1000
_CELLS_PER_CHUNK = 2**19  # of resampled confusion matrices
_MIN_HALF_WIDTH = 1e-6  # a narrower interval comes from rows that do not vary


def confusion_cells(confusion: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the true label, the predicted label and the rows of each filled cell of a sparse confusion matrix."""
    confusion = confusion.coalesce()
    true, predicted = confusion.indices().numpy()
    return true, predicted, confusion.values().numpy()


def margins(confusion: Tensor) -> np.ndarray:
    """Return a (3, labels) array: each label's correctly predicted rows, its true rows, and its predicted rows."""
    true, predicted, rows = confusion_cells(confusion)
    return _sample_margins(true, predicted, rows[None], confusion.shape[0])[:, 0]


def _sample_margins(true: np.ndarray, predicted: np.ndarray, samples: np.ndarray, label_count: int) -> np.ndarray:
    """Return the (3, samples, labels) margins of `samples`, which is (samples, filled cells)."""
    offsets = np.arange(len(samples))[:, None] * label_count

    def sum_by(labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        sums = np.bincount((offsets + labels).ravel(), rows.ravel(), len(samples) * label_count)
        return sums.reshape(-1, label_count)

    correct = sum_by(true, np.where(true == predicted, samples, 0))
    return np.stack([correct, sum_by(true, samples), sum_by(predicted, samples)]).astype(np.int64)


def macro_f1(correct: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the mean F1 of the labels that occur or are predicted, along the last axis."""
    denominators = true + predicted
    f1_scores = 2 * correct / np.maximum(denominators, 1)
    label_count = (denominators > 0).sum(-1)
    return np.asarray(f1_scores.sum(-1) / np.maximum(label_count, 1))


def macro_scores(correct: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Return F1, precision and recall, each the mean over the labels that occur or are predicted."""
    label_count = max(np.count_nonzero(true + predicted), 1)
    precisions = correct / np.maximum(predicted, 1)
    recalls = correct / np.maximum(true, 1)
    return {
        "macro_f1": float(macro_f1(correct, true, predicted)),
        "macro_precision": float(precisions.sum() / label_count),
        "macro_recall": float(recalls.sum() / label_count),
    }


def class_scores(correct: int, true: int, predicted: int) -> dict[str, Any]:
    """Return one label's precision, recall and F1, with intervals for the first two."""
    return {
        "precision": correct / max(predicted, 1),
        "recall": correct / max(true, 1),
        "f1": 2 * correct / (true + predicted),
        "intervals": {"precision": wilson(correct, predicted), "recall": wilson(correct, true)},
    }


def wilson(successes: float, trials: int) -> list[float]:
    """Return the score interval of a proportion (Wilson 1927)."""
    if not trials:
        return [0.0, 1.0]
    centre = successes + _Z**2 / 2
    half_width = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    low = (centre - half_width) / (trials + _Z**2)
    high = (centre + half_width) / (trials + _Z**2)
    # At the extremes these are exact, where rounding would leave them slightly off.
    if not successes:
        low = 0.0
    if successes >= trials:
        high = 1.0
    return [low, high]


def ratio_sums(numerators: np.ndarray, denominators: np.ndarray) -> Tensor:
    """Return the sums that a ratio and its interval need, which add up across clients.

    For each row's numerator a and denominator b, they are the number of rows, Σa, Σb, Σa², Σab and Σb².
    """
    a = numerators.astype(np.float64)
    b = denominators.astype(np.float64)
    return torch.tensor([len(a), a.sum(), b.sum(), a @ a, a @ b, b @ b], dtype=torch.float64)


def ratio_rows(sums: Tensor) -> int:
    """Return how many rows went into `ratio_sums`."""
    return int(sums[0])


def ratio(sums: Tensor) -> float:
    """Return Σa / Σb from `ratio_sums`, or 0 if Σb is."""
    _, sum_a, sum_b, *_ = sums
    if not sum_b:
        return 0.0
    return float(sum_a / sum_b)


def ratio_interval(sums: Tensor, *, is_share: bool = True) -> list[float]:
    """Return the interval of `ratio`, by the delta method. With `is_share` it lies within 0 and 1.

    Rows are the independent units: a row's words or tokens are not.
    """
    rows, _, sum_b, sum_aa, sum_ab, sum_bb = sums.tolist()
    estimate = ratio(sums)
    squared_residuals = max(sum_aa - 2 * estimate * sum_ab + estimate**2 * sum_bb, 0.0)
    variance_of_sum = squared_residuals * rows / max(rows - 1, 1)
    half_width = _Z * math.sqrt(variance_of_sum) / max(sum_b, 1)
    if not is_share:
        return [estimate - half_width, estimate + half_width]
    if half_width < _MIN_HALF_WIDTH:  # as in `_percentile_interval`
        trials = min(rows, sum_b)
        return wilson(estimate * trials, int(trials))
    return [max(estimate - half_width, 0.0), min(estimate + half_width, 1.0)]


def macro_f1_interval(confusion: Tensor) -> list[float]:
    """Return the bootstrap interval of macro F1, from a sparse confusion matrix."""
    true, predicted, rows = confusion_cells(confusion)
    used_labels, renumbered = np.unique(np.concatenate([true, predicted]), return_inverse=True)
    true, predicted = np.split(renumbered, 2)
    total = int(rows.sum())
    random = np.random.default_rng(0)
    chunk_size = max(_CELLS_PER_CHUNK // len(rows), 1)
    resampled = []
    for done in range(0, _RESAMPLES, chunk_size):
        samples = random.multinomial(total, rows / total, min(chunk_size, _RESAMPLES - done))
        resampled.append(macro_f1(*_sample_margins(true, predicted, samples, len(used_labels))))
    return _percentile_interval(np.concatenate(resampled), total)


def ranking(histogram: np.ndarray) -> dict[str, tuple[float, list[float]]]:
    """Return AUROC and AUPRC with their intervals, from one label's (negatives and positives, rising score) counts.

    The result is empty when either kind of row is missing, since neither is defined then.
    """
    filled_bins = histogram[:, histogram.any(0)]
    negatives, positives = filled_bins[:, ::-1]
    if not negatives.any() or not positives.any():
        return {}
    # Between two bins that hold a positive, the order of the negatives changes nothing: merge them.
    has_positive = positives > 0
    merged_starts = np.flatnonzero(np.r_[True, has_positive[1:] | has_positive[:-1]])
    negatives = np.add.reduceat(negatives, merged_starts)
    positives = np.add.reduceat(positives, merged_starts)

    areas = _areas(negatives, positives)
    resampled = _areas(_resample(negatives), _resample(positives))
    minority_rows = int(min(negatives.sum(), positives.sum()))
    return {name: (float(area), _percentile_interval(resampled[name], minority_rows)) for name, area in areas.items()}


def _areas(negatives: np.ndarray, positives: np.ndarray) -> dict[str, np.ndarray]:
    """Return AUROC and AUPRC. The last axis runs from the highest score down, and rows in one bin are ties."""
    false_positives = negatives.cumsum(-1)
    true_positives = positives.cumsum(-1)
    negative_count = false_positives[..., -1]
    positive_count = true_positives[..., -1]
    ordered_pairs = (negatives * (true_positives - positives / 2)).sum(-1)
    summed_precision = (positives * true_positives / np.maximum(true_positives + false_positives, 1)).sum(-1)
    return {"auroc": ordered_pairs / (negative_count * positive_count), "auprc": summed_precision / positive_count}


def _resample(counts: np.ndarray) -> np.ndarray:
    """Return bootstrap samples of a histogram. Drawing rows with replacement is one multinomial draw over its bins."""
    filled_bins = np.flatnonzero(counts)
    total = counts.sum()
    samples = np.zeros((_RESAMPLES, len(counts)), np.int64)
    samples[:, filled_bins] = np.random.default_rng(0).multinomial(total, counts[filled_bins] / total, _RESAMPLES)
    return samples


def _percentile_interval(values: np.ndarray, rows: int) -> list[float]:
    """Return the middle 95% of a metric's bootstrap values.

    Every resample of a sample with no error has none, which is no proof. The metric then counts as a proportion.
    """
    low, high = map(float, np.quantile(values, _QUANTILES))
    if low < high:
        return [low, high]
    return wilson(low * rows, rows)
