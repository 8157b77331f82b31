"""Whatever is written in a format is read back, and whatever else is refused in plain words."""

import csv
import io
import json
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedloom.data.partition.splits import text_key, text_keys
from fedloom.data.readers.cells import parse
from fedloom.data.readers.dialect import NO_SEPARATOR, Dialect, sniff_dialect, split_rows
from fedloom.errors import FedloomError

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

words = st.text("abÖß中#\"',;.-\\[]{}1", min_size=1, max_size=5)
phrases = st.lists(words, min_size=1, max_size=5).map(" ".join)
# A chunk is an entity's words and type, or words that are outside any.
chunks = st.tuples(st.lists(words, min_size=1, max_size=3), st.sampled_from([None, "PER", "creative-work"]))
sentences = st.lists(chunks, min_size=1, max_size=5)


def encode(sentence, scheme):
    tagged, before = [], None
    for tokens, kind in sentence:
        places = ["B" if scheme != "iob1" or kind == before else "I", *"I" * (len(tokens) - 1)]
        if scheme == "bioes":
            places[-1] = "E" if len(tokens) > 1 else "S"
        tagged += [(token, f"{place}-{kind}" if kind else "O") for token, place in zip(tokens, places, strict=True)]
        before = kind
    return tagged


def pieces(text, answer):
    return [(text[start:end], tag) for start, end, tag in zip(answer.starts, answer.ends, answer.tags, strict=True)]


@seeded
@given(
    st.lists(sentences, max_size=4), st.sampled_from(["iob1", "iob2", "bioes"]), st.sampled_from("\t "), st.booleans()
)
def test_conll_in_any_scheme_and_order(load, drawn, scheme, separator, is_tag_first):
    drawn = [[(["Ann"], "PER"), (["sings"], None)], *drawn]
    order = -1 if is_tag_first else 1
    blocks = ("".join(separator.join(pair[::order]) + "\n" for pair in encode(each, scheme)) for each in drawn)
    rows = load("\n".join(blocks), encoding="utf-8")
    assert list(map(pieces, rows.texts, rows.answers)) == [encode(each, "iob2") for each in drawn]


@seeded
@given(sentences, st.sampled_from(["", " ", "\n\t"]), st.booleans())
def test_every_span_comes_back_with_its_own_characters(load, sentence, gap, takes_gap):
    text, spans, expected = gap, [], []
    for tokens, kind in [(["Ann"], "PER"), *sentence]:
        start, text = len(text), text + " ".join(tokens)
        if kind:
            expected.append([start, len(text), kind])
            spans.append([start, len(text) + len(gap) * takes_gap, kind])
        text += gap
    (answer,) = load([{"text": text, "label": spans[::-1]}]).answers
    found = []
    for start, end, tag in zip(answer.starts, answer.ends, answer.tags, strict=True):
        found += [[start, end, tag[2:]]] * (tag[0] == "B")
        if tag[0] == "I":
            found[-1][1] = end
    assert found == expected
    assert "".join(word for word, _ in pieces(text, answer)) == "".join(text.split())


@seeded
@given(st.lists(st.tuples(phrases, st.lists(st.sampled_from(["a", "b-c", "d"]), min_size=1, unique=True)), min_size=1))
def test_fasttext(load, drawn):
    lines = ("".join(f"__label__{label} " for label in labels) + f"x{text}\n" for text, labels in drawn)
    rows = load("".join(lines), form="labels", encoding="utf-8")
    assert list(zip(rows.texts, rows.answers, strict=True)) == [(f"x{text}", tuple(labels)) for text, labels in drawn]


@seeded
@given(st.lists(st.tuples(phrases, phrases), min_size=1, max_size=6), st.sampled_from(",;\t"), st.booleans())
def test_a_table_and_json_agree(load, drawn, separator, quotes_all):
    drawn = [(f"x {source}", f"y {target}") for source, target in drawn]
    out = io.StringIO()
    csv.writer(out, delimiter=separator, quoting=int(quotes_all)).writerows([("source", "target"), *drawn])
    for content in out.getvalue(), json.dumps([{"source": a, "target": b} for a, b in drawn], indent=1):
        rows = load(content, task="seq2seq", encoding="utf-8")
        assert list(zip(rows.texts, rows.answers, strict=True)) == drawn


@seeded
@given(st.lists(phrases, max_size=8))
def test_a_list_as_json_python_or_numpy_prints_it(items):
    assert parse(json.dumps(items)) == parse(str(items)) == parse(str(np.array(items, object))) == items


KEYS = [
    "text",
    "label",
    "tokens",
    "tags",
    "messages",
    "role",
    "content",
    "target",
    "start",
    "end",
    "tool_calls",
    "data",
]
values = st.recursive(
    st.sampled_from([None, True, 0, 3, 1.5, "", "a b", "O", "B-X", "user", "assistant"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)
records = st.lists(st.dictionaries(st.sampled_from(KEYS), values, max_size=3) | values, min_size=1, max_size=3)
scraps = st.lists(st.sampled_from([*'\n\n\t ,;"#[]{}1', "O", "B-X", "text", "label", "word", "__label__a", "a b"]))


@settings(seeded, max_examples=250)
@given(records | scraps.map("".join), st.sampled_from([None, "classify", "tag", "seq2seq", "lm"]))
def test_anything_is_read_or_refused_with_a_message(load, content, task):
    try:
        rows = load(content, task=task)
    except FedloomError as error:
        assert "data" in str(error)
    else:
        assert len(rows.texts) == len(rows.answers) > 0
        assert task in (None, rows.task)


@given(st.lists(st.text("aB ßﬁ\t\n\x1c\xa0", max_size=4), max_size=3))
def test_the_keys_of_many_texts_are_those_of_each(texts):
    assert text_keys(texts) == [text_key(text) for text in texts]


@given(st.text("a \t\n\x0b\u2028\0", max_size=12), st.booleans())
def test_a_text_of_one_column_is_split_as_the_csv_module_splits_it(text, trim):
    dialect = Dialect(",", '"')
    rows, lines = split_rows(text, dialect, trim)
    expected_rows, expected_lines = split_rows(text + "\nb,c", dialect, trim)
    assert (rows, lines) == (expected_rows[:-1], expected_lines[:-1])


@seeded
@given(st.text("ab ,;\t\n\\", max_size=20), st.sampled_from([",", "\t", NO_SEPARATOR]))
def test_a_text_with_no_quotation_mark_gets_the_dialect_that_duckdb_finds(text, separator):
    text = f"text\n{text}\n"
    found = sniff_dialect(text, separator, None)
    with mock.patch("fedloom.data.readers.dialect._QUOTES", "\n"):  # which every text has, so DuckDB is asked
        assert found == sniff_dialect(text, separator, None)
