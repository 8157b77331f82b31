"""What a run kept of one round's updates."""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors

from fedloom.runs.files import damaged
from fedloom.runs.folder import RunFolder


@dataclass(frozen=True)
class RoundUpdates:
    clients: list[str]
    layers: list[str]
    layer_norms: np.ndarray  # (clients, layers)
    directions: np.ndarray  # (clients, sampled values)

    @cached_property
    def unit_directions(self) -> np.ndarray:
        rows = self.directions.astype(np.float32)
        return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30))

    def cosines(self) -> np.ndarray:
        """Between each two clients; 0 for one whose sample is all zeros."""
        return np.asarray(np.clip(self.unit_directions @ self.unit_directions.T, -1, 1))


def read_updates(folder: RunFolder, round: int) -> RoundUpdates:
    try:
        with safetensors.safe_open(folder.updates_path(round), "np") as file:
            about = json.loads(file.metadata()["fedloom"])
            return RoundUpdates(about["clients"], about["layers"], *map(file.get_tensor, ("layer_norms", "directions")))
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(folder.updates_path(round), error) from None
