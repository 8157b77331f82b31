"""Say what a run will take in work, memory and disk, and measure the memory that it took."""

import math
import re
import shutil
import sys
from pathlib import Path

import psutil
import torch

from fedloom.algorithms.head_from_sums import must_set_head_in
from fedloom.config import Config, Split
from fedloom.config.decoding import ROUGES
from fedloom.config.plan import Plan
from fedloom.errors import FedloomError
from fedloom.models import memory
from fedloom.models.generation import GENERATION_COST
from fedloom.models.runner import TRAINING_COST
from fedloom.reporting.format import format_bytes
from fedloom.server.decoding import CHOICE_PASSES
from fedloom.server.federation import Federation
from fedloom.simulation.simulation import Simulation
from fedloom.tasks.seq2seq import Seq2Seq
from fedloom.training.forecast.disk import forecast_disk
from fedloom.training.forecast.memory import memory_to_come, model_bytes, worker_memory_to_come
from fedloom.training.forecast.sizes import Sites

_PROCESS_STATUS = Path("/proc/self/status")


def training_work(federation: Federation, plan: Plan, first_round: int = 0) -> float:
    """Return the work of the rounds from `first_round` on and of the test, in tokens of a forward pass."""

    def tokens_in(split: Split) -> int:
        return federation.evaluators[split].total.tokens[split]

    rounds = range(first_round, plan.rounds + 1)
    training_rounds = sum(round > 0 for round in rounds)
    eval_rounds = sum(plan.is_eval_round(round) for round in rounds)
    head_solves = sum(must_set_head_in(federation.layout, plan, round) for round in rounds)
    train_rows = federation.clients.total.rows["train"]

    training = training_rounds * plan.fraction * plan.epochs * tokens_in("train") * TRAINING_COST
    solving = head_solves * tokens_in("train") * min(plan.head_rows / train_rows, 1)
    work = training + solving + eval_rounds * tokens_in("val") + tokens_in("test")
    if not isinstance(federation.task, Seq2Seq):
        return work
    sample_passes = eval_rounds if plan.best_by in ROUGES else 0
    if federation.decoding:
        sample_passes += CHOICE_PASSES
    generated = sample_passes * federation.rouge_rate() * tokens_in("val") + tokens_in("test")
    return work + GENERATION_COST * generated


def check_resources(
    config: Config, plan: Plan, simulation: Simulation, folder: Path, sites: Sites | None = None
) -> list[str]:
    """Refuse a run whose files cannot fit in `folder`, and return sentences that say what it will need.

    A server of real sites passes their descriptions as `sites`. Only what the server holds is then counted.
    """
    disk = forecast_disk(config, plan, simulation, sites)
    most_disk = _format_rounded_up(disk.most)
    existing_folder = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free_disk = shutil.disk_usage(existing_folder).free
    if free_disk < disk.least:
        raise FedloomError(
            f"The run needs up to {most_disk} in {folder}, and that disk has {format_bytes(free_disk)} free. "
            "Free some space, or give --out a folder on another disk."
        )

    device = simulation.runner.device
    peak_memory, further_memory = forecast_memory(config, plan, simulation, sites)
    kind = "memory" if device.type == "cpu" else "GPU memory"
    notes = [f"Expect about {format_bytes(peak_memory)} of {kind}, and up to {most_disk} of disk."]
    free_memory = memory.free_bytes(device)
    if further_memory > free_memory:
        remedy = "If the run is killed, try --tune lora or a smaller model."
        notes.append(f"Only {format_bytes(free_memory)} of memory is free. {remedy}")
    if disk.most > free_disk:
        notes.append(f"Only {format_bytes(free_disk)} of disk is free. If it fills, the run stops and can be resumed.")
    return notes


def forecast_memory(
    config: Config, plan: Plan, simulation: Simulation, sites: Sites | None = None
) -> tuple[float, float]:
    """Return the expected peak in bytes, and how much of it is not yet taken.

    On a CPU these are for all the workers that fedloom has started, and on GPUs for the first, which takes the most.
    """
    device = simulation.runner.device
    further = memory_to_come(config, plan, simulation, sites)
    if device.type != "cpu":
        return torch.cuda.memory_allocated(device) + further, further
    taken = psutil.Process().memory_info().rss
    if sites is None:
        taken *= config.workers
        further += (config.workers - 1) * worker_memory_to_come(plan, simulation)
    # While the model was loaded, its file was mapped beside it.
    return taken + max(further, model_bytes(simulation)), further


def _format_rounded_up(byte_count: int) -> str:
    """Return a number of bytes in words that do not understate it."""
    if byte_count >= 1e9:
        step = 10**8
    elif byte_count >= 1e6:
        step = 10**6
    else:
        step = 10**3
    return format_bytes(math.ceil(byte_count / step) * step)


def peak_memory_mb() -> float:
    """Return this process's largest resident size so far."""
    return round(_peak_memory_bytes() / 1e6, 1)


def _peak_memory_bytes() -> int:
    if _PROCESS_STATUS.exists():  # on Linux, getrusage starts from the size of the parent that forked this process
        peak_kib = re.search(r"VmHWM:\s*(\d+)", _PROCESS_STATUS.read_text())
        if peak_kib:
            return 1024 * int(peak_kib[1])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    else:  # noqa: RET505 - Windows has no such module
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
