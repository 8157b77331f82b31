"""Split the texts of a tagger into overlapping windows, so that each word is tagged in exactly one."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fedloom.errors import FedloomError
from fedloom.models.tokens import Indices, Tokens, TokensBuilder
from fedloom.tasks.tokenization import TextTokenizer


def encode_windows(
    text_tokenizer: TextTokenizer, texts: Sequence[str], word_starts: Iterable[Iterable[int]]
) -> tuple[Tokens, Indices, Indices]:
    """Return the windows, the row of each window, and each text's length in tokens.

    `word_starts` has, for each text, the characters at whose tokens an output is wanted.
    """
    if not text_tokenizer.tokenizer.is_fast:
        raise FedloomError("Tagging needs a tokenizer that reports offsets, and this model's does not. Use another.")
    before, after = text_tokenizer.specials
    capacity = text_tokenizer.capacity
    builder = TokensBuilder()
    window_rows = array("q")
    lengths = array("q")
    rows = zip(text_tokenizer.tokenize(texts, ends=True), word_starts, strict=True)
    for row, (tokenized, characters) in enumerate(rows):
        ids = tokenized.ids
        types = tokenized.types
        lengths.append(len(ids))
        token_ends = (tokenized.ends or [])[before : len(ids) - after]
        if not token_ends:  # the tokenizer dropped every character, so an unknown token stands for them
            unknown_id = text_tokenizer.tokenizer.unk_token_id or 0
            ids = [*ids[:before], unknown_id, *ids[before:]]
            types = None
            token_ends = [0]

        last_token = len(token_ends) - 1
        word_tokens = array("i", (min(bisect_right(token_ends, character), last_token) for character in characters))
        for start, positions in _windows(word_tokens, len(token_ends), capacity):
            window_types = text_tokenizer.window(types, start) if types else None
            output_positions = [position - start + before for position in positions]
            builder.add(text_tokenizer.window(ids, start), window_types, output_positions)
            window_rows.append(row)
    return builder.build(), np.asarray(window_rows), np.asarray(lengths)


def _windows(word_tokens: Sequence[int], token_count: int, capacity: int) -> Iterator[tuple[int, Sequence[int]]]:
    """Yield the first token of each window that tags any word, with those of `word_tokens` that it tags.

    Neighbours overlap by a quarter, and a word is tagged in the one where it has more context.
    """
    overlap = capacity // 4
    done = 0
    for start in range(0, max(token_count - overlap, 1), capacity - overlap):
        if start + capacity >= token_count:
            stop = len(word_tokens)
        else:
            stop = bisect_left(word_tokens, start + capacity - overlap // 2)
        if stop > done:
            yield start, word_tokens[done:stop]
        done = stop
