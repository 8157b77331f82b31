"""Which column is the text and which the label: the user's word, then usual names, then content."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from fedloom.config import ReadOptions
from fedloom.data.labels.normalize import FRACTION
from fedloom.data.readers.cells import Packed, strings
from fedloom.data.readers.table import Columns, excerpt
from fedloom.data.schema.known_names import (
    LABEL_NAMES,
    SPLIT_NAMES,
    TEXT_NAMES,
    TOKEN_NAMES,
    is_number,
    name_key,
    rank,
    words,
)
from fedloom.errors import FedloomError, quoted_list, suggestion

NO_LABEL = "To learn the text alone, give --task lm."
SAMPLE = 5000
CLEAR_LEAD = 3  # how many times more prose makes one column the text and another a title or a remark


def wanted_names(reading: ReadOptions, prefer: Mapping[str, Any]) -> list[str]:
    """The names that the flags and the training file lead one to expect in a header."""
    single = [name for job in ("pair", "label", "target") for name in (getattr(reading, job), prefer.get(job))]
    return list(filter(None, [*reading.text, *(prefer.get("text") or ()), *single]))


def find(columns: Columns, wanted: str) -> list[int]:
    """The columns of this name: the exact ones if there are any, or else those that differ in case or spaces."""
    exact = [at for at, name in enumerate(columns.names) if name and name == wanted.strip()]
    return exact or [at for at, name in enumerate(columns.names) if name and name_key(name) == name_key(wanted)]


def resolve(columns: Columns, wanted: str, option: str) -> int:
    """The column that an option gives by name or by number."""
    found = find(columns, wanted)
    if len(found) > 1:
        raise FedloomError(
            f"{option} {wanted!r} matches columns {quoted_list(at + 1 for at in found)} of {columns.source}. "
            "Give the number of one."
        )
    if found:
        return found[0]
    if re.fullmatch(r"\d{1,9}", wanted.strip()) and 1 <= int(wanted) <= len(columns.names):
        return int(wanted) - 1
    if columns.task and len(columns.names) <= 2:
        raise FedloomError(
            f"{option} is {wanted!r}, but {columns.source} has no columns: its format is {columns.reading['format']}. "
            f"Leave {option} out. Several files are one client each."
        )
    numbers = f"a number from 1 to {len(columns.names)}"
    if not columns.has_header:
        raise FedloomError(
            f"{option} is {wanted!r}, but {columns.source} was read with no header. Give {numbers}, or --header-row."
        )
    names = {name_key(name): name for name in columns.names if name}
    nearest = suggestion(wanted, names.values()) or suggestion(name_key(wanted), names)
    raise FedloomError(
        f"{option} is {wanted!r}, but the columns of {columns.source} are {quoted_list(names.values(), 20)}."
        + (nearest or f" Give one of these, or {numbers}.")
    )


def resolve_several(columns: Columns, wanted: str, option: str) -> list[int]:
    """One column, or several with commas between them."""
    names = [wanted] if find(columns, wanted) else wanted.split(",")
    return list(dict.fromkeys(resolve(columns, name, option) for name in names))


def recall_job(columns: Columns, job: str, wanted: Any, taken: Collection[int]) -> list[int]:
    """The columns that the training file used for one job. Only a pair cannot be inferred if they are absent."""
    if job == "text":
        return recall_text(columns, wanted, taken)
    found = recall(columns, [wanted], taken) or recall(columns, wanted.split(","), taken)
    if job == "pair" and not found:
        raise FedloomError(
            f"Training reads a second text from column {wanted!r}, and {columns.source} has no such column. "
            "Rename its column to match, or name it with --pair."
        )
    return found


def recall(columns: Columns, wanted: Iterable[str], taken: Collection[int]) -> list[int]:
    """The columns that another file used, if this one has them all. A number means nothing under a header."""
    recalled = []
    for name in wanted:
        found = find(columns, name)
        if not columns.has_header and name.isdecimal() and 1 <= int(name) <= len(columns.names):
            found = [int(name) - 1]
        if len(found) != 1 or found[0] in taken:
            return []
        recalled += found
    return recalled


def recall_text(columns: Columns, wanted: Sequence[str], taken: Collection[int]) -> list[int]:
    """As `recall`, but a part of the text columns is refused: the model would read less than it was trained on."""
    lacking = [name for name in wanted if not recall(columns, [name], taken)]
    if 0 < len(lacking) < len(wanted):
        raise FedloomError(
            f"Training joins the columns {quoted_list(wanted)}, and {columns.source} has no {quoted_list(lacking)}. "
            "Rename its columns to match, or name them with --text."
        )
    return recall(columns, wanted, taken)


def infer_text(columns: Columns, taken: Collection[int], may_be_pair: bool = False) -> tuple[int, list[str]]:
    """The text column, and a note on any other that holds text too."""
    usable = [at for at in free(columns, taken) if at not in columns.nested or _is_text_list(columns, at)]
    if len(columns.names) == len(usable) == 1:
        return usable[0], []
    prose = {at: _prose(columns.cells[at]) for at in usable}
    ranks = {at: rank(columns.names[at], TEXT_NAMES) for at in usable}
    certain = [at for at in usable if ranks[at] == 0]
    wordy = [at for at in usable if prose[at] and rank(columns.names[at], LABEL_NAMES) != 0]
    wordy.sort(key=lambda at: -prose[at])
    if not certain and not wordy:
        raise FedloomError(f"No column of {columns.source} looks like text. {offer(columns, '--text')}")

    named = certain or [at for at in wordy if ranks[at] is not None]
    best = (named or wordy)[0]
    if certain:
        pending_baselines = certain[1:]
    else:
        pending_baselines = [at for at in named or wordy if at != best and prose[at] * CLEAR_LEAD > prose[best]]
        pending_baselines += [at for at in wordy if at not in named and prose[at] > prose[best] * CLEAR_LEAD]
    if pending_baselines:
        raise FedloomError(
            f"Cannot tell which column of {columns.source} is the text: {references(columns, [best, *pending_baselines])} "
            "could each be. Name it with --text, and repeat --text to join several."
            + " Name a second text with --pair, or the text to write with --target."
            * may_be_pair
        )
    others = [at for at in wordy if at != best and prose[at] * 10 > prose[best] and is_sentences(columns.cells[at])]
    note = f"Left out the text in column {references(columns, others)}. Repeat --text to join several columns."
    return best, [note] if others else []


def label_candidates(columns: Columns, taken: Collection[int]) -> list[int]:
    """The columns that are most like a label."""
    usable = free(columns, taken)
    ranks = {at: tier for at in usable if (tier := rank(columns.names[at], LABEL_NAMES)) is not None}
    candidates = [at for at in ranks if ranks[at] == min(ranks.values())]
    if not candidates:
        counts = {at: Counter(filter(None, columns.cells[at])) for at in usable if at not in columns.nested}
        candidates = [at for at in counts if not _is_bookkeeping(columns.names[at], counts[at])]
        # Each test narrows the field only if some column passes it: a small file may repeat no label, and
        # one client's file may hold one class.
        rows = max((count.total() for count in counts.values()), default=0)
        for passing in (
            {at for at in counts if len(counts[at]) < counts[at].total()},
            {at for at in counts if len(counts[at]) <= counts[at].total() / 2},
            {at for at in counts if counts[at].total() >= rows / 10},
            {at for at in counts if len(counts[at]) > 1},
        ):
            candidates = [at for at in candidates if at in passing] or candidates
    lists = (at for at in usable if at in columns.nested and not _is_text_list(columns, at))
    return candidates or [at for at in lists if any(strings(columns.cells[at][row]) for row in columns.sample())]


def only_label(columns: Columns, candidates: list[int]) -> int:
    if not candidates:
        raise FedloomError(f"No column of {columns.source} looks like a label. {offer(columns, '--label')} {NO_LABEL}")
    if len(candidates) > 1 and all(set(columns.cells[at]) <= {"0", "1", ""} for at in candidates):
        raise FedloomError(
            f"Columns {references(columns, candidates)} of {columns.source} each hold 0 or 1. Name one with --label, "
            f"or learn them all with --label {','.join(map(columns.reference, candidates))}."
        )
    if len(candidates) > 1:
        raise FedloomError(
            f"Cannot tell which column of {columns.source} is the label: {references(columns, candidates)} "
            f"could each be. Name it with --label. {NO_LABEL}"
        )
    return candidates[0]


def is_incidental(columns: Columns, at: int) -> bool:
    """Whether a column that is no label is also nothing that a user could have meant as one, such as a score."""
    values = _sample(columns.cells[at])
    if not values:
        return not columns.names[at]
    return not any(map(FRACTION.fullmatch, values))


def holds_no_text(columns: Columns, at: int) -> bool:
    cells = [columns.cells[at][row] for row in columns.sample()]
    is_label = rank(cells[0], LABEL_NAMES) is not None and " " not in cells[0]
    return is_label or sum(is_number(cell.rstrip(",;")) for cell in cells) > len(cells) / 2


def has_prose(columns: Columns, at: int) -> bool:
    return (at not in columns.nested or _is_text_list(columns, at)) and _prose(columns.cells[at]) > 0


def is_writing(columns: Columns, at: int) -> bool:
    """Whether a column holds texts that were written for their rows, as against classes."""
    cells = [cell for row in columns.sample(SAMPLE) if (cell := columns.cells[at][row]) not in ("", "[]")]
    distinct = set(cells)
    is_phrases = sum(" " in cell or not cell.isascii() for cell in distinct) > len(distinct) / 2
    if is_sentences(cells) and sum(map(len, distinct)) > 40 * len(distinct):
        return True
    return len(distinct) > len(cells) / 2 and (is_phrases or (len(cells) >= 30 and has_prose(columns, at)))


def is_sentence_list(columns: Columns, at: int) -> bool:
    items = [item for row in columns.sample(50) for item in strings(columns.cells[at][row]) or ()]
    return sum(" " in item.strip() for item in items) > len(items) / 2 and is_sentences(items)


def _is_text_list(columns: Columns, at: int) -> bool:
    if not any(strings(columns.cells[at][row]) for row in columns.sample(50)):
        return False
    name = columns.names[at]
    return name_key(name) in TOKEN_NAMES or rank(name, TEXT_NAMES) is not None or is_sentence_list(columns, at)


def free(columns: Columns, taken: Collection[int]) -> list[int]:
    """The columns with no job yet. An empty one counts only under a name that says what it is for."""
    return [
        at
        for at, name in enumerate(columns.names)
        if at not in taken
        and at not in columns.overflow
        and (any(columns.cells[at]) or 0 in (rank(name, TEXT_NAMES), rank(name, LABEL_NAMES)))
    ]


def _sample(cells: list[str]) -> set[str]:
    return set(cells[:: max(1, len(cells) // SAMPLE)]) - {""}


def _prose(cells: list[str]) -> int:
    """The letters in a column's distinct values, so that labels count for little, and codes and links for nothing."""
    return sum(
        sum(map(str.isalpha, cell[:1000]))
        for cell in _sample(cells)
        if not is_number(cell) and (" " in cell or not cell.isascii() or not re.search(r"[\d_/@]", cell))
    )


def is_sentences(cells: list[str]) -> bool:
    sample = _sample(cells)
    return sum(cell.count(" ") for cell in sample) >= 3 * len(sample)


def _is_bookkeeping(name: str, counts: Counter[str]) -> bool:
    """Whether a column is a row's id, date or split."""
    is_unique = len(counts) == counts.total()
    return (
        (is_unique and words(name)[-1:] in (["id"], ["idx"], ["index"]))
        or (is_unique and len(counts) > 5 and not _prose(list(counts)))
        or all(re.match(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}", value) for value in counts)
        or all(value.casefold() in SPLIT_NAMES for value in counts)
    )


def references(columns: Columns, chosen: Iterable[int]) -> str:
    return quoted_list(map(columns.reference, chosen), 20)


def offer(columns: Columns, option: str) -> str:
    return f"Its columns are {references(columns, range(len(columns.names)))}. Name one with {option}."


def join_columns(columns: Columns, text: list[int]) -> list[str]:
    """Each row's text: its cells in these columns, a line each."""
    parts = [
        [_running_text(columns, at, cell) if isinstance(cell, Packed) else cell for cell in columns.cells[at]]
        for at in text
    ]
    return parts[0] if len(parts) == 1 else ["\n".join(filter(None, cells)) for cells in zip(*parts, strict=True)]


def _running_text(columns: Columns, at: int, cell: str) -> str:
    if (sentences := strings(cell)) is not None:
        return " ".join(filter(None, map(str.strip, sentences)))
    if "header_row" in columns.reading:
        return str(cell)  # in a table, it was written as text
    raise FedloomError(
        f"Column {columns.reference(at)!r} of {columns.source} holds objects such as {excerpt(cell)}, so it cannot be "
        f"the text. Name a column of strings with --text, or a key within this one as {columns.reference(at)}.KEY."
    )
