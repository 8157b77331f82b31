"""What federation is measured against: one party with all the rows, and each client with only its own."""

from collections.abc import Iterable, Iterator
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
    client: str | None  # None for the pooled model
    federation: Federation
    plan: Plan

    @property
    def work(self) -> float:
        return training_work(self.federation, self.plan)


def pending(
    config: Config, federated: Plan, simulation: Simulation, members: Iterable[str], folder: RunFolder
) -> Iterator[Baseline]:
    """The baselines that the run lacks. All are scored on the whole test split."""
    if not config.baselines:
        return
    dataset = replace(simulation.dataset, clients={name: simulation.dataset.clients[name] for name in members})
    names = [name for name, held in dataset.clients.items() if len(held["train"])]
    alone = seeds.sample(names, config.baseline_clients, config.seed, "alone") if len(names) > 1 else []
    done = {entry["client"]: Plan(**entry["plan"]) for entry in folder.results().get("baselines", [])}
    for client in [None, *alone]:
        held = (
            {split: dataset.rows_of(split) for split in ("train", "val")} if client is None else dataset.clients[client]
        )
        if not (examples := int(np.isin(simulation.examples.owners, held["train"]).sum())):
            continue
        plan = plan_baseline(config, simulation.task_defaults, federated, examples, simulation.runner.trainable.shape)
        if done.get(client) != plan:
            # A client alone chooses its round on its own validation rows, or on the file that all may use.
            server = {"test": dataset.rows_of("test")} | dataset.server
            federation = simulation.federation(simulation.parties({client or "pooled": held}), server, folder)
            federation.counts_downloads = False
            yield Baseline(client, federation, plan)


def train_baseline(baseline: Baseline, config: Config, start: Tensor, writer: RunWriter, progress: Progress) -> None:
    """Train from the federation's own starting weights, in memory, and add the test scores to the run's results."""
    federation, plan = baseline.federation, baseline.plan
    title = f"{baseline.client} alone" if baseline.client else "Pooled"
    progress.describe(title)
    weights, best = start.clone(), start.clone()

    def keep_best(state: ServerState, outcome: RoundResult) -> None:
        if state.best_round == state.round and plan.is_eval_round(state.round):
            best.copy_(weights)

    ending = RoundLoop(federation, plan, weights).run(ServerState(), keep_best)
    entry = {"client": baseline.client, "plan": asdict(plan), "status": ending.status, "test": None, "own_test": None}
    try:
        set_thresholds(federation, best, config)
        test, _ = federation.evaluate(best, federation.evaluators["test"], "test")
        own, _ = federation.evaluate(best, federation.clients, "test")
    except Diverged:
        entry["status"] = "diverged"
        progress.say(f"{title}: training diverged, so there is no score.")
    else:
        assert test
        entry |= {"test": test, "own_test": own}
        progress.say(f"{title}: test {headline(test)}. {progress.time_left().capitalize()}".strip())
    others = [each for each in writer.folder.results().get("baselines", []) if each["client"] != baseline.client]
    writer.add_results(baselines=[*others, entry])
