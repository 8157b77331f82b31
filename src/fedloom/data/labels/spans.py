"""Tagged rows, from a tag for each token or from spans with character offsets."""

import sys
from bisect import bisect_left
from collections import Counter
from itertools import accumulate, pairwise
from typing import Any

from fedloom.corpus import WORD, Form, Tagged, word_bounds
from fedloom.data.labels.iob import is_prefixed, marks_spans, scheme_of, strays_in, tag_of, to_iob2
from fedloom.data.readers.cells import Packed, cell_of, strings, unpack
from fedloom.data.readers.table import Answers, Columns
from fedloom.data.schema.known_names import is_number
from fedloom.errors import counted

Span = tuple[int, int, str]

_NOTHING = Tagged((), (), ())
_KEYS = (
    ("start", "start_offset", "begin", "start_char", "startOffset"),
    ("end", "end_offset", "end_char", "endOffset"),
    ("label", "labels", "type", "entity", "tag", "entity_type", "entity_group"),
)


def holds_spans(columns: Columns, at: int) -> bool:
    if at not in columns.nested:
        return False
    marked = (cell for cell in columns.cells[at] if isinstance(cell, Packed) and cell != "[]")
    return any(_spans(cell) for cell, _ in zip(marked, range(20), strict=False))


def holds_tags(columns: Columns, tokens: int, at: int, is_expected: bool) -> bool:
    """Whether a column has a tag for each token of another. Plain strings must look like tags too."""
    sample = [(_items(columns.cells[tokens][row]), _tags(columns.cells[at][row])) for row in columns.sample()]
    sample = [(words, tags) for words, tags in sample if words and tags]
    if at == tokens or sum(len(words) == len(tags) for words, tags in sample) <= len(sample) / 2:
        return False
    # Sentences with a score each have the shape of tokens with a tag each, and so do a tokenizer's ids.
    for part in zip(*sample, strict=True):
        if sum(" " in item.strip() for items in part for item in items) > sum(map(len, part)) / 2:
            return False
    if all(is_number(word) for words, _ in sample for word in words):
        return False
    counts = Counter(tag for _, tags in sample for tag in tags)
    is_iob = marks_spans(counts) and any(map(is_prefixed, counts))
    if {tokens, at} <= columns.nested:
        return is_expected or marks_spans(counts) or len(counts) <= len({word for words, _ in sample for word in words})
    return is_expected or (is_iob and counts.total() > len(sample))


def read_tokens(columns: Columns, tokens: int, tags: int, form: Form | None) -> Answers:
    texts, faults = [], {}
    values: list[Any] = []
    shapes: dict[tuple[str, ...], tuple[str, ...]] = {}  # many sentences have the same tags, and share one tuple
    counts: Counter[str] = Counter()
    for row, (cell, marks) in enumerate(zip(columns.cells[tokens], columns.cells[tags], strict=True)):
        words, given = _items(cell), _tags(marks)
        if len(words) != len(given) or "" in given:
            faults[row] = "tokens and tags that differ in number" if given else "no label"
            given = []
        elif isinstance(cell, Packed) and not all(map(str.strip, words)):
            words, given = _without_blanks(words, given)
        text = " ".join(words)
        texts.append(cell if text == cell else text)
        if not given:
            values.append(_NOTHING)
            continue
        counts.update(given)
        starts = tuple(accumulate([len(word) + 1 for word in words[:-1]], initial=0))
        shape = tuple(map(sys.intern, given))
        ends = (*[start - 1 for start in starts[1:]], len(text))
        values.append(Tagged(starts, ends, shapes.setdefault(shape, shape)))

    notes = []
    if counts and all(map(str.isdecimal, counts)):
        notes.append(
            "The tags are numbers, so each is a plain tag of its word, and no entity is scored. "
            "If they stand for tags such as B-PER, save the names in their place."
        )
    if form == "words" or (form is None and not marks_spans(counts)):
        return Answers("words", texts, values, faults, notes)
    if strays := strays_in(counts):
        faults |= {row: "a tag outside the scheme" for row, value in enumerate(values) if strays & set(value.tags)}
    scheme, notes = scheme_of(counts)
    changed = {shape: written for shape in shapes if (written := to_iob2(shape, scheme)) != shape}
    for row, value in enumerate(values if changed else ()):
        if value.tags in changed:
            values[row] = Tagged(value.starts, value.ends, changed[value.tags])
    return Answers("spans", texts, values, faults, notes)


def read_spans(columns: Columns, text: int, spans: int) -> Answers:
    texts, values, faults = columns.exact(text), [], {}
    total = cutting = 0
    lost: dict[str, list[int]] = {"overlapping span": [], "empty span": []}
    for row, (written, cell) in enumerate(zip(texts, columns.cells[spans], strict=True)):
        marked = _spans(cell) if cell else []
        if marked is None or not all(0 <= start <= end <= len(written) for start, end, _ in marked):
            faults[row] = "spans that cannot be read" if marked is None else "a span outside the text"
            marked = []
        trimmed = {span for span in (_trimmed(written, *span) for span in marked) if span[0] < span[1]}
        kept = _apart(trimmed)
        lost["overlapping span"] += [row] * (len(trimmed) - len(kept))
        lost["empty span"] += [row] * sum(not written[start:end].strip() for start, end, _ in marked)
        values.append(tag_words(written, kept))
        total += len(kept)
        cutting += sum(_is_within_word(written, start) or _is_within_word(written, end) for start, end, _ in kept)
        if not values[-1].tags:
            faults.setdefault(row, "no text")
    notes = [
        f"Left out {counted(len(rows), kind)} ({columns.place(rows[0])} first)."
        + (" A word has one tag, so the longest span is kept." if kind == "overlapping span" else "")
        for kind, rows in lost.items()
        if rows
    ]
    if cutting > total / 4:
        notes.append(
            f"{cutting:,} of {counted(total, 'span')} start or end within a word. Check that the offsets count "
            "characters from 0, and that each end is one past the last character."
        )
    return Answers("spans", texts, values, faults, notes)


def tag_words(text: str, spans: list[Span]) -> Tagged:
    """The text's words, cut further at the edges of spans, which are in order and apart."""
    edges = sorted({edge for span in spans for edge in span[:2]})
    starts, ends = [], []
    for start, end in word_bounds(text):
        within = edges[bisect_left(edges, start + 1) : bisect_left(edges, end)] if edges else ()
        starts += [start, *within]
        ends += [*within, end]
    tags = ["O"] * len(starts)
    for start, end, kind in spans:
        first = bisect_left(starts, start)
        for word in range(first, bisect_left(starts, end)):
            tags[word] = tag_of("B" if word == first else "I", kind)
    return Tagged(tuple(starts), tuple(ends), tuple(tags))


def _items(cell: str) -> list[str]:
    return (strings(cell) or []) if isinstance(cell, Packed) else cell.split()


def _tags(cell: str) -> list[str]:
    if isinstance(cell, Packed):
        return list(map(str.strip, strings(cell) or []))
    tags = cell.split()
    return list(map(str.strip, cell.split(","))) if "," in cell and "," not in tags and len(cell) > 1 else tags


def _without_blanks(words: list[str], tags: list[str]) -> tuple[list[str], list[str]]:
    """Drop tokens of white space. If one begins a span, the span's next word does."""
    tags = list(tags)
    for at, (tag, following) in enumerate(pairwise(tags)):
        if not words[at].strip() and tag.startswith("B-") and following == f"I-{tag[2:]}":
            tags[at + 1] = tag
    kept = [at for at, word in enumerate(words) if word.strip()]
    return [words[at] for at in kept], [tags[at] for at in kept]


def _spans(cell: str) -> list[Span] | None:
    """[start, end, type] as doccano writes it, or objects as Prodigy and Label Studio do. None for anything else."""
    value = unpack(cell)
    if isinstance(value, dict):
        value = value.get("entities")
    if not isinstance(value, list):
        return None
    spans = []
    for item in value:
        if isinstance(item, dict):
            item = [next((item[key] for key in keys if item.get(key) is not None), None) for keys in _KEYS]
        if not isinstance(item, list) or len(item) < 3:
            return None
        start, end, kind = (cell_of(part[0] if isinstance(part, list) and part else part).strip() for part in item[:3])
        if not (start.isdecimal() and end.isdecimal() and len(start + end) < 20 and kind):
            return None
        spans.append((int(start), int(end), kind))
    return spans


def _is_within_word(text: str, edge: int) -> bool:
    return 0 < edge < len(text) and WORD.fullmatch(text, edge - 1, edge + 1) is not None


def _trimmed(text: str, start: int, end: int, kind: str) -> Span:
    part = text[start:end]
    return start + len(part) - len(part.lstrip()), start + len(part.rstrip()), kind


def _apart(spans: set[Span]) -> list[Span]:
    """In order, without those that overlap a longer one."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span[0] - span[1], span)):
        at = bisect_left(kept, span)
        if (at == 0 or kept[at - 1][1] <= span[0]) and (at == len(kept) or span[1] <= kept[at][0]):
            kept.insert(at, span)
    return kept
