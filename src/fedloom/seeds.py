"""Derive every random draw from (seed, purpose, ...), so that no draw depends on what ran before it."""

import hashlib
import json
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Name = TypeVar("Name", str, int)

_FLOAT_BITS = 53  # the precision of a float64


def derive(seed: int, purpose: str, *keys: int | str) -> int:
    """Return a 63-bit seed for one purpose. `keys` narrow it down, as to one round or one client."""
    identity = json.dumps([seed, purpose, *keys]).encode()
    digest = hashlib.blake2b(identity, digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(seed: int, purpose: str, *keys: int | str) -> np.random.Generator:
    """Return a NumPy generator with the derived seed."""
    return np.random.default_rng(derive(seed, purpose, *keys))


def sample(names: list[Name], count: int, seed: int, purpose: str, *keys: int) -> list[Name]:
    """Return at most `count` of the names, sampled without replacement, in their original order."""
    permutation = generator(seed, purpose, *keys).permutation(len(names))
    return [names[index] for index in sorted(permutation[:count])]


def draws(seed: int, purpose: str, keys: Iterable[str]) -> NDArray[np.float64]:
    """Return a uniform number in [0, 1) for each key, the same whoever holds the key and whatever else they hold."""
    salt = derive(seed, purpose).to_bytes(8)
    digests = (hashlib.blake2b(key.encode(), digest_size=8, salt=salt).digest() for key in keys)
    integers = (int.from_bytes(digest) >> (64 - _FLOAT_BITS) for digest in digests)
    return np.fromiter(integers, np.float64) / 2.0**_FLOAT_BITS
