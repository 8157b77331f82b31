"""Split rows into train, validation and test.

Rows are held out by a seeded hash, so that duplicates never straddle a split, and a site splits as its simulation did.
"""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fedloom import seeds
from fedloom.config import SPLITS, DataOptions
from fedloom.data.characters import fold, letters_of
from fedloom.errors import FedloomError

TRAIN, VAL, TEST = range(3)
UNUSED = -1

_KEY_BATCH = 64  # texts
_CHUNK_CHARACTERS = 2**16  # split into words at once: a list of words takes ten times the memory of their text
_CHUNK = re.compile(rf"(?s).{{1,{_CHUNK_CHARACTERS}}}\S*")  # it ends at a word's end


def hold_out(
    texts: Sequence[str], groups: Sequence[str] | None, seed: int, val: float, test: float, key: str = "letters"
) -> NDArray[np.int8]:
    """Return TRAIN, VAL or TEST for each row, by the hash of its group, or else of its text.

    `val` and `test` are shares. They take opposite ends of the hash's range, so one's share does not move the other.
    `key` is the value of --split-key.
    """
    text_to_key = {"letters": letters_key, "text": text_key}[key]
    keys = map(text_to_key, texts) if groups is None else groups
    draws = seeds.draws(seed, "split", keys)
    return np.select([draws < test, draws >= 1 - val], [TEST, VAL], TRAIN).astype(np.int8)


def splits_from_column(
    config: DataOptions, split_names: Sequence[str], server_splits: Collection[str]
) -> NDArray[np.int8]:
    """Return TRAIN, VAL or TEST for each row, as --split-column names them.

    The rows of a split that is turned off are UNUSED, since they were never meant to be trained on.
    """
    if "train" not in split_names:
        raise FedloomError(f"--split-column {config.split_column!r} marks no row as train. Mark some.")
    for split in sorted(server_splits):
        if split in split_names:
            raise FedloomError(
                f"--split-column marks {split} rows, and --{split} names other ones. Leave --{split} out."
            )
    numbers: dict[str, int] = {split: number for number, split in enumerate(SPLITS)}
    if config.val == 0:
        numbers["val"] = UNUSED
    if config.test == 0:
        numbers["test"] = UNUSED
    return np.array([numbers[split] for split in split_names], np.int8)


def letters_key(text: str) -> str:
    """Return the key under which two texts stay in one split: as `text_key`, but nor do punctuation and spaces matter.

    A text of nothing but punctuation keeps it, or all such texts would be one.
    """
    letters = letters_of(text)
    if letters.strip("\0"):  # which stands between the texts of a pair
        return letters
    return "".join(fold(text).split())


def text_key(text: str) -> str:
    """Return the key under which two texts are duplicates: case, spacing and Unicode forms do not matter."""
    folded = fold(text)
    if len(folded) <= _CHUNK_CHARACTERS:
        return " ".join(folded.split())
    return " ".join(" ".join(words) for words in _word_batches(folded) if words)


def text_keys(texts: Sequence[str]) -> list[str]:
    """Return each text's `text_key`. A batch whose texts need only their case folded takes a quarter of the time."""
    keys: list[str] = []
    for start in range(0, len(texts), _KEY_BATCH):
        batch = texts[start : start + _KEY_BATCH]
        spaced = " ".join(["", *batch, ""])
        # The space is the only white space that is printable.
        if spaced.isascii() and spaced.isprintable() and "  " not in spaced:
            keys += map(str.lower, batch)
        else:
            keys += map(text_key, batch)
    return keys


def count_words(text: str) -> int:
    """Return `len(text.split())`, without listing all the words of a long text at once."""
    return sum(map(len, _word_batches(text)))


def _word_batches(text: str) -> Iterator[list[str]]:
    return (chunk[0].split() for chunk in _CHUNK.finditer(text))
