"""`fedloom study`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from fedloom.config import Config, validate
from fedloom.errors import FedloomError, counted
from fedloom.reporting.format import format_duration
from fedloom.reporting.progress import Progress
from fedloom.runs.config_file import with_absolute_paths
from fedloom.runs.files import lock_folder, make_private_folder, wrap_io_errors
from fedloom.runs.locations import Location
from fedloom.studies.folder import StudyFolder
from fedloom.studies.jobs import Job, Namer
from fedloom.studies.queue import JobQueue
from fedloom.studies.scheduler import run_jobs
from fedloom.studies.spec import RECIPES, Settings, Size, StudySpec, find, read_spec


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
    """Make a study's runs and write its report. Called again with the same `out`, it goes on where it stopped.

    `name` is a recipe or a TOML file, and `data` the folder that its paths start from. `options` are those of `train`,
    and override the study's. It returns what `fedloom study --json` prints; with `estimate`, having run nothing.
    """
    if size not in get_args(Size):
        raise FedloomError(f"--size cannot be {size!r}: give quick or paper.")
    if jobs is not None and jobs < 1:
        raise FedloomError(f"--jobs cannot be {jobs}: give at least 1.")
    path, progress = find(os.fspath(name)), Progress(quiet)
    design, is_recipe = _seeded(read_spec(path, size), seeds), path.parent == RECIPES
    source = _data_folder(design, data, None if is_recipe else path.parent)
    usual = Path("runs", path.stem + f"-{size}" * (is_recipe or size != "quick"))
    (folder := StudyFolder(Path(usual if out is None else out).expanduser().absolute())).check()
    overrides = _overrides(options)
    # Flags for the machine change no run's name, so that a study can go on on another.
    agenda = JobQueue(design, overrides, Namer(source, frozenset(overrides) & {"device", "threads", "workers"}), folder)

    from fedloom.studies import estimate as estimating
    from fedloom.studies.report import Reporter

    progress.say("Checking the runs, and timing this machine.")
    expected, total = estimating.estimate(agenda, jobs), len(agenda.jobs(guessing=True))
    left, at_once = expected.seconds, len(expected.lanes)
    if estimate:
        return {"study": str(folder.path), "jobs": total, "done": total - len(left), "seconds": expected.whole}
    before = f", with {total - len(left):,} done" * (len(left) < total)
    outlook = f" Expect roughly {format_duration(expected.whole)}, with {at_once} at a time." * bool(left)
    progress.say(f"The study has {counted(total, 'job')}{before}.{outlook}")

    reporter = Reporter(agenda, design.title or path.stem)
    ended: set[str] = set()

    def on_end(job: Job, spent: Mapping[str, float]) -> None:
        written, error = reporter.write(), agenda.failed.get(job.name)
        ended.add(job.name)
        said = f"{written['done']:,} of {written['jobs']:,} done. "
        said += f"Failed: {job.title}. {error}" if error else f"Finished: {job.title}."
        pending = [each.name for each in agenda.pending(guessing=True)]
        if seconds := expected.left(spent, ended - agenda.failed.keys(), pending):
            said += f" About {format_duration(seconds)} left."
        progress.say(said)

    with lock_folder(folder.path, folder.lock_path):
        with wrap_io_errors(folder.path):
            make_private_folder(folder.jobs)
        reporter.write()
        progress.say(f"Writing to {folder.path}.")
        try:
            run_jobs(agenda, expected.lanes, on_end)
        except KeyboardInterrupt:
            progress.say("Interrupted. The same command goes on from here.")
            raise
        for job in filter(agenda.result, agenda.jobs()):  # a study that was killed may have left some whole
            folder.prune(job.name, design.keep)
        return reporter.write(is_last=True)


def _seeded(design: StudySpec, seeds: Sequence[int] | None) -> StudySpec:
    if seeds is None:
        return design
    if not seeds or len(set(seeds)) < len(seeds):
        raise FedloomError("--seeds takes at least one seed, and each once, as in 0,1,2.")
    return design.model_copy(update={"seeds": list(seeds)})


def _data_folder(design: StudySpec, given: Location | None, usual: Path | None) -> Path:
    folder = usual if given is None else Path(given).expanduser().absolute()
    missing = [name for name in design.files if not folder or not (folder / name).exists()]
    if not folder or missing:
        where = f"{folder} lacks" if folder else "Give --data a folder that holds"
        raise FedloomError(f"{where} " + "; ".join(f"{name}, which is {design.files[name]}" for name in missing) + ".")
    return folder


def _overrides(options: Settings) -> Settings:
    """Their paths start from the working directory."""
    if "seed" in (config := validate(Config, options)).model_fields_set:
        raise FedloomError("A study sets each run's seed. Give `seeds`.")
    return with_absolute_paths(config, Path.cwd()).model_dump(include=config.model_fields_set)
