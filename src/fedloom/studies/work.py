"""Doing one job."""

import shutil
import traceback
from pathlib import Path
from typing import Any

from fedloom.api.analysis import analyze, minor_mauve
from fedloom.api.progress import Progress
from fedloom.api.training import resume, train
from fedloom.config import Analyzing
from fedloom.errors import FedloomError
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.studies.counting import time_count
from fedloom.studies.design import Settings
from fedloom.studies.folder import StudyFolder
from fedloom.studies.jobs import Job


def work(study: str, job: dict[str, Any], needs: list[str], machine: Settings, analyzing: Settings) -> None:
    """Its outcome goes into the job's record, an error too."""
    folder, own = StudyFolder(Path(study)), Job(**job)
    try:
        if own.is_count:
            record: dict[str, Any] = time_count(**own.options)
        else:
            record = _run(folder.run(own.name), machine | own.options, needs, analyzing)
    except FedloomError as error:
        record = {"error": str(error)}
    except Exception as error:  # whatever went wrong in one run, the study goes on
        traceback.print_exc()
        record = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
    folder.write_record(own.name, record)


def _run(run: RunFolder, options: Settings, needs: list[str], analyzing: Settings) -> dict[str, Any]:
    moved = {key: options[key] for key in ("data", "val", "test") if isinstance(options.get(key), list | str)}
    if "slope" in needs and run.manifest_path.exists() and run.status() in ENDED and not run.checkpoints.exists():
        shutil.rmtree(run.path)  # it was pruned before the slope was asked for
    if run.manifest_path.exists():
        resume(run.path, device=options.get("device"), **moved)
    else:
        train(out=run.path, **options)
    record: dict[str, Any] = {}
    if "slope" in needs:
        asked = Analyzing(slope=True, **{key: value for key, value in analyzing.items() if key == "most_clients"})
        has_one = run.manifest()["best_round"] and run.results().get("test")
        record["slope"] = analyze(run, asked, moved, quiet=False)["slope"]["slope"] if has_one else None
    if "mauve" in needs:
        record["mauve"] = minor_mauve(run, Analyzing(mauve=True, **analyzing), moved, Progress(quiet=False))
    return record
