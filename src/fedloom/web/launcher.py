"""Training processes that the page has started. They outlive it, so what is known of them lies in files."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from fedloom.errors import FedloomError
from fedloom.runs.files import make_private_folder, open_private, wrap_io_errors, write_json
from fedloom.runs.folder import RunFolder
from fedloom.web.run_store import RunStore

_FORMAT = 1
_LOG_BYTES = 4000


@dataclass(frozen=True)
class Launch:
    path: Path  # of its record
    record: dict[str, Any]

    @property
    def process(self) -> psutil.Process | None:
        """None once it has ended, even if another has its number by now."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.record["pid"])
            if process.cmdline() == self.record["command"] and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def has_begun(self, folder: RunFolder) -> bool:
        """Return whether the process has written to the run.

        The run's folder is made before the process starts. So if it is gone, the user has deleted the run.
        """
        return not folder.path.exists() or _changed(folder) != self.record["before"]

    def log(self) -> list[str]:
        with contextlib.suppress(OSError), self.path.with_suffix(".log").open("rb") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            return file.read().decode(errors="replace").splitlines()[bool(start) :]
        return []


class Launches:
    def __init__(self, shelf: RunStore) -> None:
        self._shelf, self._folder, self._lock = shelf, shelf.root / ".launches", threading.Lock()

    def all(self) -> dict[str, Launch]:
        """By the name of the run."""
        found = {}
        for path in self._folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                if (record := json.loads(path.read_bytes()))["format"] == _FORMAT:
                    found[record["run"]] = Launch(path, record)
        return found

    def start(self, name: str, arguments: list[str], values: object = None) -> None:
        """`values` are the form's, for another try if the run cannot begin."""
        path = self._folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.json"
        command = [sys.executable, "-P", "-m", "fedloom", *arguments]  # -P keeps the working folder's modules out
        with self._lock, wrap_io_errors(self._folder):
            if (earlier := self.all().get(name)) and earlier.process:
                raise FedloomError(f"{name} is already running. Wait for it, or stop it.")
            run = self._shelf.run(name)
            make_private_folder(self._folder)
            make_private_folder(run.path)
            before = _changed(run)
            log_path = path.with_suffix(".log")
            log_path.unlink(missing_ok=True)  # an existing file would keep its mode
            with open_private(log_path, "xb") as log:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log, start_new_session=True
                )
            threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
            about = {"run": name, "pid": process.pid, "command": command, "before": before, "values": values}
            write_json(path, {"format": _FORMAT} | about)

    def stop(self, name: str) -> None:
        if not (launch := self.all().get(name)) or not (process := launch.process):
            raise FedloomError(f"This page is not running {name}. If it runs elsewhere, press Ctrl-C there.")
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()

    def forget(self, name: str) -> None:
        if (launch := self.all().get(name)) and not launch.process:
            with wrap_io_errors(self._folder):
                launch.path.unlink()
                launch.path.with_suffix(".log").unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it is empty only if the run never began
                self._shelf.run(name).path.rmdir()


def _changed(folder: RunFolder) -> int | None:
    return folder.manifest_path.stat().st_mtime_ns if folder.manifest_path.exists() else None
