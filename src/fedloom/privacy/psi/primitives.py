"""Library hashes and ciphers applied to whole arrays, and letters read as arrays."""

import math
from collections.abc import Generator, Iterable
from hashlib import blake2s
from itertools import islice
from typing import TypeVar

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedloom.privacy.channel import Refusal

WORD = np.dtype("<u8")
VALUE = np.dtype("<u4")

_Result = TypeVar("_Result")
# One side of a protocol in which both sides send at once: it yields a payload, and is resumed with the peer's.
Dialogue = Generator[bytes, bytes, _Result]

_BATCH = 4096  # hashes that are held as objects at one time


def digests(inputs: Iterable[bytes]) -> np.ndarray:
    """The first 128 bits of each input's BLAKE2s, as [input, 2] words."""
    hashes, joined = map(blake2s.digest, map(blake2s, inputs)), bytearray()
    while batch := b"".join(islice(hashes, _BATCH)):
        joined += batch
    return np.frombuffer(joined, WORD).reshape(-1, 4)[:, :2].copy()


def numbered_digests(numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """H(j ‖ row), the random oracle of an OT extension."""
    inputs = np.column_stack([numbers.astype(WORD), rows])
    found = np.empty((len(rows), 2), WORD)
    for start in range(0, len(rows), _BATCH):
        found[start : start + _BATCH] = digests(as_bytes(inputs[start : start + _BATCH]))
    return found


def as_bytes(rows: np.ndarray) -> list[bytes]:
    return list(np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist())


def encrypted(key: bytes, blocks: np.ndarray) -> np.ndarray:
    """AES as a pseudorandom function of each 128-bit block: hence ECB."""
    cipher = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
    return np.frombuffer(cipher.update(blocks.tobytes()), WORD).reshape(-1, 2)


def parsed(payload: bytes | memoryview, dtype: np.dtype, *shape: int) -> np.ndarray:
    if len(payload) != math.prod(shape) * dtype.itemsize:
        raise Refusal("a letter is not as long as its step requires")
    return np.frombuffer(payload, dtype).reshape(shape)


def pieces(payload: bytes, count: int, size: int) -> list[bytes]:
    return as_bytes(parsed(payload, np.dtype(np.uint8), count, size))
