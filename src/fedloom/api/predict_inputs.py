"""What a user passes to `predict`, as a corpus."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.corpus import Chat, Corpus, Form
from fedloom.data.labels.chats import chat_of
from fedloom.errors import FedloomError

_SURROGATE = re.compile("[\ud800-\udfff]")


def as_corpus(items: Sequence[Any], form: Form, has_pair: bool) -> Corpus:
    if form == "chat" and (conversation := _chat(items)):  # one that was not put in a list of its own
        items = [conversation]
    texts, pairs, chats = [], [], []
    for place, item in enumerate(items, 1):
        chat = _chat(item) if form == "chat" else None
        parts = [chat.messages[-1]["content"]] if chat else item if has_pair else [item]
        if not isinstance(parts, list | tuple) or [isinstance(part, str) for part in parts] != [True] * (1 + has_pair):
            wanted = "two strings, as the run reads pairs" if has_pair else "a string"
            wanted += " or a list of messages, each with a role and a content" if form == "chat" else ""
            raise FedloomError(f"Text {place} is {reprlib.repr(item)}, which is not {wanted}. Pass only those.")
        # Undecodable bytes in an argument arrive as lone surrogates, which a tokenizer refuses.
        text, *pair = (_SURROGATE.sub("?", part) for part in parts)
        texts.append(text)
        pairs += pair
        chats.append(chat)
    return Corpus(texts, chats, pairs if has_pair else None)


def items_of(corpus: Corpus) -> list[Any]:
    """Rows that were read from a file, as `as_corpus` takes them."""
    if corpus.pairs is not None:
        return list(zip(corpus.texts, corpus.pairs, strict=True))
    return [chat or text for text, chat in zip(corpus.texts, corpus.answers, strict=True)]


def _chat(item: object) -> Chat | None:
    if not isinstance(item, list | tuple) or not item:
        return item if isinstance(item, Chat) else None
    return chat_of(item) if all(isinstance(each, Mapping) for each in item) else None
