"""Measure the slope of Agarwal et al. 2023, equations 2 and 3, by replaying the best round at some clients.

It is that of a local model's rise in test loss, against its loss on its client's own rows.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor

from fedloom import seeds
from fedloom.analysis.slope import slope_of
from fedloom.analysis.summary import best_round
from fedloom.config import Config
from fedloom.data.dataset import FederatedDataset
from fedloom.errors import FedloomError
from fedloom.reporting.progress import Progress
from fedloom.runs.folder import RunFolder
from fedloom.simulation.simulation import Simulation
from fedloom.training.replay import Replay


def measure_slope(
    folder: RunFolder,
    config: Config,
    dataset: FederatedDataset,
    test_rows: np.ndarray,
    max_clients: int,
    progress: Progress,
) -> dict[str, Any]:
    """Return the slope, with the point of each client that it is fitted to."""
    rounds = folder.rounds()
    round = best_round(folder.manifest(), rounds)
    if not round:
        raise FedloomError("The slope replays the best round, and that is round 0, in which no client trained.")
    if not len(test_rows):
        raise FedloomError("The slope is measured on test rows, and this run has none. Train again with --test.")
    replay = Replay(folder, config, dataset, round)
    simulation = replay.simulation
    participants = [name for name, record in rounds[round]["clients"].items() if "count" in record]
    if not participants:  # --skip-diagnostics records none
        participants = replay.participants()

    initial_test_loss = _loss(simulation, replay.start, test_rows)
    points: list[dict[str, Any]] = []
    for name in seeds.sample(participants, max_clients, config.seed, "slope"):
        progress.say(f"Replaying round {round} at {name}.")
        weights = replay.weights_of(name)
        own_loss = _loss(simulation, weights, simulation.dataset.clients[name]["train"])
        test_loss_change = _loss(simulation, weights, test_rows) - initial_test_loss
        if math.isfinite(own_loss) and math.isfinite(test_loss_change):
            points.append({"name": name, "own_loss": own_loss, "test_loss_change": test_loss_change})
    slope = slope_of([point["own_loss"] for point in points], [point["test_loss_change"] for point in points])
    return {"slope": slope, "round": round, "replayed": replay.is_exact, "clients": points}


def _loss(simulation: Simulation, weights: Tensor, rows: np.ndarray) -> float:
    simulation.runner.bind(weights)
    counts = simulation.task.metric_counts(simulation.runner, simulation.examples.of_rows(rows), full=False)
    return float(simulation.task.scores(counts)["loss"])
