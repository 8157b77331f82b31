"""Doing one job."""

import tempfile
from pathlib import Path
from typing import Any

from fedloom.api.analyze import analyze, minor_mauve
from fedloom.api.train import resume, train
from fedloom.config import AnalysisOptions
from fedloom.errors import as_fedloom_error, first_line
from fedloom.reporting.logs import log_error, logging_to_terminal
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import RunFolder
from fedloom.studies.folder import StudyFolder
from fedloom.studies.jobs import Job
from fedloom.studies.psi_benchmark import time_count
from fedloom.studies.spec import Settings


def work(study: str, job: dict[str, Any], needs: list[str], machine: Settings, analyzing: Settings) -> None:
    """Its outcome goes into the job's record, an error too."""
    folder, own = StudyFolder(Path(study)), Job(**job)
    with logging_to_terminal():
        try:
            if own.is_count:
                record: dict[str, Any] = time_count(**own.options)
            else:
                record = _run(folder, own.name, _placed(own.options, machine), needs, analyzing)
        except Exception as error:  # whatever went wrong in one run, the study goes on
            log_error(error)
            record = {"error": str(as_fedloom_error(error) or first_line(error))}
    folder.write_record(own.name, record)


def _placed(options: Settings, machine: Settings) -> Settings:
    """The lane gives what the study leaves open. Workers share its threads."""
    placed = machine | {key: value for key, value in options.items() if key != "device" or "device" not in machine}
    return placed | ({"threads": None} if options.get("workers", 1) > 1 and "threads" not in options else {})


def _run(folder: StudyFolder, name: str, options: Settings, needs: list[str], analyzing: Settings) -> dict[str, Any]:
    moved = {key: options[key] for key in ("data", "val", "test") if isinstance(options.get(key), list | str)}
    if (run := folder.run(name)).manifest_path.exists():
        resume(run.path, device=options.get("device"), **moved)
    else:
        train(out=run.path, **options)
    record: dict[str, Any] = {"analyze": analyzing, "rounds": len(run.rounds())}
    if "slope" in needs and not (run.manifest()["best_round"] and run.results().get("test")):
        record["slope"] = None
    elif "slope" in needs:
        asked = AnalysisOptions(slope=True, **{key: value for key, value in analyzing.items() if key == "most_clients"})
        with tempfile.TemporaryDirectory(dir=folder.jobs) as aside:
            # A run that was pruned before the slope was asked for is made again, and the first is left as it is.
            whole = run if run.checkpoints.exists() else RunFolder(train(out=aside, **options).path)
            record["slope"] = analyze(whole, asked, moved, quiet=False)["slope"]["slope"]
    if "mauve" in needs:
        record["mauve"] = minor_mauve(run, AnalysisOptions(mauve=True, **analyzing), moved, Progress(quiet=False))
    return record
