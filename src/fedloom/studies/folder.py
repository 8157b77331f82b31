"""A study's folder."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError
from fedloom.runs.files import wrap_io_errors, write_json
from fedloom.runs.folder import RunFolder

FORMAT = 1
_FIRST_WRITTEN = r"(\.lock|jobs)$|table-\d+\.csv|study\.json\."


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.manifest_path, self.report_path = path, path / "study.json", path / "report.md"
        self.lock_path, self.jobs = path / ".lock", path / "jobs"

    def manifest(self) -> dict[str, Any]:
        manifest = _read(self.manifest_path)
        if manifest.get("format") != FORMAT:
            found = manifest.get("format")
            raise FedloomError(
                f"{self.manifest_path} has format {found!r}, and this fedloom reads {FORMAT}. Upgrade it."
            )
        return manifest

    def check(self) -> None:
        """A study takes a new folder, or goes on in a study's."""
        if self.manifest_path.exists():
            self.manifest()
            return
        with wrap_io_errors(self.path):
            names = {entry.name for entry in self.path.iterdir()} if self.path.exists() else set()
            if self.lock_path.name in names:  # its creation may have been cut short
                names = {name for name in names if not re.match(_FIRST_WRITTEN, name)}
            if names:
                raise FedloomError(f"{self.path} holds other files, and no study. Give --out a new or empty folder.")

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / "runs" / name)

    def log_path(self, name: str) -> Path:
        return self.jobs / f"{name}.log"

    def record(self, name: str) -> dict[str, Any] | None:
        """What a job that has ended found beside its run, or its `error`."""
        return _read(path) if (path := self.jobs / f"{name}.json").exists() else None

    def write_record(self, name: str, record: dict[str, Any]) -> None:
        with wrap_io_errors(self.path):
            write_json(self.jobs / f"{name}.json", record)

    def prune(self, name: str, keep: str) -> None:
        run = self.run(name)
        lesser = [run.checkpoints, run.path / "clients", run.model, run.adapter]
        for path in lesser[: {"all": 0, "model": 1, "scores": 4}[keep]]:
            shutil.rmtree(path, ignore_errors=True)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise FedloomError(f"{path} is damaged or missing: {error}. Remove it, and run the study again.") from None
