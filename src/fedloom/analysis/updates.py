"""What a run kept of one round's updates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors

from fedloom.runs.checksum import Checksum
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
    """Return the sketches of a round's updates, once their checksum is verified."""
    path = folder.updates_path(round)
    try:
        with safetensors.safe_open(path, "np") as file:
            checksum = Checksum.of_file(path, file)
            arrays = {name: file.get_tensor(name) for name in ("directions", "layer_norms")}
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None
    for name, array in sorted(arrays.items()):
        checksum.add(name, str(array.dtype), array.shape, array.data)
    checksum.verify(path)
    return RoundUpdates(checksum.header["clients"], checksum.header["layers"], **arrays)
