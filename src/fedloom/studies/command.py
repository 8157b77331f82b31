"""Run a study from start to end: the function behind `fedloom study`."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from fedloom.config import Config, validate
from fedloom.errors import FedloomError, counted
from fedloom.reporting.format import format_duration
from fedloom.reporting.progress import Progress
from fedloom.runs.config_file import with_absolute_paths
from fedloom.runs.files import lock_folder, make_private_folder, wrap_io_errors
from fedloom.runs.locations import Location
from fedloom.studies.folder import StudyFolder
from fedloom.studies.jobs import JobFactory, StudyJob
from fedloom.studies.queue import JobQueue
from fedloom.studies.scheduler import run_jobs
from fedloom.studies.spec import RECIPES, Settings, Size, StudySpec, find_spec_file, read_spec

if TYPE_CHECKING:
    from fedloom.studies.estimate import Estimate
    from fedloom.studies.report import ReportWriter

# Given as flags, these change no job's name, so that a study can be continued on another machine.
_MACHINE_OPTIONS = frozenset({"device", "threads", "workers"})


def study(
    name: Location,
    *,
    data: Location | None = None,
    size: Size = "quick",
    seeds: Sequence[int] | None = None,
    out: Location | None = None,
    jobs: int | None = None,
    estimate: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train a study's runs and write its report. Called again with the same `out`, it resumes where it stopped.

    `name` is a recipe or a TOML file, and `data` the folder that its paths start from. `options` are those of `train`,
    and override the study's. It returns what `fedloom study --json` prints. With `estimate`, it trains nothing.
    """
    if size not in get_args(Size):
        raise FedloomError(f"--size cannot be {size!r}: give quick or paper.")
    if jobs is not None and jobs < 1:
        raise FedloomError(f"--jobs cannot be {jobs}: give at least 1.")
    progress = Progress(quiet)
    spec_path = find_spec_file(os.fspath(name))
    spec = _with_seeds(read_spec(spec_path, size), seeds)
    data_folder = _data_folder(spec, spec_path, data)
    folder = _study_folder(spec_path, size, out)
    folder.check()
    overrides = _validate_overrides(options)
    job_factory = JobFactory(data_folder, folder.release(), ignored_options=_MACHINE_OPTIONS.intersection(overrides))
    queue = JobQueue(spec, overrides, job_factory, folder)

    # These import torch and matplotlib, which a mistake in the study's file should not have to wait for.
    from fedloom.studies.estimate import estimate_study
    from fedloom.studies.report import ReportWriter

    progress.say("Checking the runs, and timing this machine.")
    forecast = estimate_study(queue, jobs)
    job_count = len(queue.jobs(provisional=True))
    if estimate:
        done_count = job_count - len(forecast.job_seconds)
        return {"study": str(folder.path), "jobs": job_count, "done": done_count, "seconds": forecast.total_seconds}
    progress.say(_describe_forecast(forecast, job_count))

    report = ReportWriter(queue, spec.title or spec_path.stem)
    with lock_folder(folder.path, folder.lock_path):
        with wrap_io_errors(folder.path):
            make_private_folder(folder.jobs)
        report.write()
        progress.say(f"Writing to {folder.path}.")
        try:
            run_jobs(queue, forecast.slots, partial(_report_job_end, queue, report, forecast, progress))
        except KeyboardInterrupt:
            progress.say("Interrupted. The same command goes on from here.")
            raise
        for job in queue.jobs():  # a study that was killed may have left finished runs unpruned
            if queue.result(job):
                folder.prune(job.name, spec.keep)
        return report.write(is_last=True)


def _with_seeds(spec: StudySpec, seeds: Sequence[int] | None) -> StudySpec:
    if seeds is None:
        return spec
    if not seeds or len(set(seeds)) < len(seeds):
        raise FedloomError("--seeds takes at least one seed, and each once, as in 0,1,2.")
    return spec.model_copy(update={"seeds": list(seeds)})


def _data_folder(spec: StudySpec, spec_path: Path, data: Location | None) -> Path:
    """Return the folder that the study's paths start from, and raise unless it holds the files that the study lists."""
    if data is not None:
        folder = Path(data).expanduser().absolute()
    elif spec_path.parent == RECIPES:
        raise FedloomError(f"Give --data a folder that holds {_describe_files(spec.files)}.")
    else:
        folder = spec_path.parent
    missing = {name: source for name, source in spec.files.items() if not (folder / name).exists()}
    if missing:
        raise FedloomError(f"{folder} lacks {_describe_files(missing)}.")
    return folder


def _describe_files(sources: Mapping[str, str]) -> str:
    return "; ".join(f"{name}, which is {source}" for name, source in sources.items())


def _study_folder(spec_path: Path, size: Size, out: Location | None) -> StudyFolder:
    if out is not None:
        path = Path(out)
    elif spec_path.parent == RECIPES or size != "quick":
        path = Path("runs", f"{spec_path.stem}-{size}")
    else:
        path = Path("runs", spec_path.stem)
    return StudyFolder(path.expanduser().absolute())


def _validate_overrides(options: Settings) -> Settings:
    """Return the options that override the study's, with their paths resolved from the working directory."""
    config = validate(Config, options)
    if "seed" in config.model_fields_set:
        raise FedloomError("A study sets each run's seed. Give `seeds`.")
    return with_absolute_paths(config, Path.cwd()).model_dump(include=config.model_fields_set)


def _describe_forecast(forecast: "Estimate", job_count: int) -> str:
    done_count = job_count - len(forecast.job_seconds)
    message = f"The study has {counted(job_count, 'job')}"
    if done_count:
        message += f", with {done_count:,} done"
    message += "."
    if forecast.job_seconds:
        message += f" Expect roughly {format_duration(forecast.total_seconds)}, with {len(forecast.slots)} at a time."
    return message


def _report_job_end(
    queue: JobQueue,
    report: "ReportWriter",
    forecast: "Estimate",
    progress: Progress,
    job: StudyJob,
    elapsed: Mapping[str, float],
    finished: set[str],
) -> None:
    """Rewrite the report, and say how the job ended and how much time is left."""
    manifest = report.write()
    message = f"{manifest['done']:,} of {manifest['jobs']:,} done. "
    error = queue.failed.get(job.name)
    if error:
        message += f"Failed: {job.title}. {error}"
    else:
        message += f"Finished: {job.title}."
    pending = [other.name for other in queue.pending(provisional=True)]
    seconds_left = forecast.seconds_left(elapsed, finished, pending)
    if seconds_left:
        message += f" About {format_duration(seconds_left)} left."
    progress.say(message)
