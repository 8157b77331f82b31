"""Turn a party's rows into the set that it intersects: repeats merged, the size padded, the order hidden."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from fedloom.privacy.psi.primitives import VALUE, WORD, hash_each

DUMMY = -1
_STATISTICAL_SECURITY_BITS = 40


@dataclass(frozen=True)
class DistinctTexts:
    """The distinct texts of a party's rows."""

    digests: np.ndarray  # [text, 2]
    text_of_row: np.ndarray  # [row]: the index of its text
    first_rows: np.ndarray  # [text]: the first row that has it
    counts: np.ndarray  # [text]: how many rows have it

    @property
    def row_count(self) -> int:
        """Return the number of rows, repeats included."""
        return len(self.text_of_row)


@dataclass(frozen=True)
class PaddedSet:
    """Texts and random dummies, in a secret order. A peer that holds a text learns its value, and nothing else."""

    digests: np.ndarray  # [item, 2]
    values: np.ndarray  # [item]: 0 for a dummy, and never for a text
    text_indices: np.ndarray  # [item]: its index among the distinct texts, or DUMMY


def distinct_texts(keys: Sequence[str]) -> DistinctTexts:
    """Hash each row's key, and merge the rows whose keys are equal."""
    digests = hash_each(map(str.encode, keys, repeat("utf-8"), repeat("surrogatepass")))
    order = np.argsort(digests[:, 0])
    differs = _differs_from_previous(digests, order)
    shares_only_first_word = differs[:, 1] & ~differs[:, 0]
    if shares_only_first_word.any():  # then only a sort on both words keeps repeats together
        order = np.lexsort(digests.T)
        differs = _differs_from_previous(digests, order)

    is_new_text = np.ones(len(keys), bool)
    is_new_text[1:] = differs[:, 0] | differs[:, 1]
    text_of_row = np.empty(len(keys), np.int64)
    text_of_row[order] = np.cumsum(is_new_text) - 1
    first_rows = np.minimum.reduceat(order, np.flatnonzero(is_new_text))
    return DistinctTexts(digests.take(first_rows, axis=0), text_of_row, first_rows, np.bincount(text_of_row))


def pad_and_shuffle(texts: DistinctTexts, values: np.ndarray, text_indices: np.ndarray, size: int) -> PaddedSet:
    """Return the chosen texts and their values, shuffled among enough dummies to make `size` items."""
    secret_order = np.argsort(_random_words(size))
    dummy_count = size - len(text_indices)
    dummy_digests = _random_words(2 * dummy_count).reshape(-1, 2)
    digests = np.concatenate([texts.digests.take(text_indices, axis=0), dummy_digests])
    padded_values = np.pad(values[text_indices], (0, dummy_count)).astype(VALUE)
    padded_indices = np.pad(text_indices, (0, dummy_count), constant_values=DUMMY)
    return PaddedSet(digests.take(secret_order, axis=0), padded_values[secret_order], padded_indices[secret_order])


def split_in_halves(texts: DistinctTexts) -> tuple[list[np.ndarray], int]:
    """Return the texts' indices in two halves, by one bit of their digests, and the size to which both are padded.

    By Hoeffding's bound, that size follows from the number of rows alone, but for a chance of 2^-40.
    """
    low_bits = texts.digests[:, 0] & 1
    halves = [np.flatnonzero(low_bits == 0), np.flatnonzero(low_bits == 1)]
    rows = texts.row_count
    margin = math.sqrt(rows * (_STATISTICAL_SECURITY_BITS + 1) * math.log(2) / 2)
    bound = min(rows, math.ceil(rows / 2 + margin))
    return halves, max(bound, len(halves[0]), len(halves[1]))


def _differs_from_previous(digests: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return whether each word of each digest differs from the one before it in this order, as [digest - 1, 2]."""
    return np.asarray(np.diff(digests.take(order, axis=0), axis=0) != 0)


def _random_words(count: int) -> np.ndarray:
    return np.frombuffer(os.urandom(count * WORD.itemsize), WORD)
