"""Do one job of a study, and write its record."""

import tempfile
from pathlib import Path
from typing import Any

from fedloom.api.train import resume
from fedloom.config import AnalysisOptions
from fedloom.errors import as_fedloom_error, first_line
from fedloom.models.process_settings import borrowing_process
from fedloom.reporting.logs import log_error, logging_to_terminal
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import RunFolder
from fedloom.simulation.inputs import gather_inputs
from fedloom.studies.folder import StudyFolder
from fedloom.studies.jobs import StudyJob
from fedloom.studies.psi_benchmark import time_psi
from fedloom.studies.spec import Settings
from fedloom.training.analyses.analyze import analyze, kept_and_dropped_mauve
from fedloom.training.start import start_simulation


def work(study: str, job: dict[str, Any], analyses: list[str], slot: Settings, analysis_options: Settings) -> None:
    """Do a job, and write what it measured, or its error, into its record. The arguments come as JSON."""
    folder = StudyFolder(Path(study))
    study_job = StudyJob(**job)
    record: dict[str, Any]
    with logging_to_terminal():
        try:
            if study_job.is_psi_benchmark:
                record = time_psi(**study_job.options)
            else:
                options = _with_slot(study_job.options, slot)
                record = _train_and_analyze(folder, study_job.name, options, analyses, analysis_options)
        except Exception as error:  # whatever went wrong in one run, the study goes on
            log_error(error)
            record = {"error": str(as_fedloom_error(error) or first_line(error))}
    folder.write_record(study_job.name, record)


def _with_slot(options: Settings, slot: Settings) -> Settings:
    """Return the options with the slot's GPU, and with its threads unless the study sets them."""
    merged = slot | options
    if "device" in slot:
        merged["device"] = slot["device"]
    if options.get("workers", 1) > 1 and "threads" not in options:
        merged["threads"] = None  # the workers divide the cores among themselves
    return merged


def _train_and_analyze(
    folder: StudyFolder, name: str, options: Settings, analyses: list[str], analysis_options: Settings
) -> dict[str, Any]:
    run = folder.run(name)
    if run.manifest_path.exists():
        resume(run.path, device=options.get("device"), **_data_paths(options))
    else:
        _train(run.path, options)
    record: dict[str, Any] = {"analyze": analysis_options, "rounds": len(run.rounds())}
    if "slope" in analyses:
        record["slope"] = _measure_slope(folder, run, options, analysis_options)
    if "mauve" in analyses:
        mauve_options = AnalysisOptions(mauve=True, **analysis_options)
        record["mauve"] = kept_and_dropped_mauve(run, mauve_options, _data_paths(options), Progress(quiet=False))
    return record


@borrowing_process()
def _train(out: Path, options: Settings) -> RunFolder:
    """Train a run. Models are compared only if the study lists `candidates`, since its runs should share one model."""
    others = {key: value for key, value in options.items() if key != "data"}
    inputs = gather_inputs(options["data"], None, others)
    return start_simulation(inputs, out, Progress(quiet=False), compares_fits=bool(options.get("candidates")))


def _measure_slope(folder: StudyFolder, run: RunFolder, options: Settings, analysis_options: Settings) -> Any:
    """Return the slope that `analyze --slope` gives, or None if the run did not improve or has no test scores."""
    if not run.manifest()["best_round"] or not run.results().get("test"):
        return None
    limits = {key: value for key, value in analysis_options.items() if key == "most_clients"}
    slope_options = AnalysisOptions(slope=True, **limits)
    with tempfile.TemporaryDirectory(dir=folder.jobs) as scratch:
        if not run.checkpoints.exists():
            # It was pruned before the slope was asked for. It is trained again, and the first copy is left as it is.
            run = _train(Path(scratch), options)
        return analyze(run, slope_options, _data_paths(options), quiet=False)["slope"]["slope"]


def _data_paths(options: Settings) -> Settings:
    """Return the options that name data files, which may have moved since the run began."""
    return {key: options[key] for key in ("data", "val", "test") if isinstance(options.get(key), list | str)}
