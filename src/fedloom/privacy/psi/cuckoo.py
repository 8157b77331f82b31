"""Cuckoo hashing with three hash functions and no stash (Pinkas, Schneider and Zohner 2018)."""

import math
import os
from dataclasses import dataclass

import numpy as np

from fedloom.privacy.psi.primitives import VALUE, aes_prf

HASHES = 3
KEY_BYTES = 16
_BINS_PER_ITEM = 1.27
_SPARE_BINS = 384  # that ratio is for large sets: in a small table, four items may well share their three bins
_MAX_EVICTION_ROUNDS = 1000
_EMPTY = -1


@dataclass(frozen=True)
class CuckooTable:
    """An assignment of items to bins, in which each item has one of its candidate bins to itself."""

    key: bytes  # of the hash functions
    bins: np.ndarray  # [item]


def bin_count(items: int) -> int:
    """Return the size of the table for this many items. It is a multiple of the number of hash functions."""
    return HASHES * math.ceil((_BINS_PER_ITEM * items + _SPARE_BINS) / HASHES)


def candidate_bins(key: bytes, digests: np.ndarray, table_size: int) -> np.ndarray:
    """Return the bin that each hash function gives each item, as [hash, item].

    Each function has a third of the table to itself, so a bin's index says which function led to it.
    """
    bins_per_hash = table_size // HASHES
    random_words = aes_prf(key, digests).view(VALUE)[:, :HASHES]
    hashes = random_words.T.astype(np.int64, order="C")  # each is below 2^32
    first_bins = bins_per_hash * np.arange(HASHES)[:, None]
    return ((hashes * bins_per_hash) >> 32) + first_bins


def build(digests: np.ndarray) -> CuckooTable:
    """Return a table of these items. None is ever dropped: if one finds no bin, all are hashed under a new key."""
    table_size = bin_count(len(digests))
    while True:
        key = os.urandom(KEY_BYTES)
        bins = _insert_all(candidate_bins(key, digests, table_size), table_size)
        if bins is not None:
            return CuckooTable(key, bins)


def _insert_all(candidates: np.ndarray, table_size: int) -> np.ndarray | None:
    """Return each item's bin, or None if the items do not fit.

    It is random-walk insertion, in which all pending items take each step at once. Where several are written to one
    bin, one wins and the others stay pending.
    """
    rng = np.random.default_rng()
    item_count = candidates.shape[1]
    occupants = np.full(table_size, _EMPTY)
    pending = np.arange(item_count)
    for _ in range(_MAX_EVICTION_ROUNDS):
        for bins_of_hash in candidates:
            targets = bins_of_hash[pending]
            is_free = occupants[targets] == _EMPTY
            occupants[targets[is_free]] = pending[is_free]
            pending = pending[occupants[targets] != pending]

        if not len(pending):
            occupied = np.flatnonzero(occupants != _EMPTY)
            bins = np.empty(item_count, np.int64)
            bins[occupants[occupied]] = occupied
            return bins

        random_hashes = rng.integers(HASHES, size=len(pending))
        targets = candidates[random_hashes, pending]
        evicted = occupants[targets]
        occupants[targets] = pending
        has_won = occupants[targets] == pending
        pending = np.where(has_won, evicted, pending)
    return None
