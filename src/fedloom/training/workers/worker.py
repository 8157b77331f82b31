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
from fedloom.models.build import build_network, fingerprint
from fedloom.models.fast.runner import PackedNetwork
from fedloom.models.tokens import Tokens
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.collectives import Broken, Group, joined
from fedloom.runtimes.distributed import DistributedRuntime
from fedloom.simulation.clients import Cast
from fedloom.simulation.simulation import Simulation
from fedloom.tasks.base import Examples
from fedloom.tasks.registry import open_task


@dataclass(frozen=True)
class Briefing:
    """All that a worker is told of the run. Every choice of the machine's is made, so that all compute alike."""

    options: dict[str, Any]
    form: Form
    labels: list[str]
    gaps: list[list[str]]
    keeps_frozen: bool
    fingerprint: str
    cast: Cast
    ranks: dict[str, int]
    folder: str

    @staticmethod
    def of(simulation: Simulation, cast: Cast, config: Config, folder: RunFolder, ranks: dict[str, int]) -> "Briefing":
        network, dealt = simulation.network, simulation.dealt
        return Briefing(
            config.model_dump() | network.options() | {"revision": simulation.revision},
            dealt.form,
            dealt.label_names,
            list(map(sorted, dealt.gaps)),
            isinstance(network, PackedNetwork) and network.keeps_frozen,
            fingerprint(network),
            cast,
            ranks,
            str(folder.path.absolute()),
        )


def work_for_parent(store: str, rank: int, size: int) -> None:
    Path(f"{store}-{rank}").touch()
    with joined(init_method=Path(store).as_uri(), rank=rank, world_size=size):
        work(rank)


def work(place: int) -> None:
    """`place` is the worker's number on its machine. If the group breaks, rank 0 says why."""
    group = Group()
    with contextlib.suppress(Broken):
        if not (briefing := group.listen([Briefing, Cast, Examples, Tokens, Fault])):
            return
        try:
            runtime = _runtime(group, briefing, place)
        except FedloomError as error:
            group.gather(str(error), [])
            group.listen([])
        else:
            del briefing
            group.gather(None, [])
            runtime.serve()


def _runtime(group: Group, briefing: Briefing, place: int) -> DistributedRuntime:
    device = torch.device(briefing.options["device"])
    own = {"device": f"cuda:{(device.index or 0) + place}"} if device.type == "cuda" else {}
    config = validate(Config, briefing.options | own)
    task, encoder = open_task(config, briefing.form, briefing.labels, briefing.gaps)
    network, cast = build_network(config, encoder.tokenizer, task.head), briefing.cast
    if fingerprint(network) != briefing.fingerprint:
        raise FedloomError(
            f"Its copy of {config.model} is not the first worker's. Put the same files on every machine."
        )
    memory.fit(network, config, cast.examples.tokens)
    if isinstance(network, PackedNetwork):
        network.keeps_frozen = briefing.keeps_frozen
    group.use(network.device)
    names = [name for name, rank in briefing.ranks.items() if rank == group.rank]
    clients = cast.runtime(names, task, network, config, RunFolder(Path(briefing.folder)))
    return DistributedRuntime(group, clients, briefing.ranks, network.layout)
