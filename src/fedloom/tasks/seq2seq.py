"""Sequence to sequence: summaries, headlines, translation. Generating is slow, so validation does it on a sample."""

import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedloom.config.decoding import MIN_LENGTHS, NGRAM_SIZES, ROUGES, TARGET_COUNTS
from fedloom.corpus import WORD, Corpus
from fedloom.models.blank_tokens import blank_tokens
from fedloom.models.generation import generate
from fedloom.models.heads import Head
from fedloom.models.runner import ModelRunner
from fedloom.models.targets import TargetTokenizer, leading_token_id
from fedloom.models.tokens import Indices, Tokens, TokensBuilder
from fedloom.tasks.base import Counts, Encoded, Examples, Scores, mark_truncated
from fedloom.tasks.generative import GenerativeTask
from fedloom.tasks.metrics import scores
from fedloom.tasks.tokenization import TextTokenizer

_MAX_UNKNOWN_SHARE = 0.05  # of the targets, with an unknown token; English ones too have a stray sign now and then


@dataclass(frozen=True)
class Seq2Seq(GenerativeTask):
    """Generating a target for each text, with an encoder and a decoder."""

    decoder_start_id: int
    max_target_length: int
    prefix: str = ""
    seed: int = 0
    tokenizes_targets: bool = True  # as targets; if not, in the pieces and the language of the texts

    head = Head("seq2seq")

    def encode(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> Encoded:
        """Return one example for each row, with notes on truncation and on targets that the model cannot generate."""
        sources, lengths = self._encode_sources(text_tokenizer, corpus)
        decoder_inputs, targets, truncated_targets = self._encode_targets(text_tokenizer, corpus)
        examples = Examples(
            tokens=replace(sources, outputs=decoder_inputs.outputs, decoder_inputs=decoder_inputs),
            targets=targets,
            owners=np.arange(len(sources)),
            draws=text_tokenizer.draws(corpus.texts),
            references=np.array(corpus.answers, object),
        )

        notes = []
        max_length = text_tokenizer.max_length
        truncated_sources = int((lengths > max_length).sum())
        if truncated_sources:
            notes.append(f"Texts cut at {max_length} tokens: {truncated_sources:,}. --max-length sets that.")
        if truncated_targets:
            notes.append(
                f"Targets cut at {self.max_target_length} tokens: {truncated_targets:,}. --max-target-length sets that."
            )
        unknown_share = _unknown_share(examples, text_tokenizer.tokenizer)
        if unknown_share > _MAX_UNKNOWN_SHARE:
            notes.append(
                f"{unknown_share:.0%} of the targets hold characters that this model does not know, and so cannot "
                "write. Give --model one that knows their language."
            )
        return Encoded(examples, lengths, truncated_sources, notes)

    def _encode_sources(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> tuple[Tokens, Indices]:
        """Return the encoder's inputs, and each row's length before truncation."""
        texts = corpus.texts
        if self.prefix:
            texts = [f"{self.prefix.rstrip()} {text}" for text in texts]
        builder = TokensBuilder()
        lengths = array("q")
        for tokenized in text_tokenizer.tokenize(texts, limit=text_tokenizer.capacity):
            lengths.append(tokenized.length)
            first_window = text_tokenizer.window(tokenized.ids, 0)
            builder.add(text_tokenizer.non_empty(first_window))
        return replace(builder.build(), output_positions=None), np.asarray(lengths)

    def _encode_targets(self, text_tokenizer: TextTokenizer, corpus: Corpus) -> tuple[Tokens, np.ndarray, int]:
        """Return the decoder's inputs, the ids that it should predict, and how many targets were truncated."""
        if self.tokenizes_targets:
            text_tokenizer = replace(text_tokenizer, tokenizer=TargetTokenizer(text_tokenizer.tokenizer))
        builder = TokensBuilder()
        targets = array("i")
        truncated = 0
        for tokenized in text_tokenizer.tokenize(corpus.answers, limit=self.max_target_length):
            if tokenized.length > self.max_target_length:
                truncated += 1
            # A truncated target loses its end token too, so the model is not taught to stop there.
            ids = text_tokenizer.non_empty(tokenized.ids[: self.max_target_length])
            builder.add([self.decoder_start_id, *ids[:-1]], output_positions=range(len(ids)))
            targets.extend(ids)
        return builder.build(), np.asarray(targets), truncated

    def target_counts(self, examples: Examples, tokenizer: Any) -> dict[str, int] | None:
        """Return how many targets each ban on blank, repetitive or short texts would keep the model from writing."""
        if not self.tokenizes_targets:  # a run of fedloom 0.1 has no use for them
            return None
        tokens = blank_tokens(tokenizer)
        markers = tokens.special - {tokenizer.unk_token_id}
        first = 0 if leading_token_id(tokenizer) is None else 1
        counts = dict.fromkeys(TARGET_COUNTS, 0)
        for target in np.split(examples.targets, np.cumsum(examples.tokens.outputs))[:-1]:
            ids = target[first:].tolist()
            written = (token_id for token_id in ids if token_id not in tokens.spaces)
            counts["begin_blank"] += next(written, None) in markers
            for length in MIN_LENGTHS:
                counts[f"under_{length}"] += len(target) - 1 < length  # its end token does not count
            for size in NGRAM_SIZES:
                if not _repeats_ngram(ids, size):
                    break
                counts[f"repeat_{size}"] += 1
        return counts

    def metric_counts(self, runner: ModelRunner, examples: Examples, *, full: bool) -> Counts:
        """Return the sums behind the loss, and with `full` those behind ROUGE."""
        counts = super().metric_counts(runner, examples, full=full)
        if full and examples.references is not None:
            counts |= self.rouge_counts(runner, examples)
        return counts

    def rouge_counts(self, runner: ModelRunner, examples: Examples) -> Counts:
        """Generate a text for each example, and return the sums behind ROUGE."""
        assert examples.references is not None
        outputs = generate(runner, examples.tokens, self.seed)
        row_scores = rouge(list(examples.references), outputs)
        return {name: scores.ratio_sums(row_scores[name], np.ones(len(outputs))) for name in ROUGES}

    def scores(self, counts: Counts) -> Scores:
        """Return the loss and the perplexity. If texts were generated, add ROUGE and the rows that it covers."""
        loss_scores = super().scores(counts)
        if "rouge1" not in counts:
            return loss_scores
        rouge_scores = {name: scores.ratio(counts[name]) for name in ROUGES}
        return rouge_scores | loss_scores | {"rouge_rows": scores.ratio_rows(counts["rouge1"])}

    def report(self, counts: Counts) -> Scores:
        """Return ROUGE, the loss and the perplexity, with intervals."""
        report = super().report(counts)
        rouge_intervals = {name: scores.ratio_interval(counts[name]) for name in ROUGES}
        report["intervals"] = rouge_intervals | report["intervals"]
        del report["rouge_rows"]  # it covers them all
        return report

    def predict(self, runner: ModelRunner, text_tokenizer: TextTokenizer, corpus: Corpus) -> list[dict[str, Any]]:
        """Return the text generated for each row."""
        sources, lengths = self._encode_sources(text_tokenizer, corpus)
        predictions = [{"output": text.strip()} for text in generate(runner, sources, self.seed)]
        return mark_truncated(predictions, lengths > text_tokenizer.max_length)


def _repeats_ngram(ids: list[int], size: int) -> bool:
    ngrams = list(zip(*(ids[start:] for start in range(size)), strict=False))
    return len(set(ngrams)) < len(ngrams)


def _unknown_share(examples: Examples, tokenizer: Any) -> float:
    """Return the share of the targets that hold the unknown token."""
    if tokenizer.unk_token_id == tokenizer.eos_token_id:  # it then stands for a target's end
        return 0.0
    unknown_counts = examples.by_row(examples.targets == tokenizer.unk_token_id)
    return int(np.count_nonzero(unknown_counts)) / max(len(examples), 1)


class _UnicodeWords:
    """A tokenizer for ROUGE in any script. The library's own keeps only ASCII letters and digits."""

    def tokenize(self, text: str) -> list[str]:
        return WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def rouge(references: Sequence[str], outputs: Sequence[str]) -> dict[str, np.ndarray]:
    """Return each row's F-measure (Lin 2004), for each of `ROUGES`."""
    from rouge_score.rouge_scorer import RougeScorer  # it takes a second to import

    scorer = RougeScorer(ROUGES, tokenizer=_UnicodeWords())
    row_scores = list(map(scorer.score, references, outputs))
    return {name: np.array([row[name].fmeasure for row in row_scores]) for name in ROUGES}
