"""Judge from their names alone whether two labels are one."""

import re
from collections.abc import Collection

from fedloom.data.labels.normalize import label_key

_GENERIC_PREFIX = re.compile(r"^(label|class)[ _-]*(?=\d+$)")  # as in transformers' LABEL_0
_SEPARATOR = re.compile(r"(?<=[^\W\d_])[ _./-]+(?=[^\W_])")  # after a letter, so that -1, A- and 1.5 keep theirs
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_POLES = (
    {"1", "+1", "positive", "pos", "yes", "y", "true", "t"},
    {"0", "-1", "negative", "neg", "no", "n", "false", "f"},
)


def bare_name(label: str) -> str:
    """Return a label without its case, the separators between its words, a prefix such as LABEL_, or leading zeros."""
    name = _GENERIC_PREFIX.sub("", label_key(label))
    name = re.sub(r"^0+(?=\d+$)", "", name)
    return _SEPARATOR.sub("", name)


def is_number(label: str) -> bool:
    """Return whether a label is a number, such as 3 or LABEL_3."""
    return _NUMBER.fullmatch(bare_name(label)) is not None


def abbreviates(label: str, other: str) -> bool:
    """Return whether one label is the other with letters left out, as MEDS is of MEDICATIONS.

    A label that only lacks words is none: `toxic` and `toxic_severe` are two classes.
    """
    short, long = sorted((label, other), key=lambda name: len(bare_name(name)))
    if _words(short) <= _words(long) or re.findall(r"[\d+#<>=]", short) != re.findall(r"[\d+#<>=]", long):
        return False
    short = bare_name(short)
    long = bare_name(long)
    if is_number(short) or short[0] != long[0]:
        return False
    remaining_letters = iter(long)
    return all(letter in remaining_letters for letter in short)


def _words(label: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", label_key(label)))


def are_poles(labels: Collection[str]) -> bool:
    """Return whether the labels are a yes and a no, or one of the two, such as `positive` and `negative`."""
    poles = [_pole(label) for label in labels]
    return None not in poles and len(set(poles)) == len(poles)


def is_same_pole(label: str, other: str) -> bool:
    """Return whether two labels of `are_poles` say the same. Two numbers never do: -1, 0 and 1 are a scale."""
    return _pole(label) == _pole(other) and not (is_number(label) and is_number(other))


def _pole(label: str) -> int | None:
    name = bare_name(label)
    return next((index for index, names in enumerate(_POLES) if name in names), None)
