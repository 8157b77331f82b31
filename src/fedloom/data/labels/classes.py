"""A column of classes: one label a row, or several."""

import re
from collections import Counter
from collections.abc import Sequence

from fedloom.corpus import Form
from fedloom.data.labels.normalize import doubts, merge_spellings, not_classes, separator_of
from fedloom.data.readers.cells import Packed, strings, unpack
from fedloom.data.readers.table import Answers, Columns, excerpt
from fedloom.data.schema.columns import is_sentences
from fedloom.errors import FedloomError, counted, quoted_list

SEPARATOR_WORDS = {"tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|", "none": ""}
YES, NO = {"1", "true", "yes"}, {"0", "false", "no", ""}


def read_classes(columns: Columns, texts: list[str], at: int, form: Form | None, separator: str | None) -> Answers:
    cells = columns.cells[at]
    # The whole column is judged, since a few rows of many classes are all distinct.
    counts = Counter(filter(None, cells))
    is_listed = at in columns.nested
    if separator is not None:
        separator = SEPARATOR_WORDS.get(separator.lower(), separator)
    elif form != "label" and not is_listed:
        separator = separator_of(counts, is_expected=form == "labels")
    parts = {cell: _labels(columns, at, cell, separator) for cell in counts}
    notes = []
    if is_listed and _is_multi_hot(list(parts.values())):
        parts = {cell: [str(n) for n, mark in enumerate(marks) if mark == "1"] for cell, marks in parts.items()}
        notes.append("Each row's list of zeros and ones marks its labels, which are named by their place from 0.")

    each: Counter[str] = Counter()
    for cell, rows in counts.items():
        for label in parts[cell]:
            each[label] += rows
    several = [cell for cell, labels in parts.items() if len(labels) > 1]
    # Lists of keywords may hardly repeat, and are labels all the same.
    if form is None and (reason := not_classes(each)) and not (several and is_listed and not is_sentences(list(each))):
        raise _not_a_label(columns, at, reason)
    spelling, merged = merge_spellings(each)
    sets = {cell: tuple(dict.fromkeys(spelling[label] for label in labels)) for cell, labels in parts.items()}

    if form == "label" and several:
        raise FedloomError(
            f"{columns.source} has several labels at {columns.place(cells.index(several[0]))}, {excerpt(several[0])}, "
            "but the training data has one a row. Keep one label in each row."
        )
    if form != "labels" and not several:
        single = {cell: labels[0] for cell, labels in sets.items() if labels}
        faults = {row: "no label" for row, cell in enumerate(cells) if cell not in single}
        return Answers("label", texts, [single.get(cell, "") for cell in cells], faults, notes + merged)
    if several and separator:
        notes.append(
            f"Cells such as {excerpt(several[0])} hold several labels. "
            "If each is one class, give --label-separator none."
        )
    # A list can be empty or missing, but a cell of separated labels has only one way to be either.
    faults = {row: "no label" for row, cell in enumerate(cells) if not cell and (is_listed or not counts)}
    if not faults and (blank := sum(bool(text) and not cell for text, cell in zip(texts, cells, strict=True))):
        notes.append(f"No label applies to {counted(blank, 'row')} with an empty cell. Remove any that is unlabelled.")
    return Answers("labels", texts, [sets.get(cell, ()) for cell in cells], faults, notes + merged, separator or None)


def read_indicators(columns: Columns, texts: list[str], marks: list[int]) -> Answers:
    """A column for each label, which says whether it applies."""
    names, faults, values = [columns.reference(at) for at in marks], {}, []
    for row, cells in enumerate(zip(*(columns.cells[at] for at in marks), strict=True)):
        keys = [re.sub(r"[.,]0+$", "", cell.lower()) for cell in cells]
        if not any(keys) or not YES.union(NO).issuperset(keys):
            faults[row] = "a mark that is not 0 or 1" if any(keys) else "no label"
        values.append(tuple(name for name, key in zip(names, keys, strict=True) if key in YES))
    return Answers("labels", texts, values, faults)


def class_notes(columns: Columns, labels: Sequence[str], kept: Sequence[int]) -> list[str]:
    """Notes on the single labels of the rows that are kept."""
    counts = Counter(labels)
    lone = [name for name, rows in counts.items() if rows == 1]
    if not lone or len(lone) > len(counts) / 2:
        return doubts(counts)
    place = columns.place(kept[labels.index(lone[0])])
    return [
        f"Labels with one row only: {quoted_list(lone, 5)} ({place} first). Check that each is a class.",
        *doubts(counts),
    ]


def _labels(columns: Columns, at: int, cell: str, separator: str | None) -> list[str]:
    if not isinstance(cell, Packed):
        if not separator:
            return [cell]
        inner = cell[1:-1] if cell[0] + cell[-1] == "[]" else cell
        return list(filter(None, map(str.strip, inner.split(separator))))
    if (labels := strings(cell)) is not None:
        return list(filter(None, map(str.strip, labels)))
    if isinstance(scores := unpack(cell), dict) and all(score in (0, 1) for score in scores.values()):
        return [label for label, score in scores.items() if score]  # spaCy's cats
    raise _not_a_label(columns, at, f"it holds objects or lists of lists, such as {excerpt(cell)}")


def _is_multi_hot(lists: list[list[str]]) -> bool:
    is_binary = all(set(marks) <= {"0", "1"} for marks in lists)
    return is_binary and len(set(map(len, lists))) == 1 and len(lists[0]) > 1


def _not_a_label(columns: Columns, at: int, reason: str) -> FedloomError:
    remedy = "Name the column of classes with --label, give --target if it is text to write, or --task lm for neither."
    if columns.reading.get("header_row") == 0 and "separator" in columns.reading:
        remedy += f" If {columns.reading['separator']!r} does not part its fields, give --separator or --format lines."
    return FedloomError(f"Column {columns.reference(at)!r} of {columns.source} cannot be the label: {reason}. {remedy}")
