"""How a round's updates lie towards each other: on a map, and as a matrix that stays small for any number of them."""

from dataclasses import dataclass

import numpy as np

from fedloom.analysis.updates import RoundUpdates

_SEARCHED = 16  # directions, among which the two main ones are found


@dataclass(frozen=True)
class Map:
    clients: list[str]
    points: np.ndarray  # (clients, 2)
    shown: float  # the share of the directions' spread that lies in the plane

    def turned_to(self, other: "Map") -> "Map":
        """The same distances, rotated or mirrored so that shared clients lie nearest their places on the other."""
        places = dict(zip(other.clients, other.points, strict=True))
        theirs = np.array([places.get(name, (0, 0)) for name in self.clients])
        left, _, right = np.linalg.svd(self.points.T @ theirs)  # orthogonal Procrustes
        return Map(self.clients, self.points @ left @ right, self.shown)


def map_of(updates: RoundUpdates) -> Map:
    """The first two principal components of the unit directions, by subspace iteration."""
    rows = updates.unit_directions - updates.unit_directions.mean(0)
    basis = np.random.default_rng(0).standard_normal((len(rows), min(_SEARCHED, len(rows))), np.float32)
    for _ in range(4):
        basis = np.linalg.qr(rows @ (rows.T @ basis)).Q
    spreads, turns = np.linalg.eigh((within := basis.T @ rows) @ within.T)
    main = spreads[::-1][:2].clip(0)
    points = np.pad(basis @ turns[:, ::-1][:, :2] * np.sqrt(main), ((0, 0), (0, 2 - len(main))))
    return Map(updates.clients, points, float(main.sum() / max(np.square(rows).sum(), 1e-30)))


def similarity(updates: RoundUpdates, points: np.ndarray, most: int) -> tuple[list[list[int]], np.ndarray]:
    """Groups of clients, and the mean cosine between members of each two. Up to `most`, each is a group of its own.

    More are grouped by their angle on the map, and a client's cosine with itself is left out of the means.
    """
    if len(points) <= most:
        return [[at] for at in range(len(points))], updates.cosines()
    groups = np.array_split(np.argsort(np.arctan2(points[:, 1], points[:, 0]), kind="stable"), most)
    rows, sizes = updates.unit_directions, np.array([len(group) for group in groups])
    sums = np.stack([rows[group].sum(0) for group in groups])
    own = np.diag([np.square(rows[group]).sum() * (len(group) > 1) for group in groups])
    pairs = np.maximum(np.outer(sizes, sizes) - np.diag(sizes), 1)
    return [group.tolist() for group in groups], (sums @ sums.T - own) / pairs
