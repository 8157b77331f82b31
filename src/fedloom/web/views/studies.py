"""List and show the studies in the runs folder."""

import base64
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError
from fedloom.studies.folder import StudyFolder
from fedloom.studies.tables import ResultTable, describe_figures, table_cells
from fedloom.web.run_store import RunStore


def list_studies(store: RunStore) -> list[dict[str, Any]]:
    """Return each study's name, title and progress."""
    entries = []
    for name, folder in store.studies().items():
        mtime = folder.manifest_path.stat().st_mtime_ns
        entries.append({"name": name} | _read_entry(folder.path, mtime))
    return entries


def study_view(store: RunStore, name: str) -> dict[str, Any]:
    """Return a study's tables as text, with their plots and the names of their runs."""
    folder = store.studies().get(name)
    if folder is None:
        raise FedloomError(f"{name!r} is not a study in {store.root}. Choose one from the list.")
    try:
        manifest = folder.manifest()
        view = {key: manifest[key] for key in ("title", "about", "done", "jobs", "failed")}
        view["method"] = describe_figures(manifest["seeds"])
        view["tables"] = [_table_view(store, folder, table) for table in manifest["tables"]]
    except (LookupError, TypeError, ValueError) as error:
        raise FedloomError(f"{folder.manifest_path} is damaged: {error!r}. Run the study again.") from error
    return view


@lru_cache(maxsize=256)
def _read_entry(path: Path, mtime: int) -> dict[str, Any]:
    try:
        manifest = StudyFolder(path).manifest()
        return {
            "stamp": str(mtime),
            "title": str(manifest["title"]),
            "done": manifest["done"],
            "jobs": manifest["jobs"],
        }
    except (FedloomError, KeyError):  # opening it says why
        return {"stamp": str(mtime), "title": path.name, "done": 0, "jobs": 0}


def _table_view(store: RunStore, folder: StudyFolder, table: ResultTable) -> dict[str, Any]:
    return {
        "title": table["title"],
        "axes": len(table["axes"]),
        "cells": table_cells(table),
        "plot": _plot_url(store, folder, table["plot"]),
        "runs": [[store.name_of(folder.run(run)) for run in row["runs"]] for row in table["rows"]],
    }


def _plot_url(store: RunStore, folder: StudyFolder, file_name: str | None) -> str | None:
    """Return a plot as a data URL, or None unless it is an SVG file in the runs folder."""
    if not file_name:
        return None
    path = folder.path / file_name
    if not store.contains(path) or path.suffix != ".svg" or not path.is_file():
        return None
    return "data:image/svg+xml;base64," + base64.b64encode(path.read_bytes()).decode()
