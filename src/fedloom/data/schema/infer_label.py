"""Infer which column holds the class labels: by its name, or else by its content."""

import re
from collections import Counter
from collections.abc import Collection

from fedloom.data.labels.normalize import FRACTION
from fedloom.data.readers.cells import list_items
from fedloom.data.readers.table import Columns
from fedloom.data.schema.column_content import available_columns, count_prose_letters, is_text_list, sample_values
from fedloom.data.schema.columns import ask_for_column, quote_columns
from fedloom.data.schema.known_names import LABEL_NAMES, PERSON_NAMES, SPLIT_NAMES, name_rank, split_name
from fedloom.errors import FedloomError

_LM_HINT = "To learn the text alone, give --task lm."
_MANY_PEOPLE = 100  # more than anyone would try to tell apart
_MAX_UNIQUE_CODES = 5  # more codes than this, of which none repeats, are identifiers
_DATE = re.compile(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}")


def label_candidates(columns: Columns, taken: Collection[int]) -> list[int]:
    """Return the columns that are most like a label. There are several if nothing tells them apart."""
    available = available_columns(columns, taken)
    return (
        _with_best_label_name(columns, available)
        or _with_label_content(columns, available)
        or _with_label_lists(columns, available)
    )


def require_one_label(columns: Columns, candidates: list[int]) -> int:
    """Return the only candidate. Raise if there is none, or more than one."""
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        remedy = ask_for_column(columns, "--label")
        raise FedloomError(f"No column of {columns.source} looks like a label. {remedy} {_LM_HINT}")
    names = quote_columns(columns, candidates)
    if all(set(columns.cells[column]) <= {"0", "1", ""} for column in candidates):
        raise FedloomError(
            f"Columns {names} of {columns.source} each hold 0 or 1. Name one with --label, "
            f"or learn them all with --label {','.join(map(columns.reference, candidates))}."
        )
    raise FedloomError(
        f"Cannot tell which column of {columns.source} is the label: {names} could each be. "
        f"Name it with --label. {_LM_HINT}"
    )


def is_incidental(columns: Columns, column: int) -> bool:
    """Return whether a column that is no label is also nothing that a user could have meant as one, such as a score."""
    values = sample_values(columns.cells[column])
    if not values:
        return not columns.names[column]
    return not any(map(FRACTION.fullmatch, values))


def names_many_people(columns: Columns, column: int) -> bool:
    """Return whether a column names so many authors or speakers that they are more likely clients than classes."""
    is_named_for_people = not PERSON_NAMES.isdisjoint(split_name(columns.names[column]))
    return is_named_for_people and len(set(columns.cells[column])) > _MANY_PEOPLE


def _with_best_label_name(columns: Columns, available: list[int]) -> list[int]:
    ranks = {column: name_rank(columns.names[column], LABEL_NAMES) for column in available}
    usual_ranks = [value for value in ranks.values() if value is not None]
    if not usual_ranks:
        return []
    best_rank = min(usual_ranks)
    return [column for column in available if ranks[column] == best_rank]


def _with_label_content(columns: Columns, available: list[int]) -> list[int]:
    value_counts = {
        column: Counter(filter(None, columns.cells[column])) for column in available if column not in columns.nested
    }
    candidates = [column for column, counts in value_counts.items() if not _is_metadata(columns.names[column], counts)]
    num_rows = max((counts.total() for counts in value_counts.values()), default=0)
    repeat_a_value = {column for column, counts in value_counts.items() if len(counts) < counts.total()}
    repeat_often = {column for column, counts in value_counts.items() if len(counts) <= counts.total() / 2}
    are_not_sparse = {column for column, counts in value_counts.items() if counts.total() >= num_rows / 10}
    are_not_constant = {column for column, counts in value_counts.items() if len(counts) > 1}
    # Each test narrows the candidates only if one of them passes it: a small file may repeat no label, and
    # one client's file may hold one class.
    for passing in (repeat_a_value, repeat_often, are_not_sparse, are_not_constant):
        narrowed = [column for column in candidates if column in passing]
        if narrowed:
            candidates = narrowed
    return candidates


def _with_label_lists(columns: Columns, available: list[int]) -> list[int]:
    lists = [column for column in available if column in columns.nested and not is_text_list(columns, column)]
    return [column for column in lists if any(list_items(columns.cells[column][row]) for row in columns.sample())]


def _is_metadata(name: str, counts: Counter[str]) -> bool:
    """Return whether a column holds each row's id, date or split."""
    if len(counts) == counts.total():  # no value repeats
        if split_name(name)[-1:] in (["id"], ["idx"], ["index"]):
            return True
        if len(counts) > _MAX_UNIQUE_CODES and count_prose_letters(list(counts)) == 0:
            return True
    return all(map(_DATE.match, counts)) or all(value.casefold() in SPLIT_NAMES for value in counts)
