"""Each client's part in a run, over all rounds."""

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
    name: str
    rows: int  # for training
    labels: dict[str, int]
    overall: dict[str, float]  # each label's share in the whole federation
    label_distance: float
    turns: list[Mapping[str, Any]] = field(default_factory=list)  # its record in each round that it trained in
    fits: list[Mapping[str, Any]] = field(default_factory=list)  # and in each whose head it helped to solve
    failures: Counter[str] = field(default_factory=Counter)  # rounds, by the code of the reason

    def figures(self) -> dict[str, Any]:
        """As the summary gives them: means over its rounds."""
        values = {key: [turn[key] for turn in self.turns if turn[key] is not None] for key in UPDATE_FIGURES}
        updates = {"rounds": len(self.turns)} | {key: fmean(own) if own else None for key, own in values.items()}
        return {"label_distance": self.label_distance, "updates": updates}


def client_stats(clients: Sequence[Mapping[str, Any]], rounds: Sequence[Mapping[str, Any]]) -> list[ClientStats]:
    """For each client of run.json."""
    counts = np.array([list(client["train_labels"].values()) for client in clients], np.int64)
    counts *= np.array([[client["role"] == "trains"] for client in clients])
    shares = (counts.sum(0) / max(counts.sum(), 1)).tolist()
    overall, profiles = dict(zip(clients[0]["train_labels"], shares, strict=True)), {}
    for client, distance in zip(clients, excess_distances(counts).clip(0).tolist(), strict=True):
        name = client["name"]
        profiles[name] = ClientStats(name, client["train_rows"], client["train_labels"], overall, distance)
    for record in rounds:
        for name, own in record["clients"].items():
            if "count" in own:
                profiles[name].turns.append(own)
            if "head_loss" in own:
                profiles[name].fits.append(own)
        for name in record["dropped"].keys() & profiles.keys():
            profiles[name].failures[record["dropped_codes"][name]] += 1
    return list(profiles.values())
