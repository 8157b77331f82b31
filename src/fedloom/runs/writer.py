"""Write a run folder, so that a crash at any moment leaves a run that can be resumed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomli_w
from torch import Tensor

from fedloom.config import Config
from fedloom.config.decoding import ROUGES
from fedloom.config.plan import Plan
from fedloom.errors import DamagedFileError, FedloomError
from fedloom.models.flat_params import ParamLayout
from fedloom.runs import checkpoints
from fedloom.runs.config_file import VERSION
from fedloom.runs.damage import checksums_of
from fedloom.runs.files import (
    PARTIAL,
    append_json_line,
    atomic_folder,
    atomic_write,
    lock_folder,
    make_private_folder,
    open_private,
    wrap_io_errors,
    write_json,
)
from fedloom.runs.folder import FORMAT, RunFolder
from fedloom.runs.recovery import ResumePoint
from fedloom.runs.sum_files import as_tensors

# The keys that run.json has only once the run has stopped.
_ENDING_KEYS = ("reason", "reason_code", "outlier", "best_round", "last_round", "final_bytes_down")


def check_vacant(folder: RunFolder) -> None:
    """Raise `FedloomError` unless the folder is new or empty, or holds only a run whose creation was cut short."""
    path = folder.path
    if folder.manifest_path.exists():
        raise FedloomError(
            f"{path} already holds a run. Give --out another folder, or go on with {folder.resume_command()}."
        )
    with wrap_io_errors(path):
        if not path.exists():
            return
        names = {entry.name for entry in path.iterdir()}
    if folder.lock_path.name in names:
        names -= _creation_leftovers(folder)
    if names:
        raise FedloomError(f"{path} already holds other files. Give --out a new or empty folder.")


@contextmanager
def locked(folder: RunFolder) -> Iterator["RunWriter"]:
    """Lock a run folder against other processes, and yield its writer."""
    with lock_folder(folder.path, folder.lock_path):
        yield RunWriter(folder)


class RunWriter:
    """The one writer of a run folder. `locked` gives it."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._event_count = 0  # the lines of events.jsonl
        self._best_rounds: list[int] = []  # the best round as it stood after each of the last two rounds
        self._keeps_round_0 = False

    def create(self, config: Config, manifest: Mapping[str, Any], partition: Mapping[str, Any] | None) -> None:
        """Write a new run's first files. The run exists once run.json does, so that comes last."""
        check_vacant(self.folder)
        self.write_config(config)
        with self._wrap_io_errors():
            if partition:
                write_json(self.folder.partition_path, partition, indent=None)
            write_json(self.folder.manifest_path, {"format": FORMAT, "status": "running", **manifest})

    def write_config(self, config: Config) -> None:
        """Write config.toml."""
        contents = {"version": VERSION} | config.model_dump(exclude_none=True)
        with self._wrap_io_errors(), atomic_write(self.folder.config_path) as partial:
            partial.write_bytes(tomli_w.dumps(contents).encode())

    def update(self, **changes: Any) -> None:
        """Change keys of run.json. None removes a key."""
        merged = self.folder.manifest() | changes
        manifest = {key: value for key, value in merged.items() if value is not None}
        with self._wrap_io_errors():
            write_json(self.folder.manifest_path, manifest)

    def add_results(self, **results: Any) -> None:
        """Add or change keys of results.json."""
        with self._wrap_io_errors():
            write_json(self.folder.results_path, self.folder.results() | results)

    def write_folder(self, path: Path, save: Callable[[Path], None]) -> None:
        """Write model/ or adapter/, and record the checksums of its files."""
        with self._wrap_io_errors(), atomic_folder(path) as partial:
            save(partial)
            checksums = checksums_of(partial)
        recorded = self.folder.manifest().get("checksums", {})
        self.update(checksums=recorded | {path.name: checksums})

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
        """Write a tensor file that is no round's checkpoint, such as diagnostics or a personalised model."""
        with self._wrap_io_errors():
            make_private_folder(path.parent)
            checkpoints.save(path, tensors, header)

    def commit(
        self,
        state: Mapping[str, Any],
        record: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        optimizer: Mapping[str, Tensor],
    ) -> None:
        """Save a dense round: its record, the server optimiser's state, and the weights with the server state.

        A round counts once its weights are renamed into place, so all else is written first.
        """
        round = state["round"]
        with self._wrap_io_errors():
            header = self._record(state, record)
            if optimizer:
                checkpoints.save(self.folder.optimizer_path(round), optimizer, {})
            checkpoints.save(self.folder.weights_path(round), weights, header)
            self._prune(round)

    def commit_sums(
        self, state: Mapping[str, Any], record: Mapping[str, Any], links: dict[str, bytes], plan: Plan
    ) -> None:
        """Save a low-rank round: its record, and its entries in the log with the server state, by which it counts."""
        with self._wrap_io_errors():
            header = self._record(state, record) | {"plan": asdict(plan)}
            checkpoints.save(self.folder.sums_path(state["round"]), as_tensors(links), header)

    def save_weights(self, round: int, layout: ParamLayout, weights: Tensor, optimizer: Mapping[str, Tensor]) -> None:
        """Save the full weights of a low-rank round. With the optimiser's state, they are a base to resume from."""
        with self._wrap_io_errors():
            make_private_folder(self.folder.checkpoints)
            if optimizer:
                checkpoints.save(self.folder.optimizer_path(round), optimizer, {})
            checkpoints.save(self.folder.weights_path(round), layout.named(weights), {"layout": asdict(layout)})

    def keep_only_weights(self, last_round: int, best_round: int) -> None:
        """Delete the full weights of all low-rank rounds but these and round 0, and every other optimiser's state."""
        folder = self.folder
        kept = {folder.weights_path(round) for round in (0, last_round, best_round)}
        with self._wrap_io_errors():
            self._delete_all_but(kept | {folder.optimizer_path(last_round)}, "round", "optimizer")

    def _record(self, state: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
        """Append a round's line to events.jsonl, and return the header of the file by which the round will count."""
        best_round = state["best_round"]
        with open_private(self.folder.events_path, "ab") as events:
            append_json_line(events, {"event": "round", **record, "best_round": best_round})
        self._event_count += 1
        self._best_rounds = [*self._best_rounds[-1:], best_round]
        make_private_folder(self.folder.checkpoints)
        return {"standing": state, "events": self._event_count}

    def reopen(self, config: Config, point: ResumePoint | None) -> None:
        """Mark the run as running, and remove whatever was written after the round that it resumes from."""
        given = self.folder.manifest().get("given")  # the options that the user set; early runs of format 1 lack it
        if given is not None and config.rounds != self.folder.config().rounds:
            given = sorted({*given, "rounds"})
        self.update(status="running", given=given, **dict.fromkeys(_ENDING_KEYS))
        self.write_config(config)
        self._keeps_round_0 = config.best_by in ROUGES  # it is a candidate again, under the final decoding settings

        if point is None:
            last_round = -1
            self._event_count = 0
        else:
            last_round = point.state["round"]
            self._event_count = point.events
        kept_lines = self.folder.event_lines()[: self._event_count]
        last_records = self.folder.rounds_in(kept_lines[-2:])
        self._best_rounds = [record["best_round"] for record in last_records]
        self._drop_outdated_results(last_round)
        kept_bytes = sum(len(line) + 1 for line in kept_lines)
        with self._wrap_io_errors():
            if point and self.folder.logged_rounds():
                self._delete_after(last_round)
            else:
                self._prune(last_round)
            with open_private(self.folder.events_path, "ab") as events:
                events.truncate(kept_bytes)

    def _drop_outdated_results(self, last_round: int) -> None:
        """Delete results that cannot be read, and unmark those of a round that will be trained again."""
        try:
            tested_round = self.folder.results().get("best_round")
        except DamagedFileError:
            with self._wrap_io_errors():
                self.folder.results_path.unlink()
            return
        if tested_round is not None and tested_round > last_round:
            self.add_results(best_round=None)

    def _prune(self, last_round: int) -> None:
        """Delete the checkpoints that neither a resume from the last round nor one from the round before would need.

        The round before a best round stays too, since `analyze` replays the best round from it.
        """
        folder = self.folder
        kept = set()
        if self._keeps_round_0 and last_round >= 0:
            kept.add(folder.weights_path(0))
        for round in (last_round, last_round - 1):
            kept |= {folder.weights_path(round), folder.optimizer_path(round)}
        for round in self._best_rounds:
            kept |= {folder.weights_path(round), folder.weights_path(round - 1)}
        self._delete_all_but(kept, "sums", "round", "optimizer")

    def _delete_after(self, last_round: int) -> None:
        """Delete the files of the low-rank rounds after this one."""
        folder = self.folder
        kept = set()
        for round in range(last_round + 1):
            kept |= {folder.sums_path(round), folder.weights_path(round), folder.optimizer_path(round)}
        self._delete_all_but(kept, "round", "optimizer", "sums")

    def _delete_all_but(self, kept: set[Path], *kinds: str) -> None:
        """Delete the other checkpoints of these kinds, with any that were half written. The latest go first."""
        for kind in kinds:
            paths = set(self.folder.checkpoints.glob(f"{kind}-[0-9]*.safetensors*"))
            for path in sorted(paths - kept, reverse=True):
                path.unlink()

    def _wrap_io_errors(self) -> AbstractContextManager[None]:
        remedy = ""
        if self.folder.manifest_path.exists():
            remedy = f"; finished rounds are safe, and {self.folder.resume_command()} goes on"
        return wrap_io_errors(self.folder.path, remedy)


def _creation_leftovers(folder: RunFolder) -> set[str]:
    """Return the names of the files that `RunWriter.create` may have written before it was cut short."""
    names = {folder.lock_path.name, folder.manifest_path.name + PARTIAL}
    for path in (folder.config_path, folder.partition_path):
        names |= {path.name, path.name + PARTIAL}
    return names
