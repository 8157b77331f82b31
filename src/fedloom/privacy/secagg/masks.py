"""Fixed-point numbers, and the masks that hide them until they are summed (Bonawitz et al. 2017)."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from nacl.public import Box, PrivateKey, PublicKey
from numpy.typing import NDArray

FEWEST = 3  # clients in a sum. Of two, each could tell the other's part
SEED = 16  # bytes
_PIECE = 2**17  # bytes, so that a piece stays in the cache while every mask is added to it

Ring = NDArray[np.signedinteger[Any]]  # whose sums wrap around


@dataclass(frozen=True)
class Pad:
    """The key of a stream of random integers, and whether they are added or taken away."""

    key: bytes
    is_added: bool


def threshold(members: int) -> int:
    """The clients that must last to the end. As it is over half, no two sets of survivors can both reach it."""
    return max(FEWEST, members // 2 + 1)


def own_pad(seed: bytes) -> Pad:
    return Pad(blake2b(seed, digest_size=SEED, person=b"own mask").digest(), is_added=True)


def secret_key(seed: bytes) -> PrivateKey:
    return PrivateKey(blake2b(seed, digest_size=PrivateKey.SIZE, person=b"mask key").digest())


def pair_pad(name: str, secret: PrivateKey, peer: str, public_key: bytes) -> Pad:
    """Two clients agree on the key. One adds what the other takes away."""
    shared = Box(secret, PublicKey(public_key)).shared_key()
    return Pad(blake2b(shared, digest_size=SEED, person=b"pair mask").digest(), is_added=name < peer)


def apply(pads: Iterable[Pad], rings: Iterable[Ring]) -> None:
    """Add each pad's AES-CTR stream to the arrays, end to end and in place."""
    streams = [(Cipher(algorithms.AES(pad.key), modes.CTR(bytes(16))).encryptor(), pad.is_added) for pad in pads]
    zeros, buffer = memoryview(bytes(_PIECE)), bytearray(_PIECE + 16)
    for ring in rings:
        for piece in _pieces(ring):
            mask = np.frombuffer(buffer, ring.dtype.newbyteorder("<"), len(piece))
            for stream, is_added in streams:
                stream.update_into(zeros[: piece.nbytes], buffer)
                (np.add if is_added else np.subtract)(piece, mask, out=piece)


def room(bits: int, members: int) -> float:
    """The largest integer that each member may send, if their sum is not to wrap around."""
    return 2.0 ** (bits - 1 - members.bit_length())


def to_fixed(values: NDArray[np.floating[Any]], scale: float, members: int, *, truncates: bool) -> tuple[Ring, int]:
    """`values` times `scale`, as integers of the same width in the same memory, and how many were too large.

    Those are cut to the `room`. Truncating, unlike rounding, lengthens no vector.
    """
    ring, overflows = values.view(f"i{values.itemsize}"), 0
    most = room(8 * values.itemsize, members)
    for piece, fixed in zip(_pieces(values), _pieces(ring), strict=True):
        with np.errstate(over="ignore"):
            scaled = piece * scale
        if max(scaled.max(), -scaled.min()) > most:
            overflows += int((np.abs(scaled) > most).sum())
            scaled.clip(-most, most, out=scaled)
        fixed[:] = scaled if truncates else np.rint(scaled, out=scaled)
    return ring, overflows


def _pieces(values: NDArray[Any]) -> list[NDArray[Any]]:
    size = _PIECE // values.itemsize
    return [values[start : start + size] for start in range(0, len(values), size)]
