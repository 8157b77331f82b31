"""Train what federation is measured against: one party with all the rows, and each client with only its own."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

import numpy as np
from torch import Tensor

from fedloom import seeds
from fedloom.algorithms.planning import plan_baseline
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.reporting.format import headline
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import RunFolder
from fedloom.runs.writer import RunWriter
from fedloom.server.federation import Diverged, Federation
from fedloom.server.loop import RoundLoop
from fedloom.server.state import RoundResult, ServerState
from fedloom.server.thresholds import set_thresholds
from fedloom.simulation.simulation import Simulation
from fedloom.training.forecast.resources import training_work


@dataclass(frozen=True)
class Baseline:
    """A model that is trained by a federation of one party."""

    client: str | None  # None for the pooled (centralised) model
    federation: Federation
    plan: Plan

    @property
    def work(self) -> float:
        """The work of training and testing it, for the progress bar."""
        return training_work(self.federation, self.plan)


def pending_baselines(
    config: Config, federated_plan: Plan, simulation: Simulation, members: Iterable[str], folder: RunFolder
) -> list[Baseline]:
    """Return the baselines that the run asks for and does not have yet. All are scored on the whole test split."""
    if not config.baselines:
        return []
    dataset = replace(simulation.dataset, clients={name: simulation.dataset.clients[name] for name in members})
    rows_by_party: dict[str | None, dict[str, np.ndarray]] = {
        None: {"train": dataset.rows_of("train"), "val": dataset.rows_of("val")}
    }
    training_clients = [name for name, splits in dataset.clients.items() if len(splits["train"])]
    if len(training_clients) > 1:
        for name in seeds.sample(training_clients, config.baseline_clients, config.seed, "alone"):
            rows_by_party[name] = dataset.clients[name]
    # A client alone chooses its round on its own validation rows, or on the file that all may use.
    server_rows = {"test": dataset.rows_of("test")} | dataset.server
    stored_plans = {entry["client"]: Plan(**entry["plan"]) for entry in folder.results().get("baselines", [])}
    model_shape = simulation.runner.trainable.shape

    pending = []
    for client, rows in rows_by_party.items():
        example_count = int(np.isin(simulation.examples.owners, rows["train"]).sum())
        if not example_count:
            continue
        plan = plan_baseline(config, simulation.task_defaults, federated_plan, example_count, model_shape)
        if stored_plans.get(client) == plan:
            continue
        party = simulation.parties({client or "pooled": rows})
        federation = simulation.federation(party, server_rows, folder)
        federation.counts_downloads = False
        pending.append(Baseline(client, federation, plan))
    return pending


def train_baseline(baseline: Baseline, config: Config, start: Tensor, writer: RunWriter, progress: Progress) -> None:
    """Train in memory from `start`, the federation's initial weights, and add the test scores to the run's results."""
    federation = baseline.federation
    plan = baseline.plan
    title = f"{baseline.client} alone" if baseline.client else "Pooled"
    progress.describe(title)
    weights = start.clone()
    best_weights = start.clone()

    expected_f1 = None

    def keep_best(state: ServerState, result: RoundResult) -> None:
        nonlocal expected_f1
        expected_f1 = state.first_f1
        if state.best_round == state.round and plan.is_eval_round(state.round):
            best_weights.copy_(weights)

    result = RoundLoop(federation, plan, weights).run(ServerState(), keep_best)
    entry = {"client": baseline.client, "plan": asdict(plan), "status": result.status, "test": None, "own_test": None}
    try:
        set_thresholds(federation, best_weights, config, expected_f1)
        test_scores, _ = federation.evaluate(best_weights, federation.evaluators["test"], "test")
        local_scores, _ = federation.evaluate(best_weights, federation.clients, "test")
    except Diverged:
        entry["status"] = "diverged"
        progress.say(f"{title}: training diverged, so there is no score.")
    else:
        assert test_scores
        entry |= {"test": test_scores, "own_test": local_scores}
        progress.say(f"{title}: test {headline(test_scores)}. {progress.time_left().capitalize()}".strip())
    stored = writer.folder.results().get("baselines", [])
    others = [other for other in stored if other["client"] != baseline.client]
    writer.add_results(baselines=[*others, entry])
