"""A conversation as the model's template writes it, and the stretches that the assistant says."""

import json
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

import jinja2

from fedloom.corpus import Chat
from fedloom.errors import FedloomError

# For a model that has none. It is saved with the tokenizer.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def rendered(tokenizer: Any, chat: Chat, turns: int, *, prompting: bool) -> str:
    messages = chat.messages[:turns]
    if "tool_calls" not in str(tokenizer.chat_template):  # the template would drop them, and leave nothing to learn
        messages = list(map(_with_calls_as_text, messages))
    try:
        options = {"tools": chat.tools, "add_generation_prompt": prompting, "tokenize": False}
        return str(tokenizer.apply_chat_template(messages, **options))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        opening = chat.messages[0]["content"][:40]
        raise FedloomError(
            f"The model's chat template refuses the conversation that starts {opening!r}: {str(error).rstrip('.')}. "
            "Correct it, or give --model one whose template takes such turns."
        ) from None


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}


def transcripts(tokenizer: Any, chat: Chat) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """Texts, with the characters that the assistant wrote in each.

    That is one text, unless the template rewrites earlier turns, as Qwen3's does: each such turn is then a text of its
    own. An assistant's opening turn answers nothing, and is only context, as is a turn of weight 0.
    """
    replies = (at for at, message in enumerate(chat.messages) if message["role"] == "assistant")
    turns = [at for at in replies if at and chat.messages[at].get("weight") != 0]
    whole, stretches = rendered(tokenizer, chat, max(turns, default=0) + 1, prompting=False), []
    for at in turns:
        through = rendered(tokenizer, chat, at + 1, prompting=False)
        asked = commonprefix([rendered(tokenizer, chat, at, prompting=True), through])  # noqa: RUF071 - not paths
        stretch = len(asked), len(through.rstrip())
        if whole.startswith(through):
            stretches.append(stretch)
        else:
            yield through, [stretch]
    yield whole, stretches
