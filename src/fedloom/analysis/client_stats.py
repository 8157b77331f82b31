"""Collect each client's part in a run, over all rounds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from fedloom.algorithms.label_skew import excess_distances

UPDATE_FIGURES = ("train_loss", "norm", "share", "cosine")  # in a client's record of a round that it trained in


@dataclass(frozen=True)
class ClientStats:
    """A client's training data, and its records from the rounds."""

    name: str
    train_rows: int
    label_counts: dict[str, int]
    federation_label_shares: dict[str, float]
    label_distance: float  # from the federation's label mix, beyond what chance explains
    updates: list[Mapping[str, Any]] = field(default_factory=list)  # its record in each round that it trained in
    head_losses: dict[int, float] = field(default_factory=dict)  # by each round whose head it helped to solve
    failures: Counter[str] = field(default_factory=Counter)  # rounds, by the code of the reason

    def mean_update(self) -> dict[str, Any]:
        """Return the number of the client's rounds, and the mean of each figure over them."""
        means: dict[str, Any] = {"rounds": len(self.updates)}
        for key in UPDATE_FIGURES:
            values = [update[key] for update in self.updates if update[key] is not None]
            means[key] = fmean(values) if values else None
        return means


def client_stats(clients: Sequence[Mapping[str, Any]], rounds: Sequence[Mapping[str, Any]]) -> list[ClientStats]:
    """Return the statistics of each client in run.json, from the records in events.jsonl."""
    counts = np.array([list(client["train_labels"].values()) for client in clients], np.int64)
    counts[[client["role"] != "trains" for client in clients]] = 0
    shares = counts.sum(0) / max(counts.sum(), 1)
    label_shares = dict(zip(clients[0]["train_labels"], shares.tolist(), strict=True))
    distances = excess_distances(counts).clip(0).tolist()

    stats = {}
    for client, distance in zip(clients, distances, strict=True):
        name = client["name"]
        distance = client.get("label_distance", distance)  # in a secure run, each client reports its own
        stats[name] = ClientStats(name, client["train_rows"], client["train_labels"], label_shares, distance)
    for record in rounds:
        for name, client_record in record["clients"].items():
            if "count" in client_record:
                stats[name].updates.append(client_record)
            if "head_loss" in client_record:
                stats[name].head_losses[record["round"]] = client_record["head_loss"]
        for name in record["dropped"].keys() & stats.keys():
            stats[name].failures[record["dropped_codes"][name]] += 1
    return list(stats.values())
