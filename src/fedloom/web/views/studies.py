"""The studies in the runs folder."""

import base64
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError
from fedloom.studies.folder import StudyFolder
from fedloom.studies.tables import cells, method
from fedloom.web.run_store import RunStore


def list_studies(shelf: RunStore) -> list[dict[str, Any]]:
    return [
        {"name": name} | _entry(folder.path, folder.manifest_path.stat().st_mtime_ns)
        for name, folder in shelf.studies().items()
    ]


@lru_cache(maxsize=256)
def _entry(path: Path, stamp: int) -> dict[str, Any]:
    try:
        manifest = StudyFolder(path).manifest()
        return {
            "stamp": str(stamp),
            "title": str(manifest["title"]),
            "done": manifest["done"],
            "jobs": manifest["jobs"],
        }
    except (FedloomError, KeyError):  # opening it says why
        return {"stamp": str(stamp), "title": path.name, "done": 0, "jobs": 0}


def study_view(shelf: RunStore, name: str) -> dict[str, Any]:
    if not (folder := shelf.studies().get(name)):
        raise FedloomError(f"{name!r} is not a study in {shelf.root}. Choose one from the list.")

    def picture(file: str | None) -> str | None:
        if not file or not shelf.holds(path := folder.path / file) or path.suffix != ".svg" or not path.is_file():
            return None
        return "data:image/svg+xml;base64," + base64.b64encode(path.read_bytes()).decode()

    try:
        study = folder.manifest()
        tables = [
            {"title": table["title"], "axes": len(table["axes"]), "cells": cells(table), "plot": picture(table["plot"])}
            | {"runs": [[shelf.name_of(folder.run(run)) for run in row["runs"]] for row in table["rows"]]}
            for table in study["tables"]
        ]
        found = {key: study[key] for key in ("title", "about", "done", "jobs", "failed")}
        return found | {"method": method(study["seeds"]), "tables": tables}
    except (LookupError, TypeError, ValueError) as error:
        raise FedloomError(f"{folder.manifest_path} is damaged: {error!r}. Run the study again.") from error
