"""A site's own run folder: the final model, and how it does on the site's held-out rows against training alone."""

import shutil
from dataclasses import replace

from fedloom.algorithms.planning import plan_baseline
from fedloom.protocol.messages import DeliverModel
from fedloom.runs.files import atomic_write, wrap_io_errors
from fedloom.runs.folder import RunFolder
from fedloom.runs.writer import locked
from fedloom.server.roles import TRAINS, Roster
from fedloom.simulation.inputs import describe_reading
from fedloom.sites.pki.kit import JOURNAL
from fedloom.sites.site.site import Site, SiteSession
from fedloom.training import personalization
from fedloom.training.baselines import Baseline, train_baseline
from fedloom.training.forecast.resources import peak_memory_mb
from fedloom.training.manifest import manifest_of
from fedloom.training.prepare import resolve_config
from fedloom.training.trainer import write_model


def write_report(site: Site, seat: SiteSession, conclusion: DeliverModel, folder: RunFolder, alone: bool) -> None:
    """It goes on with a report that was cut short."""
    name, progress, simulation = site.name, site.progress, seat.simulation
    held, notes = simulation.dataset.clients[name], describe_reading(simulation.dataset.files[0])
    parties = simulation.parties({name: held})
    if not len(held["test"]):
        stand_in = "so it is scored on its validation rows" if len(held["val"]) else "so it has no scores"
        progress.say(note := f"The run holds no test rows out at this site, {stand_in}.")
        held, notes = held | {"test": held["val"]}, [*notes, note]
        simulation = replace(simulation, dataset=replace(simulation.dataset, clients={name: held}))
    config = resolve_config(seat.config, simulation, conclusion.plan).model_copy(
        update={"clients": None, "partition": None}
    )
    about = {"name": name, "run": seat.job.run, "federation": site.kit.card.federation, "sites": list(seat.job.keys)}
    manifest = manifest_of(config, simulation, Roster({name: TRAINS}, parties.described))
    manifest |= {"site": about, "given": sorted(site.options), "notes": notes, "best_round": conclusion.round}
    with locked(folder) as writer:
        if not folder.manifest_path.exists() or folder.manifest().get("site") != about:
            writer.create(config, manifest, None)
        if (seat.state / JOURNAL).exists():
            with wrap_io_errors(folder.journal_path), atomic_write(folder.journal_path) as partial:
                shutil.copyfile(seat.state / JOURNAL, partial)
        simulation.runner.bind(weights := conclusion.weights.clone())
        write_model(writer, simulation, config)
        progress.say(f"The final model is in {folder.model}.")
        training = simulation.parties({name: {split: held[split] for split in ("train", "val")}})
        federation = simulation.federation(training, {"test": held["test"]}, folder)
        test, _ = federation.evaluate(weights, federation.evaluators["test"], "test")
        thresholds = {"thresholds": conclusion.thresholds} if conclusion.thresholds else {}
        writer.add_results(best_round=conclusion.round, test=test, clients={name: test}, dropped={}, **thresholds)
        if config.has_personal_models:
            personalization.train_personal_models(config, simulation, {name: seat.state}, writer, progress)
        if alone and test and (examples := training.described[name].examples):
            progress.say("Training alone, to compare.")
            plan = plan_baseline(
                config, simulation.task_defaults, conclusion.plan, examples, simulation.runner.trainable.shape
            )
            baseline, simulation.runner.on_work = Baseline(name, federation, plan), progress.advance
            with progress.working(baseline.work):
                train_baseline(baseline, config, seat.start, writer, progress)
        writer.update(status="finished", last_round=-1, peak_memory_mb=peak_memory_mb())
