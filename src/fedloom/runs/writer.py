"""The one writer of a run folder."""

import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from torch import Tensor

from fedloom.config import Config
from fedloom.errors import FedloomError
from fedloom.runs import checkpoints
from fedloom.runs.config_file import VERSION
from fedloom.runs.files import (
    PARTIAL,
    aside,
    exclusive,
    folder_aside,
    make_private_folder,
    open_private,
    write_json,
    writing,
)
from fedloom.runs.folder import FORMAT, RunFolder, damaged


def check_vacant(folder: RunFolder) -> None:
    """A new run takes a new or empty folder, or one whose creation was cut short."""
    path = folder.path
    if folder.manifest_path.exists():
        raise FedloomError(
            f"{path} already holds a run. Give --out another folder, or go on with {resume_command(path)}."
        )
    with writing(path):
        names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if folder.lock_path.name in names:
        names -= {folder.lock_path.name, "run.json" + PARTIAL}
        names -= {name + end for name in ("config.toml", "partition.json") for end in ("", PARTIAL)}
    if names:
        raise FedloomError(f"{path} already holds other files. Give --out a new or empty folder.")


def resume_command(path: Path) -> str:
    return f"`fedloom resume {shlex.quote(str(path))}`"


@contextmanager
def locked(folder: RunFolder) -> Iterator["RunWriter"]:
    with exclusive(folder.path, folder.lock_path):
        yield RunWriter(folder)


class RunWriter:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._events = 0  # lines

    def create(self, config: Config, manifest: Mapping[str, Any], partition: Mapping[str, Any] | None) -> None:
        """The run exists once run.json does."""
        check_vacant(self.folder)
        self.write_config(config)
        with self._writing():
            if partition:
                write_json(self.folder.partition_path, partition, indent=None)
            write_json(self.folder.manifest_path, {"format": FORMAT, "status": "running", **manifest})

    def write_config(self, config: Config) -> None:
        with self._writing(), aside(self.folder.config_path) as partial:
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
        with self._writing(), folder_aside(path) as partial:
            save(partial)

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
        with self._writing():
            make_private_folder(path.parent)
            checkpoints.save(path, tensors, header)

    def commit(
        self,
        standing: Mapping[str, Any],
        record: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        optimizer: Mapping[str, Tensor],
    ) -> None:
        """A round counts once its weights are renamed into place, so all else is written first."""
        folder, round = self.folder, standing["round"]
        with self._writing():
            with open_private(folder.events_path, "ab") as events:
                event = {"event": "round", **record, "best_round": standing["best_round"]}
                events.write(json.dumps(event, allow_nan=False).encode() + b"\n")
                events.flush()
                os.fsync(events.fileno())
            self._events += 1
            make_private_folder(folder.checkpoints)
            if optimizer:
                checkpoints.save(folder.optimizer_path(round), optimizer, {})
            checkpoints.save(folder.weights_path(round), weights, {"standing": standing, "events": self._events})
            self._prune(standing)

    def load_last(self, weights: Mapping[str, Tensor], optimizer: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """Load the last round that counts, and return its standing. It refuses a damaged run, and writes nothing."""
        folder, standing, lines = self.folder, None, len(self.folder.event_lines())
        if (round := folder.last_round()) >= 0:
            header = checkpoints.load_into(folder.weights_path(round), weights)
            if optimizer:
                checkpoints.load_into(folder.optimizer_path(round), optimizer)
            standing, self._events = header["standing"], header["events"]
        if lines < self._events:
            raise damaged(folder.events_path, f"it has {lines} of {self._events} lines")
        if lines > self._events + 1:  # a crash leaves at most one more
            raise damaged(folder.checkpoints, f"round {lines - 1} was recorded, but has no checkpoint")
        return standing

    def reopen(self, config: Config, standing: Mapping[str, Any] | None) -> None:
        """Mark the run as running, and remove whatever a crash left after the round that `load_last` found."""
        given = self.folder.manifest().get("given")
        if given is not None and config.rounds != self.folder.config().rounds:
            given = sorted({*given, "rounds"})
        self.update(status="running", reason=None, best_round=None, last_round=None, given=given)
        self.write_config(config)
        kept = self.folder.event_lines()[: self._events]
        with self._writing():
            with open_private(self.folder.events_path, "ab") as events:
                events.truncate(sum(len(line) + 1 for line in kept))
            if standing:
                self._prune(standing)

    def _prune(self, standing: Mapping[str, Any]) -> None:
        """Keep the last and the best round, each with the model that it began from."""
        folder, last, best = self.folder, standing["round"], standing["best_round"]
        kept = {folder.optimizer_path(last), *map(folder.weights_path, (last, last - 1, best, best - 1))}
        for pattern in ("round-[0-9]*.safetensors*", "optimizer-[0-9]*.safetensors*"):
            for path in set(folder.checkpoints.glob(pattern)) - kept:
                path.unlink()

    def _writing(self) -> AbstractContextManager[None]:
        exists = self.folder.manifest_path.exists()
        remedy = f"; finished rounds are safe, and {resume_command(self.folder.path)} goes on" if exists else ""
        return writing(self.folder.path, remedy)
