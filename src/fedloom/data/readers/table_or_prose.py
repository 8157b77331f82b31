"""Decide whether a text file is a table or prose, for training and for `predict`.

A CSV sniffer cannot decide this. It finds two columns in prose that has a comma on each line, and one column in a
table that has one malformed row. Either mistake would train on the wrong text with no error.
"""

import re
from collections import Counter
from collections.abc import Sequence

from fedloom.config import ReadOptions
from fedloom.data.readers.delimited import check_dialect, may_have_columns, read_table, separator_of, sniff_table
from fedloom.data.readers.dialect import SEPARATORS, Dialect, is_one_quoted_column, split_rows
from fedloom.data.readers.table import Columns, Table, excerpt
from fedloom.data.readers.text import Document
from fedloom.data.schema.header import HEADER_SEARCH_ROWS, names_one_column, usual_width
from fedloom.data.schema.known_names import (
    LABEL_NAMES,
    TEXT_NAMES,
    could_be_a_name,
    is_number,
    is_usual_name,
    names_a_pair,
)
from fedloom.errors import FedloomError

_SAMPLE_ROWS = 2000
_HEADER_CHARACTERS = 1000
_PREAMBLE = re.compile(r'#|"?sep=')  # a line that an export puts above its header

# A row is wide if it has several filled cells. A separator is tight if no space follows it, unlike a comma in prose.
_MIN_WIDE_SHARE = 0.8  # of the rows, for a table that nothing else vouches for
_MIN_WIDE_SHARE_WITH_EVIDENCE = 0.6  # where there are tabs, tight separators or labels
_MIN_WIDE_SHARE_UNDER_HEADER = 1 / 3
_MIN_TIGHT_SHARE = 0.8  # of the wide rows
_MIN_PUNCTUATION_SHARE = 0.9  # of a text's commas or semicolons
_MIN_LABEL_SHARE = 0.7  # of a column's cells
_NEARLY_ALL_LINES = 0.9
_TIGHT_SEPARATOR = re.compile(r"\t|\D[,;|]\S|\d[,;|][^\d\s]")
_MIN_ROWS_TO_SEE_REPEATS = 4
_MAX_DISTINCT_SHARE = 0.6  # of the cells in a column of labels

_LABEL_AT_START = re.compile(r"^(?P<label>[-+]?\w+)(?P<mark>\s?[:@#=]+|\s)")
_LABEL_AT_END = re.compile(r"(?P<mark>[:@#=]+\s?|\s)(?P<label>[-+]?\w+)$")
_LABEL_CHARACTERS = 60  # searched at each end of a line
_MAX_CLASSES = 20
_MIN_LINES_PER_CLASS = 3
_CLASS_WORDS = {"pos", "neg", "positive", "negative", "neutral", "spam", "ham", "true", "false"}


def find_table(
    document: Document, reading: ReadOptions, *, is_table_expected: bool, is_prose_expected: bool = False
) -> Table | None:
    """Return the table of several columns in a document, or None if it is prose or one column.

    With `is_table_expected`, any columns that the sniffer finds are accepted. With `is_prose_expected`, a word that
    recurs before or after a comma is not taken for a label.
    """
    if not may_have_columns(document.text):
        return None
    table = sniff_table(document, reading)
    if table is None and is_table_expected:
        return check_dialect(table, document, reading)
    if table is not None and usual_width(table) > 1:
        is_table = (
            is_table_expected
            or not _is_split_prose(document, table)
            or _has_table_rows(document, separator_of(table), is_prose_expected)
        )
        if is_table:
            return check_dialect(table, document, reading)

    # One uneven row makes DuckDB report one column. The file must not pass for prose, with its labels in its texts.
    # Once the separator is given, `name_columns` can name that row.
    for separator in SEPARATORS:
        if _has_table_rows(document, separator, is_prose_expected):
            check_dialect(table, document, reading)
            return read_table(document, reading.model_copy(update={"separator": separator}))
    return None


def is_single_column(document: Document, wanted: Sequence[str]) -> bool:
    """Return whether a text with no columns is still a table: it has a header of one name, or it is quoted as CSV."""
    header = _first_line(document).strip(' \t",;')
    return names_one_column(header, wanted) or is_one_quoted_column(document.text)


def read_single_column(document: Document, reading: ReadOptions) -> Table:
    """Return a table of one column, in which a comma is part of the text whether it is quoted or not."""
    dialect = {"separator": "none"}
    if is_one_quoted_column(document.text):
        dialect = {"separator": ",", "quote": '"'}

    # A spreadsheet ends every line in a separator if it saved an empty column beside the text.
    last_character = _first_line(document)[-1:]
    if last_character in (",", ";") and not re.search(rf"[^{last_character}\n]\n", document.text):
        dialect["separator"] = last_character
    return read_table(document, reading.model_copy(update=dialect))


def is_surely_table(document: Document, columns: Columns | None) -> bool:
    """Return whether input to `predict` is a table though no header says so. `columns` is it read as one, if it can be.

    This asks for more than training does, because such input is usually a few lines of prose.
    """
    lines = document.head_lines()
    tight_lines = sum(_TIGHT_SEPARATOR.search(line) is not None for line in lines)
    if len(lines) > 1 and tight_lines > _NEARLY_ALL_LINES * len(lines):
        return True
    return columns is not None and any(map(_is_surely_labels, columns.cells))


def refuse_labelled_lines(document: Document) -> None:
    """Raise if each line of a plain text seems to carry a label, in a layout that fedloom does not know."""
    lines = document.head_lines()
    at_start = [_LABEL_AT_START.search(line[:_LABEL_CHARACTERS]) for line in lines]
    at_end = [_LABEL_AT_END.search(line[-_LABEL_CHARACTERS:]) for line in lines]
    for side, results in (("starts", at_start), ("ends", at_end)):
        matches = [match for match in results if match]
        labels = Counter(match["label"].lower() for match in matches)
        has_few_labels = 1 < len(labels) <= min(_MAX_CLASSES, len(lines) / _MIN_LINES_PER_CLASS)
        if len(matches) <= _NEARLY_ALL_LINES * len(lines) or not has_few_labels:
            continue
        # A mark at the start proves nothing, since dialogue has "Ann: ...".
        is_marked = side == "ends" and all(match["mark"].strip() for match in matches)
        are_numbers = all(label.lstrip("+-").isdecimal() for label in labels)
        if is_marked or are_numbers or labels.keys() <= _CLASS_WORDS:
            raise FedloomError(
                f"Each line of {document.source} {side} with what may be a label, "
                f"such as {excerpt(next(iter(labels)))}. "
                "To classify, separate it from the text with a tab, or name the mark between them with --separator. "
                "To learn the lines as plain text, give --task lm."
            )


def _is_split_prose(document: Document, table: Table) -> bool:
    """Return whether a table's columns seem to come from splitting prose at its punctuation or its indents."""
    rows = [row for row in table.rows[:_SAMPLE_ROWS] if any(row)]
    if sum(map(_is_wide, rows)) < _MIN_WIDE_SHARE * len(rows):
        return True
    return _is_punctuation(document, separator_of(table))


def _has_table_rows(document: Document, separator: str, is_prose_expected: bool) -> bool:
    """Return whether splitting at `separator` gives what only a table has, however uneven its rows are."""
    text = "\n".join(document.head_lines())
    all_rows, _ = split_rows(text, Dialect(separator, '"'), trim=False)
    rows = [row for row in all_rows if any(map(str.strip, row))]
    wide_rows = [row for row in rows if _is_wide(row)]
    if not wide_rows:
        return False

    first = wide_rows[0]
    if _is_known_header(first) and rows.index(first) < HEADER_SEARCH_ROWS:
        is_header_tight = not first[1].startswith(" ")
        if is_header_tight or len(wide_rows) > _MIN_WIDE_SHARE_UNDER_HEADER * len(rows):
            return True
    if len(wide_rows) < max(2, _MIN_WIDE_SHARE_WITH_EVIDENCE * len(rows)):
        return False

    # Prose has no tabs, puts a space after its commas, and does not begin or end each line with the same few words.
    if separator == "\t" or sum(map(_has_tight_separator, wide_rows)) > _MIN_TIGHT_SHARE * len(wide_rows):
        return True
    if is_prose_expected and _is_punctuation(document, separator):
        return False
    first_cells = [row[0].strip() for row in wide_rows]
    last_cells = [row[-1].strip() for row in wide_rows]
    return _could_be_labels(first_cells) or _could_be_labels(last_cells)


def _is_wide(row: Sequence[str]) -> bool:
    return sum(map(bool, row)) > 1


def _has_tight_separator(untrimmed_row: Sequence[str]) -> bool:
    """Return whether some separator in a row is followed by neither a space nor three digits, as in 1,000."""
    return any(cell[:1].strip() and not cell[:3].isdecimal() for cell in untrimmed_row[1:])


def _is_punctuation(document: Document, separator: str) -> bool:
    """Return whether a comma or a semicolon is nearly always followed by a space or three digits, as in prose."""
    if separator not in (",", ";"):
        return False
    text = document.head()
    if f'"{separator} "' in text:  # between two quoted fields
        return False
    as_punctuation = re.findall(rf"""{separator}(?:["'’”]?\s|\d\d\d\b)""", text)
    return len(as_punctuation) >= _MIN_PUNCTUATION_SHARE * text.count(separator)


def _is_known_header(untrimmed_row: Sequence[str]) -> bool:
    cells = [cell.strip() for cell in untrimmed_row]
    has_known_name = names_a_pair(cells) or any(is_usual_name(cell, TEXT_NAMES + LABEL_NAMES[:2]) for cell in cells)
    return has_known_name and all(map(could_be_a_name, cells))


def _could_be_labels(cells: list[str]) -> bool:
    """Return whether most cells are short values that recur, or numbers."""
    counts = Counter(filter(None, cells))
    recurring = sum(count for cell, count in counts.items() if count > 1 and could_be_a_name(cell))
    threshold = _MIN_LABEL_SHARE * len(cells)
    return recurring >= threshold or sum(map(is_number, cells)) > threshold


def _is_surely_labels(cells: list[str]) -> bool:
    """Return whether a column holds only whole numbers, or has no gaps and few different values."""
    values = set(cells) - {""}
    if len(cells) < 2 or not values:
        return False
    if all(map(str.isdecimal, values)):
        return True
    return len(cells) >= _MIN_ROWS_TO_SEE_REPEATS and all(cells) and len(values) <= _MAX_DISTINCT_SHARE * len(cells)


def _first_line(document: Document) -> str:
    """Return the first line that is neither empty nor part of an export's preamble."""
    for line in document.text.lstrip()[:_HEADER_CHARACTERS].split("\n"):
        if line and not _PREAMBLE.match(line):
            return line.strip(" ")
    return ""
