"""Show how a round's updates lie towards each other: in a plane, and as a matrix that stays small for any number."""

from dataclasses import dataclass

import numpy as np

from fedloom.analysis.updates import RoundUpdates

_SUBSPACE_SIZE = 16  # directions, among which the two main ones are found
_ITERATIONS = 4


@dataclass(frozen=True)
class Projection:
    """The directions of the clients' updates, projected onto their first two principal components."""

    clients: list[str]
    points: np.ndarray  # (clients, 2)
    shown: float  # the share of the directions' variance that lies in the plane

    def aligned_to(self, other: "Projection") -> "Projection":
        """Return this projection, rotated or mirrored so that shared clients lie nearest their points on the other."""
        other_points = dict(zip(other.clients, other.points, strict=True))
        targets = np.array([other_points.get(name, (0, 0)) for name in self.clients])
        left, _, right = np.linalg.svd(self.points.T @ targets)  # orthogonal Procrustes
        return Projection(self.clients, self.points @ left @ right, self.shown)


def project_updates(updates: RoundUpdates) -> Projection:
    """Return the first two principal components of the unit directions, found by subspace iteration."""
    centred = updates.unit_directions - updates.unit_directions.mean(0)
    client_count = len(centred)
    basis = np.random.default_rng(0).standard_normal((client_count, min(_SUBSPACE_SIZE, client_count)), np.float32)
    for _ in range(_ITERATIONS):
        basis = np.linalg.qr(centred @ (centred.T @ basis)).Q

    projected = basis.T @ centred
    eigenvalues, eigenvectors = np.linalg.eigh(projected @ projected.T)  # in ascending order
    variances = eigenvalues[::-1][:2].clip(0)
    components = eigenvectors[:, ::-1][:, :2]
    points = basis @ components * np.sqrt(variances)
    points = np.pad(points, ((0, 0), (0, 2 - len(variances))))  # one client has only one component
    total_variance = max(np.square(centred).sum(), 1e-30)
    return Projection(updates.clients, points, float(variances.sum() / total_variance))


def similarity(updates: RoundUpdates, points: np.ndarray, max_groups: int) -> tuple[list[list[int]], np.ndarray]:
    """Return groups of clients, by their indices, and the mean cosine between the members of each two groups.

    Up to `max_groups` clients are each a group. More are grouped by the angle of their projected `points`, and a
    client's cosine with itself is then left out of the means.
    """
    if len(points) <= max_groups:
        return [[index] for index in range(len(points))], updates.cosines()
    angles = np.arctan2(points[:, 1], points[:, 0])
    groups = np.array_split(np.argsort(angles, kind="stable"), max_groups)
    directions = updates.unit_directions
    sums = np.stack([directions[group].sum(0) for group in groups])
    sizes = np.array([len(group) for group in groups])

    self_cosines = np.array([np.square(directions[group]).sum() for group in groups])
    self_cosines[sizes == 1] = 0  # such a group has no other pair
    pair_counts = np.maximum(np.outer(sizes, sizes) - np.diag(sizes), 1)
    mean_cosines = (sums @ sums.T - np.diag(self_cosines)) / pair_counts
    return [group.tolist() for group in groups], mean_cosines
