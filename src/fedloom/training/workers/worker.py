"""What every rank but the first does: it makes its share of the clients, and answers for them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedloom.config import Config, validate
from fedloom.config.faults import Fault
from fedloom.corpus import Form
from fedloom.errors import FedloomError
from fedloom.models import memory
from fedloom.models.build import build_runner, fingerprint
from fedloom.models.fast.runner import FastModelRunner
from fedloom.models.tokens import Tokens
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.collectives import WorkerGroup, WorkerLost, process_group
from fedloom.runtimes.distributed import DistributedRuntime
from fedloom.simulation.clients import ClientFactory
from fedloom.simulation.simulation import Simulation
from fedloom.tasks.base import Examples
from fedloom.tasks.registry import open_task


@dataclass(frozen=True)
class WorkerInit:
    """All that a worker is told of the run. Every choice of the machine's is made, so that all compute alike."""

    options: dict[str, Any]
    form: Form
    labels: list[str]
    gaps: list[list[str]]
    caches_frozen: bool
    fingerprint: str
    cast: ClientFactory
    ranks: dict[str, int]
    folder: str

    @staticmethod
    def of(
        simulation: Simulation, cast: ClientFactory, config: Config, folder: RunFolder, ranks: dict[str, int]
    ) -> "WorkerInit":
        runner, dataset = simulation.runner, simulation.dataset
        return WorkerInit(
            config.model_dump() | runner.options() | {"revision": simulation.revision},
            dataset.form,
            dataset.label_names,
            list(map(sorted, dataset.gaps)),
            isinstance(runner, FastModelRunner) and runner.caches_frozen,
            fingerprint(runner),
            cast,
            ranks,
            str(folder.path.absolute()),
        )


def work_for_parent(store: str, rank: int, size: int) -> None:
    Path(f"{store}-{rank}").touch()
    with process_group(init_method=Path(store).as_uri(), rank=rank, world_size=size):
        work(rank)


def work(place: int) -> None:
    """`place` is the worker's number on its machine. If the group breaks, rank 0 says why."""
    group = WorkerGroup()
    with contextlib.suppress(WorkerLost):
        if not (briefing := group.receive([WorkerInit, ClientFactory, Examples, Tokens, Fault])):
            return
        try:
            runtime = _runtime(group, briefing, place)
        except FedloomError as error:
            group.gather(str(error), [])
            group.receive([])
        else:
            del briefing
            group.gather(None, [])
            runtime.serve()


def _runtime(group: WorkerGroup, briefing: WorkerInit, place: int) -> DistributedRuntime:
    device = torch.device(briefing.options["device"])
    own = {"device": f"cuda:{(device.index or 0) + place}"} if device.type == "cuda" else {}
    config = validate(Config, briefing.options | own)
    task, text_tokenizer = open_task(config, briefing.form, briefing.labels, briefing.gaps)
    runner, cast = build_runner(config, text_tokenizer.tokenizer, task.head), briefing.cast
    if fingerprint(runner) != briefing.fingerprint:
        raise FedloomError(
            f"Its copy of {config.model} is not the first worker's. Put the same files on every machine."
        )
    memory.fit_to_memory(runner, config, cast.examples.tokens)
    if isinstance(runner, FastModelRunner):
        runner.caches_frozen = briefing.caches_frozen
    group.use(runner.device)
    names = [name for name, rank in briefing.ranks.items() if rank == group.rank]
    clients = cast.build_runtime(names, task, runner, config, RunFolder(Path(briefing.folder)))
    return DistributedRuntime(group, clients, briefing.ranks, runner.layout)
