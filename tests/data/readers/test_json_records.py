"""JSON, frames and datasets."""

import json

import datasets
import pandas as pd
import pytest

from fedloom.config import ReadOptions
from fedloom.data.load import read_rows
from fedloom.errors import FedloomError

RECORDS = [
    {"text": "Late,\nand wet\u2028", "label": 0},
    {"text": "null", "label": 1.0},
    {"text": "Schön", "label": "1"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def read(load, save):
    return lambda content, encoding="utf-8", **flags: load(save(content.encode(encoding), "rows.csv"), **flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\r\n\r\n".join(LINES) + "\r\n",
        "\n".join([LINES[0], LINES[1].replace('"text"', '"Text"'), "{}", LINES[2]]),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
def test_json_in_any_layout(read, content, encoding):
    rows = read(content, encoding)
    assert (rows.texts, rows.answers, rows.skipped) == (["Late,\nand wet", "null", "Schön"], ["0", "1", "1"], {})


def test_flags_for_a_table_leave_json_alone(read):
    assert read("\n".join(LINES), separator=";", header_row=0).reading["format"] == "jsonl"


def test_missing_values_and_lists_of_one(read):
    labels = ['["a"]', "[]", "null", "NaN", '"b"']
    rows = read('{"label": "a"}\n' + "".join(f'{{"text": "t", "label": {label}}}\n' for label in labels))
    assert (rows.answers, rows.skipped) == (["a", "b"], {"no text": 1, "no label": 3})


def test_half_a_surrogate_pair_is_replaced(read):
    rows = read(r'{"text": "cut \ud83d, whole \ud83d\ude00", "label": "\udc00"}')
    assert (rows.texts, rows.answers) == (["cut \ufffd, whole 😀"], ["\ufffd"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'{LINES[0]}\n\n{{"text": "cut', "line 3 of .*rows.csv is not valid JSON"),
        ("{'text': 'a', 'label': 'b'}", "line 1 .* not valid JSON"),
        (f"{LINES[0]}\n[1, 2]", "Line 2 .* is not a JSON object"),
        (f"[{LINES[0]},", "never closed"),
        ("[]", "no rows"),
        (json.dumps({"train": RECORDS, "test": RECORDS}), "several lists of rows: 'train', 'test'"),
        ('{"text": "a", "label": {"b": "c"}}', "'label' .* holds objects"),
    ],
)
def test_faulty_json_is_named(read, content, message):
    with pytest.raises(FedloomError, match=message):
        read(content)


def test_an_object_is_not_text(read):
    with pytest.raises(FedloomError, match="cannot be the text"):
        read('{"meta": {"a": "b"}, "label": "c"}', text="meta")


def test_a_frame():
    texts = pd.array(["NA", None, "c", "d"], dtype="string")
    frame = pd.DataFrame({"text": texts, "label": [1.0, 0.0, float("nan"), 0.0], "site": [7, 7, 8, 8]}, [9, 9, 3, 1])
    rows = read_rows(frame, ReadOptions(), client_column="site")
    assert (rows.texts, rows.answers, rows.clients) == (["NA", "d"], ["1", "0"], ["7", "8"])
    assert (rows.source, rows.name, rows.skipped) == ("the data frame", "data", {"no text": 1, "no label": 1})


def test_a_frame_with_no_names_and_a_categorical_label():
    frame = pd.DataFrame([("It works well", "good"), ("It broke at once", None), ("Worth the money", "good")])
    rows = read_rows(frame.astype({1: "category"}), ReadOptions())
    again = read_rows(frame, ReadOptions(text=rows.text_columns, label=rows.label_column))
    assert rows.texts == again.texts == ["It works well", "Worth the money"]


def test_a_dataset_s_classes_go_by_name():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    data = datasets.Dataset.from_dict({"text": ["a", "b", "c", "d"], "label": [1, -1, 0, 0]}, features)
    rows = read_rows(data.select([2, 1, 0]).with_format("numpy"), ReadOptions())
    assert (rows.texts, rows.answers, rows.skipped) == (["c", "a"], ["bad", "good"], {"no label": 1})
    with pytest.raises(FedloomError, match=r"splits 'train', 'test'.*dataset\['train'\]"):
        read_rows(datasets.DatasetDict(train=data, test=data), ReadOptions())


def test_other_objects_are_refused():
    with pytest.raises(FedloomError, match=r"type list\. Give a path"):
        read_rows(RECORDS, ReadOptions())
    with pytest.raises(FedloomError, match="no rows"):
        read_rows(pd.DataFrame(), ReadOptions())
