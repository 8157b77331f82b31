"""Find spans in sequences of tags. A predicted span is correct when its start, end and type all are (CoNLL 2003)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedloom.models.tokens import Indices

OUTSIDE = 0  # the index of the tag O, in a scheme with spans

# Columns of the array that `Scheme.spans` returns. The span's last word lies between them.
FIRST_WORD = 0
SPAN_TYPE = 2


@dataclass(frozen=True)
class Scheme:
    """A tagger's tags.

    With spans they are O and then each type's B and I. Without, each type is a tag, and every word is a span.
    """

    types: tuple[str, ...]
    has_spans: bool

    @cached_property
    def tags(self) -> tuple[str, ...]:
        """Return the tags' names, in the order of their indices."""
        if not self.has_spans:
            return self.types
        return ("O", *(f"{prefix}-{name}" for name in self.types for prefix in "BI"))

    @cached_property
    def tag_indices(self) -> dict[str, int]:
        """Return each tag's index, by name."""
        return {tag: index for index, tag in enumerate(self.tags)}

    def type_indices(self, tags: Indices) -> Indices:
        """Return each tag's index in `types`, or -1 for O."""
        if not self.has_spans:
            return tags
        return (tags - 1) // 2

    def continuation(self, tag: int) -> int:
        """Return the tag for the rest of a word: I after B, and otherwise the same."""
        is_begin = self.has_spans and tag % 2 == 1
        return tag + 1 if is_begin else tag

    def spans(self, tags: Indices, rows: Indices) -> np.ndarray:
        """Return (first word, last word, type) for each span, given each word's tag and row.

        A stray I opens a span, as in conlleval.
        """
        types = self.type_indices(tags)
        continues = np.zeros(len(tags) + 1, bool)  # whether each word continues the one before it
        if self.has_spans:
            is_inside = tags[1:] % 2 == 0
            continues[1:-1] = is_inside & (types[1:] == types[:-1]) & (rows[1:] == rows[:-1])
        is_in_span = types >= 0
        first_words = np.flatnonzero(is_in_span & ~continues[:-1])
        last_words = np.flatnonzero(is_in_span & ~continues[1:])
        return np.stack([first_words, last_words, types[first_words]], 1)


def matching_spans(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the spans that are in both arrays."""
    _, true_indices, predicted_indices = np.intersect1d(
        true[:, FIRST_WORD], predicted[:, FIRST_WORD], assume_unique=True, return_indices=True
    )
    candidates = true[true_indices]
    is_equal = (candidates == predicted[predicted_indices]).all(1)
    return np.asarray(candidates[is_equal])
