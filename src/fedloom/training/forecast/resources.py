"""What a run will take in time, memory and disk, and the memory that it took."""

import math
import re
import resource
import shutil
import sys
from pathlib import Path

import psutil
import torch

from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.errors import FedloomError
from fedloom.models import memory
from fedloom.models.runner import TRAINING_COST
from fedloom.reporting.format import format_bytes
from fedloom.server.federation import Federation
from fedloom.simulation.simulation import Simulation
from fedloom.training.forecast.disk import forecast_disk
from fedloom.training.forecast.memory import memory_to_come, model_bytes, worker_memory_to_come


def training_work(federation: Federation, plan: Plan, first_round: int = 0) -> float:
    """The tokens that the rounds from `first_round` on and the test will put through a forward pass."""
    tokens = {
        split: sum(each.tokens[split] for each in held.described.values())
        for split, held in federation.evaluators.items()
    }
    rows = sum(each.rows["train"] for each in federation.clients.described.values())
    rounds = range(first_round, plan.rounds + 1)
    training = sum(map(bool, rounds)) * plan.fraction * plan.epochs * tokens["train"] * TRAINING_COST
    checks = sum(map(plan.is_eval_round, rounds))
    heads = 0 if not federation.layout.head else checks if plan.dp == "none" else 0 in rounds
    return training + heads * tokens["train"] * min(plan.head_rows / rows, 1) + checks * tokens["val"] + tokens["test"]


def check_resources(config: Config, plan: Plan, simulation: Simulation, folder: Path) -> list[str]:
    """Refuse a run whose files cannot fit, and say what it will need."""
    disk = forecast_disk(config, plan, simulation)
    most_disk = _size_rounded_up(disk.most)
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    free_disk = shutil.disk_usage(existing).free
    if free_disk < disk.least:
        raise FedloomError(
            f"The run needs up to {most_disk} in {folder}, and that disk has {format_bytes(free_disk)} free. "
            "Free some space, or give --out a folder on another disk."
        )
    device = simulation.runner.device
    peak, more = forecast_memory(config, plan, simulation)
    kind = "memory" if device.type == "cpu" else "GPU memory"
    said = [f"Expect about {format_bytes(peak)} of {kind}, and up to {most_disk} of disk."]
    free_memory = memory.free_bytes(device)
    if more > free_memory:
        remedy = "If the run is killed, try --tune lora or a smaller model."
        said.append(f"Only {format_bytes(free_memory)} of memory is free. {remedy}")
    if disk.most > free_disk:
        said.append(f"Only {format_bytes(free_disk)} of disk is free. If it fills, the run stops and can be resumed.")
    return said


def forecast_memory(config: Config, plan: Plan, simulation: Simulation) -> tuple[float, float]:
    """Return the expected peak in bytes, and how much of it is not yet taken.

    On a CPU these are for all the workers that fedloom has started, and on GPUs for the first, which takes the most.
    """
    device = simulation.runner.device
    more = memory_to_come(config, plan, simulation)
    if device.type != "cpu":
        return torch.cuda.memory_allocated(device) + more, more
    taken = psutil.Process().memory_info().rss
    others = config.workers - 1
    more += others * worker_memory_to_come(config, plan, simulation)
    # While the model was loaded, its file was mapped beside it.
    return config.workers * taken + max(more, model_bytes(simulation)), more


def _size_rounded_up(count: int) -> str:
    """Return a number of bytes in words that do not understate it."""
    if count >= 1e9:
        step = 10**8
    elif count >= 1e6:
        step = 10**6
    else:
        step = 10**3
    return format_bytes(math.ceil(count / step) * step)


def peak_memory_mb() -> float:
    """This process's largest resident size."""
    # On Linux, getrusage starts from the size of the parent that forked us.
    if (status := Path("/proc/self/status")).exists() and (peak := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return round(int(peak[1]) * 1024 / 1e6, 1)
    return round(
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, 1
    )
