"""CSV and TSV: DuckDB finds the dialect, and the csv module cuts the cells, since it keeps line numbers."""

import csv
import io
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import duckdb

from fedloom.config import ReadOptions
from fedloom.data.readers import limits
from fedloom.data.readers.database import open_database
from fedloom.data.readers.plain import SEPARATORS
from fedloom.data.readers.table import Table
from fedloom.data.readers.text import Document
from fedloom.errors import FedloomError

NO_SEPARATOR = "\x1f"  # the csv module and DuckDB both insist on one
SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "none": NO_SEPARATOR}
QUOTE_WORDS = {"none": "", "": "", "double": '"', "single": "'"}
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n)', re.IGNORECASE)  # Excel's way to name the separator


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str  # empty for none
    backslashes: bool = False  # a quote within quotes is written \" and not ""


def may_have_columns(text: str) -> bool:
    """False if it has none of the separators that DuckDB tries, and names no other."""
    return any(mark in text for mark in SEPARATORS) or bool(_DECLARATION.match(text))


def read_table(document: Document, reading: ReadOptions) -> Table:
    separator = _character("--separator", reading.separator, SEPARATOR_WORDS, "such as ';', or 'tab'")
    quote = _character("--quote", reading.quote, QUOTE_WORDS, "such as '\"', or 'none'")
    text = document.text
    if declared := _DECLARATION.match(text):
        separator, text = separator or declared[1], text[declared.end() :]
    if quote and quote in (separator or SEPARATORS):
        raise FedloomError(f"--quote cannot be {quote!r}, which parts fields. Give '\"', another mark, or 'none'.")
    if len(text) > limits.FIELD and (long := re.search(rf"(?m)^.{{{limits.FIELD + 1}}}", text)):
        line = text.count("\n", 0, long.start()) + 1
        raise limits.long_field(f"line {line}", document.source)
    dialect = _sniff(document.source, text, separator, quote)
    rows, lines = _cut(text, dialect)
    how: dict[str, object] = {
        "format": "tsv" if dialect.separator == "\t" else "csv",
        "encoding": document.encoding,
        "separator": "none" if dialect.separator == NO_SEPARATOR else dialect.separator,
        "quote": dialect.quote or "none",
    }
    table = Table(document.source, rows, lines, how, lambda: _cut(text, dialect, trims=False)[0], document.notes)
    if quote is None and dialect.quote:
        _refuse_merged_rows(table, dialect)
    if separator is None and dialect.separator != "\t":
        _refuse_hidden_tabs(table, dialect)
    return table


def _character(option: str, value: str | None, words: dict[str, str], example: str) -> str | None:
    if value is None:
        return None
    if value.lower() in words:
        return words[value.lower()]
    if len(value) != 1 or value.isalnum() or value in "\r\n\0":
        raise FedloomError(f"{option} cannot be {value!r}. Give one character that is no letter or digit, {example}.")
    return value


def _sniff(source: str, text: str, separator: str | None, quote: str | None) -> Dialect:
    options: dict[str, object] = {"all_varchar": True, "sample_size": -1, "comment": "", "header": False}
    options["max_line_size"] = options["buffer_size"] = limits.FIELD
    if separator is not None:
        # With the separator known, an uneven row is no evidence; the header rule will name it.
        options |= {"delim": separator, "ignore_errors": True}
    if quote is not None:
        options["quote"] = quote
    arguments = ", ".join(f"{name} = ${name}" for name in options)
    query = f"SELECT Delimiter, Quote, Escape FROM sniff_csv($path, {arguments})"
    try:
        with open_database(_evidence(text).encode(errors="replace")) as (database, path):
            found = database.execute(query, {"path": path, **options}).fetchall()[0]
    except duckdb.Error:
        raise FedloomError(
            f"Cannot tell how the fields of {source} are parted. Look for a quote that is never closed, "
            "or give --separator and --quote."
        ) from None
    found_separator, found_quote, escape = (value.replace("(empty)", "") for value in found)
    return Dialect(separator or found_separator, found_quote if quote is None else quote, escape == "\\")


def _evidence(text: str) -> str:
    """The text less what says nothing about its dialect: empty rows, and empty names at the header's end."""
    first, _, rest = re.sub(r"\n[ \t,;]*(?=\n)", "", "\n" + text)[1:].partition("\n")
    return first.rstrip(",;\t") + "\n" + rest


def _cut(text: str, dialect: Dialect, trims: bool = True) -> tuple[list[tuple[str, ...]], "array[int]"]:
    if dialect.backslashes and dialect.quote:
        # The csv module's own escape character would also swallow the backslash of C:\new.
        escaped = rf"\\([\\{re.escape(dialect.quote)}])"
        text = re.sub(escaped, lambda match: "\\" if match[1] == "\\" else 2 * match[1], text)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        chain.from_iterable(_lines(text)),
        delimiter=dialect.separator,
        quotechar=dialect.quote or None,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
        skipinitialspace=trims,
    )
    rows, lines, line = [], array("q"), 1
    for cells in reader:
        if cells:
            rows.append(tuple(map(str.strip, cells) if trims else cells))
            lines.append(line)
        line = reader.line_num + 1
    return rows, lines


def _lines(text: str) -> Iterator[io.StringIO]:
    """A stretch at a time, since StringIO takes four bytes for each character."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + 2**16) + 1 or len(text)
        yield io.StringIO(text[start:stop])
        start = stop


def _refuse_merged_rows(table: Table, dialect: Dialect) -> None:
    """Stop where a quoted cell spans lines that each look like a row of their own, label and all."""
    seen: dict[int, set[str]] = {}
    for row, line in zip(table.rows, table.lines, strict=True):
        if len(row) == 1 or not any("\n" in cell and dialect.separator in cell for cell in row):
            continue
        pieces = [piece.split(dialect.separator) for piece in dialect.separator.join(row).split("\n") if piece.strip()]
        if any(len(piece) != len(row) for piece in pieces):
            continue
        for column in range(len(row)):
            if column not in seen:
                seen[column] = {other[column] for other in table.rows if len(other) > column} - {""}
            if dialect.separator == "\t" or all(piece[column].strip() in seen[column] for piece in pieces):
                raise FedloomError(
                    f"A {dialect.quote} on line {line} of {table.source} joins {len(pieces)} lines that look like "
                    "separate rows. If it is part of the text, give --quote none; if it does quote a field, give "
                    f"--quote {'double' if dialect.quote == chr(34) else 'single'}."
                )


def _refuse_hidden_tabs(table: Table, dialect: Dialect) -> None:
    """Stop where a TSV happens to have equally many commas in every row."""
    filled = [row for row in table.rows[:1000] if any(row)]
    if len(filled) > 1 and all(len(row) > 1 and any("\t" in cell for cell in row) for row in filled):
        raise FedloomError(
            f"Every row of {table.source} has both a tab and {dialect.separator!r}. Say which parts the fields: "
            f"--separator tab or --separator {dialect.separator!r}."
        )
