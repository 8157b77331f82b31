"""Convert between what a user passes to `predict` and a corpus."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.corpus import Chat, Corpus, Form
from fedloom.data.labels.chats import chat_of
from fedloom.errors import FedloomError

_SURROGATE = re.compile("[\ud800-\udfff]")


def as_corpus(items: Sequence[Any], form: Form, has_pair: bool) -> Corpus:
    """Return the items as a corpus, and refuse any that is not a text, a pair or a chat as the run needs."""
    if form == "chat":
        single_chat = _as_chat(items)  # one that was not put in a list of its own
        if single_chat:
            items = [single_chat]
    texts = []
    pairs = []
    chats = []
    for number, item in enumerate(items, 1):
        chat = _as_chat(item) if form == "chat" else None
        if chat:
            parts = [chat.messages[-1]["content"]]
        elif has_pair:
            parts = item
        else:
            parts = [item]
        if not _are_strings(parts, count=2 if has_pair else 1):
            expected = _describe_expected(form, has_pair)
            raise FedloomError(f"Text {number} is {reprlib.repr(item)}, which is not {expected}. Pass only those.")
        # Undecodable bytes in an argument arrive as lone surrogates, which a tokenizer refuses.
        texts.append(_SURROGATE.sub("?", parts[0]))
        if has_pair:
            pairs.append(_SURROGATE.sub("?", parts[1]))
        chats.append(chat)
    return Corpus(texts, chats, pairs if has_pair else None)


def items_of(corpus: Corpus) -> list[Any]:
    """Return rows that were read from a file, in the form that `as_corpus` takes."""
    if corpus.pairs is not None:
        return list(zip(corpus.texts, corpus.pairs, strict=True))
    return [chat or text for text, chat in zip(corpus.texts, corpus.answers, strict=True)]


def _as_chat(item: object) -> Chat | None:
    if isinstance(item, Chat):
        return item
    if isinstance(item, list | tuple) and item and all(isinstance(message, Mapping) for message in item):
        return chat_of(item)
    return None


def _are_strings(parts: object, count: int) -> bool:
    return isinstance(parts, list | tuple) and len(parts) == count and all(isinstance(part, str) for part in parts)


def _describe_expected(form: Form, has_pair: bool) -> str:
    expected = "two strings, as the run reads pairs" if has_pair else "a string"
    if form == "chat":
        expected += " or a list of messages, each with a role and a content"
    return expected
