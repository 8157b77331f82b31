"""Which client holds each row: the one that the data names, or the one that a partition deals it to."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.config import DataOptions
from fedloom.config.client_names import find_clients
from fedloom.data.labels import vocabulary
from fedloom.data.load import Rows
from fedloom.data.partition import strategies
from fedloom.errors import FedloomError, quoted_list

Embed = Callable[[Sequence[str]], np.ndarray]  # a vector for each text
_VERSION = 1


@dataclass(frozen=True)
class Assignment:
    names: list[str]
    places: np.ndarray  # each row's place in `names`
    clusters: np.ndarray | None = None  # each row's, where they decided the deal


def assign_by_name(files: list[Rows]) -> Assignment | None:
    """None unless the data says whose each row is."""
    if given := list(chain.from_iterable(rows.clients or () for rows in files)):
        places = {name: place for place, name in enumerate(sorted(set(given)))}
        return Assignment(list(places), np.fromiter((places[name] for name in given), np.int64))
    if len(files) > 1:
        return Assignment(_file_names(files), np.repeat(np.arange(len(files)), [len(rows.texts) for rows in files]))
    return None


def assign_by_partition(
    config: DataOptions, rows: Rows, labels: np.ndarray, label_names: list[str], embed: Embed | None
) -> Assignment:
    spec = config.partition or "iid"
    if spec.startswith("file:"):
        return _load(Path(spec.removeprefix("file:")).expanduser(), config, rows)
    partition = strategies.parse(spec)
    # A group is dealt whole, under the label of its first row.
    seen: dict[str, int] = {}
    units = np.array([seen.setdefault(group, len(seen)) for group in rows.groups or ()] or range(len(labels)))
    firsts, clusters = np.unique(units, return_index=True)[1], None
    if partition.clusters or (not label_names and (partition.reads_labels or config.label_mix)):
        assert embed
        label_names = [str(number + 1) for number in range(partition.clusters or config.clusters)]
        labels = clusters = _clustered(rows, len(label_names), config.seed, embed)
    count = partition.clients(labels[firsts]) if partition.clients else None
    names = _names(config, count or config.clients or min(partition.usual_clients, len(firsts)))
    if len(names) > len(firsts):
        asked = f"--partition makes {len(names):,} clients" if count else f"--clients is {len(names):,}"
        raise FedloomError(
            f"{asked}, but {rows.source} has only {len(firsts):,} "
            f"{'groups' if rows.groups else 'rows'} to deal{' within --limit' * bool(config.limit)}"
            f"{' in the --sample' * bool(config.sample)}. " + ("Ask for fewer." if count else "Lower --clients.")
        )
    if config.label_mix:
        mixes = dict(_mix(entry, names, label_names) for entry in config.label_mix)
        partition = replace(partition, deal=partial(strategies.mixed, partition.parts, mixes, label_names))
    places = partition.deal(labels[firsts], len(names), seeds.generator(config.seed, "partition"))
    return Assignment(names, places[units], clusters)


def check(config: DataOptions) -> None:
    """Refuse a misspelt partition before any file is read."""
    spec = config.partition or "iid"
    if (spec.startswith("file:") or not strategies.parse(spec).parts) and config.label_mix:
        raise FedloomError("--label-mix needs each client's size. Add --partition ratios:A,B,...")


def refuse_idle_clusters(config: DataOptions, owners: Assignment) -> None:
    is_used = owners.clusters is not None and not strategies.parse(config.partition or "iid").clusters
    if not is_used and not config.is_default("clusters"):
        raise FedloomError("--clusters stands in for labels, and this deal needs none. For K of them, use clusters:K.")


def partition_record(owners: Assignment, rows: Rows) -> dict[str, Any]:
    """What `file:PATH` reads, as JSON. Clients are numbered from 1."""
    found = {"version": _VERSION, "texts": _digest(rows), "clients": len(owners.names)}
    return found | {"owners": (owners.places + 1).tolist()}


def _load(path: Path, config: DataOptions, rows: Rows) -> Assignment:
    try:
        stored = json.loads(path.read_bytes())
        version, texts, count, places = (stored[key] for key in ("version", "texts", "clients", "owners"))
        if version == _VERSION and not set(places) <= set(range(1, count + 1)):
            raise ValueError(f"its owners are not all from 1 to {count}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FedloomError(
            f"Cannot read the partition {path}: {getattr(error, 'strerror', None) or repr(error)}. "
            "Name a run's partition.json, or a file that `inspect --save-partition` wrote."
        ) from None
    if version != _VERSION:
        raise FedloomError(f"{path} has version {version!r}, and this fedloom reads {_VERSION}. Upgrade fedloom.")
    if texts != _digest(rows) or len(places) != len(rows.texts):
        raise FedloomError(
            f"{path} deals {len(places):,} other rows than the {len(rows.texts):,} of {rows.source}. "
            "Give the data, and the --limit or --sample, that it was saved with."
        )
    if rows.groups and len(set(zip(rows.groups, places, strict=True))) > len(set(rows.groups)):
        raise FedloomError(f"{path} deals a group to several clients. Save it again with this --group-column.")
    return Assignment(_names(config, count), np.array(places, np.int64) - 1)


def _digest(rows: Rows) -> str:
    digest = hashlib.sha256()
    for text in rows.texts:
        digest.update(text.encode(errors="replace") + b"\0")
    return digest.hexdigest()


def _names(config: DataOptions, count: int) -> list[str]:
    if config.clients not in (None, count):
        raise FedloomError(
            f"--partition {config.partition} makes {count:,} clients, and --clients is {config.clients:,}. "
            "Leave --clients out."
        )
    return [f"client-{number:0{len(str(count))}}" for number in range(1, count + 1)]


def _clustered(rows: Rows, count: int, seed: int, embed: Embed) -> np.ndarray:
    """k-means++ (Arthur and Vassilvitskii 2007) on the texts' embeddings."""
    from sklearn.cluster import KMeans  # it takes a second to import

    if (distinct := len(set(rows.texts))) < count:
        raise FedloomError(
            f"{rows.source} has {distinct} different texts, too few for {count} clusters. Ask for fewer."
        )
    means = KMeans(count, n_init=3, random_state=seeds.derive(seed, "clusters") % 2**32)
    return np.asarray(means.fit_predict(embed(rows.texts)), np.int64)


def _mix(entry: str, clients: list[str], labels: list[str]) -> tuple[int, np.ndarray]:
    client, _, listed = entry.partition(":")
    pairs = [item.rpartition("=") for item in listed.split(",")]
    try:
        parts = {label.strip(): float(part) for label, _, part in pairs}
    except ValueError:
        parts = {}
    if not all(0 <= part < 1e12 for part in parts.values()) or not any(parts.values()):
        raise FedloomError(f"--label-mix cannot be {entry!r}. Name a client and its labels' parts, as in 1:a=3,b=1.")
    mix = np.zeros(len(labels))
    for given, label in vocabulary.match(parts, labels).items():
        if label is None:
            raise FedloomError(
                f"--label-mix names {given!r}, but the labels are {quoted_list(labels, 20)}. Name those."
            )
        mix[labels.index(label)] = parts[given]
    return clients.index(find_clients("--label-mix", [client.strip()], clients)[0]), mix


def _file_names(files: list[Rows]) -> list[str]:
    """Stems, with as much of the path as it takes to tell them apart."""
    if len({rows.name for rows in files}) == len(files):
        return [rows.name for rows in files]
    paths = [Path(rows.source) for rows in files]
    if not all(path.exists() for path in paths):
        return [f"{rows.name}-{number}" for number, rows in enumerate(files, 1)]
    for path, times in Counter(path.resolve() for path in paths).items():
        if times > 1:
            raise FedloomError(f"{path} is named {times} times. Name each client's file once.")
    parts = [path.absolute().parts for path in paths]
    depth = next(n for n in range(1, max(map(len, parts)) + 1) if len({each[-n:] for each in parts}) == len(parts))
    return ["/".join(each[-depth:]) for each in parts]
