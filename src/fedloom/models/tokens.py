"""Rows as token ids, in flat arrays."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def runs(starts: Indices, counts: Indices) -> Indices:
    """`range(start, start + count)` for each pair, end to end."""
    shifts: Indices = np.repeat(starts - starts_of(counts), counts)
    return shifts + np.arange(len(shifts))


def starts_of(counts: Indices) -> Indices:
    return np.cumsum(counts) - counts


@dataclass(frozen=True, eq=False)
class Tokens:
    """What a model reads, and where its outputs are wanted: once a row, at `reads`, or at each of `answers`."""

    ids: NDArray[np.int32]  # every row's tokens, end to end
    types: NDArray[np.int8]  # the segment of each token
    lengths: Indices
    outputs: Indices  # how many each row has
    reads: NDArray[np.int32] | None = None  # for each output, the place in its row. Two may share a token
    answers: "Tokens | None" = None  # what a decoder reads
    window: int | None = None  # a longer row is sequences of this length and a rest, whose outputs are pooled

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> Indices:
        return starts_of(self.lengths)

    @cached_property
    def sizes(self) -> Indices:
        """The tokens that each row puts through the model."""
        return self.lengths if self.answers is None else self.lengths + self.answers.lengths

    @cached_property
    def _output_starts(self) -> Indices:
        return starts_of(self.outputs)

    def places(self, rows: Indices) -> Indices:
        """Where the tokens of these rows lie in `ids`."""
        return runs(self.starts[rows], self.lengths[rows])

    def output_places(self, rows: Indices) -> Indices:
        return runs(self._output_starts[rows], self.outputs[rows])

    def take(self, rows: Indices) -> "Tokens":
        places = self.places(rows)
        reads = None if self.reads is None else self.reads[self.output_places(rows)]
        answers = None if self.answers is None else self.answers.take(rows)
        return Tokens(
            self.ids[places], self.types[places], self.lengths[rows], self.outputs[rows], reads, answers, self.window
        )

    @staticmethod
    def joined(parts: Sequence["Tokens"]) -> "Tokens":
        def whole(name: str) -> Any:
            return None if getattr(parts[0], name) is None else np.concatenate([getattr(part, name) for part in parts])

        answers = [part.answers for part in parts if part.answers is not None]
        ids, types, lengths, outputs, reads = map(whole, ("ids", "types", "lengths", "outputs", "reads"))
        return Tokens(ids, types, lengths, outputs, reads, Tokens.joined(answers) if answers else None, parts[0].window)

    def distinct_ids(self, rows: Indices) -> NDArray[np.int32]:
        sides = [self] if self.answers is None else [self, self.answers]
        return np.unique(np.concatenate([side.ids[side.places(rows)] for side in sides]))

    def by_window(self) -> tuple["Tokens", Indices]:
        """The same tokens with a row for each window, and how many windows each row has."""
        assert self.window
        counts = -(-self.lengths // self.window)
        lengths = np.full(counts.sum(), self.window)
        lengths[np.cumsum(counts) - 1] -= counts * self.window - self.lengths
        return replace(self, lengths=lengths, outputs=np.ones_like(lengths), window=None), counts


class Collector:
    """Gathers rows one by one, since Python's lists of numbers take ten times the room of arrays."""

    def __init__(self) -> None:
        self._ids, self._types, self._reads = array("i"), array("b"), array("i")
        self._lengths, self._outputs = array("q"), array("q")

    def add(self, ids: Sequence[int], types: Iterable[int] | None = None, reads: Sequence[int] = (0,)) -> None:
        self._ids.extend(ids)
        self._types.extend(bytes(len(ids)) if types is None else types)
        self._reads.extend(reads)
        self._lengths.append(len(ids))
        self._outputs.append(len(reads))

    def finish(self) -> Tokens:
        arrays = (self._ids, self._types, self._lengths, self._outputs, self._reads)
        ids, types, lengths, outputs, reads = (np.asarray(each) for each in arrays)
        return Tokens(ids, types, lengths, outputs, reads)
