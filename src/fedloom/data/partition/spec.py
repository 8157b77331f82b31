"""Parse the value of --partition, such as `dirichlet:0.5`, into a strategy and what that needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedloom.data.partition import strategies
from fedloom.errors import FedloomError, suggestion

DEFAULT_CLIENTS = 10
MAX_RATIO = 1e12  # and so for any other real number in a partition


@dataclass(frozen=True)
class Partition:
    """A strategy with its parameters."""

    assign: Callable[[np.ndarray, int, np.random.Generator], np.ndarray]  # see `strategies`
    uses_labels: bool = False
    num_clusters: int | None = None  # it partitions by this many clusters of the texts, whatever labels there are
    count_clients: Callable[[np.ndarray], int] | None = None  # from the labels, where the partition decides that
    default_clients: int = DEFAULT_CLIENTS
    size_ratios: Sequence[float] = ()  # of `ratios`


def _dirichlet(alpha: str) -> Partition:
    return Partition(partial(strategies.dirichlet, _parse_positive(alpha)), uses_labels=True)


def _shards(count: str) -> Partition:
    num_shards = _parse_integer(count, minimum=1)
    default_clients = min(num_shards, DEFAULT_CLIENTS)
    return Partition(partial(strategies.shards, num_shards), uses_labels=True, default_clients=default_clients)


def _quantity(alpha: str, min_rows: str = "1") -> Partition:
    return Partition(partial(strategies.quantity, _parse_positive(alpha), _parse_integer(min_rows, minimum=0)))


def _per_class(rows: str) -> Partition:
    """Make clients of about that many rows for each class, on average (Agarwal et al. 2023)."""
    rows_per_class = _parse_integer(rows, minimum=1)

    def count_clients(labels: np.ndarray) -> int:
        rows_per_client = rows_per_class * len(np.unique(labels))
        return math.ceil(len(labels) / rows_per_client)

    return Partition(strategies.stratified, uses_labels=True, count_clients=count_clients)


def _ratios(first: str, *rest: str) -> Partition:
    size_ratios = [_parse_positive(word) for word in (first, *rest)]
    assign = partial(strategies.ratios, size_ratios)
    return Partition(assign, count_clients=lambda labels: len(size_ratios), size_ratios=size_ratios)


def _clusters(count: str, mode: str | None = None) -> Partition:
    num_clusters = _parse_integer(count, minimum=2)
    if mode is None:
        return Partition(strategies.label_per_client, num_clusters=num_clusters, default_clients=num_clusters)
    if mode == "even":
        return Partition(strategies.stratified, num_clusters=num_clusters)
    raise ValueError(mode)


# An example of each partition, and the function that builds it from the words after the colon.
PARTITIONS: dict[str, Callable[..., Partition]] = {
    "iid": lambda: Partition(strategies.iid),
    "blocks": lambda: Partition(strategies.blocks),
    "dirichlet:0.5": _dirichlet,
    "shards:20": _shards,
    "quantity:0.5,10": _quantity,
    "per-class:30": _per_class,
    "ratios:40,20,40": _ratios,
    "clusters:8,even": _clusters,
}


def parse_partition(spec: str) -> Partition:
    """Return the partition that `NAME[:ARGUMENT,...]` describes. `file:PATH` is not one of these."""
    name, colon, argument_list = spec.partition(":")
    examples = {example.partition(":")[0]: example for example in PARTITIONS}
    if name not in examples:
        known = ", ".join([*examples, "file:PATH"])
        raise FedloomError(f"--partition cannot be {spec!r}: give one of {known}.{suggestion(name, examples)}")
    example = examples[name]
    arguments = [word.strip() for word in argument_list.split(",")] if colon else []
    try:
        return PARTITIONS[example](*arguments)
    except (ValueError, TypeError):  # a bad argument, or a wrong number of them
        if ":" in example:
            example += ", with numbers above 0"
        raise FedloomError(f"--partition cannot be {spec!r}: write it as in {example}.") from None


def _parse_integer(word: str, minimum: int) -> int:
    value = int(word)
    if value < minimum:
        raise ValueError(word)
    return value


def _parse_positive(word: str) -> float:
    value = float(word)
    if not 0 < value < MAX_RATIO:
        raise ValueError(word)
    return value
