"""The one writer of a run folder."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from torch import Tensor

from fedloom.config import Config
from fedloom.errors import DamagedFileError, FedloomError
from fedloom.runs import checkpoints
from fedloom.runs.config_file import VERSION
from fedloom.runs.damage import checksums_of
from fedloom.runs.files import (
    PARTIAL,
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


def check_vacant(folder: RunFolder) -> None:
    """A new run takes a new or empty folder, or one whose creation was cut short."""
    path = folder.path
    if folder.manifest_path.exists():
        raise FedloomError(
            f"{path} already holds a run. Give --out another folder, or go on with {folder.resume_command()}."
        )
    with wrap_io_errors(path):
        names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if folder.lock_path.name in names:
        names -= {folder.lock_path.name, "run.json" + PARTIAL}
        names -= {name + end for name in ("config.toml", "partition.json") for end in ("", PARTIAL)}
    if names:
        raise FedloomError(f"{path} already holds other files. Give --out a new or empty folder.")


@contextmanager
def locked(folder: RunFolder) -> Iterator["RunWriter"]:
    with lock_folder(folder.path, folder.lock_path):
        yield RunWriter(folder)


class RunWriter:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._events = 0  # lines
        self._best_rounds: list[int] = []  # the best round as it stood after each of the last two rounds

    def create(self, config: Config, manifest: Mapping[str, Any], partition: Mapping[str, Any] | None) -> None:
        """The run exists once run.json does."""
        check_vacant(self.folder)
        self.write_config(config)
        with self._writing():
            if partition:
                write_json(self.folder.partition_path, partition, indent=None)
            write_json(self.folder.manifest_path, {"format": FORMAT, "status": "running", **manifest})

    def write_config(self, config: Config) -> None:
        with self._writing(), atomic_write(self.folder.config_path) as partial:
            partial.write_bytes(tomli_w.dumps({"version": VERSION} | config.model_dump(exclude_none=True)).encode())

    def update(self, **changes: Any) -> None:
        """Change run.json. None removes a key."""
        manifest = {key: value for key, value in (self.folder.manifest() | changes).items() if value is not None}
        with self._writing():
            write_json(self.folder.manifest_path, manifest)

    def add_results(self, **results: Any) -> None:
        with self._writing():
            write_json(self.folder.results_path, self.folder.results() | results)

    def write_folder(self, path: Path, save: Callable[[Path], None]) -> None:
        """Write model/ or adapter/, and record the checksums of its files."""
        with self._writing(), atomic_folder(path) as partial:
            save(partial)
            checksums = checksums_of(partial)
        recorded = self.folder.manifest().get("checksums", {})
        self.update(checksums=recorded | {path.name: checksums})

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
        with self._writing():
            make_private_folder(path.parent)
            checkpoints.save(path, tensors, header)

    def commit(
        self,
        state: Mapping[str, Any],
        record: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        optimizer: Mapping[str, Tensor],
    ) -> None:
        """A round counts once its weights are renamed into place, so all else is written first."""
        folder, round = self.folder, state["round"]
        with self._writing():
            with open_private(folder.events_path, "ab") as events:
                event = {"event": "round", **record, "best_round": state["best_round"]}
                events.write(json.dumps(event, allow_nan=False).encode() + b"\n")
                events.flush()
                os.fsync(events.fileno())
            self._events += 1
            make_private_folder(folder.checkpoints)
            if optimizer:
                checkpoints.save(folder.optimizer_path(round), optimizer, {})
            checkpoints.save(folder.weights_path(round), weights, {"standing": state, "events": self._events})
            self._best_rounds = [*self._best_rounds[-1:], state["best_round"]]
            self._prune(round)

    def reopen(self, config: Config, point: ResumePoint | None) -> None:
        """Mark the run as running, and remove whatever was written after the round that it resumes from."""
        given = self.folder.manifest().get("given")
        if given is not None and config.rounds != self.folder.config().rounds:
            given = sorted({*given, "rounds"})
        ending = dict.fromkeys(["reason", "reason_code", "outlier", "best_round", "last_round", "final_bytes_down"])
        self.update(status="running", given=given, **ending)
        self.write_config(config)
        self._events = point.events if point else 0
        kept_lines = self.folder.event_lines()[: self._events]
        self._best_rounds = [each["best_round"] for each in self.folder.rounds_in(kept_lines[-2:])]
        last_round = point.state["round"] if point else -1
        self._drop_outdated_results(last_round)
        with self._writing():
            self._prune(last_round)
            with open_private(self.folder.events_path, "ab") as events:
                events.truncate(sum(len(line) + 1 for line in kept_lines))

    def _drop_outdated_results(self, last_round: int) -> None:
        """Delete results that cannot be read, and unmark those of a round that will be trained again."""
        try:
            tested_round = self.folder.results().get("best_round")
        except DamagedFileError:
            with self._writing():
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
        for round in (last_round, last_round - 1):
            kept |= {folder.weights_path(round), folder.optimizer_path(round)}
        for round in self._best_rounds:
            kept |= {folder.weights_path(round), folder.weights_path(round - 1)}
        for pattern in ("round-[0-9]*.safetensors*", "optimizer-[0-9]*.safetensors*"):
            for path in set(folder.checkpoints.glob(pattern)) - kept:
                path.unlink()

    def _writing(self) -> AbstractContextManager[None]:
        exists = self.folder.manifest_path.exists()
        remedy = f"; finished rounds are safe, and {self.folder.resume_command()} goes on" if exists else ""
        return wrap_io_errors(self.folder.path, remedy)
