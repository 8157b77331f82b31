"""Count the test rows that have a near copy among the training rows.

Two texts are near copies if they differ only in case, spacing and punctuation, or if the Jaccard similarity of their
sets of adjacent word pairs is at least 0.7. MinHash with banding (Broder 1997) finds each test row's likeliest copy,
whose similarity is then computed exactly. So the count may miss a copy, and never holds a false one.

datasketch hashes one text at a time. Here NumPy hashes a batch of texts at once.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, pairwise

import numpy as np
from numpy.typing import NDArray

from fedloom import seeds
from fedloom.data.characters import words_of
from fedloom.data.partition.splits import letters_key

MIN_SIMILARITY = 0.7
_MAX_CHARACTERS = 20_000  # of a text, so that one huge field costs no more than a long note
# A band is four hashes of 16 bits. A pair at the least similarity shares none in (1 - 0.7⁴)²⁴ = 0.14% of cases.
_BANDS = 24
_HASHES = 4 * _BANDS
_BATCH_WORDS = 2**16  # hashed at once, within the CPU's cache
_BATCH_TRAINING_ROWS = 2**16  # whose signatures are in memory at once

Signatures = NDArray[np.uint16]  # (texts, hashes)


def count_near_copies(test_texts: Sequence[str], training_texts: Sequence[str]) -> int:
    """Return how many of the test texts have a near copy among the training texts."""
    if not test_texts or not training_texts:
        return 0
    training_keys = {hash(letters_key(text)) for text in training_texts}
    others = [text for text in test_texts if hash(letters_key(text)) not in training_keys]
    copies = len(test_texts) - len(others)
    if not others:
        return copies
    for text, row in zip(others, _likeliest_copies(others, training_texts), strict=True):
        if row >= 0 and _similarity(text, training_texts[row]) >= MIN_SIMILARITY:
            copies += 1
    return copies


def _similarity(text: str, other: str) -> float:
    pairs = set(pairwise(_words(text)))
    other_pairs = set(pairwise(_words(other)))
    return len(pairs & other_pairs) / len(pairs | other_pairs)


def _words(text: str) -> list[str]:
    """Return the words that are compared. A text of under two is padded, so that it has one pair."""
    start = text[:_MAX_CHARACTERS]
    words = words_of(start)
    if len(words) < 2:
        return [start, ""]
    return words


def _likeliest_copies(test_texts: Sequence[str], training_texts: Sequence[str]) -> list[int]:
    """Return for each test text the training text that shares a band and most hashes with it, or -1."""
    word_ids: defaultdict[str, int] = defaultdict(count().__next__)
    test_signatures = _signatures(test_texts, word_ids)
    test_bands = test_signatures.view(np.uint64)  # (texts, bands)
    best_rows = np.full(len(test_texts), -1)
    best_matches = np.zeros(len(test_texts), np.int64)
    for start in range(0, len(training_texts), _BATCH_TRAINING_ROWS):
        signatures = _signatures(training_texts[start : start + _BATCH_TRAINING_ROWS], word_ids)
        for test_band, training_band in zip(test_bands.T, signatures.view(np.uint64).T, strict=True):
            values, first_rows = np.unique(training_band, return_index=True)
            places = np.searchsorted(values, test_band).clip(max=len(values) - 1)
            test_rows = np.flatnonzero(values[places] == test_band)
            training_rows = first_rows[places[test_rows]]
            matches = (test_signatures[test_rows] == signatures[training_rows]).sum(1)
            is_better = matches > best_matches[test_rows]
            best_matches[test_rows[is_better]] = matches[is_better]
            best_rows[test_rows[is_better]] = start + training_rows[is_better]
    return [int(row) for row in best_rows]


def _signatures(texts: Sequence[str], word_ids: defaultdict[str, int]) -> Signatures:
    """Return the low 16 bits of each text's least hash of a word pair, under each hash function."""
    multipliers = seeds.generator(0, "near copies").integers(2**32, size=_HASHES, dtype=np.uint32) | np.uint32(1)
    batches = []
    for batch in _word_batches(texts):
        lengths = np.fromiter(map(len, batch), np.int64)
        ids = np.fromiter(map(word_ids.__getitem__, chain.from_iterable(batch)), np.uint64)
        ends = np.cumsum(lengths)
        pairs = _mix(ids[:-1] << np.uint64(32) | ids[1:])
        pairs = np.delete(pairs, ends[:-1] - 1)  # those that join one text to the next
        first_pairs = ends - lengths - np.arange(len(batch))
        least = [np.minimum.reduceat(pairs * multiplier, first_pairs) for multiplier in multipliers]
        batches.append(np.stack(least, axis=1).astype(np.uint16))
    return np.concatenate(batches)


def _word_batches(texts: Sequence[str]) -> Iterator[list[list[str]]]:
    batch: list[list[str]] = []
    size = 0
    for text in texts:
        batch.append(_words(text))
        size += len(batch[-1])
        if size >= _BATCH_WORDS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Return 32 well-mixed bits of each value, by the steps of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (values >> np.uint64(32)).astype(np.uint32)
