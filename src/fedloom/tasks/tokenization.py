"""Turn texts into token ids, a row at a time."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedloom import seeds
from fedloom.errors import FedloomError
from fedloom.models.long_texts import LongTexts

# The most that one call tokenises: a tokenizer's Python lists take a hundred times the memory of the arrays.
_CHUNK_ROWS = 2048
_CHUNK_CHARACTERS = 2**19
_MIN_CAPACITY = 2

Ids = TypeVar("Ids", bound=Sequence[int])


class Tokenized(NamedTuple):
    """A text's tokens. Those of a very long text are in arrays, and any other's in lists."""

    ids: Sequence[int]
    types: Sequence[int] | None
    ends: Sequence[int] | None  # the character at which each token ends, if that was asked for
    length: int  # in tokens, before truncation
    is_length_exact: bool = True  # False if the text was not read to its end, so that it has more than `length` tokens


class SpecialTokenCounts(NamedTuple):
    """How many special tokens a tokenizer puts before a text, and how many after."""

    before: int
    after: int

    @property
    def total(self) -> int:
        """Return how many there are in all."""
        return self.before + self.after


@dataclass(frozen=True)
class TextTokenizer:
    """A transformers tokenizer with a run's maximum length. It tokenises any amount of text in bounded memory."""

    tokenizer: Any
    max_length: int
    seed: int = 0
    counts_all: bool = False  # read a very long text to its end, only to count its tokens

    def tokenize(
        self, texts: Sequence[str], *, limit: int | None = None, special_tokens: bool = True, ends: bool = False
    ) -> Iterator[Tokenized]:
        """Yield each text's tokens. A caller that uses only the first `limit` of them may get no more than those."""
        for rows in self._chunks(texts):
            first_text = texts[rows.start]
            if self._long_texts.is_long(first_text):
                yield self._tokenize_long(first_text, limit, special_tokens=special_tokens, with_ends=ends)
            else:
                yield from self._tokenize_chunk(
                    texts[rows], add_special_tokens=special_tokens, return_offsets_mapping=ends
                )

    def tokenize_pairs(self, texts: Sequence[str], pairs: Sequence[str]) -> Iterator[Tokenized]:
        """Yield the tokens of each pair of texts, truncated to `max_length` as the tokenizer does it."""
        for rows in self._chunks(texts, pairs):
            if self._long_texts.is_long(texts[rows.start], pairs[rows.start]):
                yield self._tokenize_long_pair(texts[rows.start], pairs[rows.start])
                continue
            chunk = self._tokenize_chunk(texts[rows], pairs[rows])
            for text, pair, whole in zip(texts[rows], pairs[rows], chunk, strict=True):
                if whole.length > self.max_length:
                    ids, types = self._long_texts.truncated([text, pair], self.max_length)
                    yield Tokenized(ids, types, None, whole.length)
                else:
                    yield whole

    def draws(self, texts: Sequence[str]) -> np.ndarray:
        """Return a seeded number in [0, 1) for each text, by which the closed-form head samples rows."""
        return seeds.draws(self.seed, "head sample", texts)

    @cached_property
    def specials(self) -> SpecialTokenCounts:
        """Return how many special tokens surround a text."""
        mask = self.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        if 0 not in mask:  # the tokenizer dropped the text
            return SpecialTokenCounts(0, len(mask))
        return SpecialTokenCounts(mask.index(0), mask[::-1].index(0))

    @property
    def capacity(self) -> int:
        """Return how many of a text's tokens fit in one window, beside the special tokens."""
        capacity = self.max_length - self.specials.total
        if capacity < _MIN_CAPACITY:
            raise FedloomError(f"--max-length {self.max_length} leaves no room beside the special tokens. Raise it.")
        return capacity

    def window(self, whole: Sequence[int], start: int) -> list[int]:
        """Return the window of a text's ids, or of their types, that begins at `start`, with its special tokens."""
        text_start = self.specials.before
        text_stop = len(whole) - self.specials.after
        window_stop = min(text_start + start + self.capacity, text_stop)
        return [*whole[:text_start], *whole[text_start + start : window_stop], *whole[text_stop:]]

    def non_empty(self, ids: Ids) -> Ids | list[int]:
        """Return `ids`, or a special token if there are none, since a model needs one token to read.

        A tokenizer that adds no special tokens can leave nothing of a text.
        """
        if ids:
            return ids
        for token_id in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token_id is not None:
                return [token_id]
        return [0]

    @cached_property
    def _long_texts(self) -> LongTexts:
        return LongTexts(self.tokenizer)

    def _chunks(self, *columns: Sequence[str]) -> Iterator[slice]:
        """Yield slices of rows to tokenise in one call. A row with a very long text is a slice of its own."""
        row_count = len(columns[0])
        start = 0
        characters = 0
        for row, texts in enumerate(zip(*columns, strict=True)):
            is_long = self._long_texts.is_long(*texts)
            if is_long and start < row:
                yield slice(start, row)
                start = row
            stop = row + 1
            characters += sum(map(len, texts))
            is_full = characters >= _CHUNK_CHARACTERS or stop - start == _CHUNK_ROWS
            if is_long or is_full or stop == row_count:
                yield slice(start, stop)
                start = stop
                characters = 0

    def _tokenize_chunk(self, *columns: Sequence[str], **options: bool) -> Iterator[Tokenized]:
        encoding = self.tokenizer(*map(list, columns), return_attention_mask=False, verbose=False, **options)
        all_types = encoding.get("token_type_ids")
        all_offsets = encoding.get("offset_mapping")
        for row, ids in enumerate(encoding["input_ids"]):
            types = all_types[row] if all_types else None
            ends = [end for _, end in all_offsets[row]] if all_offsets else None
            yield Tokenized(ids, types, ends, len(ids))

    def _tokenize_long(self, text: str, limit: int | None, *, special_tokens: bool, with_ends: bool) -> Tokenized:
        ids = array("i")
        ends = array("i")
        length = 0
        is_length_exact = True
        for more_ids, more_ends in self._long_texts.tokens(text):
            length += len(more_ids)
            if limit is None or len(ids) <= limit:
                ids.extend(more_ids)
                if with_ends:
                    ends.extend(more_ends)
            if limit is not None and length > limit and not self.counts_all:
                is_length_exact = False
                break
        types = None
        if special_tokens:
            ids, types = self._long_texts.with_special_tokens([ids])
            ends = array("i", [0] * self.specials.before) + ends + array("i", [0] * self.specials.after)
            length += self.specials.total
        return Tokenized(ids, types, ends if with_ends else None, length, is_length_exact)

    def _tokenize_long_pair(self, text: str, pair: str) -> Tokenized:
        ids, types = self._long_texts.truncated([text, pair], self.max_length)
        sides = [
            self._tokenize_long(side, self.max_length, special_tokens=False, with_ends=False) for side in (text, pair)
        ]
        length = sum(side.length for side in sides) + self.tokenizer.num_special_tokens_to_add(pair=True)
        return Tokenized(ids, types, None, length, all(side.is_length_exact for side in sides))
