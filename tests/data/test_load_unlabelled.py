"""Input to predict on."""

import pytest

from fedloom.config import ReadOptions
from fedloom.data.load_unlabelled import read_texts
from fedloom.errors import FedloomError

TEXTS = ["The parcel came late", "It works as described", "It broke within a day", "I would buy it again"]
LABELLED = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, ["bad", "good"] * 2, strict=True))


def read(content, prefer=(), lines=False, **flags):
    return read_texts(content.encode(), ReadOptions(**flags), prefer={"text": prefer}, lines=lines).texts


@pytest.mark.parametrize(
    "lines",
    [
        [],
        ["One line, and no more"],
        TEXTS,
        ["Late, and wet", "Cheap, and sturdy", "Slow, and loud", "Small, but fine"],
        ["It works", "It broke", "Late, and wet"],
        ['"Opens here', "in between; or not", 'closes here"'],
        ["A fine review, thanks", "Late, and wet"],
        ["[urgent] call me", "{name} was left in"],
    ],
)
@pytest.mark.parametrize("prefer", [(), ["text"], ["1"]])
def test_plain_text_is_one_text_a_line(lines, prefer):
    assert read("\r\n\r\n".join(lines), prefer) == lines


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('id,Text\n1,"Late, and wet"\n2,\n\n3,NA\n', ["Late, and wet", "", "NA"]),
        ("Spring survey\nid;text\n1;Late\n2;Fine\n", ["Late", "Fine"]),
        ("id,tweet_text\n1,Late\n2,Fine\n", ["Late", "Fine"]),
        ('text\n"Late, and wet"\n""\n"Two\nlines"\n', ["Late, and wet", "", "Two\nlines"]),
        ("text\nLate, and wet\nCheap, and sturdy\n", ["Late, and wet", "Cheap, and sturdy"]),
        ("text\nIt works\nLate, and wet\n", ["It works", "Late, and wet"]),
        ('text\n"Never" again\nIt works\n', ['"Never" again', "It works"]),
        ("text,label\n", []),
        ("text,label\nIt works\nIt broke\nWorth it\n", ["It works", "It broke", "Worth it"]),
        ("text;\nIt works;\nIt broke;\n", ["It works", "It broke"]),
        ("text,label\nIt works,good,\nIt broke,bad\nWorth it,good,\n", ["It works", "It broke", "Worth it"]),
        ('{"text": "a"}\n{"text": null}\n{"id": 3}\n', ["a", "", ""]),
    ],
)
def test_a_table_gives_one_text_a_row(content, texts):
    assert read(content) == texts


def test_the_training_columns_are_preferred():
    assert read("Satz,Titel,text\na,b,c\n", ["titel", "satz"]) == ["b\na"]
    assert read("Satz\nLate, and wet\n", ["Satz"]) == ["Late, and wet"]
    assert read(LABELLED, ["1"]) == TEXTS


@pytest.mark.parametrize(
    "content",
    [LABELLED, LABELLED.replace(",", "\t"), LABELLED.replace(",", ", "), LABELLED + "Late, and wet,bad\n" + LABELLED],
)
def test_labels_are_never_read_as_part_of_the_text(content):
    with pytest.raises(FedloomError, match=r"standard input looks like a table.*--text 1.*--lines"):
        read(content, ["text"])
    assert read(content, lines=True) == content.splitlines()


@pytest.mark.parametrize("row", ["One, too many,good", "One too few"])
def test_an_uneven_row_is_named_as_in_training(row):
    with pytest.raises(FedloomError, match=r"Line 6 of standard input.*where the header has 2.*--lines"):
        read(f"text,label\n{LABELLED}{row}\n{LABELLED}")


def test_a_training_column_s_number_is_not_trusted_where_it_holds_no_text():
    with pytest.raises(FedloomError, match="--text"):
        read("".join(f"{at}\t{text}\n" for at, text in enumerate(TEXTS)), ["1"])


def test_a_flag_makes_it_a_table(tmp_path):
    (tmp_path / "new.txt").write_text(LABELLED)
    assert read_texts(tmp_path / "new.txt", ReadOptions(text=1)).texts == read(LABELLED, header_row=0) == TEXTS
