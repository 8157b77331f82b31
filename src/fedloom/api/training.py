"""Start a run, or go on with one."""

import os
import platform
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from fedloom.api.briefing import describe
from fedloom.api.costs import check_room
from fedloom.api.execution import Execution
from fedloom.api.forking import settle_fork
from fedloom.api.memorisation import check_canaries
from fedloom.api.personal import check_personal
from fedloom.api.progress import Progress
from fedloom.api.protection import check_privacy, describe_privacy
from fedloom.api.reopening import client_records, counted_records, deal_again, reopen
from fedloom.api.run import Run
from fedloom.api.simulation import Simulation, in_use, simulate
from fedloom.api.sources import cautions, describe_reading, gather, records
from fedloom.config import Config
from fedloom.data import owners
from fedloom.data.dealing import obstacle
from fedloom.errors import FedloomError
from fedloom.models.build import fingerprint
from fedloom.plan import Plan
from fedloom.runs.config_file import anchored
from fedloom.runs.folder import ENDED, RunFolder
from fedloom.runs.writer import check_vacant, locked
from fedloom.server.budget import calibrated
from fedloom.server.federation import Federation
from fedloom.server.noising import Noising
from fedloom.server.planning import check_plugins, plan_rounds
from fedloom.server.roster import Roster

Location = str | os.PathLike[str]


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
    sources, progress = gather(data, config, options), Progress(quiet)
    if out is not None:
        check_vacant(RunFolder(Path(out)))
    settings, dealt = sources.deal()
    if why_not := obstacle(settings, dealt):
        raise FedloomError(why_not)
    reading = [sentence for rows in dealt.all_files for sentence in describe_reading(rows)]
    for sentence in reading:
        progress.say(sentence)

    folder = RunFolder(Path(out) if out is not None else _new_folder(dealt.files[0].name))
    simulation = simulate(settings, dealt)
    settings, forking = settle_fork(settings, simulation)
    check_personal(settings, simulation)
    check_canaries(settings, simulation)
    federation, roster = simulation.convene(settings, folder)
    used = in_use(dealt, roster.roles)
    if sources.config.threshold not in (None, "none") and not len(used.rows_of("val")):
        raise FedloomError("--threshold is set on validation data, and no row fell into that split. Give --val a file.")
    if settings.baselines and not len(used.rows_of("test")):
        raise FedloomError("--baselines compares test scores, and no row fell into the test split. Give --test a file.")
    plan, reason = _plan(settings, simulation, federation)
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
    resolved = _resolved(settings, simulation, plan)
    with locked(folder) as writer:
        partition = owners.record(dealt.owners, dealt.files[0]) if resolved.partition else None
        asked = {"given": sorted(sources.config.model_fields_set), "notes": reading + notes}
        writer.create(resolved, _manifest(resolved, simulation, roster) | asked, partition)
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
    quiet: bool = False,
) -> Run:
    """Go on from a run's last checkpoint, to `rounds` in all.

    `data`, `val` and `test` say where the same rows are now, if they have moved or were passed as frames.
    """
    folder, progress = RunFolder(Path(run)), Progress(quiet)
    folder.manifest()
    with locked(folder) as writer:
        manifest, stored = folder.manifest(), folder.config()
        changes = {"rounds": rounds, "val": val, "test": test, "device": device}
        if device not in (None, stored.device):  # what was fastest there may be slowest here
            changes |= {"precision": "auto", "kernel": "auto", "micro_batch": "auto", "checkpointing": "auto"}
        sources = gather(data, folder.config_path, changes)
        settings = sources.config
        if manifest["status"] in ENDED and settings.rounds == stored.rounds:
            progress.say("The run has already ended. --rounds adds more to a finished run.")
            return Run(folder.path)
        _check_resumable(folder, manifest, stored, settings)
        settings, dealt = deal_again(folder, sources)
        simulation, federation, roster = reopen(folder, settings, dealt)
        plan, _ = _plan(settings, simulation, federation)
        spent = federation.journal.spent(folder.rounds())  # it refuses a journal that has lost lines
        if spent and manifest["status"] in ENDED:
            _check_budget(Noising(federation, plan))
        if settings.rounds != stored.rounds and "given" in manifest:
            writer.update(given=sorted({*manifest["given"], "rounds"}))
        progress.say(f"Resuming {folder.path} at round {min(folder.last_round() + 1, plan.rounds)} of {plan.rounds}.")
        resolved = _resolved(settings, simulation, plan)
        Execution(resolved, plan, simulation, federation, roster, writer, progress).carry_out()
    return Run(folder.path)


def _plan(config: Config, simulation: Simulation, federation: Federation) -> tuple[Plan, str]:
    check_plugins(config)
    described = federation.clients.described.values()
    plan, reason = plan_rounds(config, simulation.habits, described, simulation.network.tuning.shape)
    return calibrated(plan, described, federation.layout), reason


def _check_budget(noising: Noising) -> None:
    if not noising.account.affords(noising.release):
        spent = f"ε = {noising.account.spent:.3g} of {noising.account.budget:g}"
        raise FedloomError(f"The run has spent {spent}, which leaves too little for a round. Train again with more.")


def _check_resumable(folder: RunFolder, manifest: dict[str, Any], stored: Config, settings: Config) -> None:
    if manifest["status"] in ("stopped_early", "diverged"):
        remedy = "a lower --lr" if manifest["status"] == "diverged" else "a larger --patience"
        remedy = "a larger --epsilon" if "budget" in manifest["reason"] else remedy
        raise FedloomError(f"The run has ended, since {manifest['reason']}. Train again with {remedy}.")
    if settings.rounds != stored.rounds:
        if stored.dp != "none" and not stored.rounds:
            raise FedloomError("The run had no rounds, so none of its budget was kept for any. Train again.")
        if settings.only_solves_head:
            raise FedloomError("With --tune head the solved head is the whole run. Train again with --tune full.")
        if (settings.rounds or 0) < folder.last_round():
            raise FedloomError(
                f"--rounds counts from the start, and {folder.last_round()} are done. Give at least that."
            )
    for split in ("val", "test"):
        if settings.share(split) != stored.share(split):
            raise FedloomError(f"A resume cannot change the {split} split. Leave --{split} out, or train again.")


def _new_folder(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    return next(path for n in count(1) if not (path := Path("runs", stem + (f"-{n}" if n > 1 else ""))).exists())


def _resolved(config: Config, simulation: Simulation, plan: Plan) -> Config:
    """The configuration with every default and inference written out."""
    dealt, network = simulation.dealt, simulation.network
    chosen = asdict(plan) | network.machine.options()
    chosen |= {"max_length": simulation.encoder.max_length, "labels": dealt.label_names}
    chosen |= {"micro_batch": network.tokens_at_once, "checkpointing": "on" if network.recomputes else "off"}
    # Naming a column of several labels would make each combination a class.
    if dealt.form != "labels" and all(rows.columns == dealt.files[0].columns for rows in dealt.all_files):
        chosen |= dealt.files[0].columns
    if len(dealt.files) == 1 and not config.client_column:
        chosen |= {"clients": len(dealt.clients) + len(dealt.left_out), "partition": config.partition or "iid"}
    if not config.split_column:
        chosen |= {split: config.share(split) for split in ("val", "test") if split not in dealt.server}
    return anchored(config.model_copy(update=chosen), Path.cwd())


def _manifest(config: Config, simulation: Simulation, roster: Roster) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "transformers", "numpy", "safetensors")}
    return {
        "created": datetime.now().astimezone().isoformat(timespec="seconds"),
        "versions": {"fedloom": version("fedloom"), "python": platform.python_version(), **libraries},
        "form": simulation.dealt.form,
        "labels": simulation.dealt.label_names,
        "sources": records(simulation.dealt),
        "model_fingerprint": fingerprint(simulation.network),
        "clients": client_records(simulation.dealt, roster),
        "tags": list(simulation.task.head.labels) if simulation.dealt.task == "tag" else None,
        "is_partition_pinned": simulation.dealt.owners.clusters is not None
        or str(config.partition).startswith("file:"),
        "left_out": simulation.dealt.left_out,
        "counted": counted_records(roster),
    }
