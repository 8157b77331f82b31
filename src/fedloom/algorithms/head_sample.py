"""Choose how many rows of each label the closed-form head is solved from."""

import numpy as np

_RARE_SHARE = 0.25  # of the sample, at most, is kept for the labels that a uniform sample would have too few rows of


def label_rates(label_counts: np.ndarray, rows: int, sample_size: int) -> tuple[float, list[float]]:
    """Return the share of all rows that is sampled, and the share for each label, which is higher if that is rare.

    A row is sampled at the highest of its labels' rates.
    """
    uniform_rate = sample_size / rows
    if uniform_rate >= 1:
        return 1.0, [1.0] * len(label_counts)
    wanted = np.minimum(label_counts, _RARE_SHARE * sample_size / len(label_counts))
    extra_rows = float(np.maximum(wanted - uniform_rate * label_counts, 0).sum())
    rate = (sample_size - extra_rows) / rows
    rates: list[float] = np.maximum(wanted / np.maximum(label_counts, 1), rate).tolist()
    return rate, rates
