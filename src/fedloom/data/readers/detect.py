"""Which format a source is in, by its content, and its rows as columns."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fedloom.config import ReadOptions, TaskName
from fedloom.data.readers import conll, limits, plain
from fedloom.data.readers.delimited import may_have_columns, read_table
from fedloom.data.readers.excel import is_workbook, read_sheet
from fedloom.data.readers.folders import read_brat, read_folder
from fedloom.data.readers.frames import read_object, read_parquet
from fedloom.data.readers.json_records import is_json, read_json, with_inner_keys
from fedloom.data.readers.table import Columns
from fedloom.data.readers.text import Document, decode, read_bytes, refuse_other_formats, unpacked
from fedloom.data.readers.token_tables import token_rows
from fedloom.data.schema.header import name_columns, names_one_column, usual_width
from fedloom.errors import FedloomError

PLAIN = ("lines", "paragraphs", "files")
_PREAMBLE = r'#|"?sep='  # a line that an export puts above its header


def read_columns(source: object, reading: ReadOptions, wanted: Sequence[str], task: TaskName | None) -> Columns:
    """`wanted` are names that the caller expects among the columns, and `task` what it expects to learn."""
    with limits.within_memory(source):
        columns = open_source(source, reading, wanted)
        if isinstance(columns, Document):
            columns = structured(columns, reading, task) or _table_or_text(columns, reading, wanted, task)
        if columns.task is None and task in (None, "tag"):
            columns = token_rows(columns, reading, task == "tag") or columns
        return checked(columns, wanted)


def open_source(source: object, reading: ReadOptions, wanted: Sequence[str]) -> Columns | Document:
    """The columns of a source that is not a text file, or else its text. Bytes are standard input."""
    if isinstance(source, bytes):
        name, data = "standard input", unpacked("standard input", source)
    elif isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        if os.path.isdir(path := Path(os.path.expanduser(name))):  # noqa: PTH111, PTH112 (these never raise)
            return read_folder(name, reading)
        data = unpacked(name, read_bytes(name))
        if path.suffix == ".ann" and path.with_suffix(".txt").exists():
            return read_brat(name, path.parent, [path], reading)
    else:
        return read_object(source)
    if is_workbook(data):
        return name_columns(read_sheet(name, data, reading.sheet), reading.header_row, wanted)
    if re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", data):
        return read_parquet(name, data)
    return decode(name, data, reading.encoding)


def structured(document: Document, reading: ReadOptions, task: TaskName | None) -> Columns | None:
    """The columns of a text in a format that --format names or that is unmistakable."""
    given = reading.format
    if given in PLAIN:
        return plain.read_plain(document, given)
    if given == "json" or (given is None and is_json(document)):
        return read_json(document)
    if given == "fasttext" or (given is None and plain.is_fasttext(document)):
        return plain.read_fasttext(document)
    if given == "conll" or (given is None and task != "classify"):
        layout = conll.layout_of(document)
        if given or conll.is_conll(layout, is_expected=task == "tag"):
            return conll.read_conll(document, layout, reading)
    return None


def checked(columns: Columns, wanted: Sequence[str]) -> Columns:
    for cells in columns.cells:
        if len(longest := max(cells, key=len, default="")) > limits.FIELD:
            raise limits.long_field(columns.place(cells.index(longest)), columns.source)
    return with_inner_keys(columns, wanted)


def _table_or_text(document: Document, reading: ReadOptions, wanted: Sequence[str], task: TaskName | None) -> Columns:
    if reading.format is None:
        refuse_other_formats(document, is_text_expected=task == "lm")
    if not document.text.strip(" \t\n,;"):
        raise FedloomError(f"{document.source} is empty. Give a file with one text a row.")
    if reading.separator is not None:
        table = read_table(document, reading)
        if usual_width(table) == 1 and task is None and reading.separator.lower() != "none":
            raise FedloomError(
                f"--separator {reading.separator!r} leaves {document.source} with one column. Give the character that "
                "parts its fields, or --task lm if it is plain text."
            )
        return name_columns(table, reading.header_row, wanted)

    flags = (reading.format, reading.text, reading.label, reading.target, reading.quote, reading.header_row)
    is_declared = any(flags)
    try:
        if columns := _several_columns(document, reading, wanted, is_declared, is_text_expected=task == "lm"):
            return columns
    except FedloomError as error:
        hint = "" if is_declared or task not in (None, "lm") else " If it is plain text, give --format lines."
        raise FedloomError(f"{error}{hint}") from None

    is_quoted = plain.is_quoted_column(document)
    top = (line for line in document.text.lstrip()[:1000].split("\n") if line and not re.match(_PREAMBLE, line))
    first = next(top, "").strip(" ")
    if is_declared or is_quoted or names_one_column(first.strip(' \t",;'), wanted):
        # Under a header of one name, a comma is part of the text whether it is quoted or not.
        one = {"separator": ",", "quote": '"'} if is_quoted else {"separator": "none"}
        if first.endswith((",", ";")) and not re.search(rf"[^{first[-1]}\n]\n", document.text):  # an empty column
            one["separator"] = first[-1]
        return name_columns(read_table(document, reading.model_copy(update=one)), reading.header_row, wanted)
    if task is None:
        plain.refuse_labelled_lines(document)
    return plain.read_plain(document, None)


def _several_columns(
    document: Document, reading: ReadOptions, wanted: Sequence[str], is_declared: bool, is_text_expected: bool
) -> Columns | None:
    if not may_have_columns(document.text):
        return None
    evident = plain.evident_separator(document, is_text_expected)
    try:
        table = read_table(document, reading)
    except FedloomError:
        if evident or is_declared:
            raise
        return None
    if usual_width(table) > 1 and (evident or is_declared or not plain.is_prose(document, table)):
        return name_columns(table, reading.header_row, wanted)
    if evident is None:
        return None
    # One uneven row hides the separator from DuckDB. With it given, the header rule names that row.
    table = read_table(document, reading.model_copy(update={"separator": evident}))
    return name_columns(table, reading.header_row, wanted)
