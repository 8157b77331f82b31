"""What a client keeps to itself between rounds. It lies on disk, so memory does not grow with the clients."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fedloom.runs import checkpoints
from fedloom.runs.files import make_private_folder, wrap_io_errors


class StateStore:
    """A version is the number of turns after which it was saved.

    The server counts a turn only once its round counts. So a version from a lost round is never asked for, and the
    next turn writes over it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, turns: int, tensors: Mapping[str, Tensor]) -> None:
        """Fill the tensors with the state after that many turns. Before the first they are left as they are."""
        if turns:
            checkpoints.load_into(self._path(turns), tensors)

    def last_turn(self) -> int:
        """Return the number of turns after which the newest state was saved, or 0 if there is none."""
        saved = self.folder.glob(f"state-{'[0-9]' * 6}.safetensors")
        return max((int(path.stem.removeprefix("state-")) for path in saved), default=0)

    def verify(self, turns: int) -> None:
        """Raise `DamagedFileError` unless the state after that many turns is intact."""
        self.load(turns, {})

    def save(self, turns: int, tensors: Mapping[str, Tensor]) -> None:
        with wrap_io_errors(self.folder):
            make_private_folder(self.folder)
            self._path(turns - 2).unlink(missing_ok=True)
            checkpoints.save(self._path(turns), tensors, {})

    def _path(self, turns: int) -> Path:
        return self.folder / f"state-{turns:06}.safetensors"
