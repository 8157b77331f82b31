"""Start a run, or go on with one."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedloom.analysis.site_status import site_status
from fedloom.analysis.summary import summarize
from fedloom.api.run import Run
from fedloom.config import Config
from fedloom.data.dataset import why_untrainable
from fedloom.data.partition import assignment
from fedloom.errors import FedloomError
from fedloom.reasons import StopReason
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.runs.locations import Location, new_folder
from fedloom.runs.writer import check_vacant, locked
from fedloom.server.dp import DPServer
from fedloom.simulation.inputs import Inputs, data_warnings, describe_reading, gather_inputs
from fedloom.simulation.simulation import RuntimeFactory, build_simulation, rows_in_use
from fedloom.sites.pki.kit import require_flare
from fedloom.training.forecast.resources import check_resources
from fedloom.training.fork import resolve_fork
from fedloom.training.prepare import check_model, check_splits, manifest_of, plan_run, resolve
from fedloom.training.privacy_checks import check_privacy, describe_privacy
from fedloom.training.repair import repair_ended_run
from fedloom.training.resume import reload_dataset, reopen
from fedloom.training.setup_notes import describe_setup
from fedloom.training.trainer import Trainer
from fedloom.training.workers.launch import dismiss_launched, launch_workers, serve_first_worker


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
    sources = gather_inputs(data, config, options)
    if out is not None:
        check_vacant(RunFolder(Path(out)))
    with launch_workers(sources.config) as (shared, runtime_factory):
        return _train(
            replace(sources, config=shared), sources.config.model_fields_set, out, Progress(quiet), runtime_factory
        )


def _train(
    sources: Inputs, given: set[str], out: Location | None, progress: Progress, runtime_factory: RuntimeFactory | None
) -> Run:
    settings, dataset = sources.load_dataset()
    if why_not := why_untrainable(settings, dataset):
        raise FedloomError(why_not)
    reading = [sentence for rows in dataset.all_files for sentence in describe_reading(rows)]
    for sentence in reading:
        progress.say(sentence)

    folder = RunFolder(Path(out) if out is not None else new_folder(dataset.files[0].name))
    simulation = build_simulation(settings, dataset)
    settings, forking = resolve_fork(settings, simulation)
    check_model(settings, simulation)
    federation, roster = simulation.build_federation(settings, folder, runtime_factory=runtime_factory)
    used = rows_in_use(dataset, roster.roles)
    check_splits(sources.config, used)
    plan, reason = plan_run(settings, simulation, federation)
    check_privacy(settings, plan, simulation, federation)
    notes = [
        *describe_setup(settings, simulation, federation, roster, plan, reason),
        *forking,
        *describe_privacy(settings, plan, simulation, federation, roster),
        *data_warnings(settings, dataset, used),
        *federation.head_warnings(plan, dataset.label_names),
    ]
    for sentence in [*notes, *check_resources(settings, plan, simulation, folder.path)]:
        progress.say(sentence)
    resolved = resolve(settings, simulation, plan)
    with locked(folder) as writer:
        partition = assignment.partition_record(dataset.owners, dataset.files[0]) if resolved.partition else None
        asked = {"given": sorted(given), "notes": reading + notes}
        writer.create(resolved, manifest_of(resolved, simulation, roster) | asked, partition)
        progress.say(f"Writing to {folder.path}.")
        Trainer(resolved, plan, simulation, federation, roster, writer, progress).run()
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
    folder, progress = RunFolder(Path(run)), Progress(quiet)
    if "site" in folder.manifest():
        raise FedloomError(f"{folder.path} is a site's own report. Only the server resumes the run.")
    with locked(folder) as writer, ExitStack() as stack:
        manifest, stored = folder.manifest(), folder.config()
        changes = {"rounds": rounds, "val": val, "test": test, "device": device, "workers": workers}
        if workers and stored.threads:  # the same threads in all, shared anew
            changes["threads"] = max(stored.threads * stored.workers // workers, 1)
        if device not in (None, stored.device):  # what was fastest there may be slowest here
            changes |= {"precision": "auto", "kernel": "auto", "micro_batch": "auto", "checkpointing": "auto"}
        sources = gather_inputs(data, folder.config_path, changes)
        settings = sources.config
        has_no_rounds_left = manifest["status"] in ENDED and settings.rounds == stored.rounds
        if has_no_rounds_left and repair_ended_run(writer):
            dismiss_launched()
            if "served" in manifest and any(not site["has_model"] for site in site_status(folder)):
                require_flare()
                from fedloom.sites.server.session import deliver_again

                deliver_again(folder, sources, progress)
            else:
                progress.say("The run has already ended. --rounds adds more to a finished run.")
            return Run(folder.path)
        if not has_no_rounds_left:
            _check_extension(folder, manifest, stored, settings)
        _check_same_splits(stored, settings)
        deliver = None
        if "served" in manifest:
            require_flare()
            from fedloom.sites.server.session import reopen_session

            simulation, federation, roster, deliver = stack.enter_context(reopen_session(folder, sources, progress))
        else:
            shared, runtime_factory = stack.enter_context(launch_workers(settings))
            settings, dataset = reload_dataset(folder, replace(sources, config=shared))
            simulation, federation, roster = reopen(folder, settings, dataset, runtime_factory)
        plan, _ = plan_run(settings, simulation, federation)
        spent = federation.journal.spent(folder.rounds())  # it refuses a journal that has lost lines
        if spent and manifest["status"] in ENDED and not has_no_rounds_left:
            _check_budget(DPServer(federation, plan))
        progress.say(f"Resuming {folder.path} at round {min(folder.last_round() + 1, plan.rounds)} of {plan.rounds}.")
        resolved = resolve(settings, simulation, plan)
        Trainer(resolved, plan, simulation, federation, roster, writer, progress, deliver).run()
    return Run(folder.path)


def _check_budget(noising: DPServer) -> None:
    if not noising.account.affords(noising.release):
        spent = f"ε = {noising.account.spent:.3g} of {noising.account.budget:g}"
        raise FedloomError(f"The run has spent {spent}, which leaves too little for a round. Train again with more.")


def _check_extension(folder: RunFolder, manifest: dict[str, Any], stored: Config, settings: Config) -> None:
    """Refuse to go on with a run that cannot have the rounds that are asked for."""
    if manifest["status"] in ("stopped_early", "diverged"):
        if manifest["reason_code"] == StopReason.PATIENCE:
            remedy = "Train again with a larger --patience."
        elif manifest["reason_code"] == StopReason.PRIVACY_BUDGET:
            remedy = "Train again with a larger --epsilon."
        else:
            remedy = f"Train again. {summarize(folder)['next_steps'][0]}"
        raise FedloomError(f"The run has ended, since {manifest['reason']}. {remedy}")
    if settings.rounds != stored.rounds:
        if stored.dp != "none" and not stored.rounds:
            raise FedloomError("The run had no rounds, so none of its budget was kept for any. Train again.")
        if settings.only_solves_head:
            raise FedloomError("With --tune head the solved head is the whole run. Train again with --tune full.")
        if manifest["status"] in ENDED:
            folder.check_unpruned()
        if (settings.rounds or 0) < folder.last_round():
            raise FedloomError(
                f"--rounds counts from the start, and {folder.last_round()} are done. Give at least that."
            )


def _check_same_splits(stored: Config, settings: Config) -> None:
    for split in ("val", "test"):
        if settings.share(split) != stored.share(split):
            raise FedloomError(f"A resume cannot change the {split} split. Leave --{split} out, or train again.")
