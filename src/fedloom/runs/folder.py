"""Reading a run folder. docs/reference/runs.md describes its files. It needs no lock and no torch."""

import hashlib
import json
import shlex
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedloom.config import Config, validate
from fedloom.errors import DamagedFileError, FedloomError
from fedloom.runs.config_file import read_toml
from fedloom.runs.files import PRIVATE_FILE, damaged
from fedloom.runs.records import read_manifest, read_round

FORMAT = 1
_LAST_OPTION = "reference"  # of those that every config.toml holds
ENDED = ("finished", "stopped_early", "diverged")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_path, self.config_path = path / "run.json", path / "config.toml"
        self.events_path, self.results_path = path / "events.jsonl", path / "results.json"
        self.checkpoints, self.lock_path = path / "checkpoints", path / ".lock"
        self.model, self.adapter = path / "model", path / "adapter"
        self.partition_path, self.analysis_path = path / "partition.json", path / "analysis.json"
        self.journal_path, self.sites_path = path / "journal.jsonl", path / "sites.jsonl"

    def manifest(self) -> dict[str, Any]:
        if not self.manifest_path.is_file():
            raise FedloomError(f"{self.path} holds no run: it has no run.json. Name a folder that `train` wrote.")
        manifest = self._read_json(self.manifest_path)
        if "format" not in manifest:
            raise damaged(self.manifest_path, "it has no `format`")
        if manifest["format"] != FORMAT:
            raise FedloomError(
                f"{self.manifest_path} has format {manifest.get('format')!r}, and this fedloom reads {FORMAT}. "
                "Upgrade fedloom."
            )
        return read_manifest(self.manifest_path, manifest)

    def config(self) -> Config:
        options = read_toml(self.config_path)
        # Users may edit the file, so it has no checksum. But one that was cut short must not fall back on defaults.
        if _LAST_OPTION not in options:
            raise damaged(self.config_path, f"it ends before its last option, `{_LAST_OPTION}`")
        return validate(Config, options)

    def results(self) -> dict[str, Any]:
        if not self.results_path.exists():
            return {}
        try:
            return self._read_json(self.results_path)
        except DamagedFileError as damage:
            raise damage.with_remedy(self.rebuild_remedy()) from None

    def analysis(self) -> dict[str, Any]:
        if not self.analysis_path.exists():
            return {}
        try:
            return self._read_json(self.analysis_path)
        except DamagedFileError as damage:
            raise damage.with_remedy("Delete it; `fedloom analyze` makes it again.") from None

    def status(self) -> str:
        """As recorded, except that a run whose writer has died is interrupted."""
        status: str = self.manifest()["status"]
        return "interrupted" if status == "running" and not self._is_locked() else status

    def weights_path(self, round: int) -> Path:
        return self.checkpoints / f"round-{round:06}.safetensors"

    def check_unpruned(self) -> None:
        if not self.checkpoints.exists():
            lack, keep = ("checkpoints", '"all"') if self.model.exists() else ("model", '"model" or "all"')
            raise FedloomError(
                f"{self.path} keeps no {lack}. Train again from its config.toml; a study needs keep = {keep}."
            )

    def kept_weights(self, round: int) -> Path:
        """To read. A study prunes its runs."""
        self.check_unpruned()
        return self.weights_path(round)

    def optimizer_path(self, round: int) -> Path:
        return self.checkpoints / f"optimizer-{round:06}.safetensors"

    def updates_path(self, round: int) -> Path:
        return self.path / "updates" / f"round-{round:06}.safetensors"

    def client_folder(self, name: str) -> Path:
        """Named by a digest, since a client's name is any text."""
        return self.path / "clients" / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]

    def personal_path(self, name: str) -> Path:
        return self.client_folder(name) / "personal.safetensors"

    def saved_rounds(self) -> list[int]:
        """Return the rounds that have a checkpoint, in order."""
        saved = self.checkpoints.glob(f"round-{'[0-9]' * 6}.safetensors")
        return sorted(int(path.stem.removeprefix("round-")) for path in saved)

    def last_round(self) -> int:
        """Return the last round that counts, or -1."""
        return max(self.saved_rounds(), default=-1)

    def event_lines(self) -> list[bytes]:
        """Whole lines only: a crash may have torn the last."""
        return self.events_path.read_bytes().split(b"\n")[:-1] if self.events_path.exists() else []

    def rounds(self) -> list[dict[str, Any]]:
        """The records of the rounds that count. An ended run needs no checkpoint to vouch for them."""
        final_round = self.manifest().get("last_round")
        last = self.last_round() if final_round is None else final_round
        records = [record for record in self.rounds_in(self.event_lines()) if record["round"] <= last]
        if final_round is not None and len(records) != final_round + 1:
            raise damaged(self.events_path, f"it has {len(records)} of {final_round + 1} lines")
        return records

    def rounds_in(self, lines: list[bytes]) -> list[dict[str, Any]]:
        """Return the records in these lines of events.jsonl."""
        try:
            return [read_round(self.events_path, json.loads(line)) for line in lines]
        except ValueError as error:
            raise damaged(self.events_path, error) from None

    def resume_command(self) -> str:
        """Return the command that resumes this run, for a message."""
        return f"`fedloom resume {shlex.quote(str(self.path))}`"

    def rebuild_remedy(self) -> str:
        """Return the remedy for a damaged model or results, which a resume makes again from the checkpoints."""
        if self.saved_rounds():
            return f"{self.resume_command()} makes it again."
        return self.restore_or_retrain()

    def restore_or_retrain(self) -> str:
        """Return the remedy for a damaged file that nothing in the run can replace."""
        manifest = self.manifest()
        if "served" in manifest or "site" in manifest:
            return "Restore it from a copy, or have the sites train again."
        command = f"fedloom train --config {shlex.quote(str(self.config_path))}"
        return f"Restore it from a copy, or make the run again with `{command}`."

    def _is_locked(self) -> bool:
        try:
            with FileLock(self.lock_path, timeout=0, mode=PRIVATE_FILE):
                return False
        except Timeout:
            return True
        except OSError:  # a folder that we may not write, such as an archived one
            return False

    def _read_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise damaged(path, error) from None
