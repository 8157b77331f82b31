"""How far clients' label mixes lie from the whole. Each function takes counts of shape (clients, labels)."""

import numpy as np


def excess_distances(counts: np.ndarray) -> np.ndarray:
    """Each client's total variation distance from the whole, less what a fair deal of as many rows gives on average.

    That distance is the share of a client's rows whose label would have to change for it to hold the overall mix.
    """
    if not counts.any():
        return np.zeros(len(counts))
    sizes, mix = counts.sum(1, keepdims=True), counts.sum(0) / counts.sum()
    expected = sizes * mix
    # The mean absolute deviation of a count: its normal approximation, or twice its mean where that is tiny.
    deviation = np.sqrt(2 / np.pi * expected * (1 - mix) * (1 - sizes / sizes.sum()))
    chance = np.minimum(deviation, 2 * expected * (1 - mix))
    return np.asarray((np.abs(counts - expected) - chance).sum(1) / (2 * np.maximum(sizes[:, 0], 1)))


def label_skew(counts: np.ndarray) -> float:
    """The row-weighted mean of the excess distances: 0 for a fair deal, and near 1 when no label is shared."""
    return max(float(np.average(excess_distances(counts), weights=counts.sum(1))), 0.0) if counts.any() else 0.0
