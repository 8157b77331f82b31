"""Compute the keys under which two rows are duplicates of each other."""

import json

from fedloom.corpus import Chat, Corpus, Form
from fedloom.data.partition.splits import text_keys


def row_keys(corpus: Corpus, form: Form) -> list[str]:
    """Return a key for each row: all the text that the model reads or learns to write, each part under `text_key`.

    Labels and tags are no part of it. Rows with one key have one text, so a hold-out by text never separates them.
    """
    columns = [corpus.texts]
    if corpus.pairs:
        columns.append(corpus.pairs)
    if form in ("target", "completion"):
        columns.append(corpus.answers)
    elif form == "chat":  # its text is the content of its messages
        columns.append([_reasoning(chat) + _tool_calls_as_json(chat) for chat in corpus.answers])
    if len(columns) == 1:
        return text_keys(corpus.texts)
    # No part's key has a line break, so the parts cannot run into each other.
    return list(map("\n".join, zip(*map(text_keys, columns), strict=True)))


def _reasoning(chat: Chat) -> str:
    return "\n".join(message["reasoning_content"] for message in chat.messages if "reasoning_content" in message)


def _tool_calls_as_json(chat: Chat) -> str:
    """Return a chat's tool calls without their ids, which differ from one export to the next."""
    calls = [call["function"] for message in chat.messages for call in message.get("tool_calls", ())]
    if not calls:
        return ""
    return json.dumps(calls, ensure_ascii=False, sort_keys=True)
