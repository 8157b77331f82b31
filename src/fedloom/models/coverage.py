"""Measure how well a tokenizer covers some texts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex

_SAMPLE_TEXTS = 400
_SAMPLE_CHARACTERS = 600  # from the start of each text
# Emoji and other symbols are left out. Few models know them, and the words around them still have a meaning.
_LETTERS_OR_DIGITS = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_NON_LATIN_LETTER = regex.compile(r"(?!\p{Latin})\p{L}")


@dataclass(frozen=True)
class Coverage:
    """What a tokenizer makes of the words in a sample of texts."""

    unknown_share: float  # of a text's tokens, on average
    tokens_per_word: float
    non_latin_share: float  # of the letters


def measure_coverage(tokenizer: Any, texts: Sequence[str], *, as_targets: bool = False) -> Coverage:
    """Tokenise the words of an evenly spaced sample of the texts.

    `as_targets` is for a seq2seq model's targets, which a translator splits into other pieces than its sources.
    """
    role = "text_target" if as_targets else "text"
    markers = [token for token in tokenizer.get_added_vocab() if not _LETTERS_OR_DIGITS.fullmatch(token)]
    step = max(math.ceil(len(texts) / _SAMPLE_TEXTS), 1)
    unknown_shares = []
    token_count = 0
    word_count = 0
    letter_count = 0
    non_latin_count = 0
    for text in texts[::step]:
        words = _words_of(text[:_SAMPLE_CHARACTERS], markers)
        if not words:
            continue
        ids = tokenizer(**{role: " ".join(words)}, add_special_tokens=False, verbose=False)["input_ids"]
        if ids:
            unknown_shares.append(ids.count(tokenizer.unk_token_id) / len(ids))
        else:  # a tokenizer with no unknown token drops what it does not know
            unknown_shares.append(1.0)
        token_count += len(ids)
        word_count += len(words)
        letters = "".join(words)
        letter_count += len(letters)
        non_latin_count += len(_NON_LATIN_LETTER.findall(letters))
    if not word_count:
        return Coverage(0.0, 1.0, 0.0)
    return Coverage(sum(unknown_shares) / len(unknown_shares), token_count / word_count, non_latin_count / letter_count)


def _words_of(text: str, markers: list[str]) -> list[str]:
    """Return a text's words, without numbers, and without the tokenizer's own markers, such as [SEP]."""
    for marker in markers:
        text = text.replace(marker, " ")
    return [word for word in _LETTERS_OR_DIGITS.findall(text) if not word.isnumeric()]
