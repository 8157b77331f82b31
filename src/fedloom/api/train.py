"""Start a run, or go on with one."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedloom.analysis.site_status import attendance
from fedloom.analysis.summary import summarize
from fedloom.api.run import Run
from fedloom.config import Config
from fedloom.data.dataset import obstacle
from fedloom.data.partition import assignment
from fedloom.errors import FedloomError
from fedloom.reasons import StopReason
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.runs.locations import Location, new_folder
from fedloom.runs.writer import check_vacant, locked
from fedloom.server.dp import Noising
from fedloom.simulation.inputs import Sources, cautions, describe_reading, gather
from fedloom.simulation.simulation import Spread, in_use, simulate
from fedloom.sites.pki.kit import require_flare
from fedloom.training.forecast.resources import check_room
from fedloom.training.fork import settle_fork
from fedloom.training.prepare import check_model, check_splits, manifest_of, plan_run, resolve
from fedloom.training.privacy_checks import check_privacy, describe_privacy
from fedloom.training.repair import repair_ended_run
from fedloom.training.resume import deal_again, reopen
from fedloom.training.setup_notes import describe
from fedloom.training.trainer import Execution
from fedloom.training.workers.launch import crew, dismiss_launched, serve_first_worker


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
    sources = gather(data, config, options)
    if out is not None:
        check_vacant(RunFolder(Path(out)))
    with crew(sources.config) as (shared, spread):
        return _train(replace(sources, config=shared), sources.config.model_fields_set, out, Progress(quiet), spread)


def _train(sources: Sources, given: set[str], out: Location | None, progress: Progress, spread: Spread | None) -> Run:
    settings, dealt = sources.deal()
    if why_not := obstacle(settings, dealt):
        raise FedloomError(why_not)
    reading = [sentence for rows in dealt.all_files for sentence in describe_reading(rows)]
    for sentence in reading:
        progress.say(sentence)

    folder = RunFolder(Path(out) if out is not None else new_folder(dealt.files[0].name))
    simulation = simulate(settings, dealt)
    settings, forking = settle_fork(settings, simulation)
    check_model(settings, simulation)
    federation, roster = simulation.convene(settings, folder, spread=spread)
    used = in_use(dealt, roster.roles)
    check_splits(sources.config, used)
    plan, reason = plan_run(settings, simulation, federation)
    check_privacy(settings, plan, simulation, federation)
    notes = [
        *describe(settings, simulation, federation, roster, plan, reason),
        *forking,
        *describe_privacy(settings, plan, simulation, federation, roster),
        *cautions(settings, dealt, used),
        *federation.head_cautions(plan, dealt.label_names),
    ]
    for sentence in [*notes, *check_room(settings, plan, simulation, folder.path)]:
        progress.say(sentence)
    resolved = resolve(settings, simulation, plan)
    with locked(folder) as writer:
        partition = assignment.record(dealt.owners, dealt.files[0]) if resolved.partition else None
        asked = {"given": sorted(given), "notes": reading + notes}
        writer.create(resolved, manifest_of(resolved, simulation, roster) | asked, partition)
        progress.say(f"Writing to {folder.path}.")
        Execution(resolved, plan, simulation, federation, roster, writer, progress).carry_out()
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
        sources = gather(data, folder.config_path, changes)
        settings = sources.config
        has_no_rounds_left = manifest["status"] in ENDED and settings.rounds == stored.rounds
        if has_no_rounds_left and repair_ended_run(writer):
            dismiss_launched()
            if "served" in manifest and any(not site["has_model"] for site in attendance(folder)):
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
            from fedloom.sites.server.session import reconvene

            simulation, federation, roster, deliver = stack.enter_context(reconvene(folder, sources, progress))
        else:
            shared, spread = stack.enter_context(crew(settings))
            settings, dealt = deal_again(folder, replace(sources, config=shared))
            simulation, federation, roster = reopen(folder, settings, dealt, spread)
        plan, _ = plan_run(settings, simulation, federation)
        spent = federation.journal.spent(folder.rounds())  # it refuses a journal that has lost lines
        if spent and manifest["status"] in ENDED and not has_no_rounds_left:
            _check_budget(Noising(federation, plan))
        progress.say(f"Resuming {folder.path} at round {min(folder.last_round() + 1, plan.rounds)} of {plan.rounds}.")
        resolved = resolve(settings, simulation, plan)
        Execution(resolved, plan, simulation, federation, roster, writer, progress, deliver).carry_out()
    return Run(folder.path)


def _check_budget(noising: Noising) -> None:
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
