"""How long the clients' training texts are, and which words set a client apart."""

from collections import Counter
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.corpus import WORD
from fedloom.web.model_cache import ModelCache

_MOST_ROWS = 3000
_MOST_CHARACTERS = 2**20  # of a text, whose list of words takes ten times its room
_MOST_CLIENTS = 20
_SHOWN = 14
_BINS = 20


def words(bench: ModelCache, client: str | None) -> dict[str, Any]:
    """With no client, the words that most set any of a sample of the clients apart."""
    seed, texts = bench.folder.config().seed, bench.dataset.corpus.texts

    def read(name: str | None) -> list[list[str]]:
        rows = seeds.generator(seed, "words").permutation(bench.rows("train", name))[:_MOST_ROWS]
        return [WORD.findall(texts[row][:_MOST_CHARACTERS].casefold()) for row in rows.tolist()]

    whole = read(None)
    names = [client] if client is not None else seeds.sample(list(bench.dataset.clients), _MOST_CLIENTS, seed, "words")
    owns, overall = {name: read(name) for name in names}, _counts(whole)
    typical: list[dict[str, Any]] = []
    for name, own in owns.items():
        typical += [each | {"client": name} for each in typical_words(_counts(own), overall)]
    width = int(np.quantile(list(map(len, whole)), 0.98)) // _BINS + 1
    return {
        "width": width,
        "lengths": _shares(whole, width),
        "own_lengths": None if client is None else _shares(owns[client], width),
        "words": sorted(typical, key=lambda each: -each["z"])[:_SHOWN],
    }


def typical_words(own: Counter[str], overall: Counter[str]) -> list[dict[str, Any]]:
    """By how many standard deviations a word's count lies above what the overall rate gives, were it Poisson.

    The variance gets one more, so that the rarest words are not the most typical of all.
    """
    size, total, found = own.total(), max(overall.total(), 1), []
    for word, count in own.items():
        expected = overall[word] * size / total
        if count > max(expected, 1):
            rates = {"own": 1000 * count / size, "overall": 1000 * overall[word] / total}
            found.append((-(z := (count - expected) / (expected + 1) ** 0.5), word, {"word": word, "z": z} | rates))
    return [each for *_, each in sorted(found)[:_SHOWN]]


def _counts(rows: list[list[str]]) -> Counter[str]:
    return Counter(word for row in rows for word in row)


def _shares(rows: list[list[str]], width: int) -> list[float]:
    """The last bin holds all that are longer."""
    bins = np.minimum(np.array(list(map(len, rows)), np.int64) // width, _BINS)
    return list((np.bincount(bins, minlength=_BINS + 1) / max(len(rows), 1)).tolist())
