"""The clients of a simulation, made from tokens. A worker makes its own from the same `ClientFactory`, and reads no file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from nacl.public import PrivateKey

from fedloom.client.client import Client
from fedloom.client.faulty import FaultyClient
from fedloom.client.private_client import PrivateClient
from fedloom.config import SPLITS, Config, Split
from fedloom.config.faults import Fault
from fedloom.models.runner import ModelRunner
from fedloom.privacy.channel import Keyring
from fedloom.runs.client_state import StateStore
from fedloom.runs.folder import RunFolder
from fedloom.runs.journal import Journal
from fedloom.runtimes.local import LocalRuntime
from fedloom.tasks.base import Examples, Task

RowsByClient = Mapping[str, Mapping[str, np.ndarray]]  # row numbers, by client and split


def examples_by_split(examples: Examples, rows: Mapping[str, np.ndarray]) -> dict[Split, Examples]:
    return {split: examples.of_rows(rows.get(split, np.empty(0, np.int64))) for split in SPLITS}


@dataclass(frozen=True)
class ClientFactory:
    examples: Examples
    rows: RowsByClient
    faults: Sequence[Fault]
    keys: Sequence[str] = ()  # what each row matches by, under --dedup
    secrets: Mapping[str, bytes] | None = None  # each client's own key, where they have guards

    def client(self, name: str, task: Task, runner: ModelRunner, folder: RunFolder) -> Client:
        parts = (
            name,
            examples_by_split(self.examples, self.rows[name]),
            task,
            runner,
            StateStore(folder.client_folder(name)),
        )
        faults = [fault for fault in self.faults if name in fault.clients]
        return FaultyClient(*parts, faults) if faults else Client(*parts)

    def runtime(
        self, names: Iterable[str], task: Task, runner: ModelRunner, config: Config, folder: RunFolder
    ) -> LocalRuntime:
        clients = (self.client(name, task, runner, folder) for name in names)
        if not self.secrets:
            return LocalRuntime(clients)
        secrets = {name: PrivateKey(secret) for name, secret in self.secrets.items()}
        pinned = {name: secret.public_key for name, secret in secrets.items()}

        def guarded(client: Client) -> PrivateClient:
            journal = Journal(folder.client_folder(client.name) / folder.journal_path.name)
            return PrivateClient(client, config, Keyring(client.name, secrets[client.name], pinned), journal, self.keys)

        return LocalRuntime(map(guarded, clients))

    def training_tokens(self) -> dict[str, int]:
        rows = 1 + max(int(each.max(initial=0)) for held in self.rows.values() for each in held.values())
        sizes = np.bincount(self.examples.owners, self.examples.tokens.sizes, rows)
        return {name: int(sizes[held["train"]].sum()) for name, held in self.rows.items()}
