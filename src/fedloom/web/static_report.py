"""A run as one HTML file: the dashboard's own page, with the answers to its requests written in."""

import base64
import hashlib
import html
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.errors import FedloomError
from fedloom.runs.files import atomic_write, wrap_io_errors
from fedloom.runs.folder import RunFolder
from fedloom.web.endpoints import Endpoints
from fedloom.web.redaction import RedactedRun
from fedloom.web.run_store import RunStore
from fedloom.web.snapshots import reading, snapshot
from fedloom.web.views.overview import overview
from fedloom.web.views.rounds import rounds_with_updates
from fedloom.web.views.run_list import entry

STATIC = Path(__file__).parent / "static"
_MOST_UPDATES = 30_000  # of single clients in single rounds, at about 60 bytes each

_Stored = tuple[str, dict[str, Any], Any]  # a request's name, its arguments but the run, and its answer


def write_report(run: Path, out: Path, with_rows: bool) -> None:
    if os.path.lexists(out):
        raise FedloomError(f"{out} already exists. Give --out a new name.")
    page = report_page(run, with_rows)
    with wrap_io_errors(out), atomic_write(out) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")


def report_page(run: Path, with_rows: bool) -> str:
    folder = RunFolder(Path(os.path.realpath(run)))
    folder.manifest()
    script, style = ((STATIC / name).read_text(encoding="utf-8") for name in ("app.js", "app.css"))
    script = script.replace("</script", "<\\/script").replace("<!--", "\\x3c!--")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    answers = json.dumps(_answers(folder, with_rows), allow_nan=False).replace("<", "\\u003c")
    licences = html.escape((STATIC / "licenses.md").read_text(encoding="utf-8"))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:">
<title>{html.escape(folder.path.name)} · fedloom</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<div id="app"></div>
<script id="answers" type="application/json">{answers}</script>
<script>{script}</script>
<template>{licences}</template>
</html>
"""


def _answers(folder: RunFolder, with_rows: bool) -> list[_Stored]:
    name = folder.path.name
    with reading(folder):
        stored = snapshot(folder)
        run: dict[str, Any] = overview(RedactedRun(stored)) | {"name": name, "run": name}
        having_updates = rounds_with_updates(stored)
    listed = {key: value for key, value in entry(folder).items() if key != "error"}
    answers: list[_Stored] = [
        ("runs", {}, {"folder": "", "studies": [], "runs": [{"name": name} | listed]}),
        ("run", {}, run),
    ]
    asked = Endpoints(RunStore(folder.path.parent))

    def keep(question: str, **arguments: Any) -> dict[str, Any]:
        try:
            answer = getattr(asked, question)(run=name, **arguments)
        except FedloomError:  # its message may name a path or quote a file
            answer = {"refusal": "This view could not be made for the report. fedloom ui shows why."}
        answers.append((question, arguments, answer))
        return dict(answer)

    numbers = [each["round"] for each in run["rounds"]]
    spaced = np.linspace(0, len(numbers) - 1, min(len(numbers), max(_MOST_UPDATES // len(run["clients"]), 3)))
    for round in sorted({numbers[at] for at in spaced.round().astype(int)} | {run["best_round"] or 0}):
        if round in having_updates:
            keep("round", round=round)
        else:
            answers.append(("round", {"round": round}, {"refusal": f"No client trained in round {round}."}))
    if with_rows:
        keep("mistakes")
        if not run["labels"]:
            keep("words")
        opening = keep("opening")
        if "text" in opening:
            texts = {key: opening[key] for key in ("text", "second") if opening[key]}
            keep("attention", **texts)
            keep("vectors", **texts, place=(0, 0, 0))
    return answers
