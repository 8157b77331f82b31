"""Tagging: a tag for each word, predicted at the word's first token.

Running text has no given words, so `predict` splits it at spaces and punctuation. Training and testing split a given
word such as "U.S." in the same way, and the test scores the spans that `predict` would return.
"""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.corpus import Corpus, Tagged, iter_word_bounds, word_bounds
from fedloom.models.heads import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices, starts_of
from fedloom.tasks.base import MAX_MATRIX_LABELS, Counts, Encoded, Examples, Scores, logit_batches, one_hot
from fedloom.tasks.metrics import scores
from fedloom.tasks.metrics.spans import FIRST_WORD, OUTSIDE, SPAN_TYPE, Scheme, matching_spans
from fedloom.tasks.tag_windows import Words, encode_windows
from fedloom.tasks.tokenization import TextTokenizer

# The columns of the targets.
TAG = 0  # the tag's index
GAP = 1  # the index in `Tag.gaps` of the types that the row leaves unannotated
IS_WORD = 2  # 1 at the first token of a given word
IS_READ = 3  # 1 at the first token of a word as `predict` splits the text
_COLUMN_COUNT = 4

_WORD_METRICS = ("f1", "precision", "recall", "accuracy")
_SPAN_METRICS = (*_WORD_METRICS, "any_entity_recall")


@dataclass(frozen=True)
class Tag:
    """Token classification, of spans such as named entities or of single words."""

    scheme: Scheme
    # Each set of types that some client left unannotated. The empty set comes first.
    gaps: tuple[frozenset[str], ...] = (frozenset(),)
    by_sentence: bool = True  # read each sentence apart from the rest of its text
    trains_every_token: bool = True  # of a word, and not only its first
    scores_as_predicted: bool = True  # score spans over the words of `predict`, and not over the given words

    @property
    def head(self) -> Head:
        """Return a head with one output for each tag."""
        return Head("token", self.scheme.tags)

    @property
    def chance_loss(self) -> float:
        """Return the loss of a uniform guess."""
        return math.log(len(self.scheme.tags))

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded:
        """Return an example for each sentence of each row, or for each window of a long one. No text is truncated."""
        word_targets = array("h")

        def row_words() -> Iterator[Words]:
            for text, tagged in zip(corpus.texts, corpus.answers, strict=True):
                words, row_targets = self._split_words(text, tagged)
                word_targets.extend(row_targets)
                yield words

        inputs = encode_windows(
            text_tokenizer, corpus.texts, row_words(), by_sentence=self.by_sentence, every_token=self.trains_every_token
        )
        targets = self._token_targets(np.asarray(word_targets).reshape(-1, _COLUMN_COUNT), inputs.outputs_per_word)
        examples = Examples(inputs.tokens, targets, inputs.rows, text_tokenizer.draws(corpus.texts)[inputs.rows])
        notes = []
        if inputs.windowed_count:
            subject = "Sentences" if self.by_sentence else "Texts"
            notes.append(
                f"{subject} of over {inputs.max_length} tokens, which are tagged whole in overlapping windows: "
                f"{inputs.windowed_count:,}."
            )
        return Encoded(examples, inputs.lengths, 0, notes)

    def _split_words(self, text: str, tagged: Tagged) -> tuple[Words, list[int]]:
        """Return a row's given words, split further where `predict` splits, and their targets, flattened."""
        gap = self.gaps.index(tagged.unannotated)
        starts: list[int] = []
        ends: list[int] = []
        targets = []
        for start, end, tag_name in zip(tagged.starts, tagged.ends, tagged.tags, strict=True):
            tag = self.scheme.tag_indices[tag_name]
            # A span's edge can lie within a word, where `predict` reads no tag.
            is_within_word = bool(ends) and ends[-1] == start and word_bounds(text[start - 1 : start + 1]) == [(0, 2)]
            starts.append(start)
            targets += [tag, gap, 1, not is_within_word]
            word = text[start:end]
            if not (word.isascii() and word.isalnum()):  # a quick test that nothing splits it
                for offset, _ in word_bounds(word)[1:]:
                    ends.append(start + offset)
                    starts.append(start + offset)
                    targets += [self._continuations[tag], gap, 0, 1]
            ends.append(end)
        return Words(starts, ends), targets

    def _token_targets(self, word_targets: np.ndarray, outputs_per_word: np.ndarray) -> np.ndarray:
        """Return a target for each output. A word's later tokens continue its tag."""
        targets = np.repeat(word_targets, outputs_per_word, axis=0)
        targets[:, TAG] = self._continuations[targets[:, TAG]]
        targets[:, [IS_WORD, IS_READ]] = 0
        targets[starts_of(outputs_per_word)] = word_targets
        return targets

    @cached_property
    def _continuations(self) -> Indices:
        """Return, for each tag, the tag of the rest of its word."""
        return np.array([self.scheme.continuation(tag) for tag in range(len(self.scheme.tags))])

    def label_counts(self, examples: Examples) -> list[int]:
        """Return how many spans there are of each type."""
        spans = self.scheme.spans(_word_tags(examples), _word_rows(examples))
        return [int(count) for count in self._count_by_type(spans)]

    def adjacent_tags(self, examples: Examples) -> list[list[int]] | None:
        """Count how often each tag is followed by each within a row. Return None if they are too many to draw."""
        tag_count = len(self.scheme.tags)
        if tag_count > MAX_MATRIX_LABELS:
            return None
        tags = _word_tags(examples)
        rows = _word_rows(examples)
        cells = tags[:-1] * tag_count + tags[1:]
        is_same_row = rows[:-1] == rows[1:]
        counts = np.bincount(cells[is_same_row], minlength=tag_count**2)
        return list(counts.reshape(tag_count, tag_count).tolist())

    def word_tags(self, examples: Examples) -> list[str]:
        """Return the tag of every given word, through all rows."""
        return [self.scheme.tags[tag] for tag in _word_tags(examples)]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy.

        Where types are unannotated, it is over the set of tags that a word may have, so that those are not unlearnt.
        """
        tags = targets[:, TAG].long()
        if not self._has_gaps:
            return F.cross_entropy(logits, tags, reduction="sum")
        allowed_if_outside = self._tags_behind_outside.to(logits.device)[targets[:, GAP].long()]
        only_the_tag = F.one_hot(tags, logits.shape[1]).bool()
        allowed = torch.where(tags[:, None] == OUTSIDE, allowed_if_outside, only_the_tag)
        log_likelihoods = logits.log_softmax(1).masked_fill(~allowed, -torch.inf).logsumexp(1)
        return -log_likelihoods.sum()

    @property
    def _has_gaps(self) -> bool:
        return len(self.gaps) > 1

    @cached_property
    def _tags_behind_outside(self) -> Tensor:
        """Return a (gaps, tags) mask of the tags that a word marked O may really have: O, or an unannotated type's."""
        tag_types = np.repeat(self.scheme.types, 2)  # of each B and I tag
        return torch.tensor([[True, *(name in gap for name in tag_types)] for gap in self.gaps])

    def head_targets(self, targets: Tensor) -> Tensor:
        """Return one-hot targets for the closed-form head."""
        return one_hot(targets[:, TAG], len(self.scheme.tags))

    def highest_of_labels(self, examples: Examples, values: np.ndarray) -> np.ndarray:
        """Return the highest value among the types in each example's row, or 0 if it has none."""
        types = self.scheme.type_indices(_word_tags(examples))
        has_type = types >= 0
        highest = np.zeros(examples.rows)
        np.maximum.at(highest, _word_rows(examples)[has_type], values[types[has_type]])
        return np.asarray(highest[examples.row_numbers()])

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        """Evaluate the model, and return its `count`."""
        return self.count(logit_batches(runner, examples.tokens, exact=full), examples)

    def count(self, batches: Iterable[tuple[Tensor, Indices]], examples: Examples) -> Counts:
        """Return the metric counts of these examples, from their logits as `logit_batches` gives them."""
        loss, output_tags = self._loss_and_tags(batches, examples)
        rows, true_tags, predicted_tags = self._scored_tags(examples, output_tags)
        true_spans = self.scheme.spans(true_tags, rows)
        predicted_spans = self.scheme.spans(predicted_tags, rows)
        correct_spans = matching_spans(true_spans, predicted_spans)
        row_count = examples.rows

        def per_row(words: np.ndarray) -> np.ndarray:
            """Count words in each row, given their indices or a mask."""
            return np.bincount(rows[words], minlength=row_count)

        correct = per_row(correct_spans[:, FIRST_WORD])
        true = per_row(true_spans[:, FIRST_WORD])
        predicted = per_row(predicted_spans[:, FIRST_WORD])
        word_rows = _word_rows(examples)
        is_word_right = _word_tags(examples) == output_tags[_is_word(examples)]
        word_counts = np.bincount(word_rows, minlength=row_count)
        right_word_counts = np.bincount(word_rows[is_word_right], minlength=row_count)
        is_entity = self.scheme.type_indices(true_tags) >= 0
        is_predicted_entity = self.scheme.type_indices(predicted_tags) >= 0
        margins = [self._count_by_type(spans) for spans in (correct_spans, true_spans, predicted_spans)]
        return {
            "loss": torch.tensor([loss, len(examples.targets)], dtype=torch.float64),
            "f1": scores.ratio_sums(2 * correct, true + predicted),
            "precision": scores.ratio_sums(correct, predicted),
            "recall": scores.ratio_sums(correct, true),
            "accuracy": scores.ratio_sums(right_word_counts, word_counts),
            "any_entity_recall": scores.ratio_sums(per_row(is_entity & is_predicted_entity), per_row(is_entity)),
            "margins": torch.tensor(np.stack(margins)),
        }

    def _scored_tags(self, examples: Examples, output_tags: Indices) -> tuple[Indices, Indices, Indices]:
        """Return the row, the true tag and the predicted tag of each word that spans are scored over."""
        is_scored = _is_word(examples)
        if self.scores_as_predicted and self.scheme.has_spans:
            is_read = examples.targets[:, IS_READ] > 0
            last_read = np.maximum.accumulate(np.where(is_read, np.arange(len(is_read)), 0))
            output_tags = np.where(is_read, output_tags, self._continuations[output_tags[last_read]])
            is_scored = is_scored | is_read
        true_tags = np.asarray(examples.targets[is_scored, TAG], np.int64)
        return _output_rows(examples)[is_scored], true_tags, output_tags[is_scored]

    def _count_by_type(self, spans: np.ndarray) -> np.ndarray:
        return np.bincount(spans[:, SPAN_TYPE], minlength=len(self.scheme.types))

    def _loss_and_tags(self, batches: Iterable[tuple[Tensor, Indices]], examples: Examples) -> tuple[float, Indices]:
        """Return the summed loss, and the model's tag for each output."""
        loss = 0.0
        tags = np.empty(len(examples.targets), np.int64)
        for logits, indices in batches:
            loss += float(self.loss(logits.double(), torch.from_numpy(examples.targets[indices])))
            tags[indices] = logits.argmax(1).numpy()
        if self._has_gaps:  # a client cannot judge a type that it left unannotated, so there that counts as O
            is_unannotated = self._tags_behind_outside.numpy()[examples.targets[:, GAP], tags]
            tags[is_unannotated] = OUTSIDE
        return loss, tags

    def retagged(self, runner: ModelRunner, examples: Examples) -> Examples:
        """Return the examples with the model's tags in place of the true ones."""
        _, tags = self._loss_and_tags(logit_batches(runner, examples.tokens, exact=True), examples)
        targets = examples.targets.copy()
        targets[:, TAG] = tags
        return replace(examples, targets=targets)

    @property
    def _metric_names(self) -> tuple[str, ...]:
        return _SPAN_METRICS if self.scheme.has_spans else _WORD_METRICS

    def scores(self, counts: Counts) -> Scores:
        """Return the loss, the spans' F1, precision and recall, and the words' accuracy."""
        loss, output_count = counts["loss"]
        ratios = {name: scores.ratio(counts[name]) for name in self._metric_names}
        return {"rows": scores.ratio_rows(counts["f1"]), "loss": float(loss / output_count), **ratios}

    def report(self, counts: Counts) -> Scores:
        """Return `scores` with intervals, and the metrics of each type that occurs or is predicted."""
        classes = {}
        for name, (correct, true, predicted) in zip(self.scheme.types, counts["margins"].T.tolist(), strict=True):
            if true + predicted:
                classes[name] = {"spans": true, **scores.class_scores(correct, true, predicted)}
        intervals = {name: scores.ratio_interval(counts[name]) for name in self._metric_names}
        return self.scores(counts) | {"intervals": intervals, "classes": classes}

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]:
        """Return each row's spans. A span's score is the mean probability of its words' tags."""
        row_bounds = [
            np.fromiter(iter_word_bounds(text), np.dtype((np.int32, 2))) for text in corpus.texts
        ]  # (words, 2)
        row_words = (Words(array("i", bounds[:, 0]), array("i", bounds[:, 1])) for bounds in row_bounds)
        tokens = encode_windows(text_tokenizer, corpus.texts, row_words, by_sentence=self.by_sentence).tokens
        predictions: list[dict[str, Any]] = [{"spans": []} for _ in row_bounds]
        if not len(tokens):
            return predictions

        word_count = int(tokens.outputs.sum())
        probabilities = torch.empty(word_count, dtype=torch.float64)
        tags = torch.empty(word_count, dtype=torch.int64)
        for logits, indices in logit_batches(runner, tokens, exact=True):
            best = logits.softmax(1).max(1)
            probabilities[indices] = best.values
            tags[indices] = best.indices

        all_bounds = np.concatenate(row_bounds)
        rows = np.repeat(np.arange(len(row_bounds)), [len(bounds) for bounds in row_bounds])
        for first_word, last_word, type_index in self.scheme.spans(tags.numpy(), rows).tolist():
            row = rows[first_word]
            start = int(all_bounds[first_word, 0])
            end = int(all_bounds[last_word, 1])
            span = {
                "start": start,
                "end": end,
                "type": self.scheme.types[type_index],
                "text": corpus.texts[row][start:end],
                "score": float(probabilities[first_word : last_word + 1].mean()),
            }
            predictions[row]["spans"].append(span)
        return predictions


def _is_word(examples: Examples) -> np.ndarray:
    """Return which outputs start a given word."""
    return examples.targets[:, IS_WORD] > 0


def _word_tags(examples: Examples) -> Indices:
    """Return each given word's tag."""
    return np.asarray(examples.targets[_is_word(examples), TAG], np.int64)


def _word_rows(examples: Examples) -> Indices:
    """Return each given word's row, numbered from 0."""
    return np.asarray(_output_rows(examples)[_is_word(examples)])


def _output_rows(examples: Examples) -> Indices:
    """Return each output's row, numbered from 0."""
    return np.repeat(examples.row_numbers(), examples.tokens.outputs)
