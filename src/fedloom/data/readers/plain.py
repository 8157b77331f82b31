"""Read plain text, with one row for each line, for each paragraph, or for the whole file."""

import re
import statistics
from array import array

from fedloom.data.readers.table import Columns
from fedloom.data.readers.text import Document

_ROW_PATTERNS = {
    "lines": r"\S.*",
    "paragraphs": r"\S.*(?:\n[^\S\n]*+\S.*)*+",
    "files": r"(?s)\S.*",
}
PLAIN_FORMATS = tuple(_ROW_PATTERNS)

# A block is a run of lines between empty lines. These say when the blocks are paragraphs.
_MIN_BLOCKS = 3
_MAX_MEDIAN_LINES = 50
_MAX_ONE_LINE_SHARE = 0.9


def read_plain(document: Document, unit: str | None) -> Columns:
    """Return a document as one column of texts. `unit` is one of `PLAIN_FORMATS`, or None to infer it."""
    notes: list[str] = []
    if unit is None:
        unit, notes = _infer_unit(document)

    texts = []
    start_lines = array("q")
    line = 1
    offset = 0
    for match in re.finditer(_ROW_PATTERNS[unit], document.text):
        line += document.text.count("\n", offset, match.start())
        offset = match.start()
        row_lines = match[0].rstrip().split("\n")
        texts.append("\n".join(map(str.rstrip, row_lines)))
        start_lines.append(line)
    return Columns(
        document.source,
        ["text"],
        [texts],
        start_lines,
        reading={"format": unit, "encoding": document.encoding},
        notes=document.notes + notes,
        task="lm",
    )


def _infer_unit(document: Document) -> tuple[str, list[str]]:
    """Return "paragraphs" or "lines", and a note if the other would give different rows."""
    blocks = re.split(r"\n\s*\n", document.head().strip())
    line_counts = [block.count("\n") + 1 for block in blocks]
    has_paragraphs = (
        len(blocks) >= _MIN_BLOCKS
        and statistics.median(line_counts) <= _MAX_MEDIAN_LINES
        and line_counts.count(1) < _MAX_ONE_LINE_SHARE * len(blocks)
    )
    unit = "paragraphs" if has_paragraphs else "lines"
    other_unit = "lines" if has_paragraphs else "paragraphs"
    notes = []
    if len(blocks) > 1 and max(line_counts) > 1:
        notes.append(f"Each row is one of the text's {unit}. For its {other_unit}, give --format {other_unit}.")
    return unit, notes
