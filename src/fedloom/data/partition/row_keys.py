"""When two rows are copies of each other."""

import json

from fedloom.corpus import Chat, Corpus, Form
from fedloom.data.partition.splits import text_key


def row_keys(corpus: Corpus, form: Form) -> list[str]:
    """A key for each row: all the text that the model reads or learns to write, each part under `text_key`.

    Labels and tags are no part of it. Rows with one key have one text, so a hold-out by text never parts them.
    """
    parts = [corpus.texts, *filter(None, [corpus.pairs])]
    if form in ("target", "completion"):
        parts.append(corpus.answers)
    elif form == "chat":  # its text is the content of its messages
        parts.append(list(map(_tool_calls, corpus.answers)))
    keys = [map(text_key, part) for part in parts]
    return list(keys[0] if len(keys) == 1 else map("\n".join, zip(*keys, strict=True)))  # no part has a line break


def _tool_calls(chat: Chat) -> str:
    """Without their ids, which differ from one export to the next."""
    calls = [call["function"] for message in chat.messages for call in message.get("tool_calls", ())]
    return json.dumps(calls, ensure_ascii=False, sort_keys=True) if calls else ""
