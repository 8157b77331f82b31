"""Input to predict on, which may be a table or plain lines."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.config import ReadOptions
from fedloom.corpus import Corpus
from fedloom.data.labels.chats import chat_columns, read_chats
from fedloom.data.readers import limits
from fedloom.data.readers.delimited import read_table
from fedloom.data.readers.detect import checked, open_source, structured
from fedloom.data.readers.plain import SEPARATORS, read_plain
from fedloom.data.readers.table import Columns
from fedloom.data.readers.text import Document
from fedloom.data.schema.columns import infer_text, join_columns, recall, recall_job, resolve, wanted_names
from fedloom.data.schema.header import TOP, name_columns, usual_width
from fedloom.data.schema.infer_task import source_columns
from fedloom.data.schema.known_names import TEXT_NAMES, could_be_a_name, is_usual, name_key, rank
from fedloom.errors import FedloomError

AS_LINES = "To read each line as one text, give --lines."
_SEPARATOR = re.compile(f"[{SEPARATORS}]")


def read_texts(
    source: object, reading: ReadOptions, *, prefer: Mapping[str, Any] | None = None, lines: bool = False
) -> Corpus:
    """One text for each row of a table, the empty ones too, or else for each line. Bytes are standard input."""
    prefer = prefer or {}
    wanted = wanted_names(reading, prefer)
    with limits.within_memory(source):
        opened = open_source(source, reading, wanted)
        if isinstance(opened, Document):
            expected = [*(prefer.get("text") or ()), *filter(None, [reading.pair or prefer.get("pair")])]
            table = None if lines or not opened.text.strip() else _columns(opened, reading, expected)
            opened = table or read_plain(opened, "lines")
        return _corpus(checked(opened, wanted), reading, prefer) if opened.positions else Corpus([], [])


def _corpus(columns: Columns, reading: ReadOptions, prefer: Mapping[str, Any]) -> Corpus:
    pair = [] if reading.pair is None else [resolve(columns, reading.pair, "--pair")]
    if not pair and prefer.get("pair"):
        pair = recall_job(columns, "pair", prefer["pair"], ())
    answers = {"--label": reading.label, "--target": reading.target}
    taken = pair + [resolve(columns, name, option) for option, name in answers.items() if name and not columns.task]
    text = [0] if columns.task else [resolve(columns, name, "--text") for name in reading.text]
    text = text or recall_job(columns, "text", prefer.get("text") or (), taken)
    if turns := [at for at in chat_columns(columns) if at in text or not text][:1]:
        chats = read_chats(columns, turns, needs_reply=False)
        for row, reason in chats.faults.items():
            raise FedloomError(
                f"The chat at {columns.place(row)} of {columns.source} has {reason}. Correct or remove it."
            )
        return Corpus(chats.texts, chats.values)
    if not text and prefer.get("target"):
        taken += recall(columns, [prefer["target"]], taken)
        text = source_columns(columns, taken)
    texts = join_columns(columns, text or [infer_text(columns, taken)[0]])
    return Corpus(texts, [None] * len(texts), join_columns(columns, pair) if pair else None)


def _columns(document: Document, reading: ReadOptions, prefer: Sequence[str]) -> Columns | None:
    wanted = [*reading.text, *prefer]
    names = {name_key(name) for name in wanted if not name.isdecimal()}

    def names_text(line: str) -> bool:
        cells = [cell.strip().strip("\"'") for cell in _SEPARATOR.split(line)]
        return any(name_key(cell) in names or is_usual(cell, TEXT_NAMES) for cell in cells)

    top = [line[:2000] for line in document.text[:100_000].split("\n") if line.strip()][:TOP]
    flags = ("format", "text", "pair", "label", "separator", "quote", "header_row")
    is_declared = not all(map(reading.is_default, flags))
    has_columns = [bool(_SEPARATOR.search(line)) for line in top]
    is_headed = bool(top) and names_text(top[0]) and all(map(could_be_a_name, _SEPARATOR.split(top[0])))
    try:
        if columns := structured(document, reading, None):
            return columns
        if is_headed and not has_columns[0] and reading.separator is None and not any(map(names_text, top[1:3])):
            # Under a header of one name, a comma is part of the text whether it is quoted or not.
            reading = reading.model_copy(update={"separator": "none"})
        if is_declared or is_headed:
            return name_columns(read_table(document, reading), reading.header_row, wanted)
    except FedloomError as error:
        raise FedloomError(f"{error} {AS_LINES}") from None
    return _undeclared_table(document, reading, prefer) if any(has_columns) else None


def _undeclared_table(document: Document, reading: ReadOptions, prefer: Sequence[str]) -> Columns | None:
    """A table that neither a flag nor its first line announces. Prose with a comma in every line is not one."""
    lines = [line for line in map(str.strip, document.text[:1_000_000].split("\n")) if line]
    # Prose has no tabs, and puts a space after its commas.
    tight = sum(bool(re.search(r"\t|\D[,;|]\S|\d[,;|][^\d\s]", line)) for line in lines)
    is_table = len(lines) > 1 and tight > 0.9 * len(lines)
    try:
        table = read_table(document, reading)
        columns = name_columns(table, None, prefer) if usual_width(table) > 1 else None
    except FedloomError:
        columns = None
    if columns is not None:
        is_table = is_table or any(map(_is_labels, columns.cells))
        recalled = recall(columns, prefer, ())
        if columns.has_header and (recalled or any(rank(name, TEXT_NAMES) is not None for name in columns.names)):
            if is_table or recalled or any(is_usual(name, TEXT_NAMES) for name in columns.names):
                return columns
        elif is_table and recalled and (len(recalled) > 1 or infer_text(columns, ())[0] in recalled):
            return columns
    if is_table:
        raise FedloomError(
            f"{document.source} looks like a table, and no header says which column is the text. "
            f"Name it with --text, such as --text 1. {AS_LINES}"
        )
    return None


def _is_labels(cells: list[str]) -> bool:
    values = set(cells) - {""}
    is_repetitive = len(cells) > 3 and len(values) <= 0.6 * len(cells) and all(cells)
    return len(cells) > 1 and bool(values) and (is_repetitive or all(map(str.isdecimal, values)))
