"""Every random draw derives from (seed, purpose, ...), so no draw depends on what ran before it."""

import hashlib
import json
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Name = TypeVar("Name", str, int)


def derive(seed: int, purpose: str, *keys: int | str) -> int:
    """A 63-bit seed for one purpose, and for one round or client of it."""
    digest = hashlib.blake2b(json.dumps([seed, purpose, *keys]).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(seed: int, purpose: str, *keys: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(seed, purpose, *keys))


def sample(names: list[Name], count: int, seed: int, purpose: str, *keys: int) -> list[Name]:
    """At most `count` of the names, in their own order."""
    chosen = generator(seed, purpose, *keys).permutation(len(names))[:count]
    return [names[index] for index in sorted(chosen)]


def draws(seed: int, purpose: str, keys: Iterable[str]) -> NDArray[np.float64]:
    """A number in [0, 1) for each key, the same whoever holds the key and whatever else they hold."""
    salt = derive(seed, purpose).to_bytes(8)
    digests = (hashlib.blake2b(key.encode(), digest_size=8, salt=salt).digest() for key in keys)
    return np.fromiter((int.from_bytes(digest) >> 11 for digest in digests), np.float64) / 2.0**53
