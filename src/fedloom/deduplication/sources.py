"""Check the data that `dedup` is given, and assign its parties to processes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.processes import usable_cores

# With less of both, the counting is over before another process has started.
_MIN_BYTES_FOR_WORKERS = 2**21
_MIN_PARTIES_FOR_WORKERS = 6


def party_sources(data: Sequence[object]) -> dict[str, object]:
    """Return each party's file name, frame or dataset, by the party's name in the protocol, which is its number."""
    if len(data) == 1 and isinstance(data[0], list | tuple):
        data = data[0]
    if len(data) < 2:
        raise FedloomError("dedup takes two files or more, one for each party. For one file's repeats, use inspect.")
    sources = {}
    for number, source in enumerate(data, 1):
        if isinstance(source, os.PathLike):
            source = os.fsdecode(source)
        sources[str(number)] = source
    _check_distinct_files([source for source in sources.values() if isinstance(source, str)])
    return sources


def assign_to_workers(sources: Mapping[str, object], workers: int | None) -> list[list[str]]:
    """Return the parties of each process, in even loads.

    The first process is this one. Frames and pipes stay in it, since no other can read them.
    """
    file_sizes = _file_sizes(sources)
    if workers is None:
        is_large = sum(file_sizes.values()) >= _MIN_BYTES_FOR_WORKERS or len(sources) >= _MIN_PARTIES_FOR_WORKERS
        workers = usable_cores() if is_large else 1

    local_group = [party for party in sources if party not in file_sizes]
    child_count = min(workers, len(sources)) - 1
    child_groups: list[list[str]] = [[] for _ in range(child_count)]
    largest_first = sorted(file_sizes, key=lambda party: file_sizes[party], reverse=True)
    for party in largest_first:
        smallest_group = min([local_group, *child_groups], key=len)
        smallest_group.append(party)
    return [local_group, *(group for group in child_groups if group)]


def _check_distinct_files(file_names: list[str]) -> None:
    """Raise `FedloomError` if two names lead to one file."""
    seen = set()
    for name in file_names:
        status = _stat(name)
        if status is None or not status.st_ino:  # some file systems have no inode numbers
            continue
        identity = (status.st_dev, status.st_ino)
        if identity in seen:
            raise FedloomError(f"The file {name} is named twice. Name each party's file once.")
        seen.add(identity)


def _file_sizes(sources: Mapping[str, object]) -> dict[str, int]:
    """Return the size of each party's file, for those that another process could read."""
    sizes = {}
    for party, source in sources.items():
        if not isinstance(source, str) or source.startswith(("/dev/", "/proc/")):
            continue
        status = _stat(source)
        if status is not None and status.st_size:
            sizes[party] = status.st_size
    return sizes


def _stat(file_name: str) -> os.stat_result | None:
    """Return a file's status, or None if it is not there. Its reader will say what is wrong."""
    try:
        return Path(file_name).expanduser().stat()
    except (OSError, RuntimeError, ValueError):
        return None
