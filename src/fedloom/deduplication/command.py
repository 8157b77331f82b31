"""`fedloom.dedup`: have the parties read their files, relay their messages, and collect their counts."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.config import validate
from fedloom.deduplication.options import DedupOptions
from fedloom.deduplication.pool import WorkerPool
from fedloom.deduplication.sources import assign_to_workers, party_sources
from fedloom.deduplication.worker import PSI_STEP, READ, WRITE, Message
from fedloom.errors import FedloomError, counted, quoted_list, suggestion
from fedloom.privacy.channel import keyrings
from fedloom.privacy.psi.party import Turn
from fedloom.privacy.psi.primitives import WORD
from fedloom.privacy.psi.relay import relay
from fedloom.reporting.format import describe_columns
from fedloom.reporting.progress import Progress
from fedloom.runs.files import PRIVATE_FOLDER, make_private_folder, wrap_io_errors
from fedloom.runs.locations import Location, new_folder

_Reports = dict[str, dict[str, Any]]  # each party's entry in the result, by its name in the protocol

# What a report holds until its party has written its counts. One that drops out never does.
_NO_COUNTS = dict.fromkeys(["counts", "repeated_rows", "shared_rows", "leaked_rows", "output"])


def dedup(*data: object, out: Location | None = None, quiet: bool = False, **options: Any) -> dict[str, Any]:
    """Count how often each party's rows occur among all the parties, and write each party's counts and weights.

    A party is a file, a frame or a dataset; give several, or a list. It returns what `fedloom dedup --json` prints.
    """
    start_time = time.perf_counter()
    progress = Progress(quiet)
    settings = _validate_options(options)
    sources = party_sources(data)
    in_memory_sources = {party: source for party, source in sources.items() if not isinstance(source, str)}
    with ExitStack() as stack:
        folder = stack.enter_context(_output_folder(out))
        pool = WorkerPool(assign_to_workers(sources, settings.workers), in_memory_sources, stack)
        reports = _read_parties(pool, sources, settings)
        _announce_and_check(reports, progress)
        _make_names_unique(reports)
        covered, relayed_bytes = _count(pool, list(reports), progress)
        _write_counts(pool, reports, covered, folder)
    return {
        "parties": list(reports.values()),
        "covered": [reports[party]["name"] for party in covered],
        "held_out_by": _held_out_by(settings),
        "out": str(folder),
        "bytes": relayed_bytes,
        "seconds": time.perf_counter() - start_time,
    }


def _validate_options(options: Mapping[str, Any]) -> DedupOptions:
    unknown = options.keys() - DedupOptions.model_fields.keys()
    if unknown:
        key = min(unknown)
        remedy = suggestion(key, DedupOptions.model_fields) or " `fedloom dedup --help` lists the options."
        raise FedloomError(f"dedup has no option {key!r}.{remedy}")
    return validate(DedupOptions, options)


@contextmanager
def _output_folder(out: Location | None) -> Iterator[Path]:
    """Yield an empty folder, so that no file of the user's is replaced. A failure leaves no new, empty one behind."""
    folder = new_folder("counts") if out is None else Path(out).expanduser()
    new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    already_exists = not new_folders
    try:
        with wrap_io_errors(folder):
            if already_exists and not _is_empty_folder(folder):
                raise FedloomError(f"{folder} already exists, and is not an empty folder. Give --out a new name.")
            make_private_folder(folder.parent)
            folder.mkdir(PRIVATE_FOLDER, exist_ok=already_exists)
        yield folder
    except BaseException:
        for path in new_folders:
            with suppress(OSError):
                path.rmdir()
        raise


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _read_parties(pool: WorkerPool, sources: Mapping[str, object], settings: DedupOptions) -> _Reports:
    """Give each party its keys and have it read its rows. Return what each has read."""
    keyring_of = keyrings(sources)
    public_keys = {party: bytes(keyring.secret.public_key).hex() for party, keyring in keyring_of.items()}
    options = settings.model_dump(exclude_unset=True)
    files = {party: source for party, source in sources.items() if isinstance(source, str)}
    requests = {}
    for party, keyring in keyring_of.items():
        fields = {"file": files.get(party), "options": options, "public_keys": public_keys}
        requests[party] = Message(READ, fields, bytes(keyring.secret))

    replies = pool.ask(requests)
    unread_files = [files.get(party) for party in sources if party not in replies]
    if unread_files:
        raise FedloomError(
            f"A process died as it read {quoted_list(unread_files)}. If memory ran out, lower --workers or --limit."
        )
    return {party: replies[party].fields | _NO_COUNTS for party in sources}


def _announce_and_check(reports: _Reports, progress: Progress) -> None:
    """Say what each party has read. Raise `FedloomError` unless all compare the same parts of a row."""
    first = next(iter(reports.values()))
    for report in reports.values():
        sentence = f"Read {counted(report['rows'], 'row')} from {report['file']}"
        column_roles = describe_columns(report.pop("columns"))
        if column_roles:
            sentence += f": {column_roles}"
        progress.say(f"{sentence}.")
        for note in report["notes"]:
            progress.say(note)
        if report["compared"] != first["compared"]:
            raise FedloomError(
                f"A row of {first['file']} is its {' and '.join(first['compared'])}, but a row of {report['file']} is "
                f"its {' and '.join(report['compared'])}, so none could match. Give files of one kind, or say what "
                "to read in each with --task, --text or --target."
            )


def _make_names_unique(reports: _Reports) -> None:
    """Add each party's number to its name if any two names are alike, since the names become file names."""
    distinct_names = {report["name"].casefold() for report in reports.values()}
    if len(distinct_names) < len(reports):
        for party, report in reports.items():
            report["name"] += f"-{party}"


def _count(pool: WorkerPool, parties: list[str], progress: Progress) -> tuple[list[str], int]:
    """Run the private set intersections. Return whom the counts cover, and how many bytes were relayed."""
    relayed_bytes = 0

    def exchange(turns: Mapping[str, Turn]) -> dict[str, bytes]:
        nonlocal relayed_bytes
        requests = {}
        for party, turn in turns.items():
            fields = {"session": turn.session, "peer": turn.peer, "step": turn.step}
            requests[party] = Message(PSI_STEP, fields, turn.peer_message)
        messages = {party: reply.payload for party, reply in pool.ask(requests).items()}
        relayed_bytes += sum(len(message) for message in messages.values())
        finished = [party for party, message in messages.items() if not message]
        progress.advance(len(finished))
        return messages

    with progress.working(len(parties) * (len(parties) - 1)):  # both sides of each pair
        progress.describe("Counting")
        covered = relay(parties, exchange)
    return covered, relayed_bytes


def _write_counts(pool: WorkerPool, reports: _Reports, covered: list[str], folder: Path) -> None:
    """Have each covered party write its table, and add its counts to its report."""
    requests = {}
    for party in covered:
        path = folder / f"{reports[party]['name']}.csv"
        requests[party] = Message(WRITE, {"covered": covered, "path": str(path)})
    for party, reply in pool.ask(requests).items():
        reports[party].update(reply.fields)
        reports[party]["counts"] = np.frombuffer(reply.payload, WORD).tolist()


def _held_out_by(settings: DedupOptions) -> str:
    if settings.split_column:
        return "column"
    if settings.group_column:
        return "group"
    return "text"
