"""Library hashes and ciphers applied to whole arrays, and payloads parsed as arrays."""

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
POINT_BYTES = 32  # of a point of Curve25519

_Result = TypeVar("_Result")
# One side of a protocol in which both sides send at once: it yields a payload, and is resumed with the peer's.
TwoPartyProtocol = Generator[bytes, bytes, _Result]

_BATCH_SIZE = 4096  # hashes that are held as Python objects at one time


def hash_each(inputs: Iterable[bytes]) -> np.ndarray:
    """Return the first 128 bits of each input's BLAKE2s, as [input, 2] words."""
    hashes = map(blake2s.digest, map(blake2s, inputs))
    joined = bytearray()
    while True:
        batch = b"".join(islice(hashes, _BATCH_SIZE))
        if not batch:
            break
        joined += batch
    words = np.frombuffer(joined, WORD).reshape(-1, 4)
    return words[:, :2].copy()


def hash_indexed_rows(indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return H(j ‖ row) for each row and its index j, as [row, 2] words. H is the random oracle of an OT extension."""
    digests = np.empty((len(rows), 2), WORD)
    for start in range(0, len(rows), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        inputs = np.column_stack([indices[batch].astype(WORD), rows[batch]])
        digests[batch] = hash_each(rows_as_bytes(inputs))
    return digests


def rows_as_bytes(rows: np.ndarray) -> list[bytes]:
    """Return the bytes of each row of a matrix."""
    row_bytes = rows.shape[1] * rows.itemsize
    opaque_rows = np.ascontiguousarray(rows).view(f"V{row_bytes}")
    as_bytes: list[bytes] = opaque_rows.ravel().tolist()
    return as_bytes


def aes_prf(key: bytes, blocks: np.ndarray) -> np.ndarray:
    """Return AES of each 128-bit block, as [block, 2] words. It serves as a pseudorandom function: hence ECB."""
    cipher = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
    return np.frombuffer(cipher.update(blocks.tobytes()), WORD).reshape(-1, 2)


def parse_array(payload: bytes | memoryview, dtype: np.dtype, *shape: int) -> np.ndarray:
    """Return a peer's payload as an array. Raise `Refusal` unless it has exactly this size."""
    if len(payload) != math.prod(shape) * dtype.itemsize:
        raise Refusal("a message is not as long as its step requires")
    return np.frombuffer(payload, dtype).reshape(shape)


def parse_points(payload: bytes, count: int) -> list[bytes]:
    """Return a peer's payload as encoded points. Raise `Refusal` unless it holds exactly `count`."""
    return rows_as_bytes(parse_array(payload, np.dtype(np.uint8), count, POINT_BYTES))
