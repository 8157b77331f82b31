"""Choose the rows of a source that can be used, and count the others by the reason for skipping them."""

from collections import Counter
from collections.abc import Mapping

from fedloom.data.labels.answers import overflowing_rows, text_runs_into_overflow
from fedloom.data.readers.table import Answers, Columns
from fedloom.data.schema.known_names import name_key
from fedloom.data.schema.roles import ColumnRoles
from fedloom.errors import FedloomError

_TOTAL_WORDS = {"total", "totals", "grand total", "sum"}


def select_usable_rows(
    columns: Columns, roles: ColumnRoles, answers: Answers, required_cells: Mapping[str, list[str]], limit: int | None
) -> tuple[list[int], dict[str, int], list[str]]:
    """Return the first `limit` usable rows, the number of skipped rows by reason, and notes on where those are.

    `required_cells` holds further columns that every row must fill, by their role. Raise if no row can be used.
    """
    skip_reasons = _skip_reasons(columns, roles, answers, required_cells)
    all_rows = range(len(answers.texts))
    if all_rows and not skip_reasons:
        return list(all_rows[:limit]), {}, []

    kept: list[int] = []
    skipped: Counter[str] = Counter()
    first_skipped: dict[str, int] = {}
    for row in all_rows:
        if len(kept) == limit:
            break
        reason = skip_reasons.get(row)
        if reason is None:
            kept.append(row)
        elif row in columns.faults or any(cells[row] for cells in columns.cells):  # an empty row is not counted
            skipped[reason] += 1
            first_skipped.setdefault(reason, row)

    summary = ", ".join(
        f"{count:,} for {reason} ({columns.place(first_skipped[reason])} first)" for reason, count in skipped.items()
    )
    if not kept:
        remedy = "Correct those rows"
        if not columns.task:
            remedy += ", or name other columns with --text and --label or --target"
        raise FedloomError(f"No row of {columns.source} can be used. Skipped: {summary}. {remedy}.")
    notes = [f"Skipped rows: {summary}."] if skipped else []
    return kept, dict(skipped), notes


def _skip_reasons(
    columns: Columns, roles: ColumnRoles, answers: Answers, required_cells: Mapping[str, list[str]]
) -> dict[int, str]:
    """Return row → why it cannot be used. Of a row's several reasons the last wins, since it explains the others."""
    reasons: dict[int, str] = {}
    for role, cells in required_cells.items():
        reasons |= {row: f"no {role}" for row, cell in enumerate(cells) if not cell}
    reasons |= dict.fromkeys(_shifted_rows(columns, roles, answers), "shifted columns")
    reasons |= dict.fromkeys(_total_rows(roles, answers), "total row")
    reasons |= answers.faults
    if roles.kind != "chat" and not all(map(str.strip, answers.texts)):
        reasons |= {row: "no text" for row, text in enumerate(answers.texts) if not text or text.isspace()}
    reasons |= dict.fromkeys(_repeated_headers(columns, roles), "repeated header")
    if not columns.layout.answers.keys().isdisjoint(roles.answer):
        reasons |= dict.fromkeys(columns.layout.unannotated, "no annotation")
    reasons |= columns.faults
    return reasons


def _shifted_rows(columns: Columns, roles: ColumnRoles, answers: Answers) -> set[int]:
    """Return the rows in which an unquoted separator may have pushed the answer out of its column."""
    overflowing = overflowing_rows(columns)
    if not overflowing:
        return set()
    if answers.form == "label":
        if roles.answer[0] == 0:  # nothing comes before the label
            return set()
        known_labels = {label for row, label in enumerate(answers.values) if row not in overflowing}
        return {row for row in overflowing if answers.values[row] not in known_labels}
    if text_runs_into_overflow(columns, roles.text):
        return set()
    return overflowing


def _total_rows(roles: ColumnRoles, answers: Answers) -> list[int]:
    """Return the last row that has a text, if it is a spreadsheet's total."""
    last_row = next((row for row in reversed(range(len(answers.texts))) if answers.texts[row]), 0)
    says_total = name_key(answers.texts[last_row]).rstrip(":") in _TOTAL_WORDS
    if not says_total or not roles.answer:
        return []
    value = answers.values[last_row]
    is_unique = answers.values.count(value) == 1
    if is_unique and (roles.kind == "classes" or str(value).isdecimal()):
        return [last_row]
    return []


def _repeated_headers(columns: Columns, roles: ColumnRoles) -> list[int]:
    """Return the rows that repeat the header, as in files that were joined end to end."""
    if "header_row" not in columns.reading or not columns.has_header or columns.task:
        return []
    header = [name_key(name) for name in columns.names]
    text_name = header[roles.text[0]]
    max_length = 2 * len(text_name) + 1  # so that long texts need not be normalised
    text_cells = columns.cells[roles.text[0]]
    if min(map(len, text_cells), default=0) > max_length:
        return []
    suspects = (row for row, cell in enumerate(text_cells) if len(cell) <= max_length and name_key(cell) == text_name)
    return [row for row in suspects if [name_key(cells[row]) for cells in columns.cells] == header]
