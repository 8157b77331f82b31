"""Write a party's table of counts as CSV, several times as fast as the csv module does."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fedloom.reporting.spreadsheets import all_as_text
from fedloom.runs.files import atomic_write, wrap_io_errors

_BATCH_LINES = 512


def number_cells(numbers: np.ndarray) -> list[str]:
    """Return each number as a cell. Each distinct number is formatted once, since there are few."""
    distinct = np.unique(numbers)
    distinct_cells = np.array([repr(number) for number in distinct.tolist()], object)
    cells: list[str] = distinct_cells[np.searchsorted(distinct, numbers)].tolist()
    return cells


def text_cells(texts: Sequence[str]) -> Iterable[str]:
    """Return each text as a quoted cell that a spreadsheet does not run as a formula."""
    batches = (texts[start : start + _BATCH_LINES] for start in range(0, len(texts), _BATCH_LINES))
    return chain.from_iterable(map(_quoted, batches))


def _quoted(texts: Sequence[str]) -> list[str]:
    texts = all_as_text(texts)
    if '"' in "".join(texts):
        texts = [text.replace('"', '""') for text in texts]
    return [f'"{text}"' for text in texts]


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
