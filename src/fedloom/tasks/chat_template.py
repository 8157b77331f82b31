"""Render a conversation with the model's chat template, and find the assistant's spans in the text."""

import json
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

import jinja2

from fedloom.corpus import Chat
from fedloom.errors import FedloomError

# For a model that has no template. It is saved with the tokenizer.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_QUOTED_CHARACTERS = 40  # of a conversation, in a message


def render(tokenizer: Any, chat: Chat, turn_count: int, *, add_generation_prompt: bool) -> str:
    """Return the text of a conversation's first turns."""
    messages = chat.messages[:turn_count]
    if "tool_calls" not in str(tokenizer.chat_template):  # the template would drop them, and leave nothing to learn
        messages = [_with_tool_calls_as_text(message) for message in messages]
    try:
        text = tokenizer.apply_chat_template(
            messages, tools=chat.tools, add_generation_prompt=add_generation_prompt, tokenize=False
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        opening = chat.messages[0]["content"][:_QUOTED_CHARACTERS]
        raise FedloomError(
            f"The model's chat template refuses the conversation that starts {opening!r}: {str(error).rstrip('.')}. "
            "Correct it, or give --model one whose template takes such turns."
        ) from None
    return str(text)


def _with_tool_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    lines = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
    if message["content"]:
        lines.insert(0, message["content"])
    return {"role": message["role"], "content": "\n".join(lines)}


def transcripts(tokenizer: Any, chat: Chat) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """Yield a conversation's texts, each with the (start, end) characters of the assistant's turns in it.

    That is one text, unless the template rewrites earlier turns, as Qwen3's does: each such turn is then a text of its
    own.
    """
    turns = _trained_turns(chat)
    whole_text = render(tokenizer, chat, max(turns, default=0) + 1, add_generation_prompt=False)
    spans = []
    for turn in turns:
        text_with_reply = render(tokenizer, chat, turn + 1, add_generation_prompt=False)
        prompt = render(tokenizer, chat, turn, add_generation_prompt=True)
        start = len(commonprefix([prompt, text_with_reply]))  # noqa: RUF071 - not paths
        span = (start, len(text_with_reply.rstrip()))
        if whole_text.startswith(text_with_reply):
            spans.append(span)
        else:
            yield text_with_reply, [span]
    yield whole_text, spans


def _trained_turns(chat: Chat) -> list[int]:
    """Return the indices of the assistant's turns that count in the loss.

    An opening turn answers nothing, and is only context, as is a turn of weight 0.
    """
    return [
        index
        for index, message in enumerate(chat.messages)
        if index > 0 and message["role"] == "assistant" and message.get("weight") != 0
    ]
