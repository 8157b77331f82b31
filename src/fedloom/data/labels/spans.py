"""Read tagged rows from a column of texts and a column of spans with character offsets."""

from bisect import bisect_left
from itertools import islice
from typing import Any

from fedloom.corpus import WORD, Tagged, word_bounds
from fedloom.data.labels.iob import make_tag
from fedloom.data.readers.cells import Packed, to_cell, unpack
from fedloom.data.readers.table import Answers, Columns
from fedloom.errors import counted

Span = tuple[int, int, str]  # the first character, one past the last, and the entity type

# What annotation tools call the three parts of a span.
_START_KEYS = ("start", "start_offset", "begin", "start_char", "startOffset")
_END_KEYS = ("end", "end_offset", "end_char", "endOffset")
_TYPE_KEYS = ("label", "labels", "type", "entity", "tag", "entity_type", "entity_group")

_SAMPLE_CELLS = 20
_MAX_OFFSET_DIGITS = 19  # of a start and an end together
_SUSPECT_MID_WORD_SHARE = 0.25  # if more spans than this cut a word, the offsets may count something else


def holds_spans(columns: Columns, column: int) -> bool:
    """Return whether a column holds spans, judged by its first cells that are not empty lists."""
    if column not in columns.nested:
        return False
    filled_cells = (cell for cell in columns.cells[column] if isinstance(cell, Packed) and cell != "[]")
    return any(_parse_spans(cell) for cell in islice(filled_cells, _SAMPLE_CELLS))


def read_spans(columns: Columns, text_column: int, span_column: int) -> Answers:
    """Return each row's untrimmed text, with its words tagged in IOB2. Empty and overlapping spans are left out."""
    texts = columns.exact(text_column)
    values = []
    skip_reasons = {}
    overlapping_rows: list[int] = []  # a row is here once for each span that it lost
    empty_rows: list[int] = []
    num_spans = 0
    num_mid_word = 0
    for row, (text, cell) in enumerate(zip(texts, columns.cells[span_column], strict=True)):
        spans = _parse_spans(cell) if cell else []
        if spans is None:
            skip_reasons[row] = "spans that cannot be read"
            spans = []
        elif not all(0 <= start <= end <= len(text) for start, end, _ in spans):
            skip_reasons[row] = "a span outside the text"
            spans = []

        trimmed = [_trim_span(text, span) for span in spans]
        filled = {(start, end, entity_type) for start, end, entity_type in trimmed if start < end}
        kept = _drop_overlaps(filled)
        empty_rows += [row for start, end, _ in trimmed if start >= end]
        overlapping_rows += [row] * (len(filled) - len(kept))
        num_spans += len(kept)
        num_mid_word += sum(_is_within_word(text, start) or _is_within_word(text, end) for start, end, _ in kept)

        tagged = _tag_words(text, kept)
        values.append(tagged)
        if not tagged.tags:
            skip_reasons.setdefault(row, "no text")

    notes = []
    if overlapping_rows:
        left_out = _left_out_note(columns, overlapping_rows, "overlapping span")
        notes.append(f"{left_out} A word has one tag, so the longest span is kept.")
    if empty_rows:
        notes.append(_left_out_note(columns, empty_rows, "empty span"))
    if num_mid_word > _SUSPECT_MID_WORD_SHARE * num_spans:
        notes.append(
            f"{num_mid_word:,} of {counted(num_spans, 'span')} start or end within a word. Check that the offsets "
            "count characters from 0, and that each end is one past the last character."
        )
    return Answers("spans", texts, values, skip_reasons, notes)


def _left_out_note(columns: Columns, rows: list[int], noun: str) -> str:
    return f"Left out {counted(len(rows), noun)} ({columns.place(rows[0])} first)."


def _tag_words(text: str, spans: list[Span]) -> Tagged:
    """Return the text's words, cut further at the edges of spans, which must be in order and not overlap."""
    edges = sorted({edge for span in spans for edge in span[:2]})
    starts = []
    ends = []
    for start, end in word_bounds(text):
        cuts = edges[bisect_left(edges, start + 1) : bisect_left(edges, end)] if edges else []
        starts += [start, *cuts]
        ends += [*cuts, end]
    tags = ["O"] * len(starts)
    for start, end, entity_type in spans:
        first_word = bisect_left(starts, start)
        for word in range(first_word, bisect_left(starts, end)):
            position = "B" if word == first_word else "I"
            tags[word] = make_tag(position, entity_type)
    return Tagged(tuple(starts), tuple(ends), tuple(tags))


def _parse_spans(cell: str) -> list[Span] | None:
    """Return the spans in a cell, or None if it holds anything else."""
    items = unpack(cell)
    if isinstance(items, dict):
        items = items.get("entities")
    if not isinstance(items, list):
        return None
    spans = []
    for item in items:
        span = _parse_span(item)
        if span is None:
            return None
        spans.append(span)
    return spans


def _parse_span(item: Any) -> Span | None:
    """Parse [start, end, type] as doccano writes it, or an object as Prodigy and Label Studio do."""
    if isinstance(item, dict):
        item = [_first_value(item, keys) for keys in (_START_KEYS, _END_KEYS, _TYPE_KEYS)]
    if not isinstance(item, list) or len(item) < 3:
        return None
    start, end, entity_type = map(_as_string, item[:3])
    are_offsets = start.isdecimal() and end.isdecimal() and len(start + end) <= _MAX_OFFSET_DIGITS
    if not are_offsets or not entity_type:
        return None
    return int(start), int(end), entity_type


def _first_value(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _as_string(value: Any) -> str:
    if isinstance(value, list) and value:  # Label Studio gives a list of types
        value = value[0]
    return to_cell(value).strip()


def _is_within_word(text: str, edge: int) -> bool:
    return 0 < edge < len(text) and WORD.fullmatch(text, edge - 1, edge + 1) is not None


def _trim_span(text: str, span: Span) -> Span:
    """Return a span without the white space at its ends. One of white space alone ends at or before its start."""
    start, end, entity_type = span
    content = text[start:end]
    return end - len(content.lstrip()), start + len(content.rstrip()), entity_type


def _drop_overlaps(spans: set[Span]) -> list[Span]:
    """Return the spans in order, without those that overlap a longer one."""
    kept: list[Span] = []
    longest_first = sorted(spans, key=lambda span: (span[0] - span[1], span))
    for span in longest_first:
        start, end, _ = span
        index = bisect_left(kept, span)
        overlaps_previous = index > 0 and kept[index - 1][1] > start
        overlaps_next = index < len(kept) and end > kept[index][0]
        if not overlaps_previous and not overlaps_next:
            kept.insert(index, span)
    return kept
