"""Fold a text's case, and take out its punctuation, in any script."""

import string
import unicodedata
from collections.abc import Callable

import regex

from fedloom.corpus import UNSPACED

# Unicode files some of ASCII's punctuation, such as ~ and |, under symbols. Emoji and other symbols stay.
_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]")
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}]")
_UNSPACED = regex.compile(UNSPACED)


class _Translation(dict[int, str | None]):
    """A table for `str.translate` that is filled as characters are met. All of Unicode would be slow to list."""

    def __init__(self, replace: Callable[[str], str | None]) -> None:
        self._replace = replace

    def __missing__(self, code: int) -> str | None:
        self[code] = self._replace(chr(code))
        return self[code]


def _drop_punctuation(character: str) -> str | None:
    if character.isspace() or _PUNCTUATION.match(character) or _INVISIBLE.match(character):
        return None
    return character


def _separate_words(character: str) -> str | None:
    if _INVISIBLE.match(character):
        return None
    if _PUNCTUATION.match(character):
        return " "
    if _UNSPACED.match(character):
        return f" {character} "
    return character


_WITHOUT_PUNCTUATION = _Translation(_drop_punctuation)
_WORDS_APART = _Translation(_separate_words)


def fold(text: str) -> str:
    """Return a text in one case and one Unicode form."""
    return unicodedata.normalize("NFKC", text).casefold()


def letters_of(text: str) -> str:
    """Return a folded text without its punctuation, white space and invisible characters."""
    return fold(text).translate(_WITHOUT_PUNCTUATION)


def words_of(text: str) -> list[str]:
    """Return a text's folded words. In a script with no spaces, each character is a word."""
    return fold(text).translate(_WORDS_APART).split()
