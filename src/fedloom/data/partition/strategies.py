"""Partition the rows of one file among simulated clients, IID or non-IID.

After its own parameters, each strategy takes the rows' label indices, the number of clients and a random generator.
It returns each row's client index.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedloom.errors import FedloomError

_LABEL_MIX_TOLERANCE = 1.02  # shares that are typed cannot add up exactly


def blocks(labels: np.ndarray, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Give the clients equal runs of rows, in file order."""
    return np.arange(len(labels)) * num_clients // len(labels)


def iid(labels: np.ndarray, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Give the clients equal numbers of rows, drawn at random."""
    return rng.permutation(blocks(labels, num_clients, rng))


def dirichlet(alpha: float, labels: np.ndarray, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Divide each label's rows in shares drawn from Dir(α), which skews label mixes and sizes together."""
    client_indices = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        shares = rng.dirichlet(np.full(num_clients, alpha))
        client_indices[rows] = _assign_in_shares(shares, len(rows))
    return client_indices


def shards(num_shards: int, labels: np.ndarray, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Sort the rows by label, cut them into equal shards, and give those out at random (McMahan et al. 2017)."""
    if not num_clients <= num_shards <= len(labels):
        raise FedloomError(
            f"--partition shards:{num_shards} counts all shards, so with {num_clients:,} clients and "
            f"{len(labels):,} rows it must lie between those two. Change it, or --clients."
        )
    client_of_shard = rng.permutation(num_shards) % num_clients
    sorted_rows = _sort_by_label(labels, rng)
    client_indices = np.empty(len(labels), np.int64)
    client_indices[sorted_rows] = client_of_shard[blocks(labels, num_shards, rng)]
    return client_indices


def quantity(alpha: float, min_rows: int, labels: np.ndarray, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Give each client `min_rows` rows, and a share of the rest drawn from Dir(α). Labels play no part."""
    num_spare = len(labels) - min_rows * num_clients
    if num_spare < 0:
        raise FedloomError(
            f"--partition asks for {min_rows:,} rows for each of {num_clients:,} clients, and there are "
            f"{len(labels):,}. Lower one of them."
        )
    guaranteed = np.repeat(np.arange(num_clients), min_rows)
    shares = rng.dirichlet(np.full(num_clients, alpha))
    spare = _assign_in_shares(shares, num_spare)
    return rng.permutation(np.concatenate([guaranteed, spare]))


def stratified(labels: np.ndarray, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Spread each label evenly, so that clients differ by at most one row, in all and of each label."""
    client_indices = np.empty(len(labels), np.int64)
    client_indices[_sort_by_label(labels, rng)] = np.arange(len(labels)) % num_clients
    return client_indices


def label_per_client(labels: np.ndarray, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Give each label to its own client. Where labels and clients differ in number, the more numerous take turns."""
    distinct_labels = np.unique(labels)
    client_indices = np.empty(len(labels), np.int64)
    for index, label in enumerate(distinct_labels):
        label_clients = np.arange(index % num_clients, num_clients, len(distinct_labels))
        rows = rng.permutation(np.flatnonzero(labels == label))
        client_indices[rows] = label_clients[np.arange(len(rows)) % len(label_clients)]
    return client_indices


def ratios(size_ratios: Sequence[float], labels: np.ndarray, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Give the clients random rows, in numbers that have these ratios."""
    return rng.permutation(_assign_in_shares(np.array(size_ratios), len(labels)))


def ratios_with_label_mixes(
    size_ratios: Sequence[float],
    mixes: Mapping[int, np.ndarray],
    label_names: Sequence[str],
    labels: np.ndarray,
    num_clients: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Partition as `ratios` does, but give the clients in `mixes` their own label mix. The others divide the rest."""
    client_sizes = np.array(size_ratios) / sum(size_ratios) * len(labels)
    label_counts = np.bincount(labels, minlength=len(label_names))
    quotas = np.zeros((num_clients, len(label_counts)))  # [client, label] → rows
    has_no_mix = np.ones(num_clients, bool)
    for client, mix in mixes.items():
        quotas[client, : len(mix)] = client_sizes[client] * mix / mix.sum()
        has_no_mix[client] = False

    requested = quotas.sum(0)
    for label, count in enumerate(label_counts):
        if requested[label] > _LABEL_MIX_TOLERANCE * count + 1:
            raise FedloomError(
                f"--label-mix asks for {requested[label]:,.0f} rows of {label_names[label]!r}, and there are "
                f"{count:,}. Change the mixes, or give those clients smaller ratios."
            )
    remaining = np.maximum(label_counts - requested, 0)
    other_sizes = client_sizes[has_no_mix]
    quotas[has_no_mix] = np.outer(other_sizes / other_sizes.sum(), remaining)

    client_indices = np.empty(len(labels), np.int64)
    for label in np.flatnonzero(label_counts).tolist():
        shares = quotas[:, label] if quotas[:, label].any() else client_sizes
        client_indices[labels == label] = rng.permutation(_assign_in_shares(shares, label_counts[label]))
    return client_indices


def _sort_by_label(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rows in order of label, and in random order within one label."""
    return np.lexsort((rng.random(len(labels)), labels))


def _assign_in_shares(shares: np.ndarray, num_rows: int) -> np.ndarray:
    """Return `num_rows` client indices, in runs whose lengths are within a row of the clients' shares."""
    boundaries = np.cumsum(shares)[:-1] / shares.sum() * num_rows
    return np.searchsorted(boundaries, np.arange(num_rows) + 0.5)
