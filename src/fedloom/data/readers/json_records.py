"""JSON: objects one after another, in an array, or in the layouts that pandas and annotation tools write."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from fedloom.data.labels.chats import is_chat
from fedloom.data.readers import limits
from fedloom.data.readers.cells import Packed, cell_of, unpack
from fedloom.data.readers.table import Columns
from fedloom.data.readers.text import Document
from fedloom.data.schema.known_names import TEXT_NAMES, TOKEN_NAMES, is_usual, name_key
from fedloom.errors import FedloomError, quoted_list

_START = re.compile(r"""\s*(\{\s*(["'][^\n]*?["']\s*:|\})|\[\s*(\{\s*["'}]|\]\s*\Z|\[\s*[\["{\d]|"[^\n]*"\s*[,\]]))""")


def is_json(document: Document) -> bool:
    return _START.match(document.text) is not None


def read_json(document: Document) -> Columns:
    values = _values(document)
    first = list(islice(values, 2))
    rows = _wrapped_rows(document, first[0][1]) if len(first) == 1 and not _is_array(document) else None
    is_lines = rows is None and not _is_array(document)
    how: dict[str, object] = {"format": "jsonl" if is_lines else "json", "encoding": document.encoding}
    if rows is None:
        columns = _gather(document.source, chain(first, values), "line")
    else:
        columns = _gather(document.source, enumerate(rows, 1), "row")
    return replace(columns, reading=how, notes=document.notes)


def from_cells(source: str, names: list[str], cells: list[list[str]], positions: Sequence[int], unit: str) -> Columns:
    """Columns from cells that are not yet trimmed."""
    nested = frozenset(at for at, column in enumerate(cells) if Packed in map(type, column))
    trimmed = [[cell if type(cell) is Packed else cell.strip() for cell in column] for column in cells]
    names = [name.strip() for name in names]
    return Columns(source, names, trimmed, positions, unit, nested, untrimmed=cells.__getitem__)


def with_inner_keys(columns: Columns, wanted: Iterable[str]) -> Columns:
    """Add the columns, such as `meta.site`, that are asked for and lie within a column of objects."""
    known = set(map(name_key, columns.names))
    names, cells = [], []
    for at in sorted(columns.nested):
        outer = columns.names[at]
        inner = [name.partition(".")[2] for name in wanted if name.startswith(f"{outer}.")]
        if outer == "translation" and isinstance(languages := unpack(columns.cells[at][0]), dict):
            inner += languages
        for key in dict.fromkeys(key for key in inner if name_key(f"{outer}.{key}") not in known):
            values = (unpack(cell) for cell in columns.cells[at])
            if any(column := [cell_of(value.get(key)) if isinstance(value, dict) else "" for value in values]):
                names.append(f"{outer}.{key}")
                cells.append(column)
    if not names:
        return columns
    cells = [*map(columns.exact, range(len(columns.names))), *cells]
    wider = from_cells(columns.source, columns.names + names, cells, (), columns.unit)
    return replace(columns, names=wider.names, cells=wider.cells, nested=wider.nested, untrimmed=wider.untrimmed)


def _gather(source: str, values: Iterable[tuple[int, Any]], unit: str) -> Columns:
    names: list[str] = []
    cells: list[list[str]] = []
    column_of: dict[str | int, int] = {}
    positions, kind = array("q"), None
    for position, value in values:
        kind = kind or type(value)
        if type(value) is not kind or kind not in (dict, list, str):
            raise FedloomError(
                f"{unit.capitalize()} {position} of {source} is not a JSON {'list' if kind is list else 'object'}. "
                'Write each row in the same way, such as {"text": "...", "label": "..."}.'
            )
        record = value if kind is dict else _record(value)
        for key, item in record.items():
            if key not in column_of:
                # "Text" in one object is the "text" of another, unless one object has both.
                name = cell_of(key) if isinstance(key, str) else ""
                twins = [at for at, had in enumerate(names) if name_key(had) == name_key(name) and had not in record]
                column_of[key] = twins[0] if twins and name else len(names)
                if column_of[key] == len(names):
                    _refuse_endless_keys(source, names)
                    names.append(name)
                    cells.append([""] * len(positions))
            column = cells[column_of[key]]
            if len(column) == len(positions):
                try:
                    column.append(cell_of(item))
                except RecursionError:
                    raise limits.deep_nesting(f"{unit} {position}", source) from None
        positions.append(position)
        for column in cells:
            if len(column) < len(positions):
                column.append("")
    return from_cells(source, names, cells, positions, unit)


def _record(value: str | list[Any]) -> dict[Any, Any]:
    if isinstance(value, str):
        return {"text": value}
    if is_chat(value):
        return {"messages": value}
    if len(value) == 2 and isinstance(value[1], dict):  # spaCy's (text, annotations)
        return {"text": value[0], **value[1]}
    return dict(enumerate(value))


def _wrapped_rows(document: Document, whole: Any) -> list[Any] | None:
    """The rows within a file's one object, or None if that object is itself a row."""
    if not isinstance(whole, dict) or not whole or any(map(is_chat, whole.values())):
        return None
    for key, value in whole.items():
        if isinstance(value, str) and is_usual(key, TEXT_NAMES[:1]):
            return None
        if isinstance(value, list) and name_key(key) in TOKEN_NAMES and list not in map(type, value):
            return None
    lists = {key: value for key, value in whole.items() if isinstance(value, list) and value}
    if {"columns", "data"} <= lists.keys() and all(isinstance(row, list) for row in whole["data"]):
        return [dict(zip(map(str, whole["columns"]), row, strict=False)) for row in whole["data"]]
    tables = [key for key, value in lists.items() if isinstance(value[0], dict)]
    if len(tables) > 1:
        raise FedloomError(
            f"{document.source} is one JSON object that holds several lists of rows: {quoted_list(tables)}. "
            "Save each as a file of its own."
        )
    if tables:
        return lists[tables[0]]
    if len(lists) == len(whole) and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if all(isinstance(value, dict) for value in whole.values()):
        index = next(iter(whole.values()))
        if all(map(str.isdecimal, index)):
            return [{key: column.get(row) for key, column in whole.items()} for row in index]
        return list(whole.values())
    return None


def _is_array(document: Document) -> bool:
    """Whether the rows are the items of one array, as against one array a line."""
    return bool(re.match(r"\s*\[", document.text)) and not re.match(r"\s*\[.*\][ \t]*\n\s*\[", document.text)


def _values(document: Document) -> Iterator[tuple[int, Any]]:
    """Each row with its line. One at a time, since a million dictionaries would outweigh their texts."""
    text, is_array = document.text, _is_array(document)
    decoder = json.JSONDecoder(strict=False)
    next_value = re.compile(r"[^\s,]")
    end, start, line = text.index("[") + 1 if is_array else 0, 0, 1
    while found := next_value.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        if is_array and found[0] == "]" and not next_value.search(text, start + 1):
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise limits.deep_nesting(f"line {line}", document.source) from None
        except ValueError as error:
            reason = getattr(error, "msg", "A number is too long").removesuffix(" at").removesuffix(" starting")
            raise FedloomError(
                f"The object on line {line} of {document.source} is not valid JSON ({reason}). Correct or remove it."
            ) from None
        yield line, value
    if is_array:
        raise FedloomError(f"The JSON array in {document.source} is never closed. Check that the file is complete.")


def _refuse_endless_keys(source: str, names: list[str]) -> None:
    if len(names) >= limits.KEYS:
        raise FedloomError(
            f"The objects in {source} have over {limits.KEYS:,} different keys. "
            'Give each row as an object with the same keys, such as {"text": "...", "label": "..."}.'
        )
