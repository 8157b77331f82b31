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
    sample = [_words_of(text[:_SAMPLE_CHARACTERS], markers) for text in texts[::step]]
    sample = [words for words in sample if words]
    if not sample:
        return Coverage(0.0, 1.0, 0.0)

    spaced = [" ".join(words) for words in sample]
    ids_by_text = tokenizer(**{role: spaced}, add_special_tokens=False, verbose=False)["input_ids"]
    unknown_id = tokenizer.unk_token_id
    unknown_shares = []
    for ids in ids_by_text:
        if ids:
            unknown_shares.append(ids.count(unknown_id) / len(ids))
        else:  # a tokenizer with no unknown token drops what it does not know
            unknown_shares.append(1.0)
    letters = "".join(word for words in sample for word in words)
    return Coverage(
        unknown_share=sum(unknown_shares) / len(unknown_shares),
        tokens_per_word=sum(map(len, ids_by_text)) / sum(map(len, sample)),
        non_latin_share=len(_NON_LATIN_LETTER.findall(letters)) / len(letters),
    )


def _words_of(text: str, markers: list[str]) -> list[str]:
    """Return a text's words, without numbers, and without the tokenizer's own markers, such as [SEP]."""
    for marker in markers:
        text = text.replace(marker, " ")
    return [word for word in _LETTERS_OR_DIGITS.findall(text) if not word.isnumeric()]
