"""Choosing columns, cleaning labels and counting what is dropped."""

import pytest

from fedloom.config import ReadOptions
from fedloom.data.labels.normalize import label_key
from fedloom.data.load import read_rows
from fedloom.errors import FedloomError

TEXTS = ["The parcel came late", "It works as described", "It broke within a day", "I would buy it again"]
LABELS = ["bad", "good", "bad", "good"]


@pytest.fixture
def read(tmp_path):
    """Read a TSV that is given as its columns."""

    def read(columns, flags=None, header=True, **options):
        rows = [*([columns] if header else []), *zip(*columns.values(), strict=True)]
        path = tmp_path / "rows.tsv"
        path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
        return read_rows(path, ReadOptions(**(flags or {})), **options)

    return read


def labelled(labels):
    return {"text": [f"Text number {at}" for at in range(len(labels))], "label": labels}


@pytest.mark.parametrize(
    ("columns", "text", "label"),
    [
        ({"id": [1, 2, 3, 4], "Review": TEXTS, "Sentiment": LABELS, "shop": "aabb"}, "Review", "Sentiment"),
        ({"tweetText": TEXTS, "airline": "aabb", "airline_sentiment": LABELS}, "tweetText", "airline_sentiment"),
        ({"text": TEXTS, "label_text": LABELS, "label": "0101"}, "text", "label"),
        ({"a": ["u1", "u2", "u3", "u4"], "b": LABELS, "c": TEXTS}, "c", "b"),
        ({"a": TEXTS, "b": LABELS, "day": ["2024-01-02"] * 2 + ["2024-01-03"] * 2}, "a", "b"),
        ({"a": TEXTS, "b": LABELS, "part": ["train", "train", "test", "test"]}, "a", "b"),
        ({"a": [f"https://example.org/reviews/spring/page/{n}" for n in "abcd"], "b": TEXTS, "c": LABELS}, "b", "c"),
        ({"a": ["包裹来得太晚了", "和描述的一样好", "一天之内就坏了", "我还会再买一个"], "b": "差好差好"}, "a", "b"),
        ({"id": [1, 2, 3, 4], "a": TEXTS, "b": ["one class"] * 4}, "a", "b"),
    ],
)
def test_columns_are_inferred(read, columns, text, label):
    rows = read(columns)
    assert (rows.text_columns, rows.label_column) == ([text], label)
    assert (rows.texts, rows.answers) == (list(columns[text]), list(columns[label]))


def test_one_class_with_no_header(read):
    rows = read({1: ["good"] * 4, 2: TEXTS}, header=False)
    assert (rows.texts, rows.text_columns, rows.label_column) == (TEXTS, ["2"], "1")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": TEXTS, "age": "aabb", "kind": LABELS}, "is the label: 'age', 'kind' could each be.*--label"),
        ({"text": TEXTS, "topic": "aabb", "sentiment": LABELS}, "is the label: 'topic', 'sentiment'"),
        ({"premise": TEXTS, "claim": TEXTS[::-1], "label": LABELS}, "is the text: 'premise', 'claim'.*--text"),
        ({"size": [1, 2, 3, 4], "label": LABELS}, "No column .* looks like text.*--text"),
        (labelled([f"name {at}" for at in range(40)]), "40 of its 40 values are distinct.*--label"),
        (labelled([at % 41 + 0.25 for at in range(200)]), "measurements"),
        (labelled(["", ""]), "No row .* 2 for no label"),
    ],
)
def test_what_cannot_be_decided_is_said(read, columns, message):
    with pytest.raises(FedloomError, match=message):
        read(columns)


def test_columns_by_name_or_number_and_several_texts(read):
    rows = read({"Title": ["Late", "", "Broke", "Again"], "Body": TEXTS, "Kind": LABELS}, {"text": [" title ", 2]})
    assert rows.texts[:2] == ["Late\nThe parcel came late", "It works as described"]
    assert (rows.text_columns, rows.label_column) == (["Title", "Body"], "Kind")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"label": "lable"}, "--label is 'lable', but the columns of .* are 'text', 'label'. Did you mean 'label'"),
        ({"text": 3}, "--text is '3'.*a number from 1 to 2"),
        ({"text": 0}, "--text is '0'"),
        ({"text": 1, "label": "TEXT"}, "--text and --label both name column 'text'"),
    ],
)
def test_an_unknown_column(read, flags, message):
    with pytest.raises(FedloomError, match=message):
        read(labelled(LABELS), flags)


def test_two_columns_of_one_name_go_by_number(read):
    columns = {"text": TEXTS, "text ": TEXTS[::-1], "label": LABELS}
    with pytest.raises(FedloomError, match="matches columns 1, 2"):
        read(columns, {"text": "text"})
    assert read(columns, {"text": 2}).text_columns == ["2"]


def test_the_training_file_s_columns_are_preferred(read):
    columns = {"text": TEXTS, "Body": TEXTS[::-1], "label": LABELS, "kind": "aabb"}
    rows = read(columns, prefer={"text": ["body"], "label": "kind"})
    assert (rows.text_columns, rows.label_column) == (["Body"], "kind")
    assert read(columns, {"label": "label"}, prefer={"text": ["body"], "label": "kind"}).label_column == "label"
    for absent in {"text": ["review"], "label": "stars"}, {"text": ["2"], "label": "4", "rows": 9}:
        rows = read(columns, prefer=absent)
        assert (rows.text_columns, rows.label_column) == (["text"], "label")
    assert read(columns, header=False, prefer={"text": ["2"], "label": "4"}).answers == list("aabb")


def test_every_dropped_row_is_counted_and_the_limit_counts_kept_rows(read):
    columns = {"text": ["a", "", "c", "", "e", "f", "g"], "label": ["x", "x", "", "", "y", "x", "y"]}
    columns["site"] = ["s", "s", "s", "", "", "s", "s"]
    rows = read(columns, client_column="site")
    assert (rows.texts, rows.skipped) == (["a", "f", "g"], {"no text": 1, "no label": 1, "no client": 1})
    assert "1 for no text (line 3 first)" in rows.notes[0]
    assert read(columns, limit=2).texts == ["a", "e"]


def test_clients_groups_and_splits(read):
    columns = {"a": TEXTS, "b": LABELS, "site": ["Zoë", " Zoe\u0308", "zoë", "1.0"], "who": "ppqq"}
    columns["part"] = ["Train", "dev", "VALIDATION", "test"]
    rows = read(columns, client_column="site", group_column="4", split_column="PART")
    assert (rows.clients, rows.groups) == (["Zoë", "Zoë", "zoë", "1.0"], list("ppqq"))
    assert (rows.splits, rows.answers) == (["train", "val", "val", "test"], LABELS)
    with pytest.raises(FedloomError, match=r"--split-column 'who' has 'p' on line 2"):
        read(columns, {"label": "b"}, split_column="who")


def test_the_label_may_name_the_clients_too(read):
    rows = read({"text": TEXTS, "label": LABELS, "shop": "aabb"}, client_column="label")
    assert rows.clients == rows.answers == LABELS


@pytest.mark.parametrize(
    ("one", "other"),
    [(" Spam ", "spam"), ("ＳＰＡＭ", "spam"), ("STRASSE", "Straße"), ("1.0", "1"), ("-1,0", "-1"), ("1E+00", "1")],
)
def test_spellings_of_one_label(one, other):
    assert label_key(one) == label_key(other)


@pytest.mark.parametrize(("one", "other"), [("1.1", "1.10"), ("10", "1"), ("1,000", "1"), ("a.", "a"), ("e", "é")])
def test_different_labels(one, other):
    assert label_key(one) != label_key(other)


def test_spellings_merge_into_the_commonest(read):
    rows = read(labelled(["spam", "Spam", "Spam", "1.0", "1", "1.0"]))
    assert rows.answers == ["Spam"] * 3 + ["1"] * 3
    assert "'spam' as 'Spam'" in rows.notes[0]


def test_frequent_one_letter_labels_stay_apart(read):
    assert read(labelled("aAaAaA")).answers == list("aAaAaA")
    assert read(labelled("aaaaaA")).answers == list("aaaaaa")


@pytest.mark.parametrize(("odd", "note"), [("good.", "beside 'good'"), ("N/A", "as a class"), ("god", "line 6")])
def test_a_doubtful_label_is_kept_with_a_note(read, odd, note):
    rows = read(labelled([*LABELS, odd]))
    assert rows.answers[-1] == odd
    assert note in " ".join(rows.notes)
