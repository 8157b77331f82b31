"""What a party must never forget: the privacy that it has spent, and the sums that it has helped to unmask."""

import json
import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from fedloom.runs.files import damaged, make_private_folder, open_private, sync, wrap_io_errors

_FORMAT = 1


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


class Journal:
    """A line for each entry. A resume rolls everything else back, and leaves this as it is."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self, *kinds: str) -> list[dict[str, Any]]:
        return [entry for entry in self._entries if entry["kind"] in kinds]

    def spent(self, rounds: Iterable[Mapping[str, Any]]) -> float:
        """The ε so far. It cannot be less than what the run's rounds record, unless lines have been lost."""
        spent = max((entry["epsilon"] for entry in self.entries("release")), default=0.0)
        if spent < max((each.get("epsilon", 0) for each in rounds), default=0):
            raise damaged(self.path, "it holds less ε than the rounds have spent")
        return float(spent)

    def add(self, kind: str, **entry: Any) -> None:
        """It is on the disk when this returns, and only then may the party act on it."""
        entries, entry = self._entries, {"format": _FORMAT, "kind": kind, **entry}
        with wrap_io_errors(self.path):
            make_private_folder(self.path.parent)
            with open_private(self.path, "a+b") as file:
                if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    file.seek(0)
                    file.truncate(file.read().rfind(b"\n") + 1)  # nobody acted on a line that a crash tore
                file.write(json.dumps(entry).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            for folder in self.path.parents[:3] if not entries else ():  # they may be as new as the file
                sync(folder)
        entries.append(entry)

    @cached_property
    def _entries(self) -> list[dict[str, Any]]:
        try:
            lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
            entries = [dict(json.loads(line)) for line in lines]
        except (OSError, ValueError, TypeError) as error:
            raise damaged(self.path, error) from None
        if any(entry.get("format") != _FORMAT for entry in entries):
            raise damaged(self.path, f"a line is not of format {_FORMAT}")
        return entries
