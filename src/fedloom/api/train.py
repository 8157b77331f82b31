"""Start a run, or go on with one."""

from pathlib import Path
from typing import Any

from fedloom.api.run import Run
from fedloom.errors import FedloomError
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import RunFolder
from fedloom.runs.locations import Location
from fedloom.simulation.inputs import gather_inputs
from fedloom.sites.pki.kit import require_flare
from fedloom.training.resume import ResumeOptions, resume_simulation
from fedloom.training.start import start_simulation
from fedloom.training.workers.launch import serve_first_worker


def train(
    data: object = None,
    *,
    config: Location | None = None,
    out: Location | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Fine-tune a model across simulated clients.

    `data` is a path, a pandas frame, a Hugging Face dataset, or a list of them with one client each. `options` are the
    flags of `fedloom train`, with underscores; they override those in the TOML file `config`.
    """
    serve_first_worker()
    folder = start_simulation(gather_inputs(data, config, options), out, Progress(quiet))
    return Run(folder.path)


def resume(
    run: Run | Location,
    *,
    rounds: int | None = None,
    data: object = None,
    val: object = None,
    test: object = None,
    device: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> Run:
    """Go on from a run's last checkpoint, to `rounds` in all.

    `data`, `val` and `test` say where the same rows are now, if they have moved or were passed as frames.
    """
    serve_first_worker()
    folder = RunFolder(Path(run))
    manifest = folder.manifest()
    options = ResumeOptions(rounds, data, val, test, device, workers)
    if "site" in manifest:
        raise FedloomError(f"{folder.path} is a site's own report. Only the server resumes the run.")
    if "served" in manifest:
        require_flare()
        from fedloom.sites.server.resume import resume_served  # FLARE is an optional dependency

        resume_served(folder, options, Progress(quiet))
    else:
        resume_simulation(folder, options, Progress(quiet))
    return Run(folder.path)
