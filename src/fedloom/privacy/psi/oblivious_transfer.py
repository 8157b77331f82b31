"""Random oblivious transfers: 128 on the curve, and any number more from those by OT extension.

The base transfers are Chou and Orlandi's (2015). The extension is that of Ishai, Kilian, Nissim and Petrank (2003),
with a codeword in place of each choice bit, so that KKRT is one more use of it. Each side is both sender and receiver.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2s

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from nacl import bindings as sodium

from fedloom.privacy.psi.primitives import WORD, Dialogue, as_bytes, numbered_digests, parsed, pieces

SECURITY_BITS = 128
_POINT = 32  # bytes
_SWAPS = {4: 0x0F0F0F0F0F0F0F0F, 2: 0x3333333333333333, 1: 0x5555555555555555}
_ROWS = 64 * 257  # turned at one time: they fit in the cache, and a stride that is no power of two spreads over it


@dataclass(frozen=True)
class Seeds:
    """A side's two seeds of each transfer that it sent, and the one that it chose of each of the peer's."""

    zeros: list[bytes]
    ones: list[bytes]
    chosen: list[bytes]
    choices: np.ndarray  # a bit for each transfer, in words

    def hide(self, codewords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows t, which this side keeps, and the rows u, which the peer turns into q."""
        kept, sent = bit_rows(self.zeros, len(codewords)), bit_rows(self.ones, len(codewords))
        sent ^= kept
        sent ^= codewords
        return kept, sent

    def correlate(self, sent: np.ndarray) -> np.ndarray:
        """The rows q = t ⊕ (codeword & choices), of the peer's t and codewords."""
        rows = bit_rows(self.chosen, len(sent))
        rows ^= sent & self.choices
        return rows


def transfer(count: int) -> Dialogue[Seeds]:
    """`count` transfers each way, a multiple of 64. It takes three letters."""
    base = yield from _on_the_curve()
    choices = _random_bits(count)
    repeated = np.outer(_unpacked(choices).astype(WORD), np.full(SECURITY_BITS // 64, 2**64 - 1, WORD))
    kept, sent = base.hide(repeated)
    rows = base.correlate(parsed((yield sent.tobytes()), WORD, *sent.shape))
    numbers = np.arange(count)
    zeros, ones, chosen = (as_bytes(numbered_digests(numbers, each)) for each in (rows, rows ^ base.choices, kept))
    return Seeds(zeros, ones, chosen, choices)


def bit_rows(seeds: Sequence[bytes], count: int) -> np.ndarray:
    """`count` rows of words, in which bit i of every row comes from the AES-CTR stream of seed i."""
    streams = [Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor() for seed in seeds]
    width = len(seeds) // 8
    rows = np.empty((-(-count // 64) * 64, width), np.uint8)
    for start in range(0, len(rows), _ROWS):
        part = rows[start : start + _ROWS]
        blank = bytes(len(part) // 8)
        columns = np.frombuffer(bytearray().join([stream.update(blank) for stream in streams]), WORD)
        # Transpose each square of 8 streams by 8 bits. That reorders a stream's bits, alike on both sides.
        for shift, mask in _SWAPS.items():
            paired = columns.reshape(-1, 2, shift * len(part) // 64)
            low, high = paired[:, 0], paired[:, 1]
            swapped = ((low >> shift) ^ high) & mask
            high ^= swapped
            low ^= swapped << shift
        part[:] = columns.view(np.uint8).reshape(width, -1).T
    return rows[:count].view(WORD)


def _on_the_curve() -> Dialogue[Seeds]:
    times, times_base = sodium.crypto_scalarmult_ed25519_noclamp, sodium.crypto_scalarmult_ed25519_base_noclamp
    secret = _scalar()
    public = times_base(secret)
    [theirs] = pieces((yield public), 1, _POINT)

    choices, asked, chosen = _random_bits(SECURITY_BITS), [], []
    for number, bit in enumerate(_unpacked(choices).tolist()):
        scalar = _scalar()
        point = times_base(scalar)
        asked.append((point, sodium.crypto_core_ed25519_add(point, theirs))[bit])
        chosen.append(_seed(number, theirs, asked[-1], times(scalar, theirs)))
    points = pieces((yield b"".join(asked)), SECURITY_BITS, _POINT)

    square, zeros, ones = times(secret, public), [], []
    for number, point in enumerate(points):
        shared = times(secret, point)
        zeros.append(_seed(number, public, point, shared))
        ones.append(_seed(number, public, point, sodium.crypto_core_ed25519_sub(shared, square)))
    return Seeds(zeros, ones, chosen, choices)


def _seed(number: int, *points: bytes) -> bytes:
    return blake2s(bytes([number]) + b"".join(points), digest_size=16, person=b"base OT").digest()


def _scalar() -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(os.urandom(64))


def _random_bits(count: int) -> np.ndarray:
    return np.frombuffer(os.urandom(count // 8), WORD)


def _unpacked(words: np.ndarray) -> np.ndarray:
    return np.unpackbits(words.view(np.uint8), bitorder="little")
