"""The log of sums in a run's folder, which is the checkpoint of low-rank rounds.

Each round has a file with its entries and the server state. Full weights are saved only now and then. Those of any
other round are rebuilt from the last that were saved before it, which is called its base.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.errors import DamagedFileError
from fedloom.protocol import serialization
from fedloom.protocol.sums import Link, LogEntry
from fedloom.runs import checkpoints
from fedloom.runs.folder import RunFolder


@dataclass(frozen=True)
class StoredRound:
    """What the log holds of one round."""

    header: dict[str, Any]
    links: dict[str, bytes]  # each as it was sent, by name

    def entries(self) -> list[LogEntry]:
        """Return the entries that lead to the round's model, in order. One that was given up is left out."""
        entries = []
        name = self.header["standing"]["last_sum"]
        while name in self.links:
            link: Link = serialization.from_bytes(self.links[name])
            entries.append(link.entry)
            name = link.previous
        return entries[::-1]


def as_tensors(links: dict[str, bytes]) -> dict[str, Tensor]:
    """Return serialised entries as the tensors of a round's file."""
    return {name: torch.from_numpy(np.frombuffer(data, np.uint8).copy()) for name, data in links.items()}


def read_round(folder: RunFolder, round: int) -> StoredRound:
    """Read a round's file. Raise `DamagedFileError` if it is not what was written."""
    header, tensors = checkpoints.load(folder.sums_path(round))
    return StoredRound(header, {name: tensor.numpy().tobytes() for name, tensor in tensors.items()})


class BaseFinder:
    """Finds the saved weights from which a round can be rebuilt. It verifies no file twice."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._damage: dict[Path, DamagedFileError | None] = {}

    def base_of(self, round: int, *, needs_optimizer: bool) -> int:
        """Return the last base from which intact files lead to this round, or raise `DamagedFileError`."""
        folder = self._folder
        for base in range(round, 0, -1):
            paths = [folder.weights_path(base)]
            if needs_optimizer or base < round:
                paths.append(folder.optimizer_path(base))
            if all(path.exists() and not self._damage_of(path) for path in paths):
                return base
            self._verify(folder.sums_path(base))
        self._verify(folder.weights_path(0))  # the optimiser has no state yet
        return 0

    def _verify(self, path: Path) -> None:
        damage = self._damage_of(path)
        if damage:
            raise damage

    def _damage_of(self, path: Path) -> DamagedFileError | None:
        if path not in self._damage:
            try:
                checkpoints.verify(path)
                self._damage[path] = None
            except DamagedFileError as damage:
                self._damage[path] = damage
        return self._damage[path]
