"""Random oblivious transfer (OT): 128 base transfers on the curve, and any number more from those by OT extension.

In a random OT the sender gets two random seeds. The receiver gets the one that its choice bit picks, and the sender
does not learn which. The base transfers are Chou and Orlandi's (2015). The extension is that of Ishai, Kilian, Nissim
and Petrank (2003), with a codeword in place of each choice bit, so that KKRT is one more use of it. Each side is both
sender and receiver.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2s

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from nacl import bindings as sodium

from fedloom.privacy.psi.primitives import (
    WORD,
    TwoPartyProtocol,
    hash_indexed_rows,
    parse_array,
    parse_points,
    rows_as_bytes,
)

SECURITY_BITS = 128

# The three steps that transpose a square of 8 by 8 bits: a shift, and the bits that it swaps.
_TRANSPOSE_MASKS = {4: 0x0F0F0F0F0F0F0F0F, 2: 0x3333333333333333, 1: 0x5555555555555555}
# Rows that are transposed at one time. They fit in the cache, and a stride that is no power of two spreads over it.
_BLOCK_ROWS = 64 * 257


@dataclass(frozen=True)
class TransferSeeds:
    """One side's results of as many random OTs in each direction."""

    zeros: list[bytes]  # as the sender: each transfer's seed for choice 0
    ones: list[bytes]  # and for choice 1
    chosen: list[bytes]  # as the receiver: the seed that it chose of each of the peer's transfers
    choices: np.ndarray  # s: a bit for each transfer, in words

    def extend_as_receiver(self, codewords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows t, which this side keeps, and the rows u, which it sends for the peer to turn into q."""
        t_rows = expand_seeds(self.zeros, len(codewords))
        u_rows = expand_seeds(self.ones, len(codewords))
        u_rows ^= t_rows
        u_rows ^= codewords
        return t_rows, u_rows

    def extend_as_sender(self, u_rows: np.ndarray) -> np.ndarray:
        """Return the rows q = t ⊕ (codeword & s), where t and the codewords are the peer's."""
        q_rows = expand_seeds(self.chosen, len(u_rows))
        q_rows ^= u_rows & self.choices
        return q_rows


def random_transfers(count: int) -> TwoPartyProtocol[TransferSeeds]:
    """Make `count` random OTs in each direction, in three messages. `count` is a multiple of 64."""
    base = yield from _base_transfers()

    # The repetition code: a choice bit's codeword is all zeros or all ones.
    choices = _random_bits(count)
    all_ones = np.full(SECURITY_BITS // 64, 2**64 - 1, WORD)
    codewords = np.outer(_unpack_bits(choices).astype(WORD), all_ones)
    t_rows, u_rows = base.extend_as_receiver(codewords)
    payload = yield u_rows.tobytes()

    q_rows = base.extend_as_sender(parse_array(payload, WORD, *u_rows.shape))
    return TransferSeeds(
        zeros=_rows_to_seeds(q_rows),
        ones=_rows_to_seeds(q_rows ^ base.choices),
        chosen=_rows_to_seeds(t_rows),
        choices=choices,
    )


def expand_seeds(seeds: Sequence[bytes], row_count: int) -> np.ndarray:
    """Return a bit matrix, as rows of words, in which bit i of every row comes from the AES-CTR stream of seed i."""
    streams = [Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor() for seed in seeds]
    row_bytes = len(seeds) // 8
    padded_row_count = (row_count + 63) // 64 * 64
    rows = np.empty((padded_row_count, row_bytes), np.uint8)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        zeros = bytes(len(block) // 8)
        keystreams = bytearray().join([stream.update(zeros) for stream in streams])
        columns = np.frombuffer(keystreams, WORD)
        _transpose_bit_squares(columns, words_per_column=len(block) // 64)
        block[:] = columns.view(np.uint8).reshape(row_bytes, -1).T
    return rows[:row_count].view(WORD)


def _transpose_bit_squares(columns: np.ndarray, words_per_column: int) -> None:
    """Transpose each square of 8 columns by 8 bits in place. That reorders a column's bits, alike on both sides."""
    for shift, mask in _TRANSPOSE_MASKS.items():
        paired = columns.reshape(-1, 2, shift * words_per_column)
        low = paired[:, 0]
        high = paired[:, 1]
        swapped = ((low >> shift) ^ high) & mask
        high ^= swapped
        low ^= swapped << shift


def _base_transfers() -> TwoPartyProtocol[TransferSeeds]:
    """Make `SECURITY_BITS` random OTs in each direction, by Chou and Orlandi's protocol."""
    # As the sender: publish A = aG.
    secret = _random_scalar()
    public_point = sodium.crypto_scalarmult_ed25519_base_noclamp(secret)
    payload = yield public_point
    [peer_public_point] = parse_points(payload, 1)

    # As the receiver: send B = bG for choice 0, or B = bG + A for choice 1. The seed comes from bA.
    choices = _random_bits(SECURITY_BITS)
    choice_points = []
    chosen = []
    for index, choice in enumerate(_unpack_bits(choices).tolist()):
        scalar = _random_scalar()
        point_for_zero = sodium.crypto_scalarmult_ed25519_base_noclamp(scalar)
        point_for_one = sodium.crypto_core_ed25519_add(point_for_zero, peer_public_point)
        choice_point = (point_for_zero, point_for_one)[choice]  # both are computed, whatever the choice
        choice_points.append(choice_point)
        shared_point = sodium.crypto_scalarmult_ed25519_noclamp(scalar, peer_public_point)
        chosen.append(_base_seed(index, peer_public_point, choice_point, shared_point))
    payload = yield b"".join(choice_points)

    # As the sender: the two seeds come from aB and from aB - aA.
    offset = sodium.crypto_scalarmult_ed25519_noclamp(secret, public_point)
    zeros = []
    ones = []
    for index, choice_point in enumerate(parse_points(payload, SECURITY_BITS)):
        shared_if_zero = sodium.crypto_scalarmult_ed25519_noclamp(secret, choice_point)
        shared_if_one = sodium.crypto_core_ed25519_sub(shared_if_zero, offset)
        zeros.append(_base_seed(index, public_point, choice_point, shared_if_zero))
        ones.append(_base_seed(index, public_point, choice_point, shared_if_one))
    return TransferSeeds(zeros, ones, chosen, choices)


def _base_seed(index: int, *points: bytes) -> bytes:
    return blake2s(bytes([index]) + b"".join(points), digest_size=16, person=b"base OT").digest()


def _rows_to_seeds(rows: np.ndarray) -> list[bytes]:
    return rows_as_bytes(hash_indexed_rows(np.arange(len(rows)), rows))


def _random_scalar() -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(os.urandom(64))


def _random_bits(count: int) -> np.ndarray:
    return np.frombuffer(os.urandom(count // 8), WORD)


def _unpack_bits(words: np.ndarray) -> np.ndarray:
    return np.unpackbits(words.view(np.uint8), bitorder="little")
