"""Judge what a column holds from a sample of its cells: prose, sentences, lists of them, or no text at all."""

import re
from collections.abc import Collection

from fedloom.data.readers.cells import list_items
from fedloom.data.readers.table import Columns
from fedloom.data.schema.known_names import LABEL_NAMES, TEXT_NAMES, TOKEN_NAMES, is_number, name_key, name_rank

_SAMPLE_ROWS = 5000
_LIST_SAMPLE_ROWS = 50  # fewer, since each list must be parsed
_MAX_COUNTED_CHARACTERS = 1000  # of one cell
_MIN_SPACES_IN_SENTENCE = 3  # on average
_MAX_CLASS_NAME_LENGTH = 40  # on average
_MIN_ROWS_TO_JUDGE_WORDS = 30  # in fewer rows, single words that hardly repeat may still be classes


def available_columns(columns: Columns, taken: Collection[int]) -> list[int]:
    """Return the columns with no role yet. An empty one counts only under a name that says what it is for."""
    available = []
    for column, name in enumerate(columns.names):
        if column in taken or column in columns.overflow:
            continue
        if any(columns.cells[column]) or name_rank(name, TEXT_NAMES) == 0 or name_rank(name, LABEL_NAMES) == 0:
            available.append(column)
    return available


def sample_values(cells: list[str]) -> set[str]:
    """Return the distinct values of an evenly spaced sample, without the empty one."""
    step = max(1, len(cells) // _SAMPLE_ROWS)
    return set(cells[::step]) - {""}


def count_prose_letters(cells: list[str]) -> int:
    """Count the letters in a column's distinct values, so that labels count for little, and codes for nothing."""
    prose = (value for value in sample_values(cells) if not is_number(value) and not _is_code_or_link(value))
    return sum(sum(map(str.isalpha, value[:_MAX_COUNTED_CHARACTERS])) for value in prose)


def are_sentences(cells: list[str]) -> bool:
    """Return whether these cells have several words each, on average."""
    values = sample_values(cells)
    return sum(value.count(" ") for value in values) >= _MIN_SPACES_IN_SENTENCE * len(values)


def could_hold_text(columns: Columns, column: int) -> bool:
    """Return whether a column holds plain strings, or lists that make up a text."""
    return column not in columns.nested or is_text_list(columns, column)


def has_prose(columns: Columns, column: int) -> bool:
    """Return whether a column holds any words, as against only numbers, codes and links."""
    return could_hold_text(columns, column) and count_prose_letters(columns.cells[column]) > 0


def holds_no_text(columns: Columns, column: int) -> bool:
    """Return whether a column starts with a label column's name, or holds mostly numbers."""
    cells = [columns.cells[column][row] for row in columns.sample()]
    if name_rank(cells[0], LABEL_NAMES) is not None and " " not in cells[0]:
        return True
    return sum(is_number(cell.rstrip(",;")) for cell in cells) > len(cells) / 2


def holds_free_text(columns: Columns, column: int) -> bool:
    """Return whether a column holds texts that were written for their rows, as against classes."""
    sample = (columns.cells[column][row] for row in columns.sample(_SAMPLE_ROWS))
    cells = [cell for cell in sample if cell not in ("", "[]")]
    distinct = set(cells)
    if are_sentences(cells) and sum(map(len, distinct)) > _MAX_CLASS_NAME_LENGTH * len(distinct):
        return True
    if len(distinct) <= len(cells) / 2:
        return False
    if sum(map(_could_be_phrase, distinct)) > len(distinct) / 2:
        return True
    return len(cells) >= _MIN_ROWS_TO_JUDGE_WORDS and has_prose(columns, column)


def is_text_list(columns: Columns, column: int) -> bool:
    """Return whether a column's cells are lists of the tokens or the sentences of a text."""
    items = [item for row in columns.sample(_LIST_SAMPLE_ROWS) for item in list_items(columns.cells[column][row]) or ()]
    if not items:
        return False
    name = columns.names[column]
    if name_key(name) in TOKEN_NAMES or name_rank(name, TEXT_NAMES) is not None:
        return True
    return are_mostly_phrases(items) and are_sentences(items)


def are_mostly_phrases(items: list[str]) -> bool:
    """Return whether more than half of a list's items have several words."""
    return sum(" " in item.strip() for item in items) > len(items) / 2


def _could_be_phrase(value: str) -> bool:
    return " " in value or not value.isascii()  # some scripts have no spaces


def _is_code_or_link(value: str) -> bool:
    return not _could_be_phrase(value) and re.search(r"[\d_/@]", value) is not None
