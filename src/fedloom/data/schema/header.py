"""Turn a table into named columns, under the header that the user gives or that is detected."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress, repeat, takewhile
from operator import itemgetter

from fedloom.data.readers.cells import pack_list_cells
from fedloom.data.readers.table import Columns, Table
from fedloom.data.schema.detect_header import Row, count_known_names, detect_header, quote_row, trim_row
from fedloom.data.schema.known_names import TEXT_NAMES, could_be_a_name, is_usual_name, name_key
from fedloom.errors import FedloomError, counted

HEADER_SEARCH_ROWS = 30  # a header is looked for in this many rows
_SINGLE_COLUMN_SEARCH_ROWS = 3  # or in this many, after any comments, if there is one column
_MIN_OVERFLOW_EMPTY_SHARE = 0.8  # an unnamed column this empty holds what spilled from a few rows


def name_columns(table: Table, header_row: int | None, wanted: Iterable[str]) -> Columns:
    """Turn a table into named columns.

    `header_row` is the header's line, 0 for none, or None to detect it. `wanted` are names that are expected in it.
    """
    filled = list(compress(range(len(table.rows)), map(any, table.rows)))  # the indices of rows that are not empty
    if not filled:
        raise FedloomError(f"{table.source} is empty. Give a file with one text a row.")
    width = usual_width(table)
    if header_row is None:
        header, notes = _infer_header(table, filled, width, wanted)
    else:
        header = _given_header(table, header_row)
        notes = []

    if header is None:
        # Narrow rows at the top are titles, unless the user said that there is no header.
        table_start = next(index for index in filled if header_row == 0 or len(table.rows[index]) >= width)
        data_start = table_start
        names: Row = ()
        header_line = 0
    else:
        table_start = header
        data_start = header + 1
        names = trim_row(table.rows[header])
        width = len(table.rows[header])
        header_line = table.lines[header]
    num_skipped = filled.index(table_start)
    if num_skipped:
        first_line = quote_row(table.rows[filled[0]])
        notes.append(f"Skipped {counted(num_skipped, 'line')} above the table, starting with {first_line}.")

    cells = _transpose(table, data_start, len(names), width)
    overflow = _overflow_columns(cells, len(names))
    nested = set()
    for column in range(width):
        packed_cells = pack_list_cells(cells[column])
        if packed_cells:
            cells[column] = packed_cells
            nested.add(column)
    return Columns(
        table.source,
        [*names, *[""] * (width - len(names))],
        cells,
        table.lines[data_start:],
        table.unit,
        nested=frozenset(nested),
        overflow=frozenset(overflow),
        reading=table.reading | {"header_row": header_line},
        notes=table.notes + notes,
        untrimmed=partial(_untrimmed_column, table.untrimmed, data_start, cells),
    )


def names_one_column(line: str, wanted: Iterable[str]) -> bool:
    """Return whether a whole line is a usual name for a text column, or one of the wanted names."""
    return is_usual_name(line, TEXT_NAMES) or name_key(line) in _name_keys(wanted)


def usual_width(table: Table) -> int:
    """Return how many cells most rows have. Of two widths that tie it is the greater, since titles are narrow."""
    width_counts = Counter(map(len, filter(any, table.rows)))
    return max(width_counts, key=lambda width: (width_counts[width], width), default=0)


def _name_keys(wanted: Iterable[str]) -> set[str]:
    """Return the keys of the columns that are wanted by name, and not by number."""
    return {name_key(name) for name in wanted if not name.isdecimal()}


def _given_header(table: Table, line: int) -> int | None:
    """Return the index of the row that --header-row names."""
    if line == 0:
        return None
    if line not in table.lines or not any(table.rows[table.lines.index(line)]):
        raise FedloomError(
            f"--header-row is {line}, but no row of {table.source} starts on that line. "
            "Give the header's line, counting from 1 and with empty lines, or 0 for no header."
        )
    return table.lines.index(line)


def _infer_header(table: Table, filled: list[int], width: int, wanted: Iterable[str]) -> tuple[int | None, list[str]]:
    """Return the index of the header, if there is one, and a note unless its names make it certain."""
    wanted_keys = _name_keys(wanted)
    if width > 1:
        header = detect_header(table, filled, width, wanted_keys, max_rows=HEADER_SEARCH_ROWS)
    else:
        header = _single_column_header(table, filled, wanted_keys)
    if header is None:
        return None, ["No line looks like a header, so the first is data. If it is a header, give --header-row."]
    if count_known_names(table.rows[header], wanted_keys) == 0:
        return header, [f"Took {quote_row(table.rows[header])} as the header. If it is data, give --header-row 0."]
    return header, []


def _single_column_header(table: Table, filled: list[int], wanted_keys: set[str]) -> int | None:
    """Return the header of one column, which has no labels to judge by: a usual name, or a word above sentences."""
    top_cells = [table.rows[index][0] for index in filled[:HEADER_SEARCH_ROWS]]
    comments = list(takewhile(lambda cell: cell.startswith("#"), top_cells))
    for index, cell in zip(filled, top_cells[: len(comments) + _SINGLE_COLUMN_SEARCH_ROWS], strict=False):
        if names_one_column(cell, wanted_keys):
            return index
    first, *rest = top_cells
    is_word = could_be_a_name(first) and len(first.split()) == 1
    if is_word and rest and all(" " in cell for cell in rest):
        return filled[0]
    return None


def _transpose(table: Table, data_start: int, num_names: int, width: int) -> list[list[str]]:
    """Return the cells of the data rows as [column][row], with short rows padded."""
    rows = table.rows[data_start:]
    if set(map(len, rows)) != {width}:
        _check_row_widths(table, data_start, num_names, width)
        rows = [row + ("",) * (width - len(row)) for row in rows]
    return [list(map(itemgetter(column), rows)) for column in range(width)]


def _check_row_widths(table: Table, data_start: int, num_names: int, width: int) -> None:
    """Raise unless every row reaches the last named column, and has only empty cells past the table's width."""
    min_width = num_names or width
    for row, line in zip(table.rows[data_start:], table.lines[data_start:], strict=True):
        is_short = len(row) < min_width and any(row)
        is_long = any(row[width:])
        if is_short or is_long:
            fields = "fields" if len(row) > 1 else "field"
            standard = "the header has" if num_names else "most rows have"
            raise FedloomError(
                f"Line {line} of {table.source}, {quote_row(row)}, has {len(row)} {fields} where {standard} "
                f"{min_width}. Correct that line, and quote a text that holds the separator or a line break. "
                "If the whole file is misread, give --separator, --quote or --header-row."
            )


def _overflow_columns(cells: list[list[str]], num_names: int) -> list[int]:
    """Return the columns past the header's last name that only a few rows reach."""
    if num_names == 0:
        return []
    return [
        column
        for column in range(num_names, len(cells))
        if cells[column].count("") >= _MIN_OVERFLOW_EMPTY_SHARE * len(cells[column])
    ]


def _untrimmed_column(
    read_untrimmed: Callable[[], list[Row]], data_start: int, cells: list[list[str]], column: int
) -> list[str]:
    """Return a column with the white space at its cells' ends."""
    raw_cells = (row[column] if column < len(row) else "" for row in read_untrimmed()[data_start:])
    untrimmed = []
    for cell, raw_cell in zip(cells[column], chain(raw_cells, repeat("")), strict=False):
        # A space before an opening quote makes the two readings differ, and then the trimmed one is right.
        was_only_trimmed = raw_cell != cell and raw_cell.strip() == cell
        untrimmed.append(raw_cell if was_only_trimmed else cell)
    return untrimmed
