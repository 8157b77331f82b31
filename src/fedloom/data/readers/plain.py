"""Text with no columns: telling it from a table, cutting it into rows, and fastText's labelled lines."""

import csv
import io
import re
import statistics
from array import array
from collections import Counter

from fedloom.data.readers.cells import cell_of
from fedloom.data.readers.table import Columns, Table, excerpt
from fedloom.data.readers.text import Document
from fedloom.data.schema.known_names import LABEL_NAMES, TEXT_NAMES, could_be_a_name, is_number, is_usual, names_a_pair
from fedloom.errors import FedloomError

SEPARATORS = "\t,;|"
_SAMPLE = 200_000  # characters
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_CLASS_WORDS = {"pos", "neg", "positive", "negative", "neutral", "spam", "ham", "true", "false"}


def read_plain(document: Document, unit: str | None) -> Columns:
    """`unit` is lines, paragraphs or files, or None to let the empty lines decide."""
    notes = []
    if unit is None:
        sizes = [block.count("\n") + 1 for block in re.split(r"\n\s*\n", _start(document).strip())]
        is_paragraphs = len(sizes) > 2 and statistics.median(sizes) <= 50 and sizes.count(1) < 0.9 * len(sizes)
        unit, other = ("paragraphs", "lines") if is_paragraphs else ("lines", "paragraphs")
        if len(sizes) > 1 and max(sizes) > 1:
            notes.append(f"Each row is one of the text's {unit}. For its {other}, give --format {other}.")
    row = {"lines": r"\S.*", "paragraphs": r"\S.*(?:\n[^\S\n]*+\S.*)*+", "files": r"(?s)\S.*"}[unit]
    texts, lines, line, start = [], array("q"), 1, 0
    for found in re.finditer(row, document.text):
        line, start = line + document.text.count("\n", start, found.start()), found.start()
        texts.append("\n".join(map(str.rstrip, found[0].rstrip().split("\n"))))
        lines.append(line)
    how: dict[str, object] = {"format": unit, "encoding": document.encoding}
    return Columns(document.source, ["text"], [texts], lines, reading=how, notes=document.notes + notes, task="lm")


def is_fasttext(document: Document) -> bool:
    lines = _lines(document)
    return sum(bool(re.search(r"^__label__[^\s,;]+\s|[^,;]\s__label__\S+$", line)) for line in lines) > len(lines) / 2


def read_fasttext(document: Document) -> Columns:
    lines = read_plain(document, "lines")
    known: dict[tuple[str, ...], str] = {(): ""}
    texts, labels = [], []
    for line in lines.cells[0]:
        found = tuple(_FASTTEXT_LABEL.findall(line))
        if found not in known:
            known[found] = cell_of(found)
        texts.append(_FASTTEXT_LABEL.sub("", line).removeprefix(", ").strip())
        labels.append(known[found])
    return Columns(
        document.source,
        ["text", "label"],
        [texts, labels],
        lines.positions,
        nested=frozenset([1]),
        reading=lines.reading | {"format": "fasttext"},
        notes=document.notes,
        task="classify",
    )


def evident_separator(document: Document, is_text_expected: bool) -> str | None:
    """The separator of a text that is surely a table, however uneven its rows."""
    csv.field_size_limit(2**31 - 1)
    lines = _lines(document)
    for separator in SEPARATORS:
        rows = [row for row in csv.reader(lines, delimiter=separator) if any(map(str.strip, row))]
        wide = [row for row in rows if sum(map(bool, row)) > 1]
        is_headed = bool(wide) and _is_header(wide[0]) and rows.index(wide[0]) < 30
        if is_headed and (len(wide) > len(rows) / 3 or not wide[0][1].startswith(" ")):
            return separator
        if len(wide) < max(2, 0.6 * len(rows)):
            continue
        # Prose has no tabs, puts a space after its commas, and does not begin or end each line with the same few words.
        tight = sum(any(cell[:1].strip() and not cell[:3].isdecimal() for cell in row[1:]) for row in wide)
        if separator == "\t" or tight > 0.8 * len(wide):
            return separator
        is_punctuated = is_text_expected and _is_punctuation(document, separator)
        if not is_punctuated and any(_are_labels([row[end] for row in wide]) for end in (0, -1)):
            return separator
    return None


def is_prose(document: Document, table: Table) -> bool:
    """Whether a table that nothing else vouches for came from cutting text at its punctuation or its indents."""
    filled = Counter(sum(map(bool, row)) for row in table.rows[:2000] if any(row))
    is_ragged = filled.total() - filled[1] < 0.8 * filled.total()
    return is_ragged or _is_punctuation(document, str(table.reading["separator"]))


def _is_punctuation(document: Document, mark: str) -> bool:
    start = _start(document)
    loose = len(re.findall(rf"""{re.escape(mark)}(?:["'’”]?\s|\d\d\d\b)""", start))
    return mark in ",;" and loose >= 0.9 * start.count(mark) and f'"{mark} "' not in start


def is_quoted_column(document: Document) -> bool:
    """Whether a text is one column of CSV: some rows are wholly in quotes, and no comma is outside them."""
    if not document.text.startswith('"') and '\n"' not in document.text:
        return False
    csv.field_size_limit(2**31 - 1)
    try:
        return all(not any(row[1:]) for row in csv.reader(io.StringIO(document.text), strict=True))
    except csv.Error:
        return False


def refuse_labelled_lines(document: Document) -> None:
    """Stop where each line seems to carry a label, in a layout that fedloom does not know."""
    lines = _lines(document)
    for end, pattern in (("starts", r"^([-+]?\w+)(\s?[:@#=]+|\s)"), ("ends", r"([:@#=]+\s?|\s)([-+]?\w+)$")):
        found = [match for line in lines if (match := re.search(pattern, line[:60] if end == "starts" else line[-60:]))]
        labels = Counter(match[1 if end == "starts" else 2].lower() for match in found)
        is_marked = end == "ends" and all(match[1].strip() for match in found)
        is_known = labels.keys() <= _CLASS_WORDS or all(label.lstrip("+-").isdecimal() for label in labels)
        if len(found) > 0.9 * len(lines) and 1 < len(labels) <= min(20, len(lines) / 3) and (is_marked or is_known):
            raise FedloomError(
                f"Each line of {document.source} {end} with what may be a label, "
                f"such as {excerpt(next(iter(labels)))}. "
                "To classify, part it from the text with a tab, or name the mark between them with --separator. "
                "To learn the lines as plain text, give --task lm."
            )


def _start(document: Document) -> str:
    return document.text[: document.text.rfind("\n", 0, _SAMPLE) + 1 or _SAMPLE]


def _lines(document: Document) -> list[str]:
    return [line for line in map(str.strip, _start(document).split("\n")) if line]


def _is_header(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row]
    is_known = names_a_pair(cells) or any(is_usual(cell, TEXT_NAMES + LABEL_NAMES[:2]) for cell in cells)
    return is_known and all(map(could_be_a_name, cells))


def _are_labels(cells: list[str]) -> bool:
    counts = Counter(cell.strip() for cell in cells)
    recurring = sum(rows for cell, rows in counts.items() if rows > 1 and cell and could_be_a_name(cell))
    return recurring >= 0.7 * len(cells) or sum(is_number(cell.strip()) for cell in cells) > 0.7 * len(cells)
