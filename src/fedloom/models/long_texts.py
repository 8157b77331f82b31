"""Tokenise a very long text in overlapping segments, with the result that one call on the whole text would give.

A fast tokenizer needs about 150 bytes for each character of its input, even when it is told to truncate. Here it gets
one segment at a time. A cut changes only the tokens near it, so two segments are joined in the middle of their overlap,
and only if both give the same tokens there. If they do not, the first segment grows, up to the whole text.
"""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers.models import Unigram

LONG = 2**16  # characters; a text of up to so many is tokenised in one call
_SEGMENT = 2**14  # characters
_MARGIN = 512  # between a cut and the tokens that are compared. WordPiece looks 100 characters ahead
_COMPARED = 512  # characters after a seam, in which two segments must agree
_STARTS = 64  # tried for the next segment: in a run of one character, the tokens depend on where the run starts


@dataclass(frozen=True)
class _Segment:
    """The tokens of `text[start:stop]`, with their offsets in the whole text."""

    start: int
    stop: int
    ids: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def first_after(self, position: int) -> int:
        """Return the index of the first token that ends after this character."""
        return int(np.searchsorted(self.ends, position, side="right"))

    def within(self, low: int, high: int) -> list[list[int]]:
        """Return the id, start and end of each token that touches these characters, with its offsets clipped."""
        touches = (self.ends > low) & (self.starts < high)
        columns = [self.ids[touches], self.starts[touches].clip(low, high), self.ends[touches].clip(low, high)]
        return list(np.column_stack(columns).tolist())


@dataclass(frozen=True)
class LongTexts:
    """Tokenises texts of any length in bounded memory."""

    tokenizer: Any

    def is_long(self, *texts: str) -> bool:
        """Return whether these texts need segments. A tokenizer that gives no offsets cannot work in them."""
        return max(map(len, texts)) > LONG and self.tokenizer.is_fast

    def tokens(self, text: str) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the text's token ids and the character at which each ends, in batches, without special tokens."""
        segment = self._segment(text, 0, _SEGMENT)
        first = 0
        while segment.stop < len(text):
            seam = segment.stop - _MARGIN - _COMPARED
            following = self._next_segment(text, segment, seam)
            if following is None:
                segment = self._segment(text, segment.start, 2 * segment.stop - segment.start)
                continue
            last = segment.first_after(seam)
            yield segment.ids[first:last].tolist(), segment.ends[first:last].tolist()
            segment = following
            first = segment.first_after(seam)
        yield segment.ids[first:].tolist(), segment.ends[first:].tolist()

    def ids(self, text: str) -> Iterator[int]:
        """Yield the text's token ids, without special tokens. Only as much is tokenised as the caller takes."""
        return chain.from_iterable(ids for ids, _ in self.tokens(text))

    def truncated(self, texts: list[str], max_length: int) -> tuple[list[int], list[int] | None]:
        """Return the ids and types of a text or a pair, as `tokenizer(*texts, truncation=True)` gives them."""
        if not self.is_long(*texts):
            encoding = self.tokenizer(*texts, truncation=True, max_length=max_length)
            return encoding["input_ids"], encoding.get("token_type_ids")
        budget = max_length - self.tokenizer.num_special_tokens_to_add(pair=len(texts) == 2)
        if self.tokenizer.truncation_side == "left":
            sides = [list(deque(self.ids(text), budget)) for text in texts]
        else:
            sides = [list(islice(self.ids(text), budget)) for text in texts]
        if sum(map(len, sides)) > budget:  # the shorter side keeps up to half, and the longer one gets the rest
            shorter = self._shorter_side(texts, sides, budget)
            sides[shorter] = self._truncate(sides[shorter], budget // 2)
            sides[1 - shorter] = self._truncate(sides[1 - shorter], budget - len(sides[shorter]))
        ids, types = self.with_special_tokens([array("i", side) for side in sides])
        if types is None:
            return ids.tolist(), None
        return ids.tolist(), types.tolist()

    def with_special_tokens(self, sides: list["array[int]"]) -> tuple["array[int]", "array[int] | None"]:
        """Put the special tokens around the ids of a text or a pair. Return the ids, and the types if there are any."""
        sample = self.tokenizer(*["a"] * len(sides))
        sample_types = sample.get("token_type_ids") or [0] * len(sample["input_ids"])
        ids = array("i")
        types = array("b")
        previous = None
        for token, token_type, side in zip(sample["input_ids"], sample_types, sample.sequence_ids(), strict=True):
            if side is None:
                ids.append(token)
            elif side != previous:
                ids.extend(sides[side])
            types.extend(array("b", [token_type]) * (len(ids) - len(types)))
            previous = side
        if "token_type_ids" not in sample:
            return ids, None
        return ids, types

    def _truncate(self, ids: list[int], length: int) -> list[int]:
        if self.tokenizer.truncation_side == "left":
            return ids[max(len(ids) - length, 0) :]
        return ids[:length]

    def _shorter_side(self, texts: list[str], sides: list[list[int]], budget: int) -> int:
        """Return which text of a pair has fewer tokens, or else the first. `sides` are truncated to `budget`."""
        if min(map(len, sides)) < budget or budget % 2 == 0:  # two equal halves need no more counting
            return int(len(sides[0]) > len(sides[1]))
        second_ids = self.ids(texts[1])
        second_ends_first = any(next(second_ids, None) is None for _ in self.ids(texts[0]))
        return int(second_ends_first)

    def _segment(self, text: str, start: int, stop: int) -> _Segment:
        encoding = self.tokenizer(
            text[start:stop],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        offsets = np.array(encoding["offset_mapping"], np.int64).reshape(-1, 2) + start
        return _Segment(start, stop, np.array(encoding["input_ids"], np.int64), offsets[:, 0], offsets[:, 1])

    def _next_segment(self, text: str, segment: _Segment, seam: int) -> _Segment | None:
        """Return a next segment that takes over from `segment` at `seam`, or None if none can be trusted to."""
        high = seam + _COMPARED
        compared = segment.within(seam, high)
        reached = compared[-1][2] if compared else seam
        if reached < high and " " not in text[reached:high] and "\n" not in text[reached:high]:
            return None  # the tokenizer drops these characters, so the last word may go on after them
        if " " not in text[seam:high] and not self._is_unigram_settled(text, segment, seam):
            return None
        for start in range(seam - _MARGIN, seam - _MARGIN - _STARTS, -1):
            if self._segment(text, start, segment.stop).within(seam, high) == compared:
                following = self._segment(text, start, start + _SEGMENT)
                if following.within(seam, high) != compared:
                    return None
                return following
        return None

    def _is_unigram_settled(self, text: str, segment: _Segment, seam: int) -> bool:
        """Return whether the tokens up to `seam` stay the same, whatever follows the segment.

        Unigram finds the best path through a whole word, so a word's end can change its start. But that path has a
        boundary among any n positions in a row, where n is the longest token's length. So it is enough to try n ends.
        """
        if not isinstance(self.tokenizer.backend_tokenizer.model, Unigram):
            return True
        wanted = segment.within(segment.start, seam + _COMPARED)
        stops = range(segment.stop - self._longest_token, segment.stop)
        others = (self._segment(text, segment.start, stop) for stop in stops)
        return all(other.within(segment.start, seam + _COMPARED) == wanted for other in others)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))
