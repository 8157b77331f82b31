"""What a client and the server need from a task."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from fedloom.corpus import Corpus
from fedloom.models.load import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices, Tokens, runs
from fedloom.tasks.tokenization import TextTokenizer

Counts = dict[str, Tensor]  # a tensor that would grow with the square of the labels, or with their bins, is sparse
Scores = dict[str, Any]

SCORES_AT_ONCE = 2**19  # outputs times labels
MOST_MATRIX_LABELS = 200  # with more, a run stores no dense matrix of labels by labels


@dataclass(frozen=True)
class Examples:
    """What batches are made of. A row is one example, or several in a run if it is tagged or modelled in windows."""

    tokens: Tokens
    targets: np.ndarray  # one for each output
    owners: Indices  # each example's row
    draws: np.ndarray  # a seeded number in [0, 1) from each text, so that a sample does not depend on the partition
    references: np.ndarray | None = None  # the text that each example should give, uncut
    groups: Indices | None = None  # a number for each example's --group-column value
    weights: np.ndarray | None = None  # of each example's row in the loss, if rows are weighted

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def rows(self) -> int:
        return len(np.unique(self.owners))

    def of_rows(self, rows: Indices) -> "Examples":
        firsts = np.searchsorted(self.owners, rows)
        chosen = runs(firsts, np.searchsorted(self.owners, rows, side="right") - firsts)
        targets = self.targets[self.tokens.output_places(chosen)]
        more = (None if each is None else each[chosen] for each in (self.references, self.groups, self.weights))
        return Examples(self.tokens.take(chosen), targets, self.owners[chosen], self.draws[chosen], *more)

    @cached_property
    def units(self) -> Indices:
        """For each example, its group or else its row, numbered from 0."""
        return np.unique(self.owners if self.groups is None else self.groups, return_inverse=True)[1]

    @cached_property
    def output_weights(self) -> np.ndarray:
        """What each of an example's outputs counts for in the loss. A weighted row's outputs share its weight."""
        if self.weights is None:
            return np.ones(len(self))
        rows = np.unique(self.owners, return_inverse=True)[1]
        return np.asarray(self.weights / np.bincount(rows, self.tokens.outputs)[rows])

    def weight_of(self, chosen: Indices) -> float:
        """The denominator of these examples' loss."""
        return float(self.tokens.outputs[chosen] @ self.output_weights[chosen])

    def targets_of(self, chosen: Indices, device: torch.device) -> Tensor:
        return torch.from_numpy(self.targets[self.tokens.output_places(chosen)]).to(device)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Sum a value for each output into one for each row."""
        rows = np.unique(self.owners, return_inverse=True)[1]
        return np.bincount(np.repeat(rows, self.tokens.outputs), values, rows.max(initial=-1) + 1)


@dataclass(frozen=True)
class Encoded:
    examples: Examples
    lengths: (
        Indices  # of each row in tokens, before any cut; too few for a very long text, unless the encoder counts all
    )
    cut_rows: int  # rows that lose some of their text
    notes: list[str]


class Task(Protocol):
    """The loss's denominator is the number of outputs: rows, words or tokens."""

    @property
    def head(self) -> Head: ...

    @property
    def chance_loss(self) -> float:
        """The mean loss of a model that knows nothing."""

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded: ...

    def label_counts(self, examples: Examples) -> list[int]: ...

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Summed over outputs."""

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        """Counts that add up across clients. `full` asks for all that a report needs, as the export would give it."""

    def scores(self, counts: Counts) -> Scores:
        """The headline scores."""

    def report(self, counts: Counts) -> Scores:
        """Every score, with intervals, from a full tally."""

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]: ...


@runtime_checkable
class Solvable(Protocol):
    """A task whose head can be solved."""

    def head_targets(self, targets: Tensor) -> Tensor:
        """What the solved head regresses on: (outputs, labels)."""


def one_hot(targets: Tensor, labels: int) -> Tensor:
    """Return an fp64 (outputs, labels) matrix. Unlike `F.one_hot`, it makes no integer copy first."""
    matrix = torch.zeros(len(targets), labels, dtype=torch.float64, device=targets.device)
    return matrix.scatter_(1, targets.long()[:, None], 1.0)


@torch.no_grad()
def logit_batches(runner: ModelRunner, tokens: Tokens, *, exact: bool) -> Iterator[tuple[Tensor, Indices]]:
    """Yield the fp64 logits of a head of labels, a few outputs at a time, with their places among all outputs."""
    size = max(SCORES_AT_ONCE // runner.trainable.last.out_features, 1)
    with runner.exactly(exact):
        for features, places in runner.feature_batches(tokens, np.arange(len(tokens))):
            logits = runner.logits(features).cpu()
            for start in range(0, len(places), size):
                yield logits[start : start + size].double(), places[start : start + size]
