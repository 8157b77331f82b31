"""Detect which row of a table of several columns is its header, if any is."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from fedloom.data.labels.normalize import PLACEHOLDERS, label_key
from fedloom.data.readers.table import Table, excerpt
from fedloom.data.schema.known_names import (
    LABEL_NAMES,
    TEXT_NAMES,
    could_be_a_name,
    is_number,
    is_usual_name,
    name_key,
    name_rank,
    names_a_pair,
)
from fedloom.errors import FedloomError

Row = tuple[str, ...]

_SAMPLE_ROWS = 2000
_MIN_NUMERIC_SHARE = 0.7  # of the cells of a column of numbers
_MANY_ROWS = 30  # if this many rows all look like data, one above them that does not may be a header
_FEW_ROWS = 8  # under fewer rows, a short phrase may be a name or a text
_MAX_NAME_LIKE_SHARE = 0.1  # of the rows under a header, that could be headers themselves


@dataclass(frozen=True)
class _ColumnStats:
    """What each column of a table holds, in a sample of its rows."""

    value_counts: list[Counter[str]]  # by `label_key`
    is_numeric: list[bool]

    def recurs(self, column: int, cell: str) -> bool:
        """Return whether a column has this value more than once, as it has a label."""
        return column < len(self.value_counts) and self.value_counts[column][label_key(cell)] > 1

    def is_data(self, row: Row) -> bool:
        """Return whether a row is surely data: it has a label that recurs, or a number among numbers."""
        if len(row) < len(self.value_counts):
            return False
        for column, (cell, is_numeric) in enumerate(zip(row, self.is_numeric, strict=False)):
            if not cell:
                continue
            if self.recurs(column, cell):
                return True
            if is_numeric and (is_number(cell) or label_key(cell) in PLACEHOLDERS):
                return True
        return False

    def has_word_over_numbers(self, row: Row) -> bool:
        """Return whether a row has a word in a column of numbers."""
        cells = zip(row, self.is_numeric, strict=False)
        return any(is_numeric and cell and not is_number(cell) for cell, is_numeric in cells)

    def is_title(self, row: Row) -> bool:
        """Return whether a row fills only its first cell, in a table that fills more."""
        if len(row) > 1 and not row[0]:
            return False
        num_filled_columns = sum(map(bool, self.value_counts))
        return sum(map(bool, row)) < min(2, num_filled_columns)


class _HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores compare field by field."""

    known_names: int
    name_like_cells: int


def detect_header(table: Table, filled: list[int], width: int, wanted_keys: set[str], max_rows: int) -> int | None:
    """Return the index of the header among the first `max_rows` of the `filled` rows, or None if there is none.

    Raise if a row could as well be the header as not.
    """
    if _is_pandas_numbering(table.rows[filled[0]], width):
        return filled[0]

    stats = _column_stats(table, filled, width)
    candidates = _header_candidates(table, filled[:max_rows], stats, wanted_keys)
    if not candidates:
        return None
    scores = {index: _score(table.rows[index], wanted_keys) for index in candidates}
    best = max(candidates, key=lambda index: scores[index])  # the earliest, of several that tie

    # Lines such as "Description,Spring survey" above the header are as wide as it, and look like names too.
    score = scores[best]
    rivals = []
    if score.name_like_cells > 0 and score.known_names < 2:
        rivals = [i for i in candidates if i > best and scores[i].name_like_cells >= score.name_like_cells]

    if rivals and _has_empty_line_between(table, best, rivals[0]):
        best = rivals[0]
    elif score.known_names:
        return best
    elif rivals:
        raise _ambiguous_header_error(table, best)

    is_header = _judge_by_rows_below(table, filled, stats, best, wanted_keys)
    if is_header is None:
        raise _ambiguous_header_error(table, best)
    return best if is_header else None


def count_known_names(row: Row, wanted_keys: set[str]) -> int:
    """Return how many of a row's cells are usual or wanted column names."""
    names = [cell for cell in row if could_be_a_name(cell)]
    if names_a_pair(names):
        num_usual = 2
    else:
        num_usual = sum(
            any(name_rank(name, tiers) is not None for name in names) for tiers in (TEXT_NAMES, LABEL_NAMES)
        )
    if num_usual == 1 and not _could_be_names(row):
        num_usual = 0  # a single usual word beside a sentence is more likely a label
    num_wanted = len(wanted_keys.intersection(map(name_key, row)))
    return max(num_usual, num_wanted)


def trim_row(row: Row) -> Row:
    """Return a row without the empty cells at its end."""
    length = max((column + 1 for column, cell in enumerate(row) if cell), default=0)
    return row[:length]


def quote_row(row: Row) -> str:
    """Return the start of a row, quoted for a message."""
    return excerpt(" | ".join(trim_row(row)), 60)


def _is_pandas_numbering(row: Row, width: int) -> bool:
    """Return whether a row is the header that pandas writes for a frame with no names, with or without its index."""
    numbers = tuple(map(str, range(width)))
    return row in (numbers, ("", *numbers[:-1])) and "1" in row


def _column_stats(table: Table, filled: list[int], width: int) -> _ColumnStats:
    step = max(1, len(filled) // _SAMPLE_ROWS)
    sampled_indices = filled[:_SAMPLE_ROWS] + filled[_SAMPLE_ROWS::step]
    sample = [table.rows[index] for index in sampled_indices if len(table.rows[index]) >= width]
    first_row = sample[0]
    if sample.count(first_row) <= len(sample) / 5:
        # Where files were joined end to end, the header recurs as a whole.
        sample = [first_row, *(row for row in sample if row != first_row)]

    value_counts = [Counter(label_key(row[column]) for row in sample if row[column]) for column in range(width)]
    is_numeric = []
    for counts in value_counts:
        num_numbers = sum(count for value, count in counts.items() if is_number(value))
        is_numeric.append(num_numbers > _MIN_NUMERIC_SHARE * counts.total())
    return _ColumnStats(value_counts, is_numeric)


def _header_candidates(table: Table, indices: list[int], stats: _ColumnStats, wanted_keys: set[str]) -> list[int]:
    """Return the rows that could be the header: those that are no titles, down to the first row of data."""
    candidates = []
    for index in indices:
        row = table.rows[index]
        is_data = stats.is_data(row)
        # The header "text,spam" recurs as a label does, but its other name gives it away.
        could_be_header = not is_data or _names_text(row, stats, wanted_keys) or count_known_names(row, wanted_keys) > 1
        if could_be_header and not stats.is_title(row):
            candidates.append(index)
        if is_data:
            break
    return candidates


def _names_text(row: Row, stats: _ColumnStats, wanted_keys: set[str]) -> bool:
    """Return whether a row of names has a text column's name, or a wanted one, that is no value of its column."""
    return _could_be_names(row) and any(
        (is_usual_name(cell, TEXT_NAMES) or name_key(cell) in wanted_keys) and not stats.recurs(column, cell)
        for column, cell in enumerate(row)
    )


def _score(row: Row, wanted_keys: set[str]) -> _HeaderScore:
    name_like_cells = sum(map(bool, row)) if _could_be_names(row) else 0
    return _HeaderScore(count_known_names(row, wanted_keys), name_like_cells)


def _has_empty_line_between(table: Table, upper: int, lower: int) -> bool:
    return table.lines[lower] - table.lines[upper] > lower - upper


def _judge_by_rows_below(
    table: Table, filled: list[int], stats: _ColumnStats, index: int, wanted_keys: set[str]
) -> bool | None:
    """Return whether a row that merely differs from the data is the header, or None if that cannot be told.

    It is judged by how often the rows below it differ as much.
    """
    row = trim_row(table.rows[index])
    rows_below = [table.rows[other] for other in filled[:_SAMPLE_ROWS] if other > index]
    odd_rows = [other for other in rows_below if all(other[: len(row)]) and not stats.is_data(other)]
    if not _could_be_names(row):
        stands_out = not odd_rows and (len(rows_below) >= _MANY_ROWS or stats.has_word_over_numbers(row))
        return None if stands_out else False
    if count_known_names(row, wanted_keys) or stats.has_word_over_numbers(row):
        return True
    if len(rows_below) < _FEW_ROWS and any(" " in cell for cell in row):
        return None
    if sum(map(_could_be_names, odd_rows)) > _MAX_NAME_LIKE_SHARE * len(rows_below):
        return None
    return True


def _could_be_names(row: Row) -> bool:
    """Return whether every cell could name a column. A year could, beside words."""
    word_cells = [cell for cell in row if cell and not cell.isdecimal()]
    return bool(word_cells) and all(map(could_be_a_name, word_cells))


def _ambiguous_header_error(table: Table, index: int) -> FedloomError:
    line = table.lines[index]
    return FedloomError(
        f"Cannot tell whether line {line} of {table.source}, {quote_row(table.rows[index])}, names the columns. Give "
        f"--header-row {line} if it does, the number of the line that does, or --header-row 0 if none does."
    )
