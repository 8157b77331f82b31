"""Set intersection from Diffie-Hellman (Meadows 1986; Huberman, Franklin and Hogg 1999), on Curve25519."""

import os
from hashlib import blake2b

import numpy as np
from nacl import bindings as sodium

from fedloom.privacy.psi.items import Items
from fedloom.privacy.psi.primitives import VALUE, Dialogue, as_bytes, parsed, pieces

_POINT = 32  # bytes


def to_curve(digests: np.ndarray) -> list[bytes]:
    """A point of the prime-order group for each digest, as X25519 takes it.

    A raw hash would lie on the curve or on its twist, and blinding does not hide which. One Elligator map
    reaches only part of the group, so two are added, as in RFC 9380.
    """
    points = []
    for digest in as_bytes(digests):
        uniform = blake2b(digest, person=b"fedloom curve").digest()
        mapped = map(sodium.crypto_core_ed25519_from_uniform, (uniform[:_POINT], uniform[_POINT:]))
        points.append(sodium.crypto_sign_ed25519_pk_to_curve25519(sodium.crypto_core_ed25519_add(*mapped)))
    return points


def intersect(items: Items, points: list[bytes], peer_size: int) -> Dialogue[np.ndarray]:
    """The peer's value for each item, or 0 where it does not hold the item."""
    secret = os.urandom(32)

    blinded = yield b"".join(sodium.crypto_scalarmult(secret, point) for point in points)
    theirs = [sodium.crypto_scalarmult(secret, point) for point in pieces(blinded, peer_size, _POINT)]

    returned = yield b"".join(theirs)
    values = dict(zip(pieces(returned, len(points), _POINT), items.values.tolist(), strict=True))

    # There is a value for each of the peer's items, so the length says nothing of the overlap.
    answer = yield np.array([values.get(point, 0) for point in theirs], VALUE).tobytes()
    return parsed(answer, VALUE, len(points))
