"""Tagged sentences as a spreadsheet holds them, with one token a row."""

import re
from collections import Counter
from dataclasses import replace

from fedloom.config import ReadOptions
from fedloom.data.labels.iob import is_prefixed
from fedloom.data.readers.conll import Layout, Sentences, is_header, token_and_tag
from fedloom.data.readers.table import Columns
from fedloom.data.schema.known_names import name_key, words
from fedloom.errors import FedloomError, counted

_NUMBERING = re.compile(r"sent(ence)?(id|idx|no)?")


def token_rows(columns: Columns, reading: ReadOptions, is_expected: bool) -> Columns | None:
    """A table with one token a row, as sentences. They end at empty rows, or where a column numbers them anew."""
    rows = columns.sample(2000)
    counts = [Counter(filter(None, (cells[row] for row in rows))) for cells in columns.cells]
    layout = Layout(True, list(map(name_key, columns.names)), counts, 1.0, len(rows), 1)
    tagged = any(is_prefixed(tag) for at in layout.span_columns for tag in counts[at])
    is_named = is_header(columns.names) or (is_expected and layout.span_columns)
    if columns.nested or not (tagged or is_named) or len(counts) < 2:
        return None
    keys = ["".join(words(name)) for name in columns.names]
    numbering = [at for at, key in enumerate(keys) if _NUMBERING.fullmatch(key) and len(keys) > 2]
    counts = [Counter() if at in numbering else each for at, each in enumerate(counts)]
    token_at, tag_at, notes = token_and_tag(columns.source, replace(layout, counts=counts), reading)
    if any(sum(" " in cell for cell in counts[at]) > len(counts[at]) / 10 for at in (token_at, tag_at)):
        return None
    sentences, current, last = Sentences(), "", -1
    firsts = []
    for row, position in enumerate(map(int, columns.positions)):
        token, tag = columns.cells[token_at][row], columns.cells[tag_at][row]
        mark = columns.cells[numbering[0]][row] if numbering else ""
        if (mark and mark != current) or (not numbering and position > last + 1) or not (token or tag):
            sentences.close()
        current, last = mark or current, position
        if token and token != "-DOCSTART-":
            if not sentences.tokens:
                firsts.append(row)
            sentences.add(position, token, tag)
    sentences.close()
    is_parted = len(firsts) > 2 and 2 <= len(columns.positions) / len(firsts) <= 60
    if not (tagged or is_expected or is_parted or numbering):
        return None  # a list of words with a class each
    if len(firsts) < 2 and len(columns.positions) > 200:
        raise FedloomError(
            f"{columns.source} has one token a row, and nothing says where its sentences end. Put an empty row after "
            "each, or number them in a column called sentence_id. To classify each token alone, give --task classify."
        )
    grouped = sentences.columns(columns.source)
    others = [at for at, name in enumerate(columns.names) if name and at not in (token_at, tag_at)]
    return replace(
        grouped,
        names=grouped.names + [columns.names[at] for at in others],
        cells=grouped.cells + [[columns.cells[at][row] for row in firsts] for at in others],
        unit=columns.unit,
        reading=columns.reading | {"token_column": token_at + 1, "tag_column": tag_at + 1},
        notes=[*columns.notes, f"Joined rows of one token into {counted(len(firsts), 'sentence')}.", *notes],
        task="tag",
    )
