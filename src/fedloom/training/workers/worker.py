"""What every rank but 0 does: it builds its share of the clients, and answers for them."""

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
from fedloom.models.build import build_runner
from fedloom.models.digests import describe_difference, digest_for_copies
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
    """All that a worker is told of the run. Rank 0 has made every choice of the machine's, so all compute alike."""

    options: dict[str, Any]
    form: Form
    labels: list[str]
    gaps: list[list[str]]  # each set of types that some client left unannotated
    caches_frozen: bool
    fingerprint: str  # of the pretrained model
    client_factory: ClientFactory
    ranks: dict[str, int]  # by client
    folder: str

    @staticmethod
    def of(
        simulation: Simulation, client_factory: ClientFactory, config: Config, folder: RunFolder, ranks: dict[str, int]
    ) -> "WorkerInit":
        """Return the message that rank 0 sends for this simulation."""
        runner = simulation.runner
        dataset = simulation.dataset
        return WorkerInit(
            options=config.model_dump() | runner.options() | simulation.model_options,
            form=dataset.form,
            labels=dataset.label_names,
            gaps=[sorted(types) for types in dataset.unannotated_sets],
            caches_frozen=runner.caches_frozen,
            fingerprint=digest_for_copies(runner, config),
            client_factory=client_factory,
            ranks=ranks,
            folder=str(folder.path.absolute()),
        )


def ready_path(store: str, rank: int) -> Path:
    """Return the file that a child creates when it is about to join the group at the file `store`."""
    return Path(f"{store}-{rank}")


def work_for_parent(store: str, rank: int, size: int) -> None:
    """Join the group of the process that started this one, and work until its run is over."""
    ready_path(store, rank).touch()
    with process_group(init_method=Path(store).as_uri(), rank=rank, world_size=size):
        work(rank)


def work(local_rank: int) -> None:
    """Build this rank's clients, and answer rank 0's requests. If the group breaks, rank 0 says why."""
    group = WorkerGroup()
    with contextlib.suppress(WorkerLost):
        init = group.receive([WorkerInit, ClientFactory, Examples, Tokens, Fault])
        if not init:
            return
        try:
            runtime = _build_runtime(group, init, local_rank)
        except FedloomError as error:
            group.gather(str(error), [])
            group.receive([])
        else:
            del init  # it holds every client's tokens
            group.gather(None, [])
            runtime.serve()


def _build_runtime(group: WorkerGroup, init: WorkerInit, local_rank: int) -> DistributedRuntime:
    options = dict(init.options)
    first_device = torch.device(options["device"])
    if first_device.type == "cuda":
        options["device"] = f"cuda:{(first_device.index or 0) + local_rank}"
    config = validate(Config, options)
    task, text_tokenizer = open_task(config, init.form, init.labels, init.gaps)
    runner = build_runner(config, text_tokenizer.tokenizer, task.head)
    difference = describe_difference(digest_for_copies(runner, config), init.fingerprint)
    if difference:
        raise FedloomError(
            f"Its copy of {config.model} is not the first worker's: {difference}. Put the same files on every machine."
        )
    memory.fit_to_memory(runner, config, init.client_factory.examples.tokens)
    runner.caches_frozen = init.caches_frozen
    group.use(runner.device)

    local_names = [name for name, rank in init.ranks.items() if rank == group.rank]
    folder = RunFolder(Path(init.folder))
    local_runtime = init.client_factory.build_runtime(local_names, task, runner, config, folder)
    return DistributedRuntime(group, local_runtime, init.ranks, runner.layout)
