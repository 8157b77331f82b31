"""Tagging: a tag for each word, read at the word's first piece.

Running text has no given words, so `predict` cuts it at spaces and marks. A given word such as "U.S." is therefore
trained at each of those cuts, and scored at its start alone.
"""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.corpus import Corpus, Tagged, each_word, word_bounds
from fedloom.errors import FedloomError
from fedloom.models.load import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Collector, Indices, Tokens
from fedloom.tasks.base import MOST_MATRIX_LABELS, Counts, Encoded, Examples, Scores, logit_batches, one_hot
from fedloom.tasks.metrics import scores
from fedloom.tasks.metrics.spans import Scheme, matching
from fedloom.tasks.tokenization import TextTokenizer

TAG, GAP, IS_WORD = range(3)  # the columns of the targets
_RATIOS = ("f1", "precision", "recall", "accuracy", "any_entity_recall")


@dataclass(frozen=True)
class Tag:
    scheme: Scheme
    gaps: tuple[frozenset[str], ...] = (frozenset(),)  # each set of types that some client never marked; none first

    @property
    def head(self) -> Head:
        return Head("token", self.scheme.tags)

    @property
    def chance_loss(self) -> float:
        return math.log(len(self.scheme.tags))

    @cached_property
    def _outside(self) -> Tensor:
        """(gaps, tags): what a word that is marked O may really be."""
        names = ["", *np.repeat(self.scheme.types, 2)]
        return torch.tensor([[not name or name in gap for name in names] for gap in self.gaps])

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded:
        numbers, targets = {tag: number for number, tag in enumerate(self.scheme.tags)}, array("h")

        def starts(text: str, tagged: Tagged) -> list[int]:
            gap, found = self.gaps.index(tagged.unannotated), []
            for start, end, tag in zip(tagged.starts, tagged.ends, tagged.tags, strict=True):
                word = text[start:end]
                cuts = [] if word.isascii() and word.isalnum() else [start + at for at, _ in word_bounds(word)[1:]]
                found += [start, *cuts]
                targets.extend([numbers[tag], gap, 1] + [self.scheme.inner(numbers[tag]), gap, 0] * len(cuts))
            return found

        tokens, owners, lengths = _windows(text_tokenizer, corpus, map(starts, corpus.texts, corpus.answers))
        examples = Examples(
            tokens, np.asarray(targets).reshape(-1, 3), owners, text_tokenizer.draws(corpus.texts)[owners]
        )
        long = int((lengths > text_tokenizer.max_length).sum())
        note = f"Texts of over {text_tokenizer.max_length} tokens, which are tagged whole in overlapping windows: {long:,}."
        return Encoded(examples, lengths, 0, [note] if long else [])

    def label_counts(self, examples: Examples) -> list[int]:
        is_word, rows = self._words(examples)
        spans = self.scheme.spans(examples.targets[is_word, TAG].astype(np.int64), rows)
        return [int(count) for count in np.bincount(spans[:, 2], minlength=len(self.scheme.types))]

    def adjacent_tags(self, examples: Examples) -> list[list[int]] | None:
        """Count how often each tag is followed by each within a row. Return None if they are too many to draw."""
        if len(self.scheme.tags) > MOST_MATRIX_LABELS:
            return None
        (is_word, rows), count = self._words(examples), len(self.scheme.tags)
        tags = examples.targets[is_word, TAG].astype(np.int64)
        pairs = (tags[:-1] * count + tags[1:])[rows[:-1] == rows[1:]]
        return list(np.bincount(pairs, minlength=count**2).reshape(count, count).tolist())

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        tags = targets[:, TAG].long()
        if len(self.gaps) == 1:
            return F.cross_entropy(logits, tags, reduction="sum")
        # The likelihood of all the tags that a word may have, so that a type which was never marked is not unlearnt.
        outside = self._outside.to(logits.device)[targets[:, GAP].long()]
        allowed = torch.where(tags[:, None] == 0, outside, F.one_hot(tags, logits.shape[1]).bool())
        return -logits.log_softmax(1).masked_fill(~allowed, -torch.inf).logsumexp(1).sum()

    def head_targets(self, targets: Tensor) -> Tensor:
        return one_hot(targets[:, TAG], len(self.scheme.tags))

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        return self.count(logit_batches(runner, examples.tokens, exact=full), examples)

    def count(self, batches: Iterable[tuple[Tensor, Indices]], examples: Examples) -> Counts:
        """Return the metric counts of these examples, from their logits as `logit_batches` gives them."""
        loss, tags = self._loss_and_tags(batches, examples)
        (is_word, rows), scheme, targets = self._words(examples), self.scheme, examples.targets
        true, said = targets[is_word, TAG].astype(np.int64), tags[is_word]
        wanted, claimed = scheme.spans(true, rows), scheme.spans(said, rows)
        spans = matching(wanted, claimed), wanted, claimed

        def by_row(words: np.ndarray) -> np.ndarray:
            return np.bincount(rows[words], minlength=examples.rows)

        hits, truths, claims = (by_row(each[:, 0]) for each in spans)
        is_entity = scheme.kinds(true) >= 0
        return {
            "loss": torch.tensor([loss, len(targets)], dtype=torch.float64),
            "f1": scores.ratio_sums(2 * hits, truths + claims),
            "precision": scores.ratio_sums(hits, claims),
            "recall": scores.ratio_sums(hits, truths),
            "accuracy": scores.ratio_sums(by_row(true == said), by_row(np.ones(len(true), bool))),
            "any_entity_recall": scores.ratio_sums(by_row(is_entity & (scheme.kinds(said) >= 0)), by_row(is_entity)),
            "margins": torch.tensor(np.stack([np.bincount(each[:, 2], minlength=len(scheme.types)) for each in spans])),
        }

    def _loss_and_tags(self, batches: Iterable[tuple[Tensor, Indices]], examples: Examples) -> tuple[float, Indices]:
        """Return the summed loss, and the model's tag for each output."""
        loss = 0.0
        tags = np.empty(len(examples.targets), np.int64)
        for logits, places in batches:
            loss += float(self.loss(logits.double(), torch.from_numpy(examples.targets[places])))
            tags[places] = logits.argmax(1).numpy()
        if len(self.gaps) > 1:  # a client cannot judge a type that it never marked, so there that is O
            tags[self._outside.numpy()[examples.targets[:, GAP], tags]] = 0
        return loss, tags

    def retagged(self, runner: ModelRunner, examples: Examples) -> Examples:
        """With the model's tags in place of the true ones."""
        targets = examples.targets.copy()
        _, targets[:, TAG] = self._loss_and_tags(logit_batches(runner, examples.tokens, exact=True), examples)
        return replace(examples, targets=targets)

    def word_tags(self, examples: Examples) -> list[str]:
        """Of every given word, through all rows."""
        return [self.scheme.tags[tag] for tag in examples.targets[self._words(examples)[0], TAG]]

    def _words(self, examples: Examples) -> tuple[np.ndarray, Indices]:
        """Which outputs start a given word, and the row of each such word, from 0."""
        is_word, rows = examples.targets[:, IS_WORD] > 0, np.unique(examples.owners, return_inverse=True)[1]
        return is_word, np.repeat(rows, examples.tokens.outputs)[is_word]

    @property
    def _ratios(self) -> tuple[str, ...]:
        return _RATIOS if self.scheme.has_spans else _RATIOS[:-1]

    def scores(self, counts: Counts) -> Scores:
        about = {"rows": int(counts["f1"][0]), "loss": float(counts["loss"][0] / counts["loss"][1])}
        return about | {name: scores.ratio(counts[name]) for name in self._ratios}

    def report(self, counts: Counts) -> Scores:
        classes = {
            name: {"spans": true, **scores.class_scores(hits, true, predicted)}
            for name, (hits, true, predicted) in zip(self.scheme.types, counts["margins"].T.tolist(), strict=True)
            if true + predicted
        }
        intervals = {name: scores.ratio_interval(counts[name]) for name in self._ratios}
        return self.scores(counts) | {"intervals": intervals, "classes": classes}

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]:
        bounds = [np.fromiter(each_word(text), np.dtype((np.int32, 2))) for text in corpus.texts]
        tokens, _, _ = _windows(text_tokenizer, corpus, (map(int, own[:, 0]) for own in bounds))
        found: list[dict[str, Any]] = [{"spans": []} for _ in bounds]
        if not len(tokens):
            return found
        outputs = int(tokens.outputs.sum())
        sureness = torch.empty(outputs, dtype=torch.float64)
        tags = torch.empty(outputs, dtype=torch.int64)
        for logits, places in logit_batches(runner, tokens, exact=True):
            sureness[places], tags[places] = logits.softmax(1).max(1)
        words = np.concatenate(bounds)
        rows = np.repeat(np.arange(len(bounds)), list(map(len, bounds)))
        for first, last, kind in self.scheme.spans(tags.numpy(), rows).tolist():
            start, end, row = int(words[first, 0]), int(words[last, 1]), rows[first]
            span = {"start": start, "end": end, "type": self.scheme.types[kind], "text": corpus.texts[row][start:end]}
            found[row]["spans"].append(span | {"score": float(sureness[first : last + 1].mean())})
        return found


def _windows(
    text_tokenizer: TextTokenizer, corpus: Corpus, starts: Iterator[Iterable[int]]
) -> tuple[Tokens, Indices, Indices]:
    """Windows that read each text at these characters, the row of each window, and each text's length.

    Neighbours overlap by a quarter, and a word is read in the one where it has more context.
    """
    if not text_tokenizer.tokenizer.is_fast:
        raise FedloomError("Tagging needs a tokenizer that reports offsets, and this model's does not. Use another.")
    collector, owners, lengths = Collector(), array("q"), array("q")
    (before, after), room = text_tokenizer.frame, text_tokenizer.room
    overlap = room // 4
    pieces = text_tokenizer.tokenize(corpus.texts, ends=True)
    for row, ((ids, types, all_ends, _, _), characters) in enumerate(zip(pieces, starts, strict=True)):
        lengths.append(len(ids))
        ends = (all_ends or [])[before : len(ids) - after]
        if not ends:  # the tokenizer dropped every character
            ids, types, ends = [*ids[:before], text_tokenizer.tokenizer.unk_token_id or 0, *ids[before:]], None, [0]
        places = array("i", (min(bisect_right(ends, at), len(ends) - 1) for at in characters))
        done = 0
        for start in range(0, max(len(ends) - overlap, 1), room - overlap):
            stop = len(places) if start + room >= len(ends) else bisect_left(places, start + room - overlap // 2)
            if stop > done:
                reads = [place - start + before for place in places[done:stop]]
                collector.add(
                    text_tokenizer.window(ids, start, room), types and text_tokenizer.window(types, start, room), reads
                )
                owners.append(row)
            done = stop
    return collector.finish(), np.asarray(owners), np.asarray(lengths)
