"""Write a party's table of counts as CSV, several times as fast as the csv module does."""

from collections.abc import Iterable
from itertools import islice, repeat
from pathlib import Path

import numpy as np

from fedloom.reporting.spreadsheets import as_text
from fedloom.runs.files import atomic_write, wrap_io_errors

_BATCH_LINES = 4096


def number_cells(numbers: np.ndarray) -> list[str]:
    """Return each number as a cell. Each distinct number is formatted once, since there are few."""
    distinct = np.unique(numbers)
    distinct_cells = np.array([repr(number) for number in distinct.tolist()], object)
    return list(distinct_cells[np.searchsorted(distinct, numbers)])


def text_cells(texts: Iterable[str]) -> Iterable[str]:
    """Return each text as a quoted cell that a spreadsheet does not run as a formula."""
    inert_texts = map(as_text, texts)
    escaped_texts = map(str.replace, inert_texts, repeat('"'), repeat('""'))
    return (f'"{text}"' for text in escaped_texts)


def write_columns(path: Path, columns: dict[str, Iterable[str]]) -> None:
    """Write columns of cells under their titles. The byte-order mark makes Excel read the file as UTF-8."""
    lines = map(",".join, zip(*columns.values(), strict=True))
    with (
        wrap_io_errors(path),
        atomic_write(path) as partial,
        partial.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        batch = [",".join(columns)]
        while batch:
            file.write("\r\n".join(batch) + "\r\n")
            batch = list(islice(lines, _BATCH_LINES))
