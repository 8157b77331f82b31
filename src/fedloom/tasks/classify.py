"""Classification: one label for each text, or any number of them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.corpus import Corpus
from fedloom.models.heads import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices, Tokens, TokensBuilder
from fedloom.tasks.base import (
    MAX_MATRIX_LABELS,
    Counts,
    Encoded,
    Examples,
    Scores,
    logit_batches,
    mark_truncated,
    one_hot,
)
from fedloom.tasks.metrics import curves, scores
from fedloom.tasks.metrics.sparse import count_cells
from fedloom.tasks.tokenization import TextTokenizer


@dataclass(frozen=True)
class Classifier(ABC):
    """What single-label and multi-label classification share."""

    labels: tuple[str, ...]
    windows: int = 1  # the most that a long text is split into; their features are averaged

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded:
        """Return one example for each row, with notes on the texts that are too long for one window."""
        tokens, lengths, are_lengths_exact = self._tokenize(text_tokenizer, corpus)
        examples = Examples(tokens, self._targets(corpus), np.arange(len(tokens)), text_tokenizer.draws(corpus.texts))
        windows_needed = _windows_needed(text_tokenizer, lengths)
        truncated = int((windows_needed > self.windows).sum())

        notes = []
        limit = f"{text_tokenizer.max_length} tokens"
        if tokens.window:
            long_count = int((windows_needed > 1).sum())
            cost = tokens.lengths.sum() / np.minimum(tokens.lengths, tokens.window).sum()
            notes.append(
                f"Texts of over {limit}, which are read in up to {self.windows} windows: {long_count:,}. "
                f"Expect {cost:.1f} times the work of --windows 1."
            )
            limit = f"{self.windows} windows of {limit}"
        if truncated:
            if corpus.pairs:
                remedy = "--max-length sets that"
            elif are_lengths_exact:
                remedy = f"--windows {windows_needed.max()} would cut none"
            else:
                remedy = "--windows reads more of each"
            subject = "text is" if truncated == 1 else "texts are"
            notes.append(f"{truncated:,} {subject} cut at {limit}; {remedy}.")
        return Encoded(examples, lengths, truncated, notes)

    def _tokenize(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> tuple[Tokens, Indices, bool]:
        """Return the model's inputs, each row's length before truncation, and whether those lengths are exact."""
        capacity = text_tokenizer.capacity
        if corpus.pairs:
            rows = text_tokenizer.tokenize_pairs(corpus.texts, corpus.pairs)
        else:
            rows = text_tokenizer.tokenize(corpus.texts, limit=self.windows * capacity)

        builder = TokensBuilder()
        lengths = np.empty(len(corpus.texts), np.int64)
        are_lengths_exact = True
        for row, tokenized in enumerate(rows):
            lengths[row] = tokenized.length
            are_lengths_exact &= tokenized.is_length_exact
            ids = tokenized.ids
            types = tokenized.types
            if len(ids) > text_tokenizer.max_length:
                text_length = len(ids) - text_tokenizer.specials.total
                starts = range(0, text_length, capacity)[: self.windows]
                ids = [token_id for start in starts for token_id in text_tokenizer.window(ids, start)]
                if types:
                    types = [token_type for start in starts for token_type in text_tokenizer.window(types, start)]
            builder.add(text_tokenizer.non_empty(ids), types or None)
        tokens = replace(builder.build(), output_positions=None)
        if tokens.lengths.max(initial=0) > text_tokenizer.max_length:
            tokens = replace(tokens, window=text_tokenizer.max_length)
        return tokens, lengths, are_lengths_exact

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        """Evaluate the model, and return the sum of `count` over all rows."""
        total: Counts = {}
        for logits, rows in logit_batches(runner, examples.tokens, exact=full):
            targets = torch.from_numpy(examples.targets[rows])
            for name, count in self.count(logits, targets, full=full).items():
                total[name] = total[name] + count if name in total else count
        return total

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]:
        """Return each row's predicted label or labels, with every label's probability."""
        tokens, lengths, _ = self._tokenize(text_tokenizer, corpus)
        predictions = {}
        for logits, rows in logit_batches(runner, tokens, exact=True):
            for row, row_logits in zip(rows.tolist(), logits, strict=True):
                predictions[row] = self._prediction(row_logits)
        is_truncated = _windows_needed(text_tokenizer, lengths) > self.windows
        return mark_truncated([predictions[row] for row in range(len(tokens))], is_truncated)

    def _label_indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @abstractmethod
    def count(self, logits: Tensor, targets: Tensor, *, full: bool) -> Counts:
        """Return the metric counts of some rows. With `full` they include the histograms for AUROC and AUPRC."""

    @abstractmethod
    def _targets(self, corpus: Corpus) -> np.ndarray:
        """Return each row's target."""

    @abstractmethod
    def _prediction(self, logits: Tensor) -> dict[str, Any]:
        """Return the prediction for one row's logits."""


def _windows_needed(text_tokenizer: TextTokenizer, lengths: Indices) -> Indices:
    """Return how many windows hold each row whole, given the rows' lengths with their special tokens."""
    text_lengths = lengths - text_tokenizer.specials.total
    return -(-text_lengths // text_tokenizer.capacity)


class Classify(Classifier):
    """Single-label classification. A row's target is its label's index."""

    @property
    def head(self) -> Head:
        """Return a head with one output for each label."""
        return Head("sequence", self.labels)

    @property
    def chance_loss(self) -> float:
        """Return the loss of a uniform guess."""
        return math.log(len(self.labels))

    def _targets(self, corpus: Corpus) -> np.ndarray:
        indices = self._label_indices()
        return np.fromiter((indices[label] for label in corpus.answers), np.int64)

    def label_counts(self, examples: Examples) -> list[int]:
        """Return how many rows have each label."""
        return [int(count) for count in np.bincount(examples.targets, minlength=len(self.labels))]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy."""
        return F.cross_entropy(logits, targets, reduction="sum")

    def head_targets(self, targets: Tensor) -> Tensor:
        """Return one-hot targets for the closed-form head."""
        return one_hot(targets, len(self.labels))

    def highest_of_labels(self, examples: Examples, values: np.ndarray) -> np.ndarray:
        """Return the value of each row's label."""
        return np.asarray(values[examples.targets])

    def count(self, logits: Tensor, targets: Tensor, *, full: bool) -> Counts:
        """Return the loss and the confusion matrix, and with `full` each label's histogram."""
        label_count = len(self.labels)
        confusion = count_cells(targets * label_count + logits.argmax(1), (label_count, label_count))
        counts = {"loss": self.loss(logits, targets), "confusion": confusion}
        if full:
            log_odds = logits.softmax(1).logit()
            counts["histograms"] = curves.histograms(log_odds, F.one_hot(targets, label_count))
        return counts

    def scores(self, counts: Counts) -> Scores:
        """Return the loss, the accuracy and the macro averages."""
        correct, true, predicted = scores.margins(counts["confusion"])
        rows = int(true.sum())
        return {
            "rows": rows,
            "loss": counts["loss"].item() / rows,
            "accuracy": int(correct.sum()) / rows,
            **scores.macro_scores(correct, true, predicted),
        }

    def report(self, counts: Counts) -> Scores:
        """Return `scores` with intervals, each label's metrics and the confusion matrix."""
        confusion = counts["confusion"]
        margins = scores.margins(confusion)
        correct, rows, _ = margins.sum(1).tolist()
        details = curves.by_label(self.labels, margins, counts["histograms"])
        intervals = {"accuracy": scores.wilson(correct, rows), "macro_f1": scores.macro_f1_interval(confusion)}
        details["intervals"] = intervals | details["intervals"]
        if len(self.labels) <= MAX_MATRIX_LABELS:
            details["confusion"] = confusion.to_dense().tolist()
        else:
            details["confusion"] = None
            details["confusion_cells"] = np.column_stack(scores.confusion_cells(confusion)).tolist()
        return self.scores(counts) | details

    def _prediction(self, logits: Tensor) -> dict[str, Any]:
        probabilities = logits.softmax(0).tolist()
        best = int(logits.argmax())
        return {
            "label": self.labels[best],
            "score": probabilities[best],
            "scores": dict(zip(self.labels, probabilities, strict=True)),
        }


class MultiLabel(Classifier):
    """Multi-label classification: a binary decision for each label. A row's loss is the sum over them."""

    @property
    def head(self) -> Head:
        """Return a head with one output for each label."""
        return Head("sequence", self.labels, is_multi_label=True)

    @property
    def chance_loss(self) -> float:
        """Return the loss of even odds for every label."""
        return len(self.labels) * math.log(2)

    def _targets(self, corpus: Corpus) -> np.ndarray:
        indices = self._label_indices()
        targets = np.zeros((len(corpus.answers), len(self.labels)), bool)
        for row, labels in enumerate(corpus.answers):
            targets[row, [indices[label] for label in labels]] = True
        return targets

    def label_counts(self, examples: Examples) -> list[int]:
        """Return how many rows have each label."""
        return [int(count) for count in examples.targets.sum(0)]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the summed binary cross-entropy."""
        return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="sum")

    def head_targets(self, targets: Tensor) -> Tensor:
        """Return targets of -1 and 1 for the closed-form head, so that the fit's sign is the sigmoid's decision."""
        return targets.double().mul_(2).sub_(1)

    def highest_of_labels(self, examples: Examples, values: np.ndarray) -> np.ndarray:
        """Return the highest value among each row's labels, or 0 if it has none."""
        rows, labels = np.nonzero(examples.targets)
        highest = np.zeros(len(examples))
        np.maximum.at(highest, rows, values[labels])
        return highest

    def count(self, logits: Tensor, targets: Tensor, *, full: bool) -> Counts:
        """Return the loss and the counts by row and by label, and with `full` each label's histogram."""
        predicted = logits > 0
        correct = predicted & targets
        f1_numerators = 2 * correct.sum(1)
        f1_denominators = predicted.sum(1) + targets.sum(1)
        counts = {
            "loss": self.loss(logits, targets),
            "exact": (predicted == targets).all(1).sum(),
            "micro_f1": scores.ratio_sums(f1_numerators.numpy(), f1_denominators.numpy()),
            "margins": torch.stack([correct.sum(0), targets.sum(0), predicted.sum(0)]),
        }
        if full:
            counts["histograms"] = curves.histograms(logits, targets)
        return counts

    def scores(self, counts: Counts) -> Scores:
        """Return the loss, micro F1, the macro averages, and the share of rows with every label right."""
        rows = scores.ratio_rows(counts["micro_f1"])
        return {
            "rows": rows,
            "loss": counts["loss"].item() / rows,
            "micro_f1": scores.ratio(counts["micro_f1"]),
            **scores.macro_scores(*counts["margins"].numpy()),
            "accuracy": int(counts["exact"]) / rows,
        }

    def report(self, counts: Counts) -> Scores:
        """Return `scores` with intervals and each label's metrics."""
        headline = self.scores(counts)
        details = curves.by_label(self.labels, counts["margins"].numpy(), counts["histograms"])
        intervals = {
            "micro_f1": scores.ratio_interval(counts["micro_f1"]),
            "accuracy": scores.wilson(int(counts["exact"]), headline["rows"]),
        }
        details["intervals"] = intervals | details["intervals"]
        return headline | details

    def _prediction(self, logits: Tensor) -> dict[str, Any]:
        positive_count = int((logits > 0).sum())
        likeliest_first = logits.argsort(descending=True)
        return {
            "labels": [self.labels[index] for index in likeliest_first[:positive_count]],
            "scores": dict(zip(self.labels, logits.sigmoid().tolist(), strict=True)),
        }
