"""Conversations in OpenAI's, ShareGPT's or transformers' layout, all brought to the last."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from fedloom.corpus import Chat
from fedloom.data.readers.cells import cell_of, parse, unpack
from fedloom.data.readers.table import Answers, Columns
from fedloom.data.schema.known_names import name_key

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in ROLES.items() for spelling in spellings}


class _Unusable(Exception):
    """Its message is the reason for which a row is skipped."""


def is_chat(value: object) -> bool:
    return (
        isinstance(value, list)
        and any(isinstance(turn, dict) and _role(turn) in _ROLE_OF for turn in value)
        and any(isinstance(turn, dict) and {"content", "value"} & set(map(str.lower, turn)) for turn in value)
    )


def chat_columns(columns: Columns) -> list[int]:
    return [
        at
        for at in sorted(columns.nested)
        if any(is_chat(unpack(columns.cells[at][row])) for row in columns.sample(20))
    ]


def read_chats(columns: Columns, turns: list[int], needs_reply: bool = True) -> Answers:
    """`turns` are the columns of messages: one, or a prompt's and then a completion's."""
    named = {name_key(name): cells for name, cells in zip(columns.names, columns.cells, strict=True)}
    offered = [named[name] for name in ("tools", "functions") if name in named]
    texts, values, faults = [], [], {}
    for row in range(len(columns.positions)):
        try:
            messages = [message for at in turns for message in _messages(columns.cells[at][row])]
            if "system" in named and named["system"][row] and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": str(named["system"][row])})
            if needs_reply and not any(map(_is_reply, messages)):
                raise _Unusable("no assistant turn")
            chat = Chat(messages, [tool for cells in offered for tool in _tools(cells[row])] or None)
        except _Unusable as fault:
            faults[row], chat = str(fault), Chat([])
        texts.append("\n".join(message["content"] for message in chat.messages))
        values.append(chat)
    return Answers("chat", texts, values, faults)


def _is_reply(message: dict[str, Any]) -> bool:
    says_something = bool(message["content"].strip() or "tool_calls" in message)
    return message["role"] == "assistant" and says_something and "weight" not in message


def _role(turn: dict[str, Any]) -> str:
    given = next((value for key, value in turn.items() if key.lower() in ("role", "from") and value), "")
    return str(given).strip().lower()


def _messages(cell: str) -> list[dict[str, Any]]:
    turns = unpack(cell)
    if not turns:
        raise _Unusable("no messages")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise _Unusable("messages that cannot be read")
    return list(map(_message, turns))


def chat_of(turns: Iterable[Mapping[str, Any]]) -> Chat | None:
    """Messages that come from Python, read as a file's are. None if they cannot be."""
    try:
        return Chat([_message(turn) for turn in turns])
    except _Unusable:
        return None


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    # Parquet gives every message the keys of all, with nulls.
    turn = {key.lower(): value for key, value in given.items() if value is not None}
    if (role := _role(turn)) not in _ROLE_OF:
        raise _Unusable(f"the unknown role {role[:20]!r}" if role else "a message with no role")
    message: dict[str, Any] = {"role": _ROLE_OF[role], "content": _content(turn.get("content", turn.get("value")))}
    calls = turn.get("tool_calls") or turn.get("function_call") or []
    if role == "function_call":
        calls, message["content"] = message["content"], ""
    if calls := _listed(calls):
        message["tool_calls"] = list(map(_call, calls))
    if turn.get("weight") == 0:  # OpenAI's mark on a reply that is context, and not to be learnt
        message["weight"] = 0
    return message | {key: turn[key] for key in ("name", "tool_call_id") if key in turn}


def _content(content: object) -> str:
    if not isinstance(content, list):
        return str(cell_of(content))
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(part, str) for part in parts):
        raise _Unusable("content that is not text")
    return "\n".join(map(str, parts))


def _listed(value: Any) -> list[dict[str, Any]]:
    value = parse(value) if isinstance(value, str) else value
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise _Unusable("tools or tool calls that cannot be read")
    return items


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = _listed(call.get("function") or call)[0]
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or not function.get("name"):
        raise _Unusable("tools or tool calls that cannot be read")
    written = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return written | ({"id": call["id"]} if call.get("id") else {})


def _tools(cell: str) -> list[dict[str, Any]]:
    tools = _listed(cell) if cell else []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
