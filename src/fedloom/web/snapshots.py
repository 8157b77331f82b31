"""Cache what is read from a run's folder until the run changes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

from fedloom.runs.files import damaged
from fedloom.runs.folder import RunFolder


class Snapshot(RunFolder):
    """A run folder that reads each of its files at most once."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        for reader in ("manifest", "config", "results", "analysis", "rounds"):
            setattr(self, reader, cache(getattr(self, reader)))


def snapshot(folder: RunFolder) -> Snapshot:
    """Return a snapshot of the run as it is now, which is the last one if nothing has changed."""
    return _cached_snapshot(folder.path, change_stamp(folder))


def change_stamp(folder: RunFolder) -> str:
    """Return a short string that changes whenever the run does."""
    paths = [
        folder.manifest_path,
        folder.config_path,
        folder.events_path,
        folder.results_path,
        folder.analysis_path,
        folder.sites_path,
    ]
    file_states = []
    for path in paths:
        with suppress(OSError):
            stat = path.stat()
            file_states.append((stat.st_mtime_ns, stat.st_size))
    return f"{hash((*file_states, folder.last_round())):x}"


@contextmanager
def wrap_damage_errors(folder: RunFolder) -> Iterator[None]:
    """Report an error in reading a run as damage to it. A file may be valid JSON, and still not what a run writes."""
    try:
        yield
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(folder.path, f"{type(error).__name__}: {error}") from error


@lru_cache(maxsize=4)
def _cached_snapshot(path: Path, stamp: str) -> Snapshot:
    """The stamp only keys the cache."""
    return Snapshot(path)
