"""Histograms of each label's log-odds, from which the server gets AUROC, AUPRC and thresholds."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedloom.tasks.base import Scores
from fedloom.tasks.metrics import scores
from fedloom.tasks.metrics.sparse import count_cells

# Scores are counted in bins of asinh(log-odds), which are fine near even odds and still part very sure answers.
BINS, _REACH = 2048, 4.5
_FEWEST = 10  # a label with fewer rows takes the threshold of all labels together


def histograms(odds: Tensor, truth: Tensor) -> Tensor:
    """Count the rows in each (label, whether it is the row's own, bin), as one flat sparse tensor.

    Both arguments are (rows, labels).
    """
    labels = odds.shape[1]
    bins = ((odds.nan_to_num(0).asinh() / _REACH + 1) * (BINS / 2)).clamp(0, BINS - 1).long()
    cells = (torch.arange(labels) * 2 + truth) * BINS + bins
    return count_cells(cells, (labels * 2 * BINS,))


def each_label(counted: Tensor) -> Iterator[np.ndarray]:
    """Yield each label's part of `histograms`, as a dense (negatives and positives, bin) array."""
    counted = counted.coalesce()
    cells = counted.indices()[0].numpy()
    rows = counted.values().numpy()
    for first in range(0, counted.shape[0], 2 * BINS):
        start, stop = np.searchsorted(cells, [first, first + 2 * BINS])
        histogram = np.zeros(2 * BINS, np.int64)
        histogram[cells[start:stop] - first] = rows[start:stop]
        yield histogram.reshape(2, BINS)


def by_label(labels: Sequence[str], margins: np.ndarray, counted: Tensor) -> Scores:
    """A report's `classes`, the mean areas and their `intervals`. `margins` are as `scores.margins` gives them."""
    classes: dict[str, Scores] = {}
    for label, (hits, rows, claims), histogram in zip(labels, margins.T.tolist(), each_label(counted), strict=True):
        if not rows + claims:
            continue
        curves = scores.ranking(histogram)
        found = classes[label] = {"rows": rows, **scores.class_scores(hits, rows, claims)}
        found |= {name: curves[name][0] if curves else None for name in ("auroc", "auprc")}
        found["intervals"] |= {name: bounds for name, (_, bounds) in curves.items()}
    ranked = [each for each in classes.values() if each["auroc"] is not None]
    report: Scores = {"auroc": None, "auprc": None, "intervals": {}, "classes": classes}
    for name in ("auroc", "auprc") if ranked else ():
        report[name] = float(np.mean([each[name] for each in ranked]))
        report["intervals"][name] = np.mean([each["intervals"][name] for each in ranked], axis=0).tolist()
    return report


def threshold(counted: np.ndarray, goal: str) -> float:
    """The log-odds above which to say yes, from one label's histogram. `goal` is as --threshold takes it."""
    false, true = counted[:, ::-1].cumsum(1)[:, ::-1]  # if the cut lies at each bin's lower edge
    if not true[0]:
        return 0.0
    if goal == "f1":
        merit = 2 * true / (true + false + true[0])
    else:  # the fewest false alarms, and then the most hits
        merit = np.where(
            true >= float(goal.removeprefix("recall:")) * true[0] - 1e-9, true - false * (true[0] + 1), -np.inf
        )
    best = int(merit.argmax())
    # Of the cuts that part these rows alike, take the middle one; or, where no row lies below, one just under them.
    alike = np.flatnonzero((true == true[best]) & (false == false[best]))
    edge = alike[-1] - 0.5 if alike[0] == 0 else (alike[0] + alike[-1]) / 2
    return float(np.sinh((edge / (BINS / 2) - 1) * _REACH))


def thresholds(counted: Tensor, goal: str) -> list[float]:
    """Return each label's threshold, from `histograms`."""
    together = sum(each_label(counted), np.zeros((2, BINS), np.int64))
    shared = threshold(together, goal)
    return [threshold(own, goal) if own[1].sum() >= _FEWEST else shared for own in each_label(counted)]
