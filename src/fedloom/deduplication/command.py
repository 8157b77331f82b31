"""From the user's files to each party's counts: the relay's side of `dedup`."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.config import validate
from fedloom.deduplication.options import DedupOptions
from fedloom.deduplication.pool import Hosts
from fedloom.errors import FedloomError, counted, quoted_list, suggestion
from fedloom.privacy.channel import keyrings
from fedloom.privacy.psi.party import Turn
from fedloom.privacy.psi.primitives import WORD
from fedloom.privacy.psi.relay import relay
from fedloom.processes import usable_cores
from fedloom.reporting.format import roles
from fedloom.reporting.progress import Progress
from fedloom.runs.files import PRIVATE_FOLDER, make_private_folder, wrap_io_errors
from fedloom.runs.locations import Location, new_folder

# With less of both, the counting is over before another process has started.
_MANY_BYTES = 2**21
_MANY_PARTIES = 6
_NOTHING_FOUND = dict.fromkeys(["counts", "repeated_rows", "shared_rows", "leaked_rows", "output"])


def dedup(*data: object, out: Location | None = None, quiet: bool = False, **options: Any) -> dict[str, Any]:
    """Count how often each party's rows occur among all the parties, and write each party's counts and weights.

    A party is a file, a frame or a dataset; give several, or a list. It returns what `fedloom dedup --json` prints.
    """
    started, progress, settings = time.perf_counter(), Progress(quiet), _settings(options)
    sources = _sources(data)
    with ExitStack() as stack:
        folder = stack.enter_context(_folder(out))
        objects = {party: source for party, source in sources.items() if not isinstance(source, str)}
        hosts = Hosts(_groups(sources, settings.workers), objects, stack)
        parties = _read(hosts, sources, settings, progress)
        covered, carried = _count(hosts, list(parties), progress)
        paths = {party: str(folder / f"{parties[party]['name']}.csv") for party in covered}
        finished = hosts.ask({party: ({"covered": covered, "path": path}, b"") for party, path in paths.items()})
    for party, (found, counts) in finished.items():
        parties[party] |= found | {"counts": np.frombuffer(counts, WORD).tolist()}
    return {
        "parties": list(parties.values()),
        "covered": [parties[party]["name"] for party in covered],
        "held_out_by": "column" if settings.split_column else "group" if settings.group_column else "text",
        "out": str(folder),
        "bytes": carried,
        "seconds": time.perf_counter() - started,
    }


def _settings(options: Mapping[str, Any]) -> DedupOptions:
    if unknown := options.keys() - DedupOptions.model_fields.keys():
        key = min(unknown)
        remedy = suggestion(key, DedupOptions.model_fields) or " `fedloom dedup --help` lists the options."
        raise FedloomError(f"dedup has no option {key!r}.{remedy}")
    return validate(DedupOptions, options)


def _sources(data: Sequence[object]) -> dict[str, object]:
    """By the parties' names in the protocol, which are their numbers."""
    if len(data) == 1 and isinstance(data[0], list | tuple):
        data = data[0]
    if len(data) < 2:
        raise FedloomError("dedup takes two files or more, one for each party. For one file's repeats, use inspect.")
    sources = [os.fsdecode(source) if isinstance(source, os.PathLike) else source for source in data]
    seen = set()
    for name in (source for source in sources if isinstance(source, str)):
        if (status := _status(name)) and status.st_ino:
            if (status.st_dev, status.st_ino) in seen:
                raise FedloomError(f"The file {name} is named twice. Name each party's file once.")
            seen.add((status.st_dev, status.st_ino))
    return {str(number): source for number, source in enumerate(sources, 1)}


def _status(name: str) -> os.stat_result | None:
    """None for a file that is not there: its reader says what is wrong."""
    with suppress(OSError, RuntimeError, ValueError):
        return Path(name).expanduser().stat()
    return None


def _groups(sources: Mapping[str, object], workers: int | None) -> list[list[str]]:
    """The parties of each process, in even loads. Frames and pipes stay in this one, which alone can read them."""
    statuses = {party: _status(source) for party, source in sources.items() if isinstance(source, str)}
    sizes = {party: status.st_size for party, status in statuses.items() if status and status.st_size}
    sizes = {party: size for party, size in sizes.items() if not str(sources[party]).startswith(("/dev/", "/proc/"))}
    if workers is None:
        workers = usable_cores() if sum(sizes.values()) >= _MANY_BYTES or len(sources) >= _MANY_PARTIES else 1
    groups: list[list[str]] = [[] for _ in range(min(workers, len(sources)))]
    groups[0] += [party for party in sources if party not in sizes]
    for party in sorted(sizes, key=sizes.__getitem__, reverse=True):
        min(groups, key=len).append(party)
    return [groups[0], *filter(None, groups[1:])]


@contextmanager
def _folder(out: Location | None) -> Iterator[Path]:
    """A folder with nothing in it, so that no file of the user's is replaced. A failure leaves no empty one behind."""
    folder = new_folder("counts") if out is None else Path(out).expanduser()
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        with wrap_io_errors(folder):
            if not made and (not folder.is_dir() or any(folder.iterdir())):
                raise FedloomError(f"{folder} already exists, and is not an empty folder. Give --out a new name.")
            make_private_folder(folder.parent)
            folder.mkdir(PRIVATE_FOLDER, exist_ok=not made)
        yield folder
    except BaseException:
        for path in made:
            with suppress(OSError):
                path.rmdir()
        raise


def _read(hosts: Hosts, sources: Mapping[str, object], settings: DedupOptions, progress: Progress) -> dict[str, Any]:
    rings = keyrings(sources)
    pinned = {party: bytes(ring.secret.public_key).hex() for party, ring in rings.items()}
    request = {"options": settings.model_dump(exclude_unset=True), "pinned": pinned}
    files = {party: source if isinstance(source, str) else None for party, source in sources.items()}
    replies = hosts.ask({party: (request | {"file": files[party]}, bytes(rings[party].secret)) for party in sources})
    if lost := [files[party] for party in sources if party not in replies]:
        raise FedloomError(
            f"A process died as it read {quoted_list(lost)}. If memory ran out, lower --workers or --limit."
        )
    parties: dict[str, dict[str, Any]] = {party: replies[party][0] | _NOTHING_FOUND for party in sources}
    is_ambiguous = len({found["name"].casefold() for found in parties.values()}) < len(parties)
    first = next(iter(parties.values()))
    for party, found in parties.items():
        read = f"Read {counted(found['rows'], 'row')} from {found['file']}"
        for sentence in [": ".join(filter(None, [read, roles(found.pop("columns"))])) + ".", *found["notes"]]:
            progress.say(sentence)
        if found["compared"] != first["compared"]:
            raise FedloomError(
                f"A row of {first['file']} is its {' and '.join(first['compared'])}, but a row of {found['file']} is "
                f"its {' and '.join(found['compared'])}, so none could match. Give files of one kind, or say what "
                "to read in each with --task, --text or --target."
            )
        found["name"] += f"-{party}" * is_ambiguous
    return parties


def _count(hosts: Hosts, parties: list[str], progress: Progress) -> tuple[list[str], int]:
    """Whom the counts cover, and how many bytes of letters the relay carried."""
    carried = 0

    def exchange(turns: Mapping[str, Turn]) -> dict[str, bytes]:
        nonlocal carried
        requests = {
            party: ({"turn": [turn.session, turn.peer, turn.step]}, turn.letter) for party, turn in turns.items()
        }
        letters = {party: letter for party, (_, letter) in hosts.ask(requests).items()}
        carried += sum(map(len, letters.values()))
        progress.advance(sum(not letter for letter in letters.values()))
        return letters

    with progress.working(len(parties) * (len(parties) - 1)):
        progress.describe("Counting")
        covered = relay(parties, exchange)
    return covered, carried
