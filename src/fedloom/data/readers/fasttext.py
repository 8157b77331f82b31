"""Read fastText's format: one text a line, with labels such as `__label__spam` before or after it."""

import re

from fedloom.data.readers.cells import to_cell
from fedloom.data.readers.plain import read_plain
from fedloom.data.readers.table import Columns
from fedloom.data.readers.text import Document

_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_LABELLED_LINE = re.compile(r"^__label__[^\s,;]+\s|[^,;]\s__label__\S+$")  # a label in a cell of a CSV does not match


def is_fasttext(document: Document) -> bool:
    """Return whether most lines start or end with a label."""
    lines = document.head_lines()
    labelled_lines = [line for line in lines if _LABELLED_LINE.search(line)]
    return len(labelled_lines) > len(lines) / 2


def read_fasttext(document: Document) -> Columns:
    """Return a column of texts, and a column with the list of each text's labels."""
    lines = read_plain(document, "lines")
    cell_by_labels: dict[tuple[str, ...], str] = {(): ""}  # rows with the same labels share one string
    texts = []
    label_cells = []
    for line in lines.cells[0]:
        labels = tuple(_LABEL.findall(line))
        if labels not in cell_by_labels:
            cell_by_labels[labels] = to_cell(labels)
        label_cells.append(cell_by_labels[labels])
        texts.append(_LABEL.sub("", line).removeprefix(", ").strip())
    return Columns(
        document.source,
        ["text", "label"],
        [texts, label_cells],
        lines.positions,
        nested=frozenset([1]),
        reading=lines.reading | {"format": "fasttext"},
        notes=document.notes,
        task="classify",
    )
