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
from fedloom.models.network import Network
from fedloom.models.tokens import Collector, Indices, Tokens
from fedloom.tasks import ranking, scores
from fedloom.tasks.encoding import Encoder
from fedloom.tasks.task import Counts, Encoded, Examples, Scores, logits_of


@dataclass(frozen=True)
class Classifier(ABC):
    labels: tuple[str, ...]
    windows: int = 1

    def encode(self, encoder: Encoder, corpus: Corpus) -> Encoded:
        tokens, lengths = self._tokens(encoder, corpus)
        examples = Examples(tokens, self._targets(corpus), np.arange(len(tokens)), encoder.draws(corpus.texts))
        needed = -(-(lengths - sum(encoder.frame)) // encoder.room)
        long, cut, length = int((needed > 1).sum()), int((needed > self.windows).sum()), encoder.max_length
        notes = [f"Texts that would be cut at {length} tokens, and are read in windows: {long:,}."] * (self.windows > 1)
        if cut:
            remedy = "--max-length sets that" if corpus.pairs else f"--windows {needed.max()} would cut none"
            reach = f"{self.windows} windows" if self.windows > 1 else f"{length} tokens"
            notes.append(f"{cut:,} {'text is' if cut == 1 else 'texts are'} cut at {reach}; {remedy}.")
        return Encoded(examples, lengths, cut, notes)

    def _tokens(self, encoder: Encoder, corpus: Corpus) -> tuple[Tokens, Indices]:
        collector, lengths, room = Collector(), np.empty(len(corpus.texts), np.int64), encoder.room
        for row, (ids, types, _) in enumerate(encoder.pieces(corpus.texts, corpus.pairs)):
            lengths[row] = len(ids)
            if len(ids) > encoder.max_length and corpus.pairs:
                pair = [corpus.texts[row]], [corpus.pairs[row]]
                ids, types, _ = next(encoder.pieces(*pair, truncation=True, max_length=encoder.max_length))
            elif len(ids) > encoder.max_length:
                starts = range(0, len(ids) - sum(encoder.frame), room)[: self.windows]
                types = types and [kind for start in starts for kind in encoder.window(types, start, room)]
                ids = [token for start in starts for token in encoder.window(ids, start, room)]
            collector.add(encoder.filled(ids), types or None)
        return replace(collector.finish(), reads=None, window=encoder.max_length if self.windows > 1 else None), lengths

    def tally(self, network: Network, examples: Examples, *, full: bool) -> Counts:
        logits = logits_of(network, examples.tokens, exact=full)
        return self.count(logits.double(), torch.from_numpy(examples.targets), full=full)

    def predict(self, network: Network, encoder: Encoder, corpus: Corpus) -> list[dict[str, Any]]:
        return list(map(self._prediction, logits_of(network, self._tokens(encoder, corpus)[0], exact=True).double()))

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
        return F.one_hot(targets, len(self.labels)).double()

    def count(self, logits: Tensor, targets: Tensor, *, full: bool) -> Counts:
        classes = len(self.labels)
        confusion = torch.bincount(targets * classes + logits.argmax(1), minlength=classes**2)
        counts = {"loss": self.loss(logits, targets), "confusion": confusion.view(classes, classes)}
        if full:
            counts["histograms"] = ranking.histograms(logits.softmax(1).logit(), F.one_hot(targets, classes))
        return counts

    def scores(self, counts: Counts) -> Scores:
        confusion = counts["confusion"].numpy()
        rows = int(confusion.sum())
        return {
            "rows": rows,
            "loss": counts["loss"].item() / rows,
            "accuracy": int(confusion.trace()) / rows,
            **scores.macro_scores(*scores.margins(confusion)),
        }

    def report(self, counts: Counts) -> Scores:
        confusion = counts["confusion"].numpy()
        details = ranking.by_label(self.labels, scores.margins(confusion), counts["histograms"].numpy())
        intervals = {
            "accuracy": scores.wilson(int(confusion.trace()), int(confusion.sum())),
            "macro_f1": scores.macro_f1_interval(confusion),
        }
        details["intervals"] = intervals | details["intervals"]
        return self.scores(counts) | details | {"confusion": confusion.tolist()}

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
        return targets.double() * 2 - 1  # so that the fit's sign is the sigmoid's decision

    def count(self, logits: Tensor, targets: Tensor, *, full: bool) -> Counts:
        claims = logits > 0
        hits = claims & targets
        counts = {
            "loss": self.loss(logits, targets),
            "exact": (claims == targets).all(1).sum(),
            "micro_f1": scores.ratio_sums(2 * hits.sum(1).numpy(), (claims.sum(1) + targets.sum(1)).numpy()),
            "margins": torch.stack([hits.sum(0), targets.sum(0), claims.sum(0)]),
        }
        return counts | ({"histograms": ranking.histograms(logits, targets)} if full else {})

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
        details = ranking.by_label(self.labels, list(counts["margins"].numpy()), counts["histograms"].numpy())
        intervals = {
            "micro_f1": scores.ratio_interval(counts["micro_f1"]),
            "accuracy": scores.wilson(int(counts["exact"]), found["rows"]),
        }
        return found | details | {"intervals": intervals | details["intervals"]}

    def _prediction(self, logits: Tensor) -> dict[str, Any]:
        chosen = [self.labels[at] for at in logits.argsort(descending=True)[: int((logits > 0).sum())]]
        return {"labels": chosen, "scores": dict(zip(self.labels, logits.sigmoid().tolist(), strict=True))}
