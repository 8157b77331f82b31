"""What is fixed before a run's first round, and written into its folder."""

import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedloom.algorithms.planning import check_plugins, plan_rounds
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.data.dataset import Dealt
from fedloom.errors import FedloomError
from fedloom.models.build import fingerprint
from fedloom.runs.config_file import anchored
from fedloom.runs.journal import now
from fedloom.server.dp_budget import calibrated
from fedloom.server.federation import Federation
from fedloom.server.roles import Roster
from fedloom.simulation.inputs import records
from fedloom.simulation.simulation import Simulation
from fedloom.training.canaries import check_canaries
from fedloom.training.personalization import check_personal
from fedloom.training.resume import client_records, counted_records


def check_model(config: Config, simulation: Simulation) -> None:
    check_personal(config, simulation)
    check_canaries(config, simulation)


def check_splits(given: Config, used: Dealt) -> None:
    """`given` is without the task's defaults, which make do with the rows that there are."""
    if given.threshold not in (None, "none") and not len(used.rows_of("val")):
        raise FedloomError("--threshold is set on validation data, and no row fell into that split. Give --val a file.")
    if given.baselines and not len(used.rows_of("test")):
        raise FedloomError("--baselines compares test scores, and no row fell into the test split. Give --test a file.")


def plan_run(config: Config, simulation: Simulation, federation: Federation) -> tuple[Plan, str]:
    check_plugins(config)
    described = federation.clients.described.values()
    plan, reason = plan_rounds(config, simulation.habits, described, simulation.network.tuning.shape)
    return calibrated(plan, described, federation.layout), reason


def resolve(config: Config, simulation: Simulation, plan: Plan) -> Config:
    """The configuration with every default and inference written out."""
    dealt, network = simulation.dealt, simulation.network
    chosen = asdict(plan) | network.options()
    chosen |= {"max_length": simulation.encoder.max_length, "labels": dealt.label_names}
    chosen["revision"] = simulation.revision
    # Naming a column of several labels would make each combination a class.
    if (
        dealt.files
        and dealt.form != "labels"
        and all(rows.columns == dealt.files[0].columns for rows in dealt.all_files)
    ):
        chosen |= dealt.files[0].columns
    if len(dealt.files) == 1 and not config.client_column:
        chosen |= {"clients": len(dealt.clients) + len(dealt.left_out), "partition": config.partition or "iid"}
    if not config.split_column:
        chosen |= {split: config.share(split) for split in ("val", "test") if split not in dealt.server}
    return anchored(config.model_copy(update=chosen), Path.cwd())


def manifest_of(config: Config, simulation: Simulation, roster: Roster) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "transformers", "numpy", "safetensors")}
    return {
        "created": now(),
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
        "default_rates": _default_rates(config, simulation, roster),
    }


def _default_rates(config: Config, simulation: Simulation, roster: Roster) -> dict[str, float | None]:
    """Return the learning rates that the run would have had by default. Advice compares the real ones with them."""
    without_rates = config.model_copy(update={"lr": None, "server_lr": None})
    plan, _ = plan_rounds(without_rates, simulation.habits, roster.members().values(), simulation.network.tuning.shape)
    return {"lr": plan.lr, "server_lr": plan.server_lr}
