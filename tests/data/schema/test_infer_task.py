"""What a file is taken to be for, and rows with several labels or with texts to write."""

import pandas as pd
import pytest

from fedloom.config import ReadOptions
from fedloom.data.load_unlabelled import read_texts
from fedloom.errors import FedloomError

LONG = ["The parcel came late and wet", "It works just as described", "It broke within a day", "I would buy it again"]
SHORT = ["Late parcel", "As described", "Broke soon", "Would buy"]
CLASSES = ["bad", "good", "bad", "good"]
SETS = [("bill", "refund"), ("bill",), (), ("refund", "late", "bill")]
SAVES = [pd.DataFrame.copy, lambda frame: frame.to_csv(index=False), lambda frame: frame.to_dict("records")]


@pytest.mark.parametrize("saved", SAVES)
@pytest.mark.parametrize(
    ("columns", "options", "form", "answers"),
    [
        ({"body": LONG, "subject": SHORT, "mailbox": list("aabb")}, {}, "target", SHORT),
        ({"source": LONG, "target": SHORT}, {}, "target", SHORT),
        ({"Question": LONG, "Answer": SHORT}, {}, "target", SHORT),
        ({"id": range(4), "article": LONG, "highlights": SHORT}, {}, "target", SHORT),
        ({"text": LONG, "summary": SHORT}, {}, "target", SHORT),
        ({"en": LONG, "de": SHORT}, {"task": "seq2seq"}, "target", SHORT),
        ({"text": LONG, "label": CLASSES}, {"target": "label"}, "target", CLASSES),
        ({"prompt": LONG, "completion": SHORT}, {"task": "seq2seq"}, "target", SHORT),
        ({"prompt": LONG, "completion": SHORT}, {}, "completion", SHORT),
        ({"instruction": LONG, "input": [""] * 4, "output": SHORT, "category": CLASSES}, {}, "completion", SHORT),
        ({"question": LONG, "answer": SHORT}, {"task": "lm"}, "completion", SHORT),
        ({"body": LONG, "subject": SHORT}, {"task": "lm", "target": "subject"}, "completion", SHORT),
        ({"text": LONG}, {}, "text", [None] * 4),
        ({"id": range(4), "text": LONG}, {}, "text", [None] * 4),
        ({"id": ["1.0", "2.0", "3.0", "4.0"], "text": LONG}, {}, "text", [None] * 4),
        ({"text": LONG, "label": CLASSES}, {"task": "lm"}, "text", [None] * 4),
        ({"speaker": CLASSES, "text": LONG}, {"client_column": "speaker"}, "text", [None] * 4),
        ({"speaker": CLASSES, "text": LONG}, {}, "label", CLASSES),
        ({"text": LONG, "target": CLASSES}, {}, "label", CLASSES),
        ({"body": LONG, "subject": CLASSES}, {}, "label", CLASSES),
        ({"body": LONG, "subject": SHORT, "category": CLASSES}, {}, "label", CLASSES),
    ],
)
def test_the_task_follows_from_the_columns(load, saved, columns, options, form, answers):
    content = saved(pd.DataFrame(columns))
    rows = load(content, **options)
    assert (rows.form, rows.texts, rows.answers) == (form, LONG, answers)
    is_inferred = form != "label" and not {"task", "target"} & options.keys()
    assert any(note.startswith("Took the task") for note in rows.notes) == is_inferred
    again = load(content, form=form, prefer=rows.columns)
    assert (again.texts, again.answers) == (LONG, answers)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": LONG, "rating": [""] * 4}, {}, "looks like a label.*--task lm"),
        ({"text": LONG * 2, "score": [n / 7 + 0.1 for n in range(8)]}, {}, "looks like a label.*--task lm"),
        ({"en": LONG, "de": LONG[::-1]}, {}, "could each be.*--target"),
        ({"text": LONG * 10, "kurz": [f"gist {n}" for n in range(40)]}, {}, "--label.*--target.*--task lm"),
        ({"text": LONG}, {"task": "seq2seq"}, "holds a text to write.*--target"),
        ({"text": LONG}, {"form": "completion"}, "holds messages or a completion"),
        ({"text": LONG, "b": SHORT}, {"task": "classify", "target": "b"}, "--target has no use in the task classify"),
        ({"text": LONG, "b": SHORT}, {"text": "b", "target": "b"}, "--text and --target both name"),
        ({"text": LONG, "label": CLASSES}, {"prefer": {"pair": "claim"}}, "second text from column 'claim'"),
        ({"text": LONG, "label": SETS}, {"form": "label"}, "several labels at row 1.*one a row"),
    ],
)
def test_what_cannot_be_decided_names_the_flag(load, columns, options, message):
    with pytest.raises(FedloomError, match=message):
        load(pd.DataFrame(columns), **options)


def test_sentences_join_and_the_first_reference_is_taken(load):
    rows = load([{"source": LONG[:2], "scores": [0, 1], "target": SHORT[:2]}, {"source": LONG[2:], "target": []}])
    assert (rows.texts, rows.answers, rows.skipped) == ([" ".join(LONG[:2])], SHORT[:1], {"no target": 1})
    assert "several references in 1 row" in " ".join(rows.notes)


def test_keys_within_objects_are_columns(load):
    content = [{"translation": {"en": a, "de": b}, "meta": {"site": "x"}} for a, b in zip(LONG, SHORT, strict=True)]
    rows = load(content, task="seq2seq", client_column="meta.site")
    assert (rows.texts, rows.answers, rows.clients) == (LONG, SHORT, ["x"] * 4)


def test_a_pair_is_read_for_training_and_for_predicting(load, save):
    content = pd.DataFrame({"premise": LONG, "claim": [*SHORT[:3], ""], "label": CLASSES}).to_csv(index=False)
    rows = load(content, pair="claim")
    assert (rows.texts, rows.pairs, rows.skipped) == (LONG[:3], SHORT[:3], {"no pair": 1})
    assert rows.columns == {"text": ["premise"], "pair": "claim", "label": "label", "target": None}
    corpus = read_texts(save(content), ReadOptions(), prefer=rows.columns)
    assert (corpus.texts, corpus.pairs, corpus.answers) == (LONG, [*SHORT[:3], ""], [None] * 4)


@pytest.mark.parametrize("saved", SAVES)
@pytest.mark.parametrize("written", [list, "|".join, ", ".join, ";".join])
def test_several_labels_as_lists_or_separated(load, saved, written):
    rows = load(saved(pd.DataFrame({"text": LONG, "tags": list(map(written, SETS))})))
    assert (rows.form, rows.answers, rows.skipped) == ("labels", SETS, {})


def test_a_column_or_a_place_for_each_label(load):
    frame = pd.DataFrame({"text": LONG, "bill": [1, 1, 0, 0], "late": [1, 0, 0, 1]})
    with pytest.raises(FedloomError, match="--label bill,late"):
        load(frame)
    rows = load(frame, label="bill,late")
    assert rows.answers == load(frame, prefer=rows.columns).answers == [("bill", "late"), ("bill",), (), ("late",)]
    marks = pd.DataFrame({"text": LONG, "labels": frame[["bill", "late"]].to_numpy().tolist()})
    assert load(marks).answers == [("0", "1"), ("0",), (), ("1",)]


@pytest.mark.parametrize(
    "classes",
    [["Arts, Culture", "Sport", "Food, Drink", "Sport"], ["a|x", "a|y", "b|x", "b|y"], ["1", "1,5", "5", "2,5"]],
)
def test_a_mark_within_a_class_s_name_parts_nothing(load, classes):
    assert load(pd.DataFrame({"text": LONG, "label": classes})).answers == classes


def test_the_separator_of_labels_can_be_given_and_is_remembered(load):
    frame = pd.DataFrame({"text": LONG, "label": ["a b", "a", "b", "a|b"]})
    assert load(frame, label_separator="none").answers == list(frame.label)
    rows = load(frame, label_separator="space")
    assert rows.answers == load(frame, prefer=rows.columns).answers == [("a", "b"), ("a",), ("b",), ("a|b",)]


def test_a_file_of_single_labels_can_be_read_as_several(load):
    assert load(pd.DataFrame({"text": LONG, "label": CLASSES}), form="labels").answers == [(each,) for each in CLASSES]
