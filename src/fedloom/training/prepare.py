"""What is fixed before a run's first round, and written into its folder."""

import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedloom.algorithms.planning import check_plugins, plan_rounds
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError
from fedloom.models.build import fingerprint
from fedloom.runs.config_file import with_absolute_paths
from fedloom.runs.journal import now
from fedloom.server.dp_budget import calibrate_noise
from fedloom.server.federation import Federation
from fedloom.server.roles import Roster
from fedloom.simulation.inputs import source_records
from fedloom.simulation.simulation import Simulation
from fedloom.training.canaries import check_canaries
from fedloom.training.personalization import check_personal
from fedloom.training.resume import client_records, counted_records


def check_model(config: Config, simulation: Simulation) -> None:
    check_personal(config, simulation)
    check_canaries(config, simulation)


def check_splits(given: Config, used: FederatedDataset) -> None:
    """`given` is without the task's defaults, which make do with the rows that there are."""
    if given.threshold not in (None, "none") and not len(used.rows_of("val")):
        raise FedloomError("--threshold is set on validation data, and no row fell into that split. Give --val a file.")
    if given.baselines and not len(used.rows_of("test")):
        raise FedloomError("--baselines compares test scores, and no row fell into the test split. Give --test a file.")


def plan_run(config: Config, simulation: Simulation, federation: Federation) -> tuple[Plan, str]:
    check_plugins(config)
    described = federation.clients.described.values()
    plan, reason = plan_rounds(config, simulation.task_defaults, described, simulation.runner.trainable.shape)
    return calibrate_noise(plan, described, federation.layout), reason


def resolve(config: Config, simulation: Simulation, plan: Plan) -> Config:
    """The configuration with every default and inference written out."""
    dataset, runner = simulation.dataset, simulation.runner
    chosen = asdict(plan) | runner.options()
    chosen |= {"max_length": simulation.text_tokenizer.max_length, "labels": dataset.label_names}
    chosen["revision"] = simulation.revision
    # Naming a column of several labels would make each combination a class.
    if (
        dataset.files
        and dataset.form != "labels"
        and all(rows.columns == dataset.files[0].columns for rows in dataset.all_files)
    ):
        chosen |= dataset.files[0].columns
    if len(dataset.files) == 1 and not config.client_column:
        chosen |= {"clients": len(dataset.clients) + len(dataset.left_out), "partition": config.partition or "iid"}
    if not config.split_column:
        chosen |= {split: config.share(split) for split in ("val", "test") if split not in dataset.server}
    return with_absolute_paths(config.model_copy(update=chosen), Path.cwd())


def manifest_of(config: Config, simulation: Simulation, roster: Roster) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "transformers", "numpy", "safetensors")}
    return {
        "created": now(),
        "versions": {"fedloom": version("fedloom"), "python": platform.python_version(), **libraries},
        "form": simulation.dataset.form,
        "labels": simulation.dataset.label_names,
        "sources": source_records(simulation.dataset),
        "model_fingerprint": fingerprint(simulation.runner),
        "clients": client_records(simulation.dataset, roster),
        "tags": list(simulation.task.head.labels) if simulation.dataset.task == "tag" else None,
        "is_partition_pinned": simulation.dataset.owners.clusters is not None
        or str(config.partition).startswith("file:"),
        "left_out": simulation.dataset.left_out,
        "counted": counted_records(roster),
        "default_rates": _default_rates(config, simulation, roster),
    }


def _default_rates(config: Config, simulation: Simulation, roster: Roster) -> dict[str, float | None]:
    """Return the learning rates that the run would have had by default. Advice compares the real ones with them."""
    without_rates = config.model_copy(update={"lr": None, "server_lr": None})
    plan, _ = plan_rounds(
        without_rates, simulation.task_defaults, roster.members().values(), simulation.runner.trainable.shape
    )
    return {"lr": plan.lr, "server_lr": plan.server_lr}
