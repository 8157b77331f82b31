"""Rows that a simulation adds to the clients' training rows: copies of others, and canaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.config import Config
from fedloom.corpus import Chat, Corpus, Form
from fedloom.data.dataset import FederatedDataset

DIGITS = 8


@dataclass(frozen=True)
class Canary:
    """A random secret after a prompt that no other row has (Carlini et al. 2019)."""

    prompt: str
    secret: str

    def row(self, form: Form) -> tuple[str, Any]:
        """Its text and its answer."""
        if form == "chat":
            turns = [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.secret}]
            return f"{self.prompt}\n{self.secret}", Chat(turns)
        return (f"{self.prompt} {self.secret}", None) if form == "text" else (self.prompt, self.secret)


def secret(random: np.random.Generator) -> str:
    """Spaced, so that all secrets take as many tokens."""
    return " ".join(map(str, random.integers(10, size=DIGITS)))


def canaries(config: Config) -> list[Canary]:
    random = seeds.generator(config.seed, "canaries")
    accounts = 1000 + random.choice(9000, config.canaries, replace=False)
    return [Canary(f"The access code of account {account} is", secret(random)) for account in accounts]


def corpus_of(rows: Sequence[Canary], form: Form) -> Corpus:
    made = [row.row(form) for row in rows]
    return Corpus([text for text, _ in made], [answer for _, answer in made])


def plant(config: Config, dataset: FederatedDataset) -> FederatedDataset:
    """The new rows are numbered after all others. A copy goes to the client of another row, drawn at random."""
    if not config.duplicates and not config.canaries:
        return dataset
    random, sizes = seeds.generator(config.seed, "planting"), [len(own["train"]) for own in dataset.clients.values()]
    originals = random.choice(dataset.rows_of("train"), round(config.duplicates * sum(sizes))).tolist()
    holders = random.choice(len(sizes), len(originals), p=np.divide(sizes, sum(sizes))).tolist()
    secrets = corpus_of([each for each in canaries(config) for _ in range(config.canary_copies)], dataset.form)
    holders += np.resize(random.permutation(np.flatnonzero(sizes)), len(secrets.texts)).tolist()

    def longer(column: Sequence[Any], more: Sequence[Any]) -> list[Any]:
        return [*column, *(column[row] for row in originals), *more]

    corpus, added = dataset.corpus, len(dataset.texts) + np.arange(len(holders))
    texts, answers = longer(corpus.texts, secrets.texts), longer(corpus.answers, secrets.answers)
    clients = {
        name: own | {"train": np.concatenate([own["train"], added[np.equal(holders, place)]])}
        for place, (name, own) in enumerate(dataset.clients.items())
    }
    return replace(
        dataset,
        texts=longer(dataset.texts, secrets.texts),
        corpus=Corpus(texts, answers, corpus.pairs and longer(corpus.pairs, ())),
        clients=clients,
        groups=dataset.groups and longer(dataset.groups, secrets.texts),
    )
