"""From texts to token ids, a row at a time."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedloom import seeds
from fedloom.errors import FedloomError
from fedloom.models.long_texts import LongTexts

_CHUNK = 2048  # texts tokenised at once: a tokenizer's Python lists take a hundred times the room of the arrays
_CHUNK_LETTERS = 2**19

Ids = TypeVar("Ids", bound=Sequence[int])


class Tokenized(NamedTuple):
    """A text's tokens. Those of a very long text are in arrays, and any other's in lists."""

    ids: Sequence[int]
    types: Sequence[int] | None
    ends: Sequence[int] | None  # the character at which each token ends, if that was asked for
    length: int  # in tokens, before any cut
    is_counted: bool = True  # False if the text was not read to its end, so that it has more than `length` tokens


@dataclass(frozen=True)
class TextTokenizer:
    tokenizer: Any
    max_length: int
    seed: int = 0
    counts_all: bool = False  # read a very long text to its end, only to count its tokens

    def tokenize(
        self, texts: Sequence[str], *, most: int | None = None, special_tokens: bool = True, ends: bool = False
    ) -> Iterator[Tokenized]:
        """Yield each text's tokens. A caller that uses only the first `most` of them may get no more than those."""
        for rows in self._chunks(texts):
            if self._long.is_long(texts[rows.start]):
                yield self._long_pieces(texts[rows.start], most, special_tokens, ends)
            else:
                yield from self._call(texts[rows], add_special_tokens=special_tokens, return_offsets_mapping=ends)

    def tokenize_pairs(self, texts: Sequence[str], pairs: Sequence[str]) -> Iterator[Tokenized]:
        """Yield the tokens of each pair of texts, truncated to `max_length` as the tokenizer does it."""
        for rows in self._chunks(texts, pairs):
            if self._long.is_long(texts[rows.start], pairs[rows.start]):
                yield self._long_pair(texts[rows.start], pairs[rows.start])
                continue
            for text, pair, whole in zip(texts[rows], pairs[rows], self._call(texts[rows], pairs[rows]), strict=True):
                if whole.length > self.max_length:
                    ids, types = self._long.truncated([text, pair], self.max_length)
                    yield Tokenized(ids, types, None, whole.length)
                else:
                    yield whole

    @cached_property
    def _long(self) -> LongTexts:
        return LongTexts(self.tokenizer)

    def _chunks(self, *sides: Sequence[str]) -> Iterator[slice]:
        """Yield runs of rows to tokenise in one call. A row with a very long text is a run of its own."""
        start = 0
        letters = 0
        for row, texts in enumerate(zip(*sides, strict=True)):
            if self._long.is_long(*texts):
                if start < row:
                    yield slice(start, row)
                start = row
                letters = _CHUNK_LETTERS
            letters += sum(map(len, texts))
            if letters >= _CHUNK_LETTERS or row + 1 in (start + _CHUNK, len(sides[0])):
                yield slice(start, row + 1)
                start = row + 1
                letters = 0

    def _call(self, *sides: Sequence[str], **options: bool) -> Iterator[Tokenized]:
        made = self.tokenizer(*map(list, sides), return_attention_mask=False, verbose=False, **options)
        types = made.get("token_type_ids")
        offsets = made.get("offset_mapping")
        for row, ids in enumerate(made["input_ids"]):
            yield Tokenized(ids, types and types[row], offsets and [end for _, end in offsets[row]], len(ids))

    def _long_pieces(self, text: str, most: int | None, special_tokens: bool, with_ends: bool) -> Tokenized:
        ids = array("i")
        ends = array("i")
        length = 0
        is_counted = True
        for more_ids, more_ends in self._long.tokens(text):
            length += len(more_ids)
            if most is None or len(ids) <= most:
                ids.extend(more_ids)
                ends.extend(more_ends if with_ends else ())
            if most is not None and length > most and not self.counts_all:
                is_counted = False
                break
        types = None
        if special_tokens:
            before, after = self.frame
            ids, types = self._long.framed([ids])
            ends = array("i", [0] * before) + ends + array("i", [0] * after)
            length += before + after
        return Tokenized(ids, types, ends if with_ends else None, length, is_counted)

    def _long_pair(self, text: str, pair: str) -> Tokenized:
        ids, types = self._long.truncated([text, pair], self.max_length)
        sides = [self._long_pieces(side, self.max_length, False, False) for side in (text, pair)]
        length = sum(side.length for side in sides) + self.tokenizer.num_special_tokens_to_add(pair=True)
        return Tokenized(ids, types, None, length, all(side.is_counted for side in sides))

    def draws(self, texts: Sequence[str]) -> np.ndarray:
        return seeds.draws(self.seed, "head sample", texts)

    @cached_property
    def frame(self) -> tuple[int, int]:
        """How many special tokens the tokenizer puts before a text, and how many after."""
        mask = self.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return (mask.index(0), mask[::-1].index(0)) if 0 in mask else (0, len(mask))

    @property
    def room(self) -> int:
        """The tokens of a text that fit in one window."""
        if (room := self.max_length - sum(self.frame)) < 2:
            raise FedloomError(f"--max-length {self.max_length} leaves no room beside the special tokens. Raise it.")
        return room

    def window(self, whole: Sequence[int], start: int, size: int) -> list[int]:
        """A stretch of a text's tokens, or of their types, within its special tokens."""
        before, after = self.frame
        end = len(whole) - after
        return [*whole[:before], *whole[before + start : min(before + start + size, end)], *whole[end:]]

    def filled(self, ids: Ids) -> Ids | list[int]:
        """A tokenizer that adds no special tokens can leave nothing of a text, and a model needs one token to read."""
        tokenizer = self.tokenizer
        return ids or [next((n for n in (tokenizer.bos_token_id, tokenizer.eos_token_id) if n is not None), 0)]
