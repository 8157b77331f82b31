"""Read conversations in OpenAI's, ShareGPT's or transformers' layout, and convert them to the last."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from fedloom.corpus import Chat
from fedloom.data.readers.cells import parse, to_cell, unpack
from fedloom.data.readers.table import Answers, Columns
from fedloom.data.schema.known_names import name_key

Message = dict[str, Any]

_ROLE_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF_SPELLING = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_SAMPLE_ROWS = 20
_UNREADABLE_TOOLS = "tools or tool calls that cannot be read"


class _UnusableChatError(Exception):
    """A row cannot be used as a chat. The message is the reason for skipping it."""


def is_chat(value: object) -> bool:
    """Return whether a value is a list of messages: some item has a known role, and some item has content."""
    if not isinstance(value, list):
        return False
    turns = [turn for turn in value if isinstance(turn, dict)]
    if not any(_given_role(turn) in _ROLE_OF_SPELLING for turn in turns):
        return False
    return any(key.lower() in ("content", "value") for turn in turns for key in turn)


def chat_columns(columns: Columns) -> list[int]:
    """Return the columns that hold lists of messages."""
    rows = columns.sample(_SAMPLE_ROWS)
    return [
        column for column in sorted(columns.nested) if any(is_chat(unpack(columns.cells[column][row])) for row in rows)
    ]


def read_chats(columns: Columns, message_columns: list[int], needs_reply: bool = True) -> Answers:
    """Read each row's chat from one column of messages, or from a prompt's and then a completion's.

    A column named `system` adds a system message, and one named `tools` or `functions` lists the tools on offer.
    """
    cells_by_name = {name_key(name): cells for name, cells in zip(columns.names, columns.cells, strict=True)}
    system_cells = cells_by_name.get("system")
    tool_columns = [cells_by_name[name] for name in ("tools", "functions") if name in cells_by_name]
    texts = []
    chats = []
    skip_reasons = {}
    for row in range(len(columns.positions)):
        try:
            messages = [
                message for column in message_columns for message in _parse_messages(columns.cells[column][row])
            ]
            if system_cells and system_cells[row] and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": str(system_cells[row])})
            if needs_reply and not any(map(_is_learnable_reply, messages)):
                raise _UnusableChatError("no assistant turn")
            tools = [tool for cells in tool_columns for tool in _parse_tools(cells[row])]
            chat = Chat(messages, tools or None)
        except _UnusableChatError as error:
            skip_reasons[row] = str(error)
            chat = Chat([])
        texts.append("\n".join(message["content"] for message in chat.messages))
        chats.append(chat)
    return Answers("chat", texts, chats, skip_reasons)


def chat_of(turns: Iterable[Mapping[str, Any]]) -> Chat | None:
    """Return the chat of messages that come from Python, read as a file's are, or None if they cannot be."""
    try:
        return Chat([_convert_message(turn) for turn in turns])
    except _UnusableChatError:
        return None


def _is_learnable_reply(message: Message) -> bool:
    has_content = bool(message["content"].strip()) or "tool_calls" in message
    return message["role"] == "assistant" and has_content and "weight" not in message


def _given_role(turn: Mapping[str, Any]) -> str:
    for key, value in turn.items():
        if key.lower() in ("role", "from") and value:
            return str(value).strip().lower()
    return ""


def _parse_messages(cell: str) -> list[Message]:
    turns = unpack(cell)
    if not turns:
        raise _UnusableChatError("no messages")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise _UnusableChatError("messages that cannot be read")
    return [_convert_message(turn) for turn in turns]


def _convert_message(given: Mapping[str, Any]) -> Message:
    """Return one message in transformers' layout."""
    # Parquet gives every message the keys of all, with nulls.
    turn = {key.lower(): value for key, value in given.items() if value is not None}
    role = _given_role(turn)
    if not role:
        raise _UnusableChatError("a message with no role")
    if role not in _ROLE_OF_SPELLING:
        raise _UnusableChatError(f"the unknown role {role[:20]!r}")

    content = _content_text(turn.get("content", turn.get("value")))
    if role == "function_call":  # ShareGPT writes the call as the content
        calls = _parse_objects(content)
        content = ""
    else:
        calls = _parse_objects(turn.get("tool_calls") or turn.get("function_call") or [])

    message: Message = {"role": _ROLE_OF_SPELLING[role], "content": content}
    if calls:
        message["tool_calls"] = [_convert_tool_call(call) for call in calls]
    if turn.get("weight") == 0:  # OpenAI's mark on a reply that is context, and not to be learnt
        message["weight"] = 0
    for key in ("name", "tool_call_id"):
        if key in turn:
            message[key] = turn[key]
    return message


def _content_text(content: object) -> str:
    """Return a message's content as one string. It may be given as a list of parts."""
    if not isinstance(content, list):
        return str(to_cell(content))
    texts = []
    for part in content:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise _UnusableChatError("content that is not text")
        texts.append(text)
    return "\n".join(texts)


def _parse_objects(value: Any) -> list[dict[str, Any]]:
    """Return a list of objects, from one object or a list of them, either of which may be written as a string."""
    if isinstance(value, str):
        value = parse(value)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise _UnusableChatError(_UNREADABLE_TOOLS)
    return items


def _convert_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = _parse_objects(call.get("function") or call)[0]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False)
        except (ValueError, RecursionError):
            raise _UnusableChatError(_UNREADABLE_TOOLS) from None
    if not isinstance(arguments, dict) or not function.get("name"):
        raise _UnusableChatError(_UNREADABLE_TOOLS)
    converted = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        converted["id"] = call["id"]
    return converted


def _parse_tools(cell: str) -> list[dict[str, Any]]:
    if not cell:
        return []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in _parse_objects(cell)]
