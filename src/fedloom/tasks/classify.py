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
from fedloom.models.load import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Collector, Indices, Tokens
from fedloom.tasks.base import MOST_MATRIX_LABELS, Counts, Encoded, Examples, Scores, logit_batches, one_hot
from fedloom.tasks.metrics import curves, scores
from fedloom.tasks.metrics.sparse import count_cells
from fedloom.tasks.tokenization import TextTokenizer


@dataclass(frozen=True)
class Classifier(ABC):
    labels: tuple[str, ...]
    windows: int = 1

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded:
        tokens, lengths, is_counted = self._tokens(text_tokenizer, corpus)
        examples = Examples(tokens, self._targets(corpus), np.arange(len(tokens)), text_tokenizer.draws(corpus.texts))
        needed = -(-(lengths - sum(text_tokenizer.frame)) // text_tokenizer.room)
        long, cut, length = int((needed > 1).sum()), int((needed > self.windows).sum()), text_tokenizer.max_length
        notes = [f"Texts that would be cut at {length} tokens, and are read in windows: {long:,}."] * (self.windows > 1)
        if cut:
            if corpus.pairs:
                remedy = "--max-length sets that"
            elif is_counted:
                remedy = f"--windows {needed.max()} would cut none"
            else:
                remedy = "--windows reads more of each"
            reach = f"{self.windows} windows" if self.windows > 1 else f"{length} tokens"
            notes.append(f"{cut:,} {'text is' if cut == 1 else 'texts are'} cut at {reach}; {remedy}.")
        return Encoded(examples, lengths, cut, notes)

    def _tokens(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> tuple[Tokens, Indices, bool]:
        """Return the tokens that the model reads, each row's length before any cut, and whether those are exact."""
        collector = Collector()
        lengths = np.empty(len(corpus.texts), np.int64)
        is_counted = True
        room = text_tokenizer.room
        if corpus.pairs:
            rows = text_tokenizer.tokenize_pairs(corpus.texts, corpus.pairs)
        else:
            rows = text_tokenizer.tokenize(corpus.texts, most=self.windows * room)
        for row, pieces in enumerate(rows):
            lengths[row] = pieces.length
            is_counted &= pieces.is_counted
            ids = pieces.ids
            types = pieces.types
            if len(ids) > text_tokenizer.max_length:
                starts = range(0, len(ids) - sum(text_tokenizer.frame), room)[: self.windows]
                types = types and [kind for start in starts for kind in text_tokenizer.window(types, start, room)]
                ids = [token for start in starts for token in text_tokenizer.window(ids, start, room)]
            collector.add(text_tokenizer.filled(ids), types or None)
        window = text_tokenizer.max_length if self.windows > 1 else None
        return replace(collector.finish(), reads=None, window=window), lengths, is_counted

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        total: Counts = {}
        for logits, rows in logit_batches(runner, examples.tokens, exact=full):
            counts = self.count(logits, torch.from_numpy(examples.targets[rows]), full=full)
            total = counts | {name: earlier + counts[name] for name, earlier in total.items()}
        return total

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]:
        tokens, _, _ = self._tokens(text_tokenizer, corpus)
        found: dict[int, dict[str, Any]] = {}
        for logits, rows in logit_batches(runner, tokens, exact=True):
            found.update(zip(rows.tolist(), map(self._prediction, logits), strict=True))
        return [found[row] for row in range(len(tokens))]

    @abstractmethod
    def count(self, logits: Tensor, targets: Tensor, *, full: bool) -> Counts: ...

    @abstractmethod
    def _targets(self, corpus: Corpus) -> np.ndarray: ...

    @abstractmethod
    def _prediction(self, logits: Tensor) -> dict[str, Any]: ...


class Classify(Classifier):
    @property
    def head(self) -> Head:
        return Head("sequence", self.labels)

    @property
    def chance_loss(self) -> float:
        return math.log(len(self.labels))

    def _targets(self, corpus: Corpus) -> np.ndarray:
        places = {label: place for place, label in enumerate(self.labels)}
        return np.fromiter(map(places.__getitem__, corpus.answers), np.int64)

    def label_counts(self, examples: Examples) -> list[int]:
        return [int(count) for count in np.bincount(examples.targets, minlength=len(self.labels))]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum")

    def head_targets(self, targets: Tensor) -> Tensor:
        return one_hot(targets, len(self.labels))

    def count(self, logits: Tensor, targets: Tensor, *, full: bool) -> Counts:
        classes = len(self.labels)
        confusion = count_cells(targets * classes + logits.argmax(1), (classes, classes))
        counts = {"loss": self.loss(logits, targets), "confusion": confusion}
        if full:
            counts["histograms"] = curves.histograms(logits.softmax(1).logit(), F.one_hot(targets, classes))
        return counts

    def scores(self, counts: Counts) -> Scores:
        right, true, predicted = scores.margins(counts["confusion"])
        rows = int(true.sum())
        return {
            "rows": rows,
            "loss": counts["loss"].item() / rows,
            "accuracy": int(right.sum()) / rows,
            **scores.macro_scores(right, true, predicted),
        }

    def report(self, counts: Counts) -> Scores:
        confusion = counts["confusion"]
        margins = scores.margins(confusion)
        right, rows, _ = margins.sum(1).tolist()
        details = curves.by_label(self.labels, margins, counts["histograms"])
        intervals = {"accuracy": scores.wilson(right, rows), "macro_f1": scores.macro_f1_interval(confusion)}
        details["intervals"] = intervals | details["intervals"]
        if len(self.labels) <= MOST_MATRIX_LABELS:
            details["confusion"] = confusion.to_dense().tolist()
        else:
            details["confusion"] = None
            details["confusion_cells"] = np.column_stack(scores.confusion_cells(confusion)).tolist()
        return self.scores(counts) | details

    def _prediction(self, logits: Tensor) -> dict[str, Any]:
        shares, best = logits.softmax(0).tolist(), int(logits.argmax())
        return {
            "label": self.labels[best],
            "score": shares[best],
            "scores": dict(zip(self.labels, shares, strict=True)),
        }


class MultiLabel(Classifier):
    """Each label is a yes or a no of its own. A row's loss is the sum over them."""

    @property
    def head(self) -> Head:
        return Head("sequence", self.labels, is_multi_label=True)

    @property
    def chance_loss(self) -> float:
        return len(self.labels) * math.log(2)

    def _targets(self, corpus: Corpus) -> np.ndarray:
        places = {label: place for place, label in enumerate(self.labels)}
        targets = np.zeros((len(corpus.answers), len(self.labels)), bool)
        for row, labels in enumerate(corpus.answers):
            targets[row, [places[label] for label in labels]] = True
        return targets

    def label_counts(self, examples: Examples) -> list[int]:
        return [int(count) for count in examples.targets.sum(0)]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="sum")

    def head_targets(self, targets: Tensor) -> Tensor:
        return targets.double().mul_(2).sub_(1)  # so that the fit's sign is the sigmoid's decision

    def count(self, logits: Tensor, targets: Tensor, *, full: bool) -> Counts:
        claims = logits > 0
        hits = claims & targets
        counts = {
            "loss": self.loss(logits, targets),
            "exact": (claims == targets).all(1).sum(),
            "micro_f1": scores.ratio_sums(2 * hits.sum(1).numpy(), (claims.sum(1) + targets.sum(1)).numpy()),
            "margins": torch.stack([hits.sum(0), targets.sum(0), claims.sum(0)]),
        }
        return counts | ({"histograms": curves.histograms(logits, targets)} if full else {})

    def scores(self, counts: Counts) -> Scores:
        rows = int(counts["micro_f1"][0])
        return {
            "rows": rows,
            "loss": counts["loss"].item() / rows,
            "micro_f1": scores.ratio(counts["micro_f1"]),
            **scores.macro_scores(*counts["margins"].numpy()),
            "accuracy": int(counts["exact"]) / rows,
        }

    def report(self, counts: Counts) -> Scores:
        found = self.scores(counts)
        details = curves.by_label(self.labels, counts["margins"].numpy(), counts["histograms"])
        intervals = {
            "micro_f1": scores.ratio_interval(counts["micro_f1"]),
            "accuracy": scores.wilson(int(counts["exact"]), found["rows"]),
        }
        return found | details | {"intervals": intervals | details["intervals"]}

    def _prediction(self, logits: Tensor) -> dict[str, Any]:
        chosen = [self.labels[at] for at in logits.argsort(descending=True)[: int((logits > 0).sum())]]
        return {"labels": chosen, "scores": dict(zip(self.labels, logits.sigmoid().tolist(), strict=True))}
