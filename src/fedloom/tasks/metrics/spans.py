"""Spans from tags, and their counts. A span is right when its start, end and type all are (CoNLL 2003)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedloom.models.tokens import Indices


@dataclass(frozen=True)
class Scheme:
    """Tags by number: O and then each type's B and I, or a plain tag for each type, of which every word is a span."""

    types: tuple[str, ...]
    has_spans: bool

    @cached_property
    def tags(self) -> tuple[str, ...]:
        return ("O", *(f"{part}-{name}" for name in self.types for part in "BI")) if self.has_spans else self.types

    def kinds(self, tags: Indices) -> Indices:
        """Each tag's place in `types`, or -1 for O."""
        return (tags - 1) // 2 if self.has_spans else tags

    def inner(self, tag: int) -> int:
        """The tag for the rest of a word."""
        return tag + tag % 2 if self.has_spans else tag

    def spans(self, tags: Indices, rows: Indices) -> np.ndarray:
        """(first word, last word, type) for each span. A stray I opens one, as in conlleval."""
        kinds = self.kinds(tags)
        goes_on = np.zeros(len(tags) + 1, bool)
        if self.has_spans:
            goes_on[1:-1] = (tags[1:] % 2 == 0) & (kinds[1:] == kinds[:-1]) & (rows[1:] == rows[:-1])
        firsts, lasts = (np.flatnonzero((kinds >= 0) & ~edge) for edge in (goes_on[:-1], goes_on[1:]))
        return np.stack([firsts, lasts, kinds[firsts]], 1)


def matching(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The spans that are in both."""
    _, ours, theirs = np.intersect1d(true[:, 0], predicted[:, 0], assume_unique=True, return_indices=True)
    return np.asarray(true[ours[(true[ours] == predicted[theirs]).all(1)]])
