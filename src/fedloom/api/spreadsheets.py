"""CSV files that a spreadsheet opens with every text as text."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedloom.runs.files import aside, writing

FORMULA_STARTS = frozenset("=+-@＝＋－＠\t\r\n")


def write_csv(path: Path, rows: Sequence[Mapping[str, object]], titles: Sequence[str] = ()) -> None:
    """`titles` are for a table that may have no row. The byte-order mark makes Excel read it as UTF-8."""
    titles = list(rows[0]) if rows else titles
    with writing(path), aside(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_cell("", title) for title in titles)
        writer.writerows([_cell(title, row.get(title, "")) for title in titles] for row in rows)


def _cell(title: str, value: object) -> object:
    """An apostrophe keeps a spreadsheet from running a text that starts like a formula."""
    if not isinstance(value, str) or (title == "label" and re.fullmatch(r"-[0-9]+", value)):  # a class such as -1
        return value
    return f"'{value}" if value.lstrip(" ")[:1] in FORMULA_STARTS else value
