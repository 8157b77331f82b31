"""Run folders that are read once for each state that they reach."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path

from fedloom.runs.files import damaged
from fedloom.runs.folder import RunFolder


class Snapshot(RunFolder):
    def __init__(self, path: Path, stamp: str) -> None:
        """The stamp only keys the cache."""
        super().__init__(path)
        for reader in ("manifest", "config", "results", "analysis", "rounds"):
            setattr(self, reader, cache(getattr(self, reader)))


def stamp(folder: RunFolder) -> str:
    """It changes whenever the run does."""
    files = folder.manifest_path, folder.config_path, folder.events_path, folder.results_path, folder.analysis_path
    states = [(found.st_mtime_ns, found.st_size) for path in (*files, folder.sites_path) if (found := _stat(path))]
    return f"{hash((*states, folder.last_round())):x}"


def snapshot(folder: RunFolder) -> Snapshot:
    return _recent(folder.path, stamp(folder))


@contextmanager
def reading(folder: RunFolder) -> Iterator[None]:
    """A file may be sound JSON, and still not what a run writes."""
    try:
        yield
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(folder.path, f"{type(error).__name__}: {error}") from error


_recent = lru_cache(maxsize=4)(Snapshot)


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
