"""Judge from their rows' words whether one party's labels are another's under other names.

A label's profile is the mean of its rows' word vectors, less the mean over its party's labels, which takes out the
party's own style. Labels that are one class have profiles that point the same way.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedloom import seeds
from fedloom.data.characters import words_of

_DIMENSIONS = 2**13  # words are hashed into these
_MAX_ROWS = 200  # of a label
_MIN_ROWS = 4
_MAX_LABELS = 300  # the commonest of a party
_MAX_CHARACTERS = 2000
_MIN_SIGNAL = 0.15  # the share of a profile's squared length that must be more than sampling noise
_SAME_NAME_BONUS = 0.25  # so that noise does not part two labels of one name

TextsByLabel = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class TextMatch:
    """One party's label, the other's label that its rows are most like, and the cosine of their profiles."""

    label: str
    other: str
    cosine: float


@dataclass(frozen=True)
class _Profiles:
    labels: list[str]
    vectors: np.ndarray  # (labels, dimensions), scaled so that they would have length 1 without noise


def match_by_texts(texts: TextsByLabel, other_texts: TextsByLabel) -> list[TextMatch]:
    """Pair the labels of two parties one to one, the most alike first. Leave out those whose rows say too little."""
    words = _hashed_words(texts)
    other_words = _hashed_words(other_texts)
    if len(words) < 2 or len(other_words) < 2:
        return []
    rows = [row for label_rows in (*words.values(), *other_words.values()) for row in label_rows]
    rows_with_word = np.bincount(np.concatenate(rows), minlength=_DIMENSIONS)
    # A word of one row can match nothing, and would only add noise.
    weights = np.log((len(rows) + 1) / (rows_with_word + 1)) * (rows_with_word > 1)
    profiles = _profiles(words, weights)
    other_profiles = _profiles(other_words, weights)
    if not profiles.labels or not other_profiles.labels:
        return []

    cosines = profiles.vectors @ other_profiles.vectors.T
    is_same_name = np.array([[label == other for other in other_profiles.labels] for label in profiles.labels])
    scores = cosines + _SAME_NAME_BONUS * is_same_name
    # A label stays with its name if the rows of that name at the other party say too little.
    scores[[label in other_texts and label not in other_profiles.labels for label in profiles.labels]] = -np.inf
    scores[:, [other in texts and other not in profiles.labels for other in other_profiles.labels]] = -np.inf
    matches = []
    while np.isfinite(scores).any():
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        matches.append(TextMatch(profiles.labels[row], other_profiles.labels[column], float(cosines[row, column])))
        scores[row] = -np.inf
        scores[:, column] = -np.inf
    return matches


def _hashed_words(texts: TextsByLabel) -> dict[str, list[np.ndarray]]:
    """Return the dimensions of each row's distinct words, for a sample of each label's distinct texts."""
    hashed = {}
    for label in sorted(texts, key=lambda label: -len(texts[label]))[:_MAX_LABELS]:
        sample = seeds.sample(list(dict.fromkeys(texts[label])), _MAX_ROWS, 0, "label profiles")
        if len(sample) >= _MIN_ROWS:
            hashed[label] = [_dimensions_of(text) for text in sample]
    return hashed


def _dimensions_of(text: str) -> np.ndarray:
    words = words_of(text[:_MAX_CHARACTERS])
    return np.fromiter({zlib.crc32(word.encode(errors="replace")) % _DIMENSIONS for word in words}, np.int64)


def _profiles(words: Mapping[str, list[np.ndarray]], weights: np.ndarray) -> _Profiles:
    """Return the profiles of the labels whose rows say enough."""
    means = np.zeros((len(words), _DIMENSIONS))
    mean_noise = np.zeros(len(words))  # the expected squared error of each mean
    for index, rows in enumerate(words.values()):
        squared_length = 0.0
        for dimensions in rows:
            length = np.linalg.norm(weights[dimensions])
            if length:
                means[index, dimensions] += weights[dimensions] / length / len(rows)
                squared_length += 1 / len(rows)
        mean_noise[index] = (squared_length - np.square(means[index]).sum()) / (len(rows) - 1)

    vectors = means - means.mean(0)
    noise = mean_noise * (1 - 2 / len(words)) + mean_noise.sum() / len(words) ** 2
    total = np.square(vectors).sum(1)
    signal = total - noise
    says_enough = signal > _MIN_SIGNAL * total + 1e-9
    labels = [label for label, is_kept in zip(words, says_enough, strict=True) if is_kept]
    return _Profiles(labels, vectors[says_enough] / np.sqrt(signal[says_enough, None]))
