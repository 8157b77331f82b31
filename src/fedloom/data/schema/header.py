"""Which row of a table names its columns, if any does."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, repeat, takewhile
from operator import itemgetter

from fedloom.data.labels.normalize import PLACEHOLDERS, label_key
from fedloom.data.readers.cells import with_lists
from fedloom.data.readers.table import Columns, Table, excerpt
from fedloom.data.schema.known_names import (
    LABEL_NAMES,
    TEXT_NAMES,
    could_be_a_name,
    is_number,
    is_usual,
    name_key,
    names_a_pair,
    rank,
)
from fedloom.errors import FedloomError, counted

Row = tuple[str, ...]

TOP = 30  # a header is looked for in this many rows
SAMPLE = 2000


@dataclass(frozen=True)
class Profile:
    """What each column of a table holds, from a sample of its rows."""

    counts: list[Counter[str]]
    numeric: list[bool]

    def recurs(self, column: int, cell: str) -> bool:
        return column < len(self.counts) and self.counts[column][label_key(cell)] > 1

    def is_data(self, row: Row) -> bool:
        """A label that recurs shows that its row is data, and so does a number among numbers."""
        return len(row) >= len(self.counts) and any(
            cell and (self.recurs(column, cell) or (numeric and (is_number(cell) or label_key(cell) in PLACEHOLDERS)))
            for column, (cell, numeric) in enumerate(zip(row, self.numeric, strict=False))
        )

    def has_word_over_numbers(self, row: Row) -> bool:
        return any(numeric and cell and not is_number(cell) for cell, numeric in zip(row, self.numeric, strict=False))

    def is_wide(self, row: Row) -> bool:
        """Whether a row is more than a title, which fills one cell at the left."""
        return sum(map(bool, row)) >= min(2, sum(map(bool, self.counts))) or (len(row) > 1 and not row[0])


def name_columns(table: Table, header_row: int | None, wanted: Iterable[str]) -> Columns:
    """Turn a table into named columns. `wanted` are names that the caller expects to find in the header."""
    filled = list(compress(range(len(table.rows)), map(any, table.rows)))
    if not filled:
        raise FedloomError(f"{table.source} is empty. Give a file with one text a row.")
    width, notes = usual_width(table), []
    if header_row is not None:
        header = _given_header(table, header_row)
    else:
        expected = {name_key(name) for name in wanted if not name.isdecimal()}
        header = _find_header(table, filled, width, expected) if width > 1 else _lone_header(table, filled, expected)
        if header is None:
            notes.append("No line looks like a header, so the first is data. If it is a header, give --header-row.")
        elif not _known_names(table.rows[header], expected):
            notes.append(f"Took {_shown(table.rows[header])} as the header. If it is data, give --header-row 0.")

    if header is not None:
        first, start = header, header + 1
        names, width = _trimmed(table.rows[header]), len(table.rows[header])
    else:
        first = start = next(index for index in filled if header_row == 0 or len(table.rows[index]) >= width)
        names = Row()
    if above := filled.index(first):
        notes.append(
            f"Skipped {counted(above, 'line')} above the table, starting with {_shown(table.rows[filled[0]])}."
        )

    rows = table.rows[start:]
    if set(map(len, rows)) != {width}:
        _refuse_uneven_rows(table, start, len(names), width)
        rows = [row + ("",) * (width - len(row)) for row in rows]
    cells = [list(map(itemgetter(column), rows)) for column in range(width)]
    overflow = [column for column in range(len(names) or width, width) if cells[column].count("") >= 0.8 * len(rows)]
    lists = {column: packed for column in range(width) if (packed := with_lists(cells[column]))}
    cells = [lists.get(column, cells[column]) for column in range(width)]
    return Columns(
        table.source,
        [*names, *[""] * (width - len(names))],
        cells,
        table.lines[start:],
        table.unit,
        nested=frozenset(lists),
        overflow=frozenset(overflow),
        reading=table.reading | {"header_row": 0 if header is None else table.lines[header]},
        notes=table.notes + notes,
        untrimmed=partial(_untrimmed, table.untrimmed, start, cells),
    )


def names_one_column(line: str, wanted: Iterable[str]) -> bool:
    return is_usual(line, TEXT_NAMES) or name_key(line) in (name_key(name) for name in wanted if not name.isdecimal())


def _untrimmed(read: Callable[[], list[Row]], start: int, cells: list[list[str]], column: int) -> list[str]:
    given = (row[column] if column < len(row) else "" for row in read()[start:])
    # A space before an opening quote makes the two cuts differ, and then the trimmed one is right.
    return [
        whole if whole != cell == whole.strip() else cell
        for cell, whole in zip(cells[column], chain(given, repeat("")), strict=False)
    ]


def _lone_header(table: Table, filled: list[int], wanted: set[str]) -> int | None:
    """One column has no labels to judge by: its header is a usual name, or a word above sentences."""
    top = [table.rows[index][0] for index in filled[:TOP]]
    reach = 3 + len(list(takewhile(lambda cell: cell.startswith("#"), top)))
    if named := [index for index, cell in zip(filled, top[:reach], strict=False) if names_one_column(cell, wanted)]:
        return named[0]
    is_word = could_be_a_name(top[0]) and len(top[0].split()) == 1
    return filled[0] if is_word and len(top) > 1 and all(" " in cell for cell in top[1:]) else None


def usual_width(table: Table) -> int:
    """How many cells most rows have. Of two that tie, the greater, since titles are narrow."""
    widths = Counter(map(len, filter(any, table.rows)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _given_header(table: Table, line: int) -> int | None:
    if line == 0:
        return None
    if line not in table.lines or not any(table.rows[table.lines.index(line)]):
        raise FedloomError(
            f"--header-row is {line}, but no row of {table.source} starts on that line. "
            "Give the header's line, counting from 1 and with empty lines, or 0 for no header."
        )
    return table.lines.index(line)


def _profile(table: Table, filled: list[int], width: int) -> Profile:
    runtime_factory = filled[:SAMPLE] + filled[SAMPLE :: max(1, len(filled) // SAMPLE)]
    sample = [table.rows[index] for index in runtime_factory if len(table.rows[index]) >= width]
    first = sample[0]
    if sample.count(first) <= len(sample) / 5:
        # Where files were joined end to end, the header recurs as a whole.
        sample = [first, *(row for row in sample if row != first)]
    counts = [Counter(label_key(row[column]) for row in sample if row[column]) for column in range(width)]
    numbers = [sum(rows for cell, rows in count.items() if is_number(cell)) for count in counts]
    return Profile(counts, [rows > 0.7 * count.total() for rows, count in zip(numbers, counts, strict=True)])


def _find_header(table: Table, filled: list[int], width: int, wanted: set[str]) -> int | None:
    rows, top = table.rows, filled[:TOP]
    numbered = tuple(map(str, range(width)))
    if rows[top[0]] in (numbered, ("", *numbered[:-1])) and "1" in rows[top[0]]:
        return top[0]  # what pandas writes for a frame with no names

    profile = _profile(table, filled, width)
    candidates = []
    for index in top:
        row, is_data = rows[index], profile.is_data(rows[index])
        # The header "text,spam" recurs as a label does, but its other name gives it away.
        names_text = _is_names(row) and any(
            (is_usual(cell, TEXT_NAMES) or name_key(cell) in wanted) and not profile.recurs(column, cell)
            for column, cell in enumerate(row)
        )
        if profile.is_wide(row) and (not is_data or names_text or _known_names(row, wanted) > 1):
            candidates.append(index)
        if is_data:
            break
    if not candidates:
        return None

    def merit(index: int) -> tuple[int, int, int]:
        return _known_names(rows[index], wanted), sum(map(bool, rows[index])) * _is_names(rows[index]), -index

    best = max(candidates, key=merit)
    known, names, _ = merit(best)
    # Lines such as "Description,Spring survey" above the header are as wide as it, and look like names too.
    pending_baselines = [index for index in candidates if index > best and merit(index)[1] >= names > 0 and known < 2]
    if pending_baselines and table.lines[pending_baselines[0]] - table.lines[best] > pending_baselines[0] - best:
        pending_baselines, best = [], pending_baselines[0]  # an empty line parts them
    elif known:
        return best
    is_header = None if pending_baselines else _is_header(table, filled, profile, best, wanted)
    if is_header is None:
        line = table.lines[best]
        raise FedloomError(
            f"Cannot tell whether line {line} of {table.source}, {_shown(rows[best])}, names the columns. Give "
            f"--header-row {line} if it does, the number of the line that does, or --header-row 0 if none does."
        )
    return best if is_header else None


def _is_header(table: Table, filled: list[int], profile: Profile, index: int, wanted: set[str]) -> bool | None:
    """Judge a row that is merely unlike the rest, by how often the rows below are as odd. None is a toss-up."""
    row = _trimmed(table.rows[index])
    below = [table.rows[other] for other in filled[:SAMPLE] if other > index]
    odd = [other for other in below if all(other[: len(row)]) and not profile.is_data(other)]
    if not _is_names(row):
        return None if not odd and (len(below) >= TOP or profile.has_word_over_numbers(row)) else False
    if _known_names(row, wanted) or profile.has_word_over_numbers(row):
        return True
    is_phrase_in_few_rows = len(below) < 8 and any(" " in cell for cell in row)
    return None if is_phrase_in_few_rows or sum(map(_is_names, odd)) > 0.1 * len(below) else True


def _is_names(row: Row) -> bool:
    """Whether every cell could name a column. A year could, beside words."""
    words = [cell for cell in row if cell and not cell.isdecimal()]
    return bool(words) and all(map(could_be_a_name, words))


def _known_names(row: Row, wanted: set[str]) -> int:
    """How many names in a row are expected ones. A single usual word beside a sentence is more likely a label."""
    cells = [cell for cell in row if could_be_a_name(cell)]
    usual = sum(any(rank(cell, names) is not None for cell in cells) for names in (TEXT_NAMES, LABEL_NAMES))
    usual = 2 if names_a_pair(cells) else usual
    return max(usual if usual > 1 or _is_names(row) else 0, len(wanted.intersection(map(name_key, row))))


def _refuse_uneven_rows(table: Table, start: int, named: int, width: int) -> None:
    """Every row must reach the last named column and stay in the table. Empty cells at its end may come and go."""
    least = named or width
    for row, line in zip(table.rows[start:], table.lines[start:], strict=True):
        if (len(row) < least and any(row)) or any(row[width:]):
            raise FedloomError(
                f"Line {line} of {table.source}, {_shown(row)}, has {len(row)} field{'s' * (len(row) > 1)} where "
                f"{'the header has' if named else 'most rows have'} {least}. Correct that line, and quote a text "
                "that holds the separator or a line break. If the whole file is misread, give --separator, --quote "
                "or --header-row."
            )


def _trimmed(row: Row) -> Row:
    return row[: max((at + 1 for at, cell in enumerate(row) if cell), default=0)]


def _shown(row: Row) -> str:
    return excerpt(" | ".join(_trimmed(row)), 60)
