"""A party's rows as the set that it intersects: repeats merged, the size padded, the order hidden."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.privacy.psi.primitives import VALUE, WORD, digests

_STATISTICAL_BITS = 40


@dataclass(frozen=True)
class Distinct:
    digests: np.ndarray  # [text, 2]
    places: np.ndarray  # each row's text
    firsts: np.ndarray  # each text's first row
    counts: np.ndarray  # each text's rows


@dataclass(frozen=True)
class Items:
    """Texts and random dummies, in a secret order. A peer that holds a text learns its value, and nothing else."""

    digests: np.ndarray  # [item, 2]
    values: np.ndarray  # 0 for a dummy, and for no text
    texts: np.ndarray  # each item's place among the distinct texts; -1 for a dummy


def distinct(keys: Sequence[str]) -> Distinct:
    found = digests(key.encode("utf-8", "surrogatepass") for key in keys)
    order = np.argsort(found[:, 0])
    differs = np.diff(found.take(order, axis=0), axis=0) != 0
    if (differs[:, 1] & ~differs[:, 0]).any():  # two texts share 64 bits: only a full sort keeps repeats together
        order = np.lexsort(found.T)
        differs = np.diff(found.take(order, axis=0), axis=0) != 0
    is_new = np.ones(len(keys), bool)
    is_new[1:] = differs[:, 0] | differs[:, 1]
    places = np.empty(len(keys), np.int64)
    places[order] = np.cumsum(is_new) - 1
    firsts = np.minimum.reduceat(order, np.flatnonzero(is_new))
    return Distinct(found.take(firsts, axis=0), places, firsts, np.bincount(places))


def padded(own: Distinct, values: np.ndarray, texts: np.ndarray, size: int) -> Items:
    """Some of the texts, among enough dummies to make `size` items."""
    order = np.argsort(np.frombuffer(os.urandom(8 * size), WORD))
    dummies = size - len(texts)
    random = np.frombuffer(os.urandom(16 * dummies), WORD).reshape(-1, 2)
    return Items(
        np.concatenate([own.digests.take(texts, axis=0), random]).take(order, axis=0),
        np.pad(values[texts], (0, dummies)).astype(VALUE)[order],
        np.pad(texts, (0, dummies), constant_values=-1)[order],
    )


def halves(own: Distinct) -> tuple[list[np.ndarray], int]:
    """The texts by the first bit of their digests, and the size to which both halves are padded.

    By Hoeffding's bound, that size follows from the number of rows alone, but for a chance of 2^-40.
    """
    rows = len(own.places)
    parts = [np.flatnonzero(own.digests[:, 0] & 1 == bit) for bit in (0, 1)]
    bound = math.ceil(rows / 2 + math.sqrt(rows * (_STATISTICAL_BITS + 1) * math.log(2) / 2))
    return parts, max(min(rows, bound), *map(len, parts))
