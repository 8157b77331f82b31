"""Write CSV files that a spreadsheet opens with every text as text."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import regex

from fedloom.runs.files import atomic_write, wrap_io_errors

# A spreadsheet may skip spaces, control characters and others that draw nothing, such as the blank Braille pattern.
_SKIPPED = r"\p{Z}\p{C}\p{Default_Ignorable_Code_Point}\u2800"
_SIGNS = r"=+@＝＋－＠\t\r\n\-"
_FORMULA = regex.compile(f"[{_SKIPPED}]*?[{_SIGNS}]")
_FIRST_OF_FORMULA = regex.compile(f"[{_SKIPPED}{_SIGNS}]")


def as_text(cell: str) -> str:
    """Put an apostrophe before a text that starts like a formula, so that a spreadsheet does not run it."""
    if _FORMULA.match(cell):
        return f"'{cell}"
    return cell


def all_as_text(cells: Sequence[str]) -> Sequence[str]:
    """Return `as_text` of each cell. That is quick where their first characters show that none needs it."""
    first_characters = "".join([cell[:1] for cell in cells])
    if _FIRST_OF_FORMULA.search(first_characters):
        return [as_text(cell) for cell in cells]
    return cells


def write_csv(path: Path, rows: Iterable[Mapping[str, object]], titles: Sequence[str] = ()) -> None:
    """Write rows as they come, to a private file that appears whole or not at all.

    The columns are the first row's keys, or `titles` if there is no row. The byte-order mark makes Excel read UTF-8.
    """
    with (
        wrap_io_errors(path),
        atomic_write(path) as partial,
        partial.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        rows = iter(rows)
        first = next(rows, None)
        if first is not None:
            titles = list(first)
            rows = chain([first], rows)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(as_text, titles))
        writer.writerows([_cell(title, row.get(title, "")) for title in titles] for row in rows)


def _cell(title: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    if title == "label" and re.fullmatch(r"-[0-9]+", value):  # a class such as -1
        return value
    return as_text(value)
