"""What a client and the server need from a task."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from fedloom.corpus import Corpus
from fedloom.models.heads import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices, Tokens, concat_ranges
from fedloom.tasks.tokenization import TextTokenizer

Counts = dict[str, Tensor]  # a tensor that would grow with the square of the labels, or with their bins, is sparse
Scores = dict[str, Any]

SCORES_PER_CHUNK = 2**19  # outputs times labels
MAX_MATRIX_LABELS = 200  # with more, a run stores no dense matrix of labels by labels


@dataclass(frozen=True)
class Examples:
    """Encoded rows, of which batches are made.

    A row is one example, or several consecutive ones if it is tagged or modelled in windows.
    """

    tokens: Tokens
    targets: np.ndarray  # one for each output
    owners: Indices  # each example's row, in rising order
    draws: np.ndarray  # a seeded number in [0, 1) from each text, so that a sample does not depend on the partition
    references: np.ndarray | None = None  # the text that each example should generate, not truncated
    groups: Indices | None = None  # a number for each example's --group-column value
    weights: np.ndarray | None = None  # of each example's row in the loss, if rows are weighted

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def rows(self) -> int:
        """Return how many rows the examples come from."""
        return len(np.unique(self.owners))

    def row_numbers(self) -> Indices:
        """Return each example's row, numbered from 0."""
        return _renumbered(self.owners)

    def of_rows(self, rows: Indices) -> "Examples":
        """Return the examples of these rows."""
        starts = np.searchsorted(self.owners, rows)
        stops = np.searchsorted(self.owners, rows, side="right")
        indices = concat_ranges(starts, stops - starts)
        return Examples(
            tokens=self.tokens.take(indices),
            targets=self.targets[self.tokens.output_indices(indices)],
            owners=self.owners[indices],
            draws=self.draws[indices],
            references=_take(self.references, indices),
            groups=_take(self.groups, indices),
            weights=_take(self.weights, indices),
        )

    @cached_property
    def units(self) -> Indices:
        """Return each example's privacy unit, numbered from 0: its group, or else its row."""
        if self.groups is None:
            return self.row_numbers()
        return _renumbered(self.groups)

    @cached_property
    def output_weights(self) -> np.ndarray:
        """Return, for each example, the weight of each of its outputs in the loss. A row's outputs share its weight."""
        if self.weights is None:
            return np.ones(len(self))
        rows = self.row_numbers()
        outputs_per_row = np.bincount(rows, self.tokens.outputs)
        return np.asarray(self.weights / outputs_per_row[rows])

    def weight_of(self, indices: Indices) -> float:
        """Return the denominator of these examples' mean loss."""
        return float(self.tokens.outputs[indices] @ self.output_weights[indices])

    def targets_of(self, indices: Indices, device: torch.device) -> Tensor:
        """Return the targets of these examples' outputs."""
        return torch.from_numpy(self.targets[self.tokens.output_indices(indices)]).to(device)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Sum a value for each output into one for each row."""
        rows = self.row_numbers()
        row_count = rows.max(initial=-1) + 1
        return np.bincount(np.repeat(rows, self.tokens.outputs), values, row_count)


def _renumbered(values: Indices) -> Indices:
    _, numbers = np.unique(values, return_inverse=True)
    return numbers


def _take(values: np.ndarray | None, indices: Indices) -> np.ndarray | None:
    if values is None:
        return None
    return values[indices]


@dataclass(frozen=True)
class Encoded:
    """A corpus as examples, with what the user should know of how it was encoded."""

    examples: Examples
    # Of each row in tokens, before truncation. It is too low for a very long text, unless the tokenizer `counts_all`.
    lengths: Indices
    cut_rows: int  # rows that lose some of their text
    notes: list[str]


class Task(Protocol):
    """A kind of prediction. The loss's denominator is the number of outputs: rows, words or tokens."""

    @property
    def head(self) -> Head:
        """Return the kind of head that the model needs."""

    @property
    def chance_loss(self) -> float:
        """Return the mean loss of a model that knows nothing."""

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded:
        """Turn labelled rows into examples."""

    def label_counts(self, examples: Examples) -> list[int]:
        """Return how often each label or type of span occurs. A generative task has none."""

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss, summed over outputs."""

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        """Evaluate the model, and return counts that add up across clients.

        `full` asks for all that `report` needs, computed as the exported model would compute it.
        """

    def scores(self, counts: Counts) -> Scores:
        """Return the headline metrics."""

    def report(self, counts: Counts) -> Scores:
        """Return every metric, with confidence intervals, from full counts."""

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]:
        """Return a prediction for each row. One whose text was not read whole has `truncated`."""


@runtime_checkable
class HasClosedFormHead(Protocol):
    """A task whose last layer can be fitted in closed form, by ridge regression."""

    def head_targets(self, targets: Tensor) -> Tensor:
        """Return what the closed-form head regresses on: (outputs, labels)."""

    def highest_of_labels(self, examples: Examples, values: np.ndarray) -> np.ndarray:
        """Return the highest value among each example's labels, or 0. `values` go as `Task.label_counts` does."""


def mark_truncated(predictions: list[dict[str, Any]], is_truncated: Iterable[bool]) -> list[dict[str, Any]]:
    """Add `truncated` to the predictions for texts that the model did not read whole, and return all of them."""
    for prediction, was_cut in zip(predictions, is_truncated, strict=True):
        if was_cut:
            prediction["truncated"] = True
    return predictions


def one_hot(targets: Tensor, labels: int) -> Tensor:
    """Return an fp64 (outputs, labels) matrix. Unlike `F.one_hot`, it makes no integer copy first."""
    matrix = torch.zeros(len(targets), labels, dtype=torch.float64, device=targets.device)
    return matrix.scatter_(1, targets.long()[:, None], 1.0)


@torch.no_grad()
def logit_batches(runner: ModelRunner, tokens: Tokens, *, exact: bool) -> Iterator[tuple[Tensor, Indices]]:
    """Yield a classifier's or tagger's fp64 logits, in chunks, with their indices among all outputs."""
    chunk_size = max(SCORES_PER_CHUNK // runner.trainable.last.out_features, 1)
    with runner.exactly(exact):
        for features, indices in runner.feature_batches(tokens, np.arange(len(tokens))):
            logits = runner.logits(features).cpu()
            for start in range(0, len(indices), chunk_size):
                chunk = slice(start, start + chunk_size)
                yield logits[chunk].double(), indices[chunk]
