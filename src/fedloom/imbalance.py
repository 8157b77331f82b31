"""When classes count as imbalanced, so that accuracy would hide the rare ones."""

from collections.abc import Iterable

_MAX_RATIO = 9  # of the largest class to the smallest; of two classes, the rarer then has a tenth of the rows


def is_imbalanced(label_counts: Iterable[int]) -> bool:
    """Return whether some class that occurs has far fewer rows than another."""
    counts = [count for count in label_counts if count > 0]
    return bool(counts) and max(counts) >= _MAX_RATIO * min(counts)
