"""Private set intersection from Diffie-Hellman (Meadows 1986; Huberman, Franklin and Hogg 1999), on Curve25519.

Each party blinds its items' points with its secret scalar, and blinds the peer's a second time. Blinding commutes, so
an item that both hold gives the same doubly blinded point on both sides.
"""

import os
from hashlib import blake2b

import numpy as np
from nacl import bindings as sodium

from fedloom.privacy.psi.items import PaddedSet
from fedloom.privacy.psi.primitives import (
    POINT_BYTES,
    VALUE,
    TwoPartyProtocol,
    parse_array,
    parse_points,
    rows_as_bytes,
)


def hash_to_curve(digests: np.ndarray) -> list[bytes]:
    """Return a point of the prime-order group for each digest, as X25519 takes it.

    A raw hash would lie on the curve or on its twist, and blinding does not hide which. One Elligator map
    reaches only part of the group, so two are added, as in RFC 9380.
    """
    points = []
    for digest in rows_as_bytes(digests):
        uniform = blake2b(digest, person=b"fedloom curve").digest()
        first = sodium.crypto_core_ed25519_from_uniform(uniform[:POINT_BYTES])
        second = sodium.crypto_core_ed25519_from_uniform(uniform[POINT_BYTES:])
        edwards_point = sodium.crypto_core_ed25519_add(first, second)
        points.append(sodium.crypto_sign_ed25519_pk_to_curve25519(edwards_point))
    return points


def intersect(items: PaddedSet, points: list[bytes], peer_size: int) -> TwoPartyProtocol[np.ndarray]:
    """Return the peer's value for each item, or 0 where it does not hold the item. `points` are the items'."""
    secret = os.urandom(sodium.crypto_scalarmult_SCALARBYTES)

    payload = yield b"".join(_blind(secret, points))
    peer_points = _blind(secret, parse_points(payload, peer_size))

    payload = yield b"".join(peer_points)
    doubly_blinded = parse_points(payload, len(points))
    value_by_point = dict(zip(doubly_blinded, items.values.tolist(), strict=True))

    # There is a value for each of the peer's items, so the length says nothing of the overlap.
    answer = np.array([value_by_point.get(point, 0) for point in peer_points], VALUE)
    payload = yield answer.tobytes()
    return parse_array(payload, VALUE, len(points))


def _blind(secret: bytes, points: list[bytes]) -> list[bytes]:
    return [sodium.crypto_scalarmult(secret, point) for point in points]
