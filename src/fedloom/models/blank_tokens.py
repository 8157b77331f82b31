"""Find the tokens that write nothing, and keep a generated text from consisting of them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

_WORD_START = "▁"  # SentencePiece's space. It is a token of its own before many words, such as T5's "a"


@dataclass(frozen=True)
class BlankTokens:
    """A tokenizer's tokens that leave no visible character in a decoded text."""

    special: frozenset[int]  # with the end token and the unknown token
    spaces: frozenset[int]
    word_start: int | None  # the one of `spaces` that may begin a text


@lru_cache(maxsize=2)
def blank_tokens(tokenizer: Any) -> BlankTokens:
    """Return the special tokens and the tokens of white space."""
    special = set(tokenizer.all_special_ids)
    special |= {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    spaces = set()
    word_start = None
    for token_id, token in enumerate(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))):
        if token is None or token_id in special:
            continue
        # It goes between two letters, since a decoder strips the ends of a text.
        if tokenizer.convert_tokens_to_string(["a", token, "a"])[1:-1].isspace():
            spaces.add(token_id)
            if token == _WORD_START:
                word_start = token_id
    return BlankTokens(frozenset(special), frozenset(spaces), word_start)


def no_blank_settings(tokenizer: Any, vocabulary_size: int) -> dict[str, Any]:
    """Return the settings of a `GenerationConfig` under which a text begins with a visible character.

    `min_new_tokens` is not enough for that, since a model that may not stop writes spaces or special tokens.
    """
    tokens = blank_tokens(tokenizer)
    blank_ids = {token_id for token_id in tokens.special | tokens.spaces if token_id < vocabulary_size}
    if tokenizer.is_fast:  # it decodes the ids that only pad the model's table to nothing
        blank_ids |= set(range(len(tokenizer), vocabulary_size))
    settings: dict[str, Any] = {"begin_suppress_tokens": sorted(blank_ids - {tokens.word_start})}
    if tokens.word_start is not None:
        settings["bad_words_ids"] = [[tokens.word_start, token_id] for token_id in sorted(blank_ids)]
    return settings
