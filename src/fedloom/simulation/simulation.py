"""Build a simulated federation: clients, their tokens, and the one model that they share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nacl.public import PrivateKey

from fedloom.client.client import Client
from fedloom.config import SPLITS, Config, Split
from fedloom.config.task_defaults import HABITS, Habits
from fedloom.data.dataset import Dealt
from fedloom.data.inject.canaries import plant
from fedloom.data.partition.row_keys import row_keys
from fedloom.errors import FedloomError
from fedloom.models import hub, memory
from fedloom.models.build import build_network
from fedloom.models.fast.runner import PackedNetwork
from fedloom.models.heads import describe_trained_head
from fedloom.models.load import load_settings
from fedloom.models.runner import Network
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.local import LocalRuntime
from fedloom.server.accumulators import Runtime
from fedloom.server.federation import Federation, Parties, meet
from fedloom.server.roles import TOO_SMALL, TRAINS, Roster, enrol
from fedloom.simulation.clients import Cast, Holdings, holding
from fedloom.tasks.base import Examples, Task
from fedloom.tasks.registry import open_task
from fedloom.tasks.tokenization import Encoder


@dataclass(frozen=True)
class Simulation:
    task: Task
    network: Network
    encoder: Encoder
    notes: list[str]  # on how the rows were encoded, and on the model's head
    examples: Examples  # every row, numbered as in `dealt`
    dealt: Dealt  # with the rows that were planted
    revision: str | None  # the commit hash of a model from the hub

    @property
    def habits(self) -> Habits:
        return HABITS[self.dealt.form]

    def holding(self, rows: Mapping[str, np.ndarray]) -> dict[Split, Examples]:
        return holding(self.examples, rows)

    def client(self, name: str, folder: RunFolder) -> Client:
        """One of the run's own, which keeps its state in the run's folder, and has its faults."""
        return Cast(self.examples, self.dealt.clients, self.dealt.faults).client(name, self.task, self.network, folder)

    def parties(self, rows: Holdings) -> Parties:
        clients = (Client(name, self.holding(held), self.task, self.network) for name, held in rows.items())
        return meet(LocalRuntime(clients), rows)

    def federation(self, clients: Parties, server: Mapping[str, np.ndarray], folder: RunFolder) -> Federation:
        """The server scores the splits that it holds itself, and asks the clients to score the others."""
        own = self.parties({"server": server})
        judges = {split: own if split in server else clients for split in SPLITS}
        return Federation(self.task, self.network.layout, clients, judges, folder)

    def convene(
        self, config: Config, folder: RunFolder, counting: Collection[str] | None = None, spread: "Spread | None" = None
    ) -> tuple[Federation, Roster]:
        """The run's own federation, and every client's part in it. A resume names who counted duplicates before."""
        cast, names, server = self._cast(config), self.dealt.clients, self.dealt.server
        runtime = (
            spread(self, cast, config, folder)
            if spread
            else cast.runtime(names, self.task, self.network, config, folder)
        )
        roster = enrol(config, meet(runtime, names), counting)
        if config.dp != "none":  # the clients score nothing, so the simulation takes their test rows as public
            server = {split: in_use(self.dealt, roster.roles).rows_of(split) for split in ("val", "test")}
        return self.federation(Parties(runtime, roster.members()), server, folder), roster

    def _cast(self, config: Config) -> Cast:
        dealt = self.dealt
        keys = row_keys(dealt.corpus, dealt.form) if config.dedup != "none" else []
        secrets = {name: bytes(PrivateKey.generate()) for name in dealt.clients} if config.is_private else None
        return Cast(self.examples, dealt.clients, dealt.faults, keys, secrets)


Spread = Callable[[Simulation, Cast, Config, RunFolder], Runtime]  # makes the clients on several workers


def in_use(dealt: Dealt, roles: Mapping[str, str]) -> Dealt:
    """With only the rows that the rounds train on, validate on and test on."""
    members = {name: held for name, held in dealt.clients.items() if roles[name] in (TRAINS, TOO_SMALL)}
    small = {name: held | {"train": held["train"][:0]} for name, held in members.items() if roles[name] == TOO_SMALL}
    return replace(dealt, clients=members | small)


def simulate(config: Config, dealt: Dealt) -> Simulation:
    config = config.model_copy(update={"revision": _commit(config)})
    dealt = plant(config, dealt)
    task, encoder = open_task(config, dealt.form, dealt.label_names, dealt.gaps)
    encoded = task.encode(encoder, dealt.corpus)
    if dealt.clients and not np.isin(encoded.examples.owners, dealt.rows_of("train")).any():
        raise FedloomError(f"{config.model} finds nothing to predict in the training rows. Check them with `inspect`.")
    network, tokens = build_network(config, encoder.tokenizer, task.head), encoded.examples.tokens
    memory.fit(network, config, tokens)
    takes_steps = config.rounds != 0 and not config.only_solves_head
    if isinstance(network, PackedNetwork) and takes_steps:
        needed = network.frozen_bytes(tokens) * (2 if config.baselines else 1)  # a baseline's client keeps a copy
        network.keeps_frozen = 0 < needed <= config.cache_mb * 1e6
    examples = encoded.examples
    if dealt.groups and config.dp == "sample":
        examples = replace(
            examples, groups=np.unique(np.array(dealt.groups, object), return_inverse=True)[1][examples.owners]
        )
    settings = load_settings(config.model, task.head, config.revision)
    notes = [*encoded.notes, *describe_trained_head(settings, task.head, config)]
    return Simulation(task, network, encoder, notes, examples, dealt, config.revision)


def _commit(config: Config) -> str | None:
    """Return the commit hash of the model. A fork takes its parent's, unless it names a revision itself."""
    revision = config.revision
    if revision is None and config.fork:
        parent = RunFolder(Path(config.fork).expanduser())
        if parent.config_path.exists():  # a fork resumes without its parent
            before = parent.config()
            if before.model == config.model:
                revision = before.revision
    return hub.resolve_commit(hub.Source(config.model, revision))
