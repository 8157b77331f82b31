"""Hold-outs by a seeded hash, so that repeats never straddle a split and a site splits as its simulation did."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fedloom import seeds

TRAIN, VAL, TEST = range(3)

_AT_ONCE = 2**16  # characters that are split into words, whose list takes ten times the room of the text
_PART = re.compile(rf"(?s).{{1,{_AT_ONCE}}}\S*")  # it ends at a word's end


def text_key(text: str) -> str:
    """The form under which two texts are repeats of each other."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    if len(folded) <= _AT_ONCE:
        return " ".join(folded.split())
    return " ".join(" ".join(words) for words in _word_batches(folded) if words)


def count_words(text: str) -> int:
    """Return `len(text.split())`, without listing all the words of a long text at once."""
    return sum(map(len, _word_batches(text)))


def _word_batches(text: str) -> Iterator[list[str]]:
    return (part[0].split() for part in _PART.finditer(text))


def hold_out(
    texts: Sequence[str], groups: Sequence[str] | None, seed: int, val: float, test: float
) -> NDArray[np.int8]:
    """TRAIN, VAL or TEST for each row. Test and val take opposite ends, so one's share does not move the other."""
    draws = seeds.draws(seed, "split", map(text_key, texts) if groups is None else groups)
    return np.select([draws < test, draws >= 1 - val], [TEST, VAL], TRAIN).astype(np.int8)
