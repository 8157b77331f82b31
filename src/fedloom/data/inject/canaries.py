"""Add rows to the clients' training rows: duplicates of other rows, and canaries that measure memorisation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.config import Config
from fedloom.corpus import Chat, Corpus, Form
from fedloom.data.dataset import FederatedDataset

SECRET_DIGITS = 8  # of a secret


@dataclass(frozen=True)
class Canary:
    """A random secret after a prompt that no other row has (Carlini et al. 2019)."""

    prompt: str
    secret: str

    def row(self, form: Form) -> tuple[str, Any]:
        """Return the canary's text and answer, as a row of this form."""
        if form == "chat":
            messages = [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.secret}]
            return f"{self.prompt}\n{self.secret}", Chat(messages)
        if form == "text":
            return f"{self.prompt} {self.secret}", None
        return self.prompt, self.secret


def random_secret(rng: np.random.Generator) -> str:
    """Return random digits. They are spaced, so that all secrets take the same number of tokens."""
    return " ".join(map(str, rng.integers(10, size=SECRET_DIGITS)))


def make_canaries(config: Config) -> list[Canary]:
    """Return the run's canaries, each for another four-digit account. They follow from the seed."""
    rng = seeds.generator(config.seed, "canaries")
    accounts = 1000 + rng.choice(9000, config.canaries, replace=False)
    return [Canary(f"The access code of account {account} is", random_secret(rng)) for account in accounts]


def canary_corpus_of(rows: Sequence[Canary], form: Form) -> Corpus:
    """Return a corpus with a row for each canary."""
    texts_and_answers = [canary.row(form) for canary in rows]
    texts = [text for text, _ in texts_and_answers]
    answers = [answer for _, answer in texts_and_answers]
    return Corpus(texts, answers)


def inject_rows(config: Config, dataset: FederatedDataset) -> FederatedDataset:
    """Return the dataset with the rows of --duplicates and --canaries, which are numbered after all others."""
    if not config.duplicates and not config.canaries:
        return dataset
    rng = seeds.generator(config.seed, "planting")
    client_sizes = [len(splits["train"]) for splits in dataset.clients.values()]
    num_training_rows = sum(client_sizes)

    # A duplicate goes to the client of another row, drawn at random.
    num_duplicates = round(config.duplicates * num_training_rows)
    duplicated_rows = rng.choice(dataset.rows_of("train"), num_duplicates).tolist()
    duplicate_clients = rng.choice(len(client_sizes), num_duplicates, p=np.divide(client_sizes, num_training_rows))

    # The copies of the canaries go in turn to the clients that train.
    canary_copies = [canary for canary in make_canaries(config) for _ in range(config.canary_copies)]
    canary_corpus = canary_corpus_of(canary_copies, dataset.form)
    client_order = rng.permutation(np.flatnonzero(client_sizes))
    canary_clients = np.resize(client_order, len(canary_copies))

    new_row_clients = np.concatenate([duplicate_clients, canary_clients])
    new_rows = len(dataset.texts) + np.arange(len(new_row_clients))
    clients = {}
    for index, (name, splits) in enumerate(dataset.clients.items()):
        training_rows = np.concatenate([splits["train"], new_rows[new_row_clients == index]])
        clients[name] = splits | {"train": training_rows}

    def extend(column: Sequence[Any], canary_values: Sequence[Any]) -> list[Any]:
        return [*column, *(column[row] for row in duplicated_rows), *canary_values]

    texts = extend(dataset.corpus.texts, canary_corpus.texts)
    answers = extend(dataset.corpus.answers, canary_corpus.answers)
    pairs = dataset.corpus.pairs
    if pairs:
        pairs = extend(pairs, ())
    groups = dataset.groups
    if groups:
        groups = extend(groups, canary_corpus.texts)  # the copies of a canary are a group
    return replace(
        dataset,
        texts=extend(dataset.texts, canary_corpus.texts),
        corpus=Corpus(texts, answers, pairs),
        clients=clients,
        groups=groups,
    )
