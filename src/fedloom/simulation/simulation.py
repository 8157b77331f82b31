"""Build a simulated federation: clients, their tokens, and the one model that they share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nacl.public import PrivateKey

from fedloom.client.client import Client
from fedloom.config import SPLITS, Config, Split
from fedloom.config.task_defaults import TASK_DEFAULTS, TaskDefaults
from fedloom.data.dataset import FederatedDataset
from fedloom.data.inject.canaries import plant
from fedloom.data.partition.row_keys import row_keys
from fedloom.errors import FedloomError
from fedloom.models import hub, memory
from fedloom.models.build import build_runner
from fedloom.models.fast.runner import FastModelRunner
from fedloom.models.heads import describe_trained_head
from fedloom.models.load import load_settings
from fedloom.models.runner import ModelRunner
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.local import LocalRuntime
from fedloom.server.accumulators import Runtime
from fedloom.server.federation import ClientGroup, Federation, describe_clients
from fedloom.server.roles import TOO_SMALL, TRAINS, Roster, enrol_clients
from fedloom.simulation.clients import ClientFactory, RowsByClient, examples_by_split
from fedloom.tasks.base import Examples, Task
from fedloom.tasks.registry import open_task
from fedloom.tasks.tokenization import TextTokenizer


@dataclass(frozen=True)
class Simulation:
    task: Task
    runner: ModelRunner
    text_tokenizer: TextTokenizer
    notes: list[str]  # on how the rows were encoded, and on the model's head
    examples: Examples  # every row, numbered as in `dealt`
    dataset: FederatedDataset  # with the rows that were planted
    revision: str | None  # the commit hash of a model from the hub

    @property
    def task_defaults(self) -> TaskDefaults:
        return TASK_DEFAULTS[self.dataset.form]

    def holding(self, rows: Mapping[str, np.ndarray]) -> dict[Split, Examples]:
        return examples_by_split(self.examples, rows)

    def client(self, name: str, folder: RunFolder) -> Client:
        """One of the run's own, which keeps its state in the run's folder, and has its faults."""
        return ClientFactory(self.examples, self.dataset.clients, self.dataset.faults).client(
            name, self.task, self.runner, folder
        )

    def parties(self, rows: RowsByClient) -> ClientGroup:
        clients = (Client(name, self.holding(held), self.task, self.runner) for name, held in rows.items())
        return describe_clients(LocalRuntime(clients), rows)

    def federation(self, clients: ClientGroup, server: Mapping[str, np.ndarray], folder: RunFolder) -> Federation:
        """The server scores the splits that it holds itself, and asks the clients to score the others."""
        own = self.parties({"server": server})
        evaluators = {split: own if split in server else clients for split in SPLITS}
        return Federation(self.task, self.runner.layout, clients, evaluators, folder)

    def build_federation(
        self,
        config: Config,
        folder: RunFolder,
        counting: Collection[str] | None = None,
        runtime_factory: "RuntimeFactory | None" = None,
    ) -> tuple[Federation, Roster]:
        """The run's own federation, and every client's part in it. A resume names who counted duplicates before."""
        cast, names, server = self._cast(config), self.dataset.clients, self.dataset.server
        runtime = (
            runtime_factory(self, cast, config, folder)
            if runtime_factory
            else cast.runtime(names, self.task, self.runner, config, folder)
        )
        roster = enrol_clients(config, describe_clients(runtime, names), counting)
        if config.dp != "none":  # the clients score nothing, so the simulation takes their test rows as public
            server = {split: rows_in_use(self.dataset, roster.roles).rows_of(split) for split in ("val", "test")}
        return self.federation(ClientGroup(runtime, roster.members()), server, folder), roster

    def _cast(self, config: Config) -> ClientFactory:
        dataset = self.dataset
        keys = row_keys(dataset.corpus, dataset.form) if config.dedup != "none" else []
        secrets = {name: bytes(PrivateKey.generate()) for name in dataset.clients} if config.is_private else None
        return ClientFactory(self.examples, dataset.clients, dataset.faults, keys, secrets)


RuntimeFactory = Callable[
    [Simulation, ClientFactory, Config, RunFolder], Runtime
]  # makes the clients on several workers


def rows_in_use(dataset: FederatedDataset, roles: Mapping[str, str]) -> FederatedDataset:
    """With only the rows that the rounds train on, validate on and test on."""
    members = {name: held for name, held in dataset.clients.items() if roles[name] in (TRAINS, TOO_SMALL)}
    small = {name: held | {"train": held["train"][:0]} for name, held in members.items() if roles[name] == TOO_SMALL}
    return replace(dataset, clients=members | small)


def build_simulation(config: Config, dataset: FederatedDataset) -> Simulation:
    config = config.model_copy(update={"revision": _commit(config)})
    dataset = plant(config, dataset)
    task, text_tokenizer = open_task(config, dataset.form, dataset.label_names, dataset.gaps)
    encoded = task.encode(text_tokenizer, dataset.corpus)
    if dataset.clients and not np.isin(encoded.examples.owners, dataset.rows_of("train")).any():
        raise FedloomError(f"{config.model} finds nothing to predict in the training rows. Check them with `inspect`.")
    runner, tokens = build_runner(config, text_tokenizer.tokenizer, task.head), encoded.examples.tokens
    memory.fit_to_memory(runner, config, tokens)
    takes_steps = config.rounds != 0 and not config.only_solves_head
    if isinstance(runner, FastModelRunner) and takes_steps:
        needed = runner.frozen_bytes(tokens) * (2 if config.baselines else 1)  # a baseline's client keeps a copy
        runner.caches_frozen = 0 < needed <= config.cache_mb * 1e6
    examples = encoded.examples
    if dataset.groups and config.dp == "sample":
        examples = replace(
            examples, groups=np.unique(np.array(dataset.groups, object), return_inverse=True)[1][examples.owners]
        )
    settings = load_settings(config.model, task.head, config.revision)
    notes = [*encoded.notes, *describe_trained_head(settings, task.head, config)]
    return Simulation(task, runner, text_tokenizer, notes, examples, dataset, config.revision)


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
