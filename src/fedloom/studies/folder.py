"""Read and write the files in a study's folder."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from fedloom.config.releases import CURRENT_RELEASE, FIRST_RELEASE
from fedloom.errors import FedloomError
from fedloom.runs.files import wrap_io_errors, write_json
from fedloom.runs.folder import RunFolder

FORMAT = 1
_WRITTEN_BEFORE_MANIFEST = re.compile(r"(\.lock|jobs)$|table-\d+\.csv|study\.json\.")


class StudyFolder:
    """A study on disk: its manifest and report, a record and a log for each job, and its runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_path = path / "study.json"
        self.report_path = path / "report.md"
        self.lock_path = path / ".lock"
        self.jobs = path / "jobs"

    def manifest(self) -> dict[str, Any]:
        """Return study.json, and raise if it is damaged or has another format."""
        manifest = _read_json(self.manifest_path)
        stored_format = manifest.get("format")
        if stored_format != FORMAT:
            raise FedloomError(
                f"{self.manifest_path} has format {stored_format!r}, and this fedloom reads {FORMAT}. Upgrade it."
            )
        return manifest

    def release(self) -> str:
        """Return the release whose defaults the study's runs take: the one that began the study."""
        if not self.manifest_path.exists():
            return CURRENT_RELEASE
        return str(self.manifest().get("defaults", FIRST_RELEASE))

    def check(self) -> None:
        """Raise unless the folder is new, is empty, or holds a study to resume."""
        if self.manifest_path.exists():
            self.manifest()
            return
        with wrap_io_errors(self.path):
            if not self.path.exists():
                return
            names = {entry.name for entry in self.path.iterdir()}
        if self.lock_path.name in names:  # a study may have been stopped before it wrote its manifest
            names = {name for name in names if not _WRITTEN_BEFORE_MANIFEST.match(name)}
        if names:
            raise FedloomError(f"{self.path} holds other files, and no study. Give --out a new or empty folder.")

    def run(self, name: str) -> RunFolder:
        """Return the folder of a job's run."""
        return RunFolder(self.path / "runs" / name)

    def log_path(self, name: str) -> Path:
        """Return the path of a job's log."""
        return self.jobs / f"{name}.log"

    def record(self, name: str) -> dict[str, Any] | None:
        """Return what a job measured besides its run, or its `error`. A job that never started has no record."""
        path = self._record_path(name)
        if not path.exists():
            return None
        return _read_json(path)

    def write_record(self, name: str, record: dict[str, Any]) -> None:
        """Replace a job's record."""
        with wrap_io_errors(self.path):
            write_json(self._record_path(name), record)

    def prune(self, name: str, keep: str) -> None:
        """Delete the parts of a finished run that the study's `keep` setting does not keep."""
        run = self.run(name)
        paths_to_delete = {
            "all": [],
            "model": [run.checkpoints],
            "scores": [run.checkpoints, run.path / "clients", run.model, run.adapter],
        }
        for path in paths_to_delete[keep]:
            shutil.rmtree(path, ignore_errors=True)

    def _record_path(self, name: str) -> Path:
        return self.jobs / f"{name}.json"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise FedloomError(f"{path} is damaged or missing: {error}. Remove it, and run the study again.") from None
