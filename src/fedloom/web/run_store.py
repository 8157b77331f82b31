"""The runs folder and its uploads, which are all that the dashboard can reach."""

import filecmp
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.runs.folder import RunFolder
from fedloom.studies.folder import StudyFolder

_DEPTH = 3


@dataclass(frozen=True)
class RunStore:
    root: Path  # with its links resolved

    @property
    def uploads(self) -> Path:
        return self.root / "uploads"

    def holds(self, path: Path) -> bool:
        return "\0" not in str(path) and Path(os.path.realpath(path)).is_relative_to(self.root)

    def run(self, name: str) -> RunFolder:
        """Uploaded files never count as a run, since a run's configuration is trusted."""
        path = Path(os.path.realpath(self.root / name)) if self.holds(self.root / name) else self.root
        if path == self.root or path.is_relative_to(self.uploads):
            raise FedloomError(f"{name!r} is not a run in {self.root}. Choose one from the list.")
        return RunFolder(path)

    def name_of(self, folder: RunFolder) -> str:
        return folder.path.relative_to(self.root).as_posix()

    def runs(self) -> list[RunFolder]:
        def below(path: Path, depth: int) -> Iterator[RunFolder]:
            for entry in _entries(path):
                if entry != self.uploads and not entry.is_symlink():
                    if os.path.exists((folder := RunFolder(entry)).manifest_path):  # noqa: PTH110 - Path may raise
                        yield folder
                    elif depth > 1:
                        yield from below(entry, depth - 1)

        return list(below(self.root, _DEPTH))

    def studies(self) -> dict[str, StudyFolder]:
        """By name. The runs folder may be one itself."""
        places = [self.root, *(path for path in _entries(self.root) if path != self.uploads and not path.is_symlink())]
        found = {path.relative_to(self.root).as_posix(): StudyFolder(path) for path in places}
        return {name: each for name, each in found.items() if os.path.exists(each.manifest_path)}  # noqa: PTH110

    def files(self) -> list[Path]:
        """Models that were copied there are no data."""
        return [path for path in _entries(self.uploads) if self.holds(path) and not (path / "config.json").exists()]

    def check_upload(self, name: str) -> None:
        if not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*", name) or len(os.fsencode(name)) > 200:
            raise FedloomError(f"An upload cannot be named {name!r}. Rename the file: short, with no leading dot.")

    def keep_upload(self, received: Path, name: str) -> Path:
        """A file is never replaced, since a run may rest on it: another of the same name gets a number."""
        stem, dot, suffixes = name.partition(".")
        paths = (self.uploads / (name if n == 1 else f"{stem}-{n}{dot}{suffixes}") for n in count(1))
        path = next(each for each in paths if not os.path.lexists(each) or filecmp.cmp(received, each, shallow=False))
        return path if path.exists() else received.rename(path)


def _entries(path: Path) -> list[Path]:
    try:
        return sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    except OSError:  # a file, or a folder that is gone or not ours
        return []
