"""Split the texts of a tagger into sentences, and long sentences into windows, so that each word is tagged in one."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fedloom.errors import FedloomError
from fedloom.models.tokens import Indices, Tokens, TokensBuilder
from fedloom.tasks.sentences import SENTENCE_END, sentence_bounds
from fedloom.tasks.tokenization import TextTokenizer, Tokenized

# A longer run with no sentence end is most likely many sentences. A tagger that was trained on sentences misses
# entities in a long sequence, so the run is read in windows of about a sentence's length.
_MAX_SENTENCE_LENGTH = 128
_RUN_ON_WINDOW = 48
_READING_KEY = "sentence_reading"  # in tokenizer_config.json


class Words(NamedTuple):
    """The characters at which a text's words start and end, in rising order."""

    starts: Sequence[int]
    ends: Sequence[int]


@dataclass(frozen=True)
class TaggerInputs:
    """The sequences that a tagger reads. Their outputs are in the order of the words."""

    tokens: Tokens
    rows: Indices  # of each sequence
    outputs_per_word: np.ndarray  # through all rows
    lengths: Indices  # of each row in tokens, with its special tokens counted once
    max_length: int  # of a sentence, or else a text, that is read whole
    windowed_count: int  # how many are longer


def encode_windows(
    text_tokenizer: TextTokenizer,
    texts: Sequence[str],
    row_words: Iterable[Words],
    *,
    by_sentence: bool,
    every_token: bool = False,
) -> TaggerInputs:
    """Return inputs with an output at each word's first token, or with `every_token` at each of its tokens."""
    if not text_tokenizer.tokenizer.is_fast:
        raise FedloomError("Tagging needs a tokenizer that reports offsets, and this model's does not. Use another.")
    specials = text_tokenizer.specials
    max_length = text_tokenizer.max_length
    window_length = max_length
    if by_sentence:
        max_length, window_length = _sentence_lengths(max_length)
    long_reader = replace(text_tokenizer, max_length=window_length)
    parts, part_starts, parts_per_row = _parts(texts, by_sentence)
    tokenized_parts = zip(text_tokenizer.tokenize(parts, ends=True), part_starts, strict=True)

    builder = TokensBuilder()
    window_rows = array("q")
    outputs_per_word = array("i")
    lengths = np.full(len(texts), specials.total)
    windowed_count = 0
    first_part = 0
    for row, (words, part_count) in enumerate(zip(row_words, parts_per_row, strict=True)):
        # A part has the words that start before the next part does.
        later_starts = part_starts[first_part + 1 : first_part + part_count]
        word_stops = [bisect_left(words.starts, start) for start in later_starts]
        word_stops.append(len(words.starts))
        first_part += part_count
        first_word = 0
        for (tokenized, part_start), word_stop in zip(islice(tokenized_parts, part_count), word_stops, strict=True):
            lengths[row] += len(tokenized.ids) - specials.total
            ids, types, token_ends = _non_empty(text_tokenizer, tokenized)
            reader = text_tokenizer
            if len(ids) > max_length:
                reader = long_reader
                windowed_count += 1
            part_words = Words(words.starts[first_word:word_stop], words.ends[first_word:word_stop])
            first_word = word_stop

            output_tokens = array("i")
            for word_tokens in _word_tokens(part_words, part_start, token_ends, every_token):
                output_tokens.extend(word_tokens)
                outputs_per_word.append(len(word_tokens))
            for start, positions in _windows(output_tokens, len(token_ends), reader.capacity):
                window_types = reader.window(types, start) if types else None
                output_positions = [position - start + specials.before for position in positions]
                builder.add(reader.window(ids, start), window_types, output_positions)
                window_rows.append(row)
    return TaggerInputs(
        builder.build(), np.asarray(window_rows), np.asarray(outputs_per_word), lengths, max_length, windowed_count
    )


def record_reading(tokenizer: Any, max_length: int, by_sentence: bool) -> None:
    """Put how a tagger splits a text among the settings that its tokenizer is saved with, for use without fedloom."""
    tokenizer.init_kwargs.pop(_READING_KEY, None)  # an earlier run's
    if by_sentence:
        max_length, window_length = _sentence_lengths(max_length)
        tokenizer.init_kwargs[_READING_KEY] = {"end": SENTENCE_END, "max_length": max_length, "window": window_length}


def _sentence_lengths(max_length: int) -> tuple[int, int]:
    """Return the most tokens of a sentence that is read whole, and the length of a longer one's windows."""
    return min(max_length, _MAX_SENTENCE_LENGTH), min(max_length, _RUN_ON_WINDOW)


def _parts(texts: Sequence[str], by_sentence: bool) -> tuple[Sequence[str], Sequence[int], Sequence[int]]:
    """Return the parts that are read apart, where each starts in its text, and how many each text has."""
    if not by_sentence:
        return texts, [0] * len(texts), [1] * len(texts)
    parts: list[str] = []
    starts = array("q")
    counts = array("q")
    for text in texts:
        first_part = len(parts)
        for start, end in sentence_bounds(text):
            parts.append(text[start:end])
            starts.append(start)
        counts.append(len(parts) - first_part)
    return parts, starts, counts


def _non_empty(
    text_tokenizer: TextTokenizer, tokenized: Tokenized
) -> tuple[Sequence[int], Sequence[int] | None, Sequence[int]]:
    """Return a part's ids and types, and where each token but the special ones ends. There is at least one."""
    before, after = text_tokenizer.specials
    ids = tokenized.ids
    token_ends = (tokenized.ends or [])[before : len(ids) - after]
    if token_ends:
        return ids, tokenized.types, token_ends
    # The tokenizer dropped every character, so an unknown token stands for them.
    unknown_id = text_tokenizer.tokenizer.unk_token_id or 0
    return [*ids[:before], unknown_id, *ids[before:]], None, [0]


def _word_tokens(words: Words, part_start: int, token_ends: Sequence[int], every_token: bool) -> Iterator[range]:
    """Yield the tokens at which each word has an output. A word that the tokenizer dropped takes the next token."""
    last_token = len(token_ends) - 1
    for start, end in zip(words.starts, words.ends, strict=True):
        first = min(bisect_right(token_ends, start - part_start), last_token)
        stop = first + 1
        if every_token:
            stop = max(bisect_right(token_ends, end - part_start), stop)
        yield range(first, stop)


def _windows(output_tokens: Sequence[int], token_count: int, capacity: int) -> Iterator[tuple[int, Sequence[int]]]:
    """Yield the first token of each window that has any output, with those of `output_tokens` that it tags.

    Neighbours overlap by a quarter, and a word is tagged in the one where it has more context.
    """
    overlap = capacity // 4
    done = 0
    for start in range(0, max(token_count - overlap, 1), capacity - overlap):
        if start + capacity >= token_count:
            stop = len(output_tokens)
        else:
            stop = bisect_left(output_tokens, start + capacity - overlap // 2)
        if stop > done:
            yield start, output_tokens[done:stop]
        done = stop
