"""The list of runs, which the page asks for again and again to learn what has changed."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError
from fedloom.reporting.format import headline
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.web.launcher import Launch, Launches
from fedloom.web.run_store import RunStore
from fedloom.web.snapshots import reading, stamp


def list_runs(shelf: RunStore, launches: Launches) -> list[dict[str, Any]]:
    """The newest first."""
    started = launches.all()
    # Whether a process lives is asked first, so that one which ends meanwhile is not taken to have failed.
    alive = {name for name, launch in started.items() if launch.process}
    found = {shelf.name_of(folder): entry(folder) for folder in shelf.runs()}
    for name, launch in started.items():
        has_begun = launch.has_begun(shelf.run(name))
        if name in found or name in alive or not has_begun:
            found[name] = _launched(found.get(name), launch, name in alive, has_begun and name in found)
    entries = [{"name": name} | each for name, each in found.items()]
    return sorted(entries, key=lambda each: each.get("created", "~"), reverse=True)


def entry(folder: RunFolder) -> dict[str, Any]:
    try:
        with reading(folder):
            found = _stored(folder.path, stamp(folder))
            return found | ({"status": folder.status()} if found["status"] == "running" else {})
    except FedloomError as error:
        return {"status": "damaged", "error": str(error), "created": ""}


@lru_cache(maxsize=4096)
def _stored(path: Path, stamp: str) -> dict[str, Any]:
    folder = RunFolder(path)
    manifest, config, test = folder.manifest(), folder.config(), folder.results().get("test")
    return {
        "stamp": stamp,
        "status": str(manifest["status"]),
        "created": str(manifest["created"]),
        "task": config.task,
        "clients": len(manifest["clients"]),
        "round": manifest.get("last_round", folder.last_round()),
        "rounds": config.rounds,
        "score": headline(test) if test and manifest["status"] in ENDED else None,
    }


def _launched(stored: dict[str, Any] | None, launch: Launch, is_alive: bool, has_begun: bool) -> dict[str, Any]:
    log = launch.log()
    if is_alive:
        return (stored or {}) | {"log": log, "can_stop": True} | ({} if has_begun else {"status": "starting"})
    if has_begun:
        return stored or {}
    last_line = "".join(log[-1:])  # where a command gives its error
    if stored:
        return stored | {"error": f"The run was not resumed. {last_line}".strip()}
    error = f"The run did not begin. {last_line}".strip()
    return {"status": "refused", "error": error, "log": log, "values": launch.record["values"]}
