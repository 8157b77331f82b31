"""Fixed-point numbers, and the masks that hide them until they are summed (Bonawitz et al. 2017)."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from nacl.public import Box, PrivateKey, PublicKey
from numpy.typing import NDArray

MIN_CLIENTS = 3  # clients in a sum. Of two, each could tell the other's input
SEED_BYTES = 16  # bytes
_CHUNK_BYTES = 2**17  # so that a chunk stays in the cache while every mask is added to it
_AES_BLOCK_BYTES = 16

Ring = NDArray[np.signedinteger[Any]]  # integers modulo 2^32 or 2^64: their sums wrap around


@dataclass(frozen=True)
class MaskStream:
    """A mask: the key of a pseudorandom stream of integers, and whether they are added or subtracted."""

    key: bytes
    is_added: bool


def threshold(members: int) -> int:
    """Return how many clients must survive to the end. It is over half, so no two disjoint sets can both reach it."""
    return max(MIN_CLIENTS, members // 2 + 1)


def self_mask(seed: bytes) -> MaskStream:
    """Return a client's self mask."""
    key = blake2b(seed, digest_size=SEED_BYTES, person=b"own mask").digest()
    return MaskStream(key, is_added=True)


def private_key_from_seed(seed: bytes) -> PrivateKey:
    """Return the private key with which a client agrees on its pairwise masks."""
    return PrivateKey(blake2b(seed, digest_size=PrivateKey.SIZE, person=b"mask key").digest())


def pairwise_mask(name: str, secret: PrivateKey, peer: str, public_key: bytes) -> MaskStream:
    """Return a client's pairwise mask with a peer. They agree on its key, and one adds what the other subtracts."""
    shared_secret = Box(secret, PublicKey(public_key)).shared_key()
    key = blake2b(shared_secret, digest_size=SEED_BYTES, person=b"pair mask").digest()
    return MaskStream(key, is_added=name < peer)


def apply(masks: Iterable[MaskStream], rings: Iterable[Ring]) -> None:
    """Add each mask's AES-CTR stream to the arrays, or subtract it, end to end and in place."""
    streams = []
    for mask in masks:
        stream = Cipher(algorithms.AES(mask.key), modes.CTR(bytes(_AES_BLOCK_BYTES))).encryptor()
        streams.append((stream, mask.is_added))
    zeros = memoryview(bytes(_CHUNK_BYTES))
    buffer = bytearray(_CHUNK_BYTES + _AES_BLOCK_BYTES)
    for ring in rings:
        for chunk in _chunks(ring):
            mask_values = np.frombuffer(buffer, ring.dtype.newbyteorder("<"), len(chunk))
            for stream, is_added in streams:
                stream.update_into(zeros[: chunk.nbytes], buffer)
                if is_added:
                    np.add(chunk, mask_values, out=chunk)
                else:
                    np.subtract(chunk, mask_values, out=chunk)


def max_summand(bits: int, members: int) -> float:
    """Return the largest integer that each member may send, if their sum is not to wrap around."""
    return 2.0 ** (bits - 1 - members.bit_length())


def to_fixed(values: NDArray[np.floating[Any]], scale: float, members: int, *, truncates: bool) -> tuple[Ring, int]:
    """Return `values` times `scale` as integers of the same width in the same memory, and how many were clipped.

    They are clipped to the largest integer that a member may send. Truncating, unlike rounding, raises no L2 norm.
    """
    ring = values.view(f"i{values.itemsize}")
    overflows = 0
    limit = max_summand(8 * values.itemsize, members)
    for chunk, fixed in zip(_chunks(values), _chunks(ring), strict=True):
        with np.errstate(over="ignore"):
            scaled = chunk * scale
        if max(scaled.max(), -scaled.min()) > limit:
            overflows += int((np.abs(scaled) > limit).sum())
            scaled.clip(-limit, limit, out=scaled)
        if not truncates:
            np.rint(scaled, out=scaled)
        fixed[:] = scaled
    return ring, overflows


def _chunks(values: NDArray[Any]) -> list[NDArray[Any]]:
    size = _CHUNK_BYTES // values.itemsize
    return [values[start : start + size] for start in range(0, len(values), size)]
