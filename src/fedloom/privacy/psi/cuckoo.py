"""Cuckoo hashing with three functions and no stash (Pinkas, Schneider and Zohner 2018)."""

import math
import os
from dataclasses import dataclass

import numpy as np

from fedloom.privacy.psi.primitives import VALUE, encrypted

HASHES = 3
KEY_BYTES = 16
_BINS_PER_ITEM = 1.27
_SPARE_BINS = 384  # that ratio is for large sets: in a small table, four items may well share their three bins
_MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Table:
    key: bytes  # of the hash functions
    bins: np.ndarray  # where each item lies


def bin_count(items: int) -> int:
    return HASHES * math.ceil((_BINS_PER_ITEM * items + _SPARE_BINS) / HASHES)


def candidates(key: bytes, digests: np.ndarray, bins: int) -> np.ndarray:
    """[hash, item]. Each function has a third of the table to itself, so a bin's number says which one led to it."""
    third = bins // HASHES
    words = encrypted(key, digests).view(VALUE)[:, :HASHES].T.astype(np.int64, order="C")
    return (words * third >> 32) + third * np.arange(HASHES)[:, None]


def build(digests: np.ndarray) -> Table:
    """No item is ever dropped: if one finds no bin, all are hashed again under another key."""
    count = bin_count(len(digests))
    while True:
        key = os.urandom(KEY_BYTES)
        if (bins := _place(candidates(key, digests, count), count)) is not None:
            return Table(key, bins)


def _place(options: np.ndarray, count: int) -> np.ndarray | None:
    """A random walk, which all homeless items take at once."""
    walk = np.random.default_rng()
    holders = np.full(count, -1)
    homeless = np.arange(options.shape[1])
    for _ in range(_MOST_ROUNDS):
        for choices in options:
            wanted = choices[homeless]
            is_free = holders[wanted] < 0
            holders[wanted[is_free]] = homeless[is_free]
            homeless = homeless[holders[wanted] != homeless]
        if not len(homeless):
            bins, filled = np.empty(options.shape[1], np.int64), np.flatnonzero(holders >= 0)
            bins[holders[filled]] = filled
            return bins
        wanted = options[walk.integers(HASHES, size=len(homeless)), homeless]
        evicted = holders[wanted]
        holders[wanted] = homeless
        homeless = np.where(holders[wanted] == homeless, evicted, homeless)  # of rivals for a bin, one wins
    return None
