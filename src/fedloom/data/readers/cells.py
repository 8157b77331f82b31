"""Every value as a string. Lists and objects stay packed until a row is read, since they outweigh their text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from fedloom.data.readers import limits

_SURROGATE = re.compile("[\ud800-\udfff]")
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+"""
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})[\s,]*+)*+\]")


class Packed(str):
    """A list or an object, written as JSON or as Python prints it."""

    __slots__ = ()


def _plain(value: Any) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Mapping):
        return dict(value)
    return None if isinstance(value, bytes) else str(value)


_pack = json.JSONEncoder(ensure_ascii=False, default=_plain, skipkeys=True, check_circular=False).encode


def cell_of(value: object) -> str:
    """Raises RecursionError past the limit of nesting."""
    if isinstance(value, str):
        # Half of a surrogate pair, as a cut emoji leaves, can be neither tokenised nor written to a file.
        return (value if value.isascii() else _SURROGATE.sub("\ufffd", value)).replace("\0", " ")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | dict | set | frozenset):
        packed = cell_of(_pack(value))
        if packed.count("[") + packed.count("{") > limits.NESTING:
            _descend(value, 1)
        return Packed(packed)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _descend(value: Any, depth: int) -> None:
    if depth > limits.NESTING:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, list | tuple | dict):
            _descend(item, depth + 1)


def unpack(cell: str) -> Any:
    """The value of a packed cell, or else the cell itself."""
    return parse(cell) if isinstance(cell, Packed) else cell


def parse(text: str) -> Any:
    """The list or object that a text spells, or None."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    if _FLAT_LIST.fullmatch(text):
        # NumPy prints no commas, and Python would read ['a' 'b'] as ['ab'].
        text = f"[{','.join(re.findall(_ITEM, text))}]"
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
        return json.loads(_pack(value)) if isinstance(value, list | dict | set | tuple) else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def strings(cell: str) -> list[str] | None:
    """The items of a flat list, or None for any other cell."""
    value = unpack(cell)
    if not isinstance(value, list):
        return None
    if set(map(type, value)) <= {str}:
        return value
    return None if any(isinstance(item, list | dict) for item in value) else list(map(cell_of, value))


def with_lists(cells: list[str]) -> list[str] | None:
    """A table's column with its cells packed, if it holds lists or objects as pandas saves them."""

    def is_list(cell: str) -> bool:
        return cell[:1] + cell[-1:] in ("[]", "{}") and parse(cell) is not None

    sample = [cell for cell in cells[:: max(1, len(cells) // 200)] if cell]
    if sum(map(is_list, sample)) <= 0.7 * len(sample):
        return None
    return [Packed(cell) if is_list(cell) else cell for cell in cells]
