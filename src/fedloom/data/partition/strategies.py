"""Ways to deal one file to simulated clients. Each takes the rows' label numbers, and gives each row's client."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedloom.errors import FedloomError, suggestion


def blocks(labels: np.ndarray, clients: int, random: np.random.Generator) -> np.ndarray:
    """Equal runs in file order."""
    return np.arange(len(labels)) * clients // len(labels)


def iid(labels: np.ndarray, clients: int, random: np.random.Generator) -> np.ndarray:
    return random.permutation(blocks(labels, clients, random))


def dirichlet(alpha: float, labels: np.ndarray, clients: int, random: np.random.Generator) -> np.ndarray:
    """Each label's rows go to the clients in shares drawn from Dir(α), which skews label mixes and sizes together."""
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = random.permutation(np.flatnonzero(labels == label))
        owners[rows] = _in_shares(random.dirichlet(np.full(clients, alpha)), len(rows))
    return owners


def shards(count: int, labels: np.ndarray, clients: int, random: np.random.Generator) -> np.ndarray:
    """Rows sorted by label are cut into equal shards, which go to clients at random (McMahan et al. 2017)."""
    if not clients <= count <= len(labels):
        raise FedloomError(
            f"--partition shards:{count} counts all shards, so with {clients:,} clients and {len(labels):,} rows "
            "it must lie between those two. Change it, or --clients."
        )
    owners = np.empty(len(labels), np.int64)
    owners[_by_label(labels, random)] = (random.permutation(count) % clients)[blocks(labels, count, random)]
    return owners


def quantity(alpha: float, least: int, labels: np.ndarray, clients: int, random: np.random.Generator) -> np.ndarray:
    """Each client gets `least` rows, and a share of the rest drawn from Dir(α). Labels play no part."""
    if least * clients > len(labels):
        raise FedloomError(
            f"--partition asks for {least:,} rows for each of {clients:,} clients, and there are {len(labels):,}. "
            "Lower one of them."
        )
    spare = _in_shares(random.dirichlet(np.full(clients, alpha)), len(labels) - least * clients)
    return random.permutation(np.concatenate([np.repeat(np.arange(clients), least), spare]))


def evenly(labels: np.ndarray, clients: int, random: np.random.Generator) -> np.ndarray:
    """Clients differ by at most one row, in all and of each label."""
    owners = np.empty(len(labels), np.int64)
    owners[_by_label(labels, random)] = np.arange(len(labels)) % clients
    return owners


def apart(labels: np.ndarray, clients: int, random: np.random.Generator) -> np.ndarray:
    """A label to a client. Where the two differ in number, the more numerous take turns."""
    kinds, owners = np.unique(labels), np.empty(len(labels), np.int64)
    for place, label in enumerate(kinds):
        holders, rows = np.arange(place % clients, clients, len(kinds)), np.flatnonzero(labels == label)
        owners[random.permutation(rows)] = holders[np.arange(len(rows)) % len(holders)]
    return owners


def ratios(parts: Sequence[float], labels: np.ndarray, clients: int, random: np.random.Generator) -> np.ndarray:
    return random.permutation(_in_shares(np.array(parts), len(labels)))


def mixed(
    parts: Sequence[float],
    mixes: Mapping[int, np.ndarray],
    names: Sequence[str],
    labels: np.ndarray,
    clients: int,
    random: np.random.Generator,
) -> np.ndarray:
    """As `ratios`, where some clients ask for their own share of each label. The others divide what is left."""
    sizes, held = np.array(parts) / sum(parts) * len(labels), np.bincount(labels, minlength=len(names))
    wanted, is_free = np.zeros((clients, len(held))), np.ones(clients, bool)
    for client, mix in mixes.items():
        wanted[client, : len(mix)], is_free[client] = sizes[client] * mix / mix.sum(), False
    is_short = wanted.sum(0) > 1.02 * held + 1  # shares that are typed cannot add up exactly
    for label in np.flatnonzero(is_short).tolist():
        raise FedloomError(
            f"--label-mix asks for {wanted[:, label].sum():,.0f} rows of {names[label]!r}, and there are "
            f"{held[label]:,}. Change the mixes, or give those clients smaller ratios."
        )
    wanted[is_free] = np.outer(sizes[is_free] / sizes[is_free].sum(), np.maximum(held - wanted.sum(0), 0))
    owners = np.empty(len(labels), np.int64)
    for label in np.flatnonzero(held).tolist():
        shares = wanted[:, label] if wanted[:, label].any() else sizes
        owners[labels == label] = random.permutation(_in_shares(shares, held[label]))
    return owners


def _by_label(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The rows in order of label, and at random within one."""
    return np.lexsort((random.random(len(labels)), labels))


def _in_shares(shares: np.ndarray, rows: int) -> np.ndarray:
    """That many owners, in runs whose lengths are within a row of their shares."""
    return np.searchsorted(np.cumsum(shares)[:-1] / shares.sum() * rows, np.arange(rows) + 0.5)


@dataclass(frozen=True)
class Partition:
    deal: Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
    reads_labels: bool = False
    clusters: int | None = None  # it deals by this many clusters, whatever labels there are
    clients: Callable[[np.ndarray], int] | None = None  # from the labels, where the partition itself decides that
    usual_clients: int = 10
    parts: Sequence[float] = ()  # of `ratios`


def _per_class(rows: float) -> Partition:
    """Clients of about that many rows for each class, on average (Agarwal et al. 2023)."""
    return Partition(evenly, True, clients=lambda labels: math.ceil(len(labels) / (rows * len(np.unique(labels)))))


def _whole(word: str, least: int = 1) -> int:
    if int(word) < least:
        raise ValueError(word)
    return int(word)


def _positive(word: str) -> float:
    if not 0 < float(word) < 1e12:
        raise ValueError(word)
    return float(word)


def _ratios(first: str, *rest: str) -> Partition:
    parts = [_positive(word) for word in (first, *rest)]
    return Partition(partial(ratios, parts), clients=lambda labels: len(parts), parts=parts)


def _clusters(count: str, how: str | None = None) -> Partition:
    deal, clients = {None: (apart, _whole(count, 2)), "even": (evenly, 10)}[how]
    return Partition(deal, clusters=_whole(count, 2), usual_clients=clients)


# An example of each, and what makes it from the words after the colon.
PARTITIONS: dict[str, Callable[..., Partition]] = {
    "iid": lambda: Partition(iid),
    "blocks": lambda: Partition(blocks),
    "dirichlet:0.5": lambda alpha: Partition(partial(dirichlet, _positive(alpha)), True),
    "shards:20": lambda count: Partition(partial(shards, _whole(count)), True, usual_clients=min(int(count), 10)),
    "quantity:0.5,10": lambda alpha, least="1": Partition(partial(quantity, _positive(alpha), _whole(least, 0))),
    "per-class:30": lambda rows: _per_class(_whole(rows)),
    "ratios:40,20,40": _ratios,
    "clusters:8,even": _clusters,
}


def parse(spec: str) -> Partition:
    name, colon, arguments = spec.partition(":")
    examples = {example.partition(":")[0]: example for example in PARTITIONS}
    if name not in examples:
        known = ", ".join([*examples, "file:PATH"])
        raise FedloomError(f"--partition cannot be {spec!r}: give one of {known}.{suggestion(name, examples)}")
    try:
        return PARTITIONS[examples[name]](*map(str.strip, arguments.split(",")) if colon else ())
    except (ValueError, TypeError, KeyError):
        numbers = ", with numbers above 0" * (":" in examples[name])
        raise FedloomError(f"--partition cannot be {spec!r}: write it as in {examples[name]}{numbers}.") from None
