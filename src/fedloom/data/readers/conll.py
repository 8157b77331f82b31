"""One token a line, and an empty line after each sentence: CoNLL and CoNLL-U."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fedloom.config import ReadOptions
from fedloom.data.labels.iob import OUTSIDE, is_prefixed, marks_spans
from fedloom.data.readers.cells import cell_of
from fedloom.data.readers.table import Columns
from fedloom.data.readers.text import Document
from fedloom.data.schema.known_names import TAG_NAMES, TOKEN_NAMES, is_number, name_key
from fedloom.errors import FedloomError

UNIVERSAL = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_TOKEN_HEADS = {*TOKEN_NAMES, "token", "word"}
_TAG_HEADS = {*TAG_NAMES, "tag", "label"}
_CHUNKS = {"B-NP", "I-NP", "B-VP", "B-PP"}
_METADATA = re.compile(r"# \w[\w.]*( \w+)? =")
_QUOTED = re.compile(r'"[^",]*(?:""|,)(?:[^"]|"")*"')  # as a spreadsheet saves a quote or a comma
_NOT_A_WORD = re.compile(r"\d+(-|\.[1-9]\d*$)")
_SAMPLE = 200_000  # characters


@dataclass(frozen=True)
class Layout:
    """What the start of a file shows of its columns."""

    has_tabs: bool
    names: list[str]  # those of a header, or of CoNLL-U
    counts: list[Counter[str]]  # of each column's values
    evenness: float  # the share of lines that have the usual number of fields, none of them a phrase
    lines: int
    sentences: int

    @property
    def span_columns(self) -> list[int]:
        return [at for at, counts in enumerate(self.counts) if marks_spans(counts)]


def layout_of(document: Document) -> Layout:
    start = document.text[: document.text.rfind("\n", 0, _SAMPLE) + 1]
    lines = [line.strip() for line in start.split("\n") if not re.match(r'"?(#(?!\S*\t)|-DOCSTART-)', line)]
    has_tabs = sum("\t" in line for line in lines) > sum(map(bool, lines)) / 2
    rows = [_fields(line, has_tabs) for line in lines if line]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    names = []
    if width == 10 and sum(is_number(row[0]) for row in rows) > len(rows) / 2:
        names = UNIVERSAL
    elif rows and len(rows[0]) == width and is_header(rows[0]):
        names = list(map(name_key, rows.pop(0)))
    even = [row for row in rows if len(row) == width]
    counts = [Counter(column) for column in zip(*even, strict=True)]
    plain = sum(names == UNIVERSAL or not any(" " in field for field in row) for row in even)
    sentences = sum(bool(line) and not before for before, line in pairwise(["", *lines]))
    return Layout(has_tabs, names, counts, plain / max(1, len(rows)), len(rows), sentences)


def is_conll(layout: Layout, is_expected: bool) -> bool:
    if len(layout.counts) < 2 or layout.evenness < 0.8:
        return False
    if layout.names == UNIVERSAL:
        return True
    if layout.sentences == 1 and (layout.names or layout.lines > 200):
        return False  # a table, where a column may number the sentences
    if is_expected or any(is_prefixed(tag) for at in layout.span_columns for tag in layout.counts[at]):
        return True
    # A list of words with a class each differs from tagged sentences only in its empty lines and its tags' look.
    has_tags = any(
        1 < len(counts) < layout.lines and sum(n for tag, n in counts.items() if tag.isupper()) > 0.6 * counts.total()
        for counts in layout.counts
    )
    return (
        layout.sentences > 1 and 2 <= layout.lines / layout.sentences <= 100 and bool(has_tags or layout.span_columns)
    )


def read_conll(document: Document, layout: Layout, reading: ReadOptions) -> Columns:
    width = len(layout.counts)
    if width < 2:
        raise FedloomError(
            f"{document.source} is not CoNLL: most of its lines lack a token and a tag, parted by a tab or a space. "
            "Correct it, or leave --format out."
        )
    token_at, tag_at, notes = token_and_tag(document.source, layout, reading)
    known, is_universal = layout.counts[tag_at].keys() | {"O"}, layout.names == UNIVERSAL
    sentences = Sentences()
    header = None if is_universal else layout.names
    for number, found in enumerate(re.finditer(r".*\n", document.text), 1):
        line = found[0].rstrip().lstrip(" ")
        if not line or line.startswith(("-DOCSTART-", '"-DOCSTART-')):
            sentences.close()
            continue
        fields = _fields(line, layout.has_tabs and "\t" in line)
        if len(fields) != width and len(line.split()) == width:
            fields = line.split()
        if line.startswith(("#", '"# ')):
            # A hashtag is a token, and so is a lone # with a tag.
            tag = fields[tag_at] if len(fields) == width and not _METADATA.match(line) else None
            if tag is None or not (sentences.tokens or "\t" in line or tag in known or is_prefixed(tag)):
                continue
        if header and list(map(name_key, fields)) == header:
            continue
        if is_universal and _NOT_A_WORD.match(fields[0]):
            continue  # a range such as 3-4 repeats its words, and a node such as 5.1 is not in the text
        if len(fields) > width == 2 and "\t" not in line and fields[-tag_at] in known:
            fields = [" ".join(fields[:-1]), fields[-1]] if tag_at else [fields[0], " ".join(fields[1:])]
        if len(fields) == width or (layout.has_tabs and max(token_at, tag_at) < len(fields) < width > 2):
            if fields[token_at]:
                sentences.add(number, fields[token_at], fields[tag_at])
        elif fields != ["O"]:  # which is what a token of white space leaves
            sentences.add(number, line, "")
    sentences.close()
    how: dict[str, object] = {"format": "conllu" if is_universal else "conll", "encoding": document.encoding}
    how |= {"token_column": token_at + 1, "tag_column": tag_at + 1}
    return replace(sentences.columns(document.source), reading=how, notes=document.notes + notes, task="tag")


class Sentences:
    """Gathers tokens into a cell of words and a cell of tags for each sentence."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self._tags: list[str] = []
        self._cells: list[list[str]] = [[], []]
        self._starts = array("q")
        self._faults: dict[int, str] = {}

    def add(self, position: int, token: str, tag: str) -> None:
        if not self.tokens:
            self._starts.append(position)
        if not tag:
            self._faults[len(self._starts) - 1] = "a token with no tag"
            self._starts[-1] = position
        self.tokens.append(token)
        self._tags.append(tag)

    def close(self) -> None:
        if self.tokens:
            for column, items in zip(self._cells, (self.tokens, self._tags), strict=True):
                joined = " ".join(items)
                column.append(joined if joined.split() == items else cell_of(items))
            self.tokens, self._tags = [], []

    def columns(self, source: str) -> Columns:
        return Columns(source, ["tokens", "tags"], self._cells, self._starts, faults=self._faults)


def _fields(line: str, has_tabs: bool) -> list[str]:
    if not has_tabs:
        return line.split() if line.isascii() else re.split(r"[ \t]+", line)
    fields = line.split("\t")
    if '"' in line:
        is_all = all(field[:1] + field[1:][-1:] in ('""', "") for field in fields)
        fields = [field[1:-1].replace('""', '"') if is_all or _QUOTED.fullmatch(field) else field for field in fields]
    return list(map(str.strip, fields)) if " " in line else fields


def is_header(row: Sequence[str]) -> bool:
    names = set(map(name_key, row))
    return bool(names & _TOKEN_HEADS and names & _TAG_HEADS)


def token_and_tag(source: str, layout: Layout, reading: ReadOptions) -> tuple[int, int, list[str]]:
    counts = layout.counts
    token = _given(source, layout, reading.text[0], "--text") if reading.text else None
    tag = _given(source, layout, reading.label, "--label") if reading.label else None
    if token is not None and token == tag:
        raise FedloomError(f"--text and --label both name column {token + 1} of {source}. Change one of them.")
    if layout.names == UNIVERSAL:
        return 1 if token is None else token, 3 if tag is None else tag, []
    free = [at for at in range(len(counts)) if at not in (token, tag)]
    spans = [at for at in layout.span_columns if at in free]
    if tag is None and spans:
        # CoNLL-2003 has chunks before its entities, and GermEval has nested entities after them.
        tag = max(spans, key=lambda at: (not _CHUNKS & counts[at].keys(), _marked(counts[at]), at))
        free.remove(tag)
    worded = [at for at in free if not all(map(is_number, counts[at]))] or free
    if token is None:
        named = [at for at in worded if layout.names and layout.names[at] in _TOKEN_HEADS]
        most = max(len(counts[at]) for at in worded)
        token = (named or [at for at in worded if len(counts[at]) >= 0.7 * most])[0]
    pending_baselines = [at for at in spans if at != tag and _marked(counts[at])]
    if tag is None:
        rest = [at for at in worded if at != token] or [at for at in free if at != token]
        named = [at for at in rest if layout.names and layout.names[at] in _TAG_HEADS]
        *pending_baselines, tag = named or [at for at in rest if 1 < len(counts[at]) < 0.7 * len(counts[token])] or rest
    if pending_baselines and reading.label is None:
        return (
            token,
            tag,
            [f"Took the tags in column {tag + 1}. For those in column {pending_baselines[0] + 1}, give --label."],
        )
    return token, tag, []


def _marked(counts: Counter[str]) -> int:
    return sum(count for tag, count in counts.items() if tag not in OUTSIDE)


def _given(source: str, layout: Layout, wanted: str, option: str) -> int:
    places = {str(at + 1): at for at in range(len(layout.counts))} | {name: at for at, name in enumerate(layout.names)}
    if name_key(wanted) not in places:
        names = f", or one of {', '.join(layout.names)}" if any(layout.names) else ""
        raise FedloomError(
            f"{option} is {wanted!r}, but {source} has one token a line. "
            f"Give a column's number from 1 to {len(layout.counts)}{names}."
        )
    return places[name_key(wanted)]
