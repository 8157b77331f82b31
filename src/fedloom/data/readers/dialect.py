"""Find the dialect of a CSV or TSV file with DuckDB's sniffer, and split the text into cells by it.

The `csv` module does the splitting, because DuckDB gives neither line numbers nor rows of uneven length.
"""

import csv
import io
import re
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress, count

import duckdb

from fedloom.data.readers import limits
from fedloom.data.readers.database import open_database

SEPARATORS = "\t,;|"  # those that DuckDB tries
NO_SEPARATOR = "\x1f"  # for one column: the csv module and DuckDB both insist on a separator

_QUOTES = "\"'"  # those that DuckDB tries
_CHUNK_CHARACTERS = 2**16
_LARGEST_FIELD_LIMIT = 2**31 - 1
_field_limit_lock = threading.Lock()


@dataclass(frozen=True)
class Dialect:
    """How a file separates and quotes its fields."""

    separator: str
    quote: str  # empty for none
    has_backslash_escapes: bool = False  # a quote within quotes is written \" and not ""


def sniff_dialect(text: str, separator: str | None, quote: str | None) -> Dialect | None:
    """Return the dialect of a text, or None if none fits. A `separator` or `quote` that is given is kept."""
    if separator and not quote and not any(mark in text for mark in _QUOTES):  # nothing is left to find
        return Dialect(separator, quote="")

    options: dict[str, object] = {
        "all_varchar": True,
        "sample_size": -1,  # the whole file
        "comment": "",
        "header": False,
        "max_line_size": limits.FIELD,
        "buffer_size": limits.FIELD,
    }
    if separator is not None:
        options["delim"] = separator
        # An uneven row is named later, by `name_columns`. With no separator given, this option makes DuckDB
        # choose the commas in the texts over the tabs between them.
        options["ignore_errors"] = True
    if quote is not None:
        options["quote"] = quote

    arguments = ", ".join(f"{name} = ${name}" for name in options)
    query = f"SELECT Delimiter, Quote, Escape FROM sniff_csv($path, {arguments})"
    data = _without_padding(text).encode(errors="replace")
    try:
        with open_database(data) as (database, path):
            result = database.execute(query, {"path": path, **options}).fetchall()[0]
    except duckdb.Error:
        return None

    sniffed_separator, sniffed_quote, escape = (value.replace("(empty)", "") for value in result)
    if quote is None:
        quote = sniffed_quote
    return Dialect(separator or sniffed_separator, quote, has_backslash_escapes=escape == "\\")


def split_rows(text: str, dialect: Dialect, trim: bool = True) -> tuple[list[tuple[str, ...]], "array[int]"]:
    """Return the rows of a text, without its empty lines, and the line on which each row starts."""
    if not any(mark in text for mark in (dialect.separator, dialect.quote or "\r", "\r")):
        return _one_cell_a_line(text, trim)
    if dialect.has_backslash_escapes and dialect.quote:
        text = _with_doubled_quotes(text, dialect.quote)
    reader = csv.reader(
        _iterate_lines(text),
        delimiter=dialect.separator,
        quotechar=dialect.quote or None,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
        skipinitialspace=trim,
    )
    rows = []
    start_lines = array("q")
    line = 1
    with _long_fields_allowed():
        for cells in reader:
            if cells:
                rows.append(tuple(map(str.strip, cells) if trim else cells))
                start_lines.append(line)
            line = reader.line_num + 1
    return rows, start_lines


def _one_cell_a_line(text: str, trim: bool) -> tuple[list[tuple[str, ...]], "array[int]"]:
    """Return what `split_rows` does for a text with no separator and no quote, in a quarter of the time."""
    lines = text.split("\n")
    cells: Iterator[str] = filter(None, lines)
    if trim:
        cells = map(str.strip, cells)
    return list(zip(cells)), array("q", compress(count(1), lines))


def is_one_quoted_column(text: str) -> bool:
    """Return whether a text is valid CSV of one column, in which some rows are wholly in quotes.

    DuckDB would also take the quotation marks in prose for quoting, and drop them.
    """
    if not text.startswith('"') and '\n"' not in text:
        return False
    try:
        with _long_fields_allowed():
            return not any(any(row[1:]) for row in csv.reader(_iterate_lines(text), strict=True))
    except csv.Error:
        return False


def _without_padding(text: str) -> str:
    """Drop empty rows, and empty names at the end of the header. DuckDB takes them for rows of uneven length."""
    filled_lines = re.sub(r"\n[ \t,;]*(?=\n)", "", "\n" + text).removeprefix("\n")
    first_line, _, rest = filled_lines.partition("\n")
    return first_line.rstrip(",;\t") + "\n" + rest


def _with_doubled_quotes(text: str, quote: str) -> str:
    r"""Rewrite \" as "" and \\ as \. The csv module's `escapechar` would also swallow the backslash of C:\new."""
    replacements = {"\\": "\\", quote: 2 * quote}
    return re.sub(rf"\\([\\{re.escape(quote)}])", lambda match: replacements[match[1]], text)


def _iterate_lines(text: str) -> Iterator[str]:
    """Yield a text's lines. It goes a chunk at a time, since `StringIO` takes four bytes for each character."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + _CHUNK_CHARACTERS) + 1 or len(text)
        yield from io.StringIO(text[start:stop])
        start = stop


@contextmanager
def _long_fields_allowed() -> Iterator[None]:
    """Lift the csv module's limit of 131,072 characters a field, then restore it: the whole process shares it."""
    with _field_limit_lock:
        previous_limit = csv.field_size_limit(_LARGEST_FIELD_LIMIT)
        try:
            yield
        finally:
            csv.field_size_limit(previous_limit)
