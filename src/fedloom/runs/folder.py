"""Reading a run folder. docs/runs.md describes its files. It needs no lock and no torch."""

import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedloom.config import Config, validate
from fedloom.errors import FedloomError
from fedloom.runs.config_file import read_toml
from fedloom.runs.files import PRIVATE_FILE

FORMAT = 1
ENDED = ("finished", "stopped_early", "diverged")
UPDATE_NOT_FINITE = "its update was not finite"  # a reason in a round's `dropped`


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
        if manifest.get("format") != FORMAT:
            raise FedloomError(
                f"{self.manifest_path} has format {manifest.get('format')!r}, and this fedloom reads {FORMAT}. "
                "Upgrade fedloom."
            )
        return manifest

    def config(self) -> Config:
        return validate(Config, read_toml(self.config_path))

    def results(self) -> dict[str, Any]:
        return self._read_json(self.results_path) if self.results_path.exists() else {}

    def analysis(self) -> dict[str, Any]:
        return self._read_json(self.analysis_path) if self.analysis_path.exists() else {}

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

    def last_round(self) -> int:
        """The last round that counts, or -1."""
        saved = self.checkpoints.glob(f"round-{'[0-9]' * 6}.safetensors")
        return max((int(path.stem.removeprefix("round-")) for path in saved), default=-1)

    def event_lines(self) -> list[bytes]:
        """Whole lines only: a crash may have torn the last."""
        return self.events_path.read_bytes().split(b"\n")[:-1] if self.events_path.exists() else []

    def rounds(self) -> list[dict[str, Any]]:
        """The records of the rounds that count. An ended run needs no checkpoint to vouch for them."""
        last = self.manifest().get("last_round", self.last_round())
        try:
            events = [json.loads(line) for line in self.event_lines()]
        except ValueError as error:
            raise damaged(self.events_path, error) from None
        return [event for event in events if event["event"] == "round" and event["round"] <= last]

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


def damaged(path: Path, cause: object) -> FedloomError:
    return FedloomError(f"{path} is damaged or missing: {cause}. Restore it from a copy, or train again.")
