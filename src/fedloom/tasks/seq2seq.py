"""Sequence to sequence: summaries, headlines, translation. Only the test generates, since that is slow."""

import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from fedloom.corpus import WORD, Corpus
from fedloom.models.generation import generate
from fedloom.models.load import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Collector, Indices, Tokens
from fedloom.tasks.base import Counts, Encoded, Examples, Scores
from fedloom.tasks.generative import GenerativeTask
from fedloom.tasks.metrics import scores
from fedloom.tasks.tokenization import TextTokenizer

ROUGES = ("rouge1", "rouge2", "rougeL")
_MOST_UNWRITABLE = 0.05  # of the targets; English ones too have a stray sign now and then


@dataclass(frozen=True)
class Seq2Seq(GenerativeTask):
    start: int  # the token that the decoder begins from
    max_target_length: int
    prefix: str = ""
    seed: int = 0

    head = Head("seq2seq")

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded:
        (sources, lengths), answers, targets, cut = self._sources(text_tokenizer, corpus), Collector(), array("i"), 0
        for pieces in text_tokenizer.tokenize(corpus.answers, most=self.max_target_length):
            cut += pieces.length > self.max_target_length
            # A target that is cut has not ended, so the model is not taught to stop there.
            ids = text_tokenizer.filled(pieces.ids[: self.max_target_length])
            answers.add([self.start, *ids[:-1]], reads=range(len(ids)))
            targets.extend(ids)
        decoded = answers.finish()
        tokens, rows = replace(sources, outputs=decoded.outputs, answers=decoded), np.arange(len(sources))
        references = np.array(corpus.answers, object)
        examples = Examples(tokens, np.asarray(targets), rows, text_tokenizer.draws(corpus.texts), references)
        long = int((lengths > text_tokenizer.max_length).sum())
        notes = [f"Texts cut at {text_tokenizer.max_length} tokens: {long:,}. --max-length sets that."] * bool(long)
        if cut:
            notes.append(f"Targets cut at {self.max_target_length} tokens: {cut:,}. --max-target-length sets that.")
        unknown = text_tokenizer.tokenizer.unk_token_id
        share = np.count_nonzero(examples.by_row(examples.targets == unknown)) / max(len(rows), 1)
        if share > _MOST_UNWRITABLE and unknown != text_tokenizer.tokenizer.eos_token_id:
            notes.append(
                f"{share:.0%} of the targets hold characters that this model does not know, and so cannot write. "
                "Give --model one that knows their language."
            )
        return Encoded(examples, lengths, long, notes)

    def _sources(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> tuple[Tokens, Indices]:
        collector, lengths = Collector(), array("q")
        texts = [f"{self.prefix.rstrip()} {text}" for text in corpus.texts] if self.prefix else corpus.texts
        for pieces in text_tokenizer.tokenize(texts, most=text_tokenizer.room):
            lengths.append(pieces.length)
            collector.add(text_tokenizer.filled(text_tokenizer.window(pieces.ids, 0, text_tokenizer.room)))
        return replace(collector.finish(), reads=None), np.asarray(lengths)

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        counts = super().metric_counts(runner, examples, full=full)
        if full and examples.references is not None:
            found = rouge(list(examples.references), generate(runner, examples.tokens, self.seed))
            counts |= {name: scores.ratio_sums(each, np.ones(len(each))) for name, each in found.items()}
        return counts

    def report(self, counts: Counts) -> Scores:
        found = super().report(counts)
        found["intervals"] = {name: scores.ratio_interval(counts[name]) for name in ROUGES} | found["intervals"]
        return {name: scores.ratio(counts[name]) for name in ROUGES} | found

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]:
        return [
            {"output": text.strip()} for text in generate(runner, self._sources(text_tokenizer, corpus)[0], self.seed)
        ]


def rouge(references: Sequence[str], outputs: Sequence[str]) -> dict[str, np.ndarray]:
    """Each row's F-measures (Lin 2004). The library's own tokenizer keeps only ASCII letters and digits."""
    from rouge_score.rouge_scorer import RougeScorer  # it takes a second to import

    words = SimpleNamespace(tokenize=lambda text: WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
    found = list(map(RougeScorer(ROUGES, tokenizer=words).score, references, outputs))
    return {name: np.array([each[name].fmeasure for each in found]) for name in ROUGES}
