"""Convert any value to a cell, which is a string, and back.

Lists and objects stay packed as text until a row is used, because as Python objects they take far more memory.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from fedloom.data.readers import limits

_SAMPLE_CELLS = 200
_MIN_LIST_SHARE = 0.7  # of a column's filled cells, for it to be a column of lists

_SURROGATE = re.compile("[\ud800-\udfff]")
_STRING_OR_NUMBER = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?+"""
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_STRING_OR_NUMBER})[\s,]*+)*+\]")


class Packed(str):
    """A cell that holds a list or an object, written as JSON or as Python prints it."""

    __slots__ = ()


def to_cell(value: object) -> str:
    """Return a value as a cell. A missing value becomes the empty string, and 1.0 becomes "1".

    Raises `RecursionError` if the value is nested deeper than `limits.NESTING`.
    """
    if isinstance(value, str):
        return _clean(value)
    if hasattr(value, "tolist"):  # a NumPy array or scalar
        value = value.tolist()
    if isinstance(value, list | tuple | dict | set | frozenset):
        text = _clean(_to_json(value))
        if text.count("[") + text.count("{") > limits.NESTING:
            _check_depth(value, depth=1)
        return Packed(text)
    if value is None:
        return ""
    if isinstance(value, float) and math.isnan(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


def unpack(cell: str) -> Any:
    """Return the list or object in a packed cell, and any other cell as it is."""
    if isinstance(cell, Packed):
        return parse(cell)
    return cell


def parse(text: str) -> Any:
    """Return the value that a text spells as JSON, or as Python or NumPy prints it, or else None.

    pandas writes all three into CSV files, and no one parser reads them all.
    """
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return _parse_python(text)


def list_items(cell: str) -> list[str] | None:
    """Return the items of a cell that holds a flat list, as strings, or None for any other cell."""
    items = unpack(cell)
    if not isinstance(items, list):
        return None
    if set(map(type, items)) <= {str}:
        return items
    if any(isinstance(item, list | dict) for item in items):
        return None
    return [to_cell(item) for item in items]


def pack_list_cells(cells: list[str]) -> list[str] | None:
    """Return a table's column with its lists and objects marked as `Packed`, or None if few cells hold one."""
    step = max(1, len(cells) // _SAMPLE_CELLS)
    sample = [cell for cell in cells[::step] if cell]
    if sum(map(_is_list_or_object, sample)) <= _MIN_LIST_SHARE * len(sample):
        return None
    return [Packed(cell) if _is_list_or_object(cell) else cell for cell in cells]


def _clean(text: str) -> str:
    if not text.isascii():
        # Half of a surrogate pair, as a cut emoji leaves, can be neither tokenised nor written to a file.
        text = _SURROGATE.sub("\ufffd", text)
    return text.replace("\0", " ")


def _to_builtin(value: Any) -> object:
    """Return a stand-in for a value that JSON has no type for."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return None
    return str(value)


_to_json = json.JSONEncoder(ensure_ascii=False, default=_to_builtin, skipkeys=True, check_circular=False).encode


def _check_depth(container: Any, depth: int) -> None:
    if depth > limits.NESTING:
        raise RecursionError
    items = container.values() if isinstance(container, dict) else container
    for item in items:
        if isinstance(item, list | tuple | dict):
            _check_depth(item, depth + 1)


def _parse_python(text: str) -> Any:
    if _FLAT_LIST.fullmatch(text):
        # NumPy prints no commas, and Python would read ['a' 'b'] as ['ab'].
        items = re.findall(_STRING_OR_NUMBER, text)
        text = f"[{','.join(items)}]"
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
        if not isinstance(value, list | dict | set | tuple):
            return None
        return json.loads(_to_json(value))  # tuples and sets become lists
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _is_list_or_object(cell: str) -> bool:
    brackets = cell[:1] + cell[-1:]
    return brackets in ("[]", "{}") and parse(cell) is not None
