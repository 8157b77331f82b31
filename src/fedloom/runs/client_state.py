"""The state that a client keeps to itself between rounds. It lies on disk, so memory does not grow with the clients."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fedloom.runs import checkpoints
from fedloom.runs.files import make_private_folder, wrap_io_errors

_STATE_FILES = "state-[0-9][0-9][0-9][0-9][0-9][0-9].safetensors"
_KEPT_VERSIONS = 2


class StateStore:
    """The last two versions of one client's state. A version is the number of rounds that the client had trained in.

    The server raises that participation count only once a round counts. So a version from a lost round is never asked
    for, and the client's next round writes over it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, version: int, tensors: Mapping[str, Tensor]) -> None:
        """Fill the tensors with this version of the state. Version 0 leaves them as they are."""
        if version:
            checkpoints.load_into(self._path(version), tensors)

    def latest_version(self) -> int:
        """Return the newest version that has been saved, or 0 if there is none."""
        versions = [int(path.stem.removeprefix("state-")) for path in self.folder.glob(_STATE_FILES)]
        return max(versions, default=0)

    def verify(self, version: int) -> None:
        """Raise `DamagedFileError` unless this version of the state is intact."""
        self.load(version, {})

    def save(self, version: int, tensors: Mapping[str, Tensor]) -> None:
        """Save the tensors as this version, and delete the version that is no longer needed."""
        with wrap_io_errors(self.folder):
            make_private_folder(self.folder)
            self._path(version - _KEPT_VERSIONS).unlink(missing_ok=True)
            checkpoints.save(self._path(version), tensors, {})

    def _path(self, version: int) -> Path:
        return self.folder / f"state-{version:06}.safetensors"
