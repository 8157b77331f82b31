"""Resume a run, add rounds to one that has finished, or repair one that has ended."""

from dataclasses import dataclass, replace

from fedloom.analysis.summary import summarize
from fedloom.config import Config
from fedloom.errors import FedloomError
from fedloom.reasons import StopReason
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.runs.writer import RunWriter, locked
from fedloom.server.dp import DPServer
from fedloom.simulation.inputs import Inputs, gather_inputs
from fedloom.training.prepare import PreparedRun
from fedloom.training.reload import reload_dataset, reopen_simulation
from fedloom.training.repair import repair_ended_run
from fedloom.training.trainer import Deliver, Trainer, has_other_end
from fedloom.training.workers.launch import launch_workers, stop_torchrun_workers

ALREADY_ENDED = "The run has already ended. --rounds adds more to a finished run."


@dataclass(frozen=True)
class ResumeOptions:
    """What a resume may change. None keeps what the run has."""

    rounds: int | None = None
    data: object = None
    val: object = None
    test: object = None
    device: str | None = None
    workers: int | None = None


def resume_simulation(folder: RunFolder, options: ResumeOptions, progress: Progress) -> None:
    """Resume a simulated run to its end."""
    with locked(folder) as writer:
        inputs = stored_inputs(folder, options)
        if not has_work_left(writer, inputs.config):
            stop_torchrun_workers()
            progress.say(ALREADY_ENDED)
            return
        with launch_workers(inputs.config) as (with_threads, runtime_factory):
            config, dataset = reload_dataset(folder, replace(inputs, config=with_threads))
            continue_run(reopen_simulation(folder, config, dataset, runtime_factory), writer, progress)


def stored_inputs(folder: RunFolder, options: ResumeOptions) -> Inputs:
    """Return the run's stored configuration and data, with the changes that the resume makes."""
    stored = folder.config()
    changes = {
        "rounds": options.rounds,
        "val": options.val,
        "test": options.test,
        "device": options.device,
        "workers": options.workers,
    }
    manifest = folder.manifest()
    asks_for_more = options.rounds is not None and (
        options.rounds != stored.rounds or manifest["status"] == "stopped_early"
    )
    if asks_for_more and stored.patience and "patience" not in manifest.get("given", ["patience"]):
        changes["patience"] = 0  # early stopping is a default only where no number of rounds is asked for
    if options.workers and stored.threads:  # the same threads in all, shared anew
        changes["threads"] = max(stored.threads * stored.workers // options.workers, 1)
    if options.device not in (None, stored.device):  # what was fastest there may be slowest here
        changes |= {"precision": "auto", "kernel": "auto", "micro_batch": "auto", "checkpointing": "auto"}
    return gather_inputs(options.data, folder.config_path, changes)


def has_work_left(writer: RunWriter, config: Config) -> bool:
    """Return whether the run needs its clients again, and refuse a resume that cannot be done.

    The model of a run that has ended is repaired here, since that needs no client.
    """
    folder = writer.folder
    stored = folder.config()
    if folder.manifest()["status"] in ENDED and not has_other_end(stored, config):
        if repair_ended_run(writer):
            return False
    else:
        _check_can_go_on(folder, config)
        _check_rounds(folder, stored, config)
    for split in ("val", "test"):
        if config.share(split) != stored.share(split):
            raise FedloomError(f"A resume cannot change the {split} split. Leave --{split} out, or train again.")
    return True


def continue_run(run: PreparedRun, writer: RunWriter, progress: Progress, deliver: Deliver | None = None) -> None:
    """Train a prepared run from its last checkpoint to its end."""
    folder = writer.folder
    spent = run.federation.journal.spent(folder.rounds())  # it refuses a journal that has lost lines
    is_extended = folder.manifest()["status"] in ENDED and run.config.rounds != folder.config().rounds
    if spent and is_extended:
        _check_budget(DPServer(run.federation, run.plan))
    next_round = min(folder.last_round() + 1, run.plan.rounds)
    progress.say(f"Resuming {folder.path} at round {next_round} of {run.plan.rounds}.")
    Trainer(run, writer, progress, deliver).run()


def _check_can_go_on(folder: RunFolder, config: Config) -> None:
    """Refuse more rounds for a run that stopped early or diverged."""
    manifest = folder.manifest()
    if manifest["status"] not in ("stopped_early", "diverged"):
        return
    if manifest["reason_code"] == StopReason.PATIENCE:
        if not config.patience:
            return
        remedy = "Train again with a larger --patience."
    elif manifest["reason_code"] == StopReason.PRIVACY_BUDGET:
        remedy = "Train again with a larger --epsilon."
    else:
        remedy = f"Train again. {summarize(folder)['next_steps'][0]}"
    raise FedloomError(f"The run has ended, since {manifest['reason']}. {remedy}")


def _check_rounds(folder: RunFolder, stored: Config, config: Config) -> None:
    """Refuse a number of rounds that the run cannot change to."""
    if not has_other_end(stored, config):
        return
    if stored.dp != "none" and not stored.rounds:
        raise FedloomError("The run had no rounds, so none of its budget was kept for any. Train again.")
    if config.only_solves_head:
        raise FedloomError("With --tune head the closed-form head is the whole run. Train again with --tune full.")
    if folder.manifest()["status"] in ENDED:
        folder.check_unpruned()
    if (config.rounds or 0) < folder.last_round():
        raise FedloomError(f"--rounds counts from the start, and {folder.last_round()} are done. Give at least that.")


def _check_budget(dp: DPServer) -> None:
    if not dp.account.affords(dp.release):
        spent = f"ε = {dp.account.spent:.3g} of {dp.account.budget:g}"
        raise FedloomError(f"The run has spent {spent}, which leaves too little for a round. Train again with more.")
