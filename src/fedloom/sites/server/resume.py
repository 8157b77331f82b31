"""Resume a run on real sites, or give its final model to the sites that were away when it ended."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedloom.analysis.site_status import site_status
from fedloom.config import Config
from fedloom.data.dataset import load_server_dataset
from fedloom.errors import FedloomError
from fedloom.protocol.messages import DeliverModel, Description
from fedloom.reporting.progress import Progress
from fedloom.runs import checkpoints
from fedloom.runs.folder import RunFolder
from fedloom.runs.writer import locked
from fedloom.server.federation import Federation
from fedloom.server.roles import Roster
from fedloom.server.thresholds import apply_thresholds
from fedloom.simulation.inputs import Inputs, source_records
from fedloom.simulation.simulation import build_simulation
from fedloom.sites.job import Job
from fedloom.sites.pki.kit import open_kit
from fedloom.sites.server.session import ServerSession, may_miss, open_session, reply_validator
from fedloom.training.manifest import check_same_rows
from fedloom.training.prepare import PreparedRun, prepare_run
from fedloom.training.resume import ALREADY_ENDED, ResumeOptions, continue_run, has_work_left, stored_inputs


def resume_served(folder: RunFolder, options: ResumeOptions, progress: Progress) -> None:
    """Resume a served run to its end. Its folder holds all that the sites said of themselves, so a quorum is enough."""
    with locked(folder) as writer:
        inputs = stored_inputs(folder, options)
        if has_work_left(writer, inputs.config):
            with _reopened(folder, inputs, progress) as (session, run):
                names = session.runtime.job.keys
                session.wait_for(names, len(names) - session.runtime.may_miss)
                continue_run(run, writer, progress, session.deliver)
            return
        without_model = [site["name"] for site in site_status(folder) if not site["has_model"]]
        if not without_model:
            progress.say(ALREADY_ENDED)
            return
        with _reopened(folder, inputs, progress) as (session, run):
            delivery = _final_model(folder, run)
            session.wait_for(without_model, 1)
            session.deliver(delivery, without_model)


def _final_model(folder: RunFolder, run: PreparedRun) -> DeliverModel:
    runner = run.simulation.runner
    best_round = folder.manifest()["best_round"]
    thresholds = folder.results().get("thresholds", {})
    checkpoints.load_into(folder.weights_path(best_round), runner.layout.named(runner.weights))
    apply_thresholds(runner.weights, runner.layout, run.simulation.task.head.labels, thresholds)
    return DeliverModel(runner.weights, best_round, run.plan, thresholds)


@contextmanager
def _reopened(folder: RunFolder, inputs: Inputs, progress: Progress) -> Iterator[tuple[ServerSession, PreparedRun]]:
    """Listen for the run's sites again, and prepare the run from what its folder holds."""
    manifest = folder.manifest()
    served = manifest["served"]
    config = inputs.config
    if config.data or config.workers > 1:
        raise FedloomError("The run is on real sites, so --data and --workers have no use. Leave them out.")
    kit = open_kit(served["kit"], is_server=True)
    if kit.card.federation != served["federation"]:
        raise FedloomError(f"{kit.path} is now another federation's kit. Give the run's own to `serve`, with --out.")
    job = Job.model_validate(served["job"])
    with open_session(kit, config, job, progress) as session:
        session.log.keep_in(folder)
        simulation = build_simulation(config, load_server_dataset(config, manifest["form"], inputs.servers()))
        check_same_rows(manifest["sources"][1:], source_records(simulation.dataset))  # the first stands for the sites

        def connect(config: Config) -> tuple[Federation, Roster]:
            session.runtime.validator = reply_validator(simulation)
            session.runtime.may_miss = may_miss(config, job)
            roster = Roster(
                roles={each["name"]: each["role"] for each in manifest["clients"]},
                described={name: Description(**each) for name, each in served["described"].items()},
                counted={name: Description(**each) for name, each in served["counted"].items()},
            )
            return session.federation(config, simulation, roster, folder), roster

        yield session, prepare_run(config, simulation, connect, stored_manifest=manifest)
