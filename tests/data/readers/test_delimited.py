"""A table gives the same rows however it was saved, or a message that names the cause."""

import csv
import io

import pytest

from fedloom.config import ReadOptions
from fedloom.data.load import read_rows
from fedloom.errors import FedloomError

PAIRS = [
    ("The parcel came late, and wet", "bad"),
    ("Schöne Größe; würde ich wieder kaufen", "good"),
    ('He said "never again" and left', "bad"),
    ("I'd buy it twice", "good"),
    ("Two lines\nin one cell", "bad"),
    ("Für den Preis völlig in Ordnung", "good"),
]
PLAIN = "It works well.,good\nIt broke at once.,bad\nWorth the money.,good\nNever again.,bad\n"


def saved(rows=PAIRS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return out.getvalue()


@pytest.fixture
def read(load, save):
    return lambda content, name="rows.csv", **flags: load(save(content, name), **flags)


def pairs(rows):
    return list(zip(rows.texts, rows.answers, strict=True))


WAYS = {
    "plain": saved(),
    **{name: saved().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    **{f"separator {separator!r}": saved(delimiter=separator) for separator in "\t;|"},
    "crlf": saved().replace("\n", "\r\n"),
    "cr": saved().replace("\n", "\r"),
    "doubled line ends": saved(lineterminator="\r\r\n"),
    "no final newline": saved().rstrip(),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "single quotes": saved(quotechar="'", quoting=csv.QUOTE_ALL),
    "backslash escapes": saved(quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"),
    "header case and spaces": saved(header=(" TEXT", "Label ")),
    "unusual header": saved(header=("Äußerung", "Urteil")),
    "no header": saved(header=None),
    "numbered header": saved(header=(0, 1)),
    "pandas index": saved([(at, *pair) for at, pair in enumerate(PAIRS)], ("", "text", "label")),
    "title": "Spring survey\n\n" + saved(),
    "padded title": "Spring survey,\n,\n" + saved(),
    "padded title, unusual header": "Spring survey,\n" + saved(header=("Satz", "Urteil")),
    "title, no header": "Spring survey\n" + saved(header=None),
    "metadata": "Description,Spring survey\nOwner,Ann\n" + saved(),
    "metadata, unusual header": "Description,Spring survey\n\n" + saved(header=("Satz", "Urteil")),
    "empty rows": saved().replace("good\n", "good\n\n,\n   \n"),
    "space after the separator": saved([pair[::-1] for pair in PAIRS], ("label", "text"))
    .replace("bad,", "bad, ")
    .replace("good,", "good, "),
    "sep line": "sep=;\n" + saved(delimiter=";"),
    "trailing separators": saved(lineterminator=",,\n"),
    "trailing separator under the header only": "text,label\n" + saved(header=None, lineterminator=",\n"),
    "trailing separator in the header only": saved(header=("text", "label", "")),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_table_saved_another_way_gives_the_same_rows(read, way):
    rows = read(WAYS[way])
    assert pairs(rows) == PAIRS
    assert rows.skipped == {}


def test_the_dialect_and_the_notes_are_reported(read):
    rows = read(("Spring survey\n\n" + saved(delimiter=";")).encode("cp1252"), name="spring.txt")
    assert rows.reading == {"format": "csv", "encoding": "cp1252", "separator": ";", "quote": '"', "header_row": 3}
    assert (rows.name, rows.text_columns, rows.label_column) == ("spring", ["text"], "label")
    assert "--encoding" in rows.notes[0]
    assert "Skipped 1 line above the table, starting with 'Spring survey'" in rows.notes[1]


def test_an_ordinary_file_needs_no_note(read):
    rows = read("text,label\n" + PLAIN)
    assert (rows.notes, rows.reading["encoding"]) == ([], "utf-8")


@pytest.mark.parametrize(("encoding", "word"), [("mac_roman", "café"), ("cp850", "café"), ("cp1251", "привет")])
def test_one_word_in_a_rare_code_page_is_right_or_noted_and_the_flag_reads_it(read, encoding, word):
    content = f"text,label\n{PLAIN}They wrote {word} on it,good\n".encode(encoding)
    assert any("--encoding" in note for note in read(content).notes)
    assert read(content, encoding=encoding).texts[-1] == f"They wrote {word} on it"


def test_an_accent_at_the_end_of_a_long_file_decides_its_encoding(read):
    assert read("text,label\n" + PLAIN * 4000 + "A café,good\n").texts[-1] == "A café"


def test_words_such_as_na_and_null_stay_text(read):
    texts = ["NA", "null", "None", "nan", "007", "1.0", "#1 choice", "C:\\new"]
    assert read(saved([(text, "good") for text in texts])).texts == texts


def test_a_field_of_three_megabytes(read):
    text = "word, word\n" * 300_000 + "end"
    assert read(saved([*PAIRS, (text, "bad")])).texts[-1] == text


@pytest.mark.parametrize(("row", "fields"), [("One, too many,good", "3 fields"), ("One too few", "1 field")])
@pytest.mark.parametrize("separator", [None, ","])
def test_an_uneven_row_is_named(read, row, fields, separator):
    with pytest.raises(FedloomError, match=rf"Line 6 of .*rows.csv.* has {fields} where the header has 2"):
        read(f"text,label\n{PLAIN}{row}\n{PLAIN}", separator=separator)


@pytest.mark.parametrize(("separator", "quote"), [("\t", '"'), ("\t", "'"), (",", '"'), (",", "'")])
def test_stray_quotes_never_merge_rows(read, separator, quote):
    texts = [f"{quote}Opens here", "In between", f"Closes here{quote}", "One more", "And another"]
    content = "text,label\n" + "".join(f"{text},{'ab'[at % 2]}\n" for at, text in enumerate(texts))
    content = content.replace(",", separator)
    with pytest.raises(FedloomError, match=r"line 2 .* joins 3 lines .*--quote none"):
        read(content)
    assert read(content, quote="none").texts == texts


def test_a_quoted_cell_may_have_a_comma_on_each_line(read):
    assert read(saved([*PAIRS, ("Hello, Bob\nthanks", "good")])).texts[-1] == "Hello, Bob\nthanks"


def test_a_tsv_with_one_comma_in_every_row(read):
    content = "Late, and wet\tbad\nCheap, and sturdy\tgood\nSlow, and loud\tbad\n"
    with pytest.raises(FedloomError, match="--separator tab"):
        read(content)
    assert read(content, separator="tab").answers == ["bad", "good", "bad"]


def test_text_that_spills_past_the_header_is_rejoined(read):
    rows = read("v1,v2,,\n" + "ham,See you soon,,\nspam,Win a prize now,,\n" * 5 + "spam,Call now, or later, today\n")
    assert rows.texts[-1] == "Call now, or later, today"
    assert any("line 12" in note for note in rows.notes)


def test_a_row_whose_columns_shifted_is_counted(read):
    rows = read("text,label,\n" + PLAIN.replace("\n", ",\n") * 2 + "Late, and wet,bad\nFine,good,a remark\n")
    assert rows.skipped == {"shifted columns": 1}
    assert pairs(rows)[-1] == ("Fine", "good")


def test_a_label_that_recurs_shows_that_the_first_row_is_data(read):
    rows = read("great,question\nawful,comment\nfine,question\npoor,comment\n", text=1)
    assert (rows.texts[0], rows.reading["header_row"], rows.label_column) == ("great", 0, "2")


def test_a_header_may_share_a_word_with_the_labels(read):
    assert read("text,spam\nWin a prize,spam\nSee you soon,ham\nCall us now,spam\n").label_column == "spam"


@pytest.mark.parametrize("header", ["text,label\n", "Satz,Urteil\n"])
def test_the_headers_of_joined_files_are_counted(read, header):
    rows = read(("\ufeff" + header + PLAIN * 2) * 2)
    assert (len(rows.texts), rows.skipped) == (16, {"repeated header": 1})


def test_a_total_row_is_counted(read):
    assert read("It works.,1\nIt broke.,0\nWorth it.,1\nNever again.,0\nTotal,2\n").skipped == {"total row": 1}


@pytest.mark.parametrize("label", ["NaN", "n/a", "#REF!"])
def test_a_first_row_with_a_placeholder_for_a_label_is_not_the_header(read, label):
    assert read(f"The first one.,{label}\n" + "It works.,1\nIt broke.,0\n" * 3).texts[0] == "The first one."


@pytest.mark.parametrize(
    "content",
    [
        "What did the customer say to us?,How did we judge it?\n" + PLAIN * 10,
        "The parcel came late and wet.,about 1\n" + "It works.,1\nIt broke.,0\n" * 3,
        "Great phone,good\nIt broke at once.,bad\nNever again.,bad\n",
        "Owner,Ann\nSatz,Urteil\n" + PLAIN * 3,
    ],
)
def test_a_first_row_that_could_be_either_asks_for_the_flag(read, content):
    with pytest.raises(FedloomError, match=r"Cannot tell whether line 1 .*--header-row 1.*--header-row 0"):
        read(content)
    assert len(read(content, header_row=0).texts) == len(read(content, header_row=1).texts) + 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"encoding": "klingon"}, "--encoding 'klingon' is not"),
        ({"encoding": "hex"}, "--encoding 'hex' is not"),
        ({"encoding": "ascii"}, r"Line 3 of .* is not valid ascii.*--encoding"),
        ({"separator": "::"}, "--separator cannot be '::'"),
        ({"separator": ""}, "--separator cannot be ''"),
        ({"separator": "|"}, "--separator '|' leaves .* with one column"),
        ({"quote": "quotes"}, "--quote cannot be 'quotes'"),
        ({"quote": ",", "separator": ","}, "--quote cannot be ','"),
        ({"quote": ","}, "--quote"),
        ({"header_row": 99}, "--header-row is 99, but no row"),
        ({"header_row": 7}, "--header-row is 7, but no row"),
    ],
)
def test_a_bad_flag_is_named(read, flags, message):
    with pytest.raises(FedloomError, match=message):
        read(saved(), **flags)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n,,\r\n", "is empty"),
        (b"text,label\n", "a header and no rows"),
        (b"PK\x03\x04\x14\x00", "Excel workbook"),
        (b"\x1f\x8b\x08\x00", "compressed"),
        (b"PAR1\x15\x04", "Parquet"),
        (bytes(range(256)) * 4, "not a text file"),
        (b"%PDF-1.7\n", "a PDF document"),
        (b"7z\xbc\xaf\x27\x1c\x00\x04", "an archive.*Unpack it"),
        ("<?xml version='1.0'?>\n<rows/>\n", "XML"),
        ("```csv\ntext,label\nFine,good\n```\n", "Markdown"),
        ("| text | label |\n|---|---|\n| Fine | good |\n", "Markdown"),
        ('// export\n{"text": "a", "label": "b"}\n{"text": "c", "label": "d"}\n', "first line that is not JSON"),
    ],
)
def test_what_is_not_a_table_is_refused(read, content, message):
    with pytest.raises(FedloomError, match=rf"rows\.csv .*{message}"):
        read(content)


@pytest.mark.parametrize("name", ["BMI", "MZ twin", "ID3", "OTTO", "PAR1"])
def test_a_table_may_start_with_the_signature_of_a_binary_format(read, name):
    rows = read(saved([(7, *pair) for pair in PAIRS], (name, "text", "label")))
    assert pairs(rows) == PAIRS


def test_a_wrong_encoding_that_raises_no_error_is_named(read):
    with pytest.raises(FedloomError, match=r"not text in utf-8.*--encoding utf-16"):
        read(PLAIN.encode("utf-16-le"), encoding="utf-8")


def test_a_path_is_not_a_glob(read):
    read("text,label\nAnother file,x\n", name="a1.csv")
    assert pairs(read(saved(), name="a[1].csv")) == PAIRS


def test_a_path_that_is_no_file(read, tmp_path):
    read(saved())
    with pytest.raises(FedloomError, match=r"There is no file .*row\.csv\. Did you mean .*rows\.csv"):
        read_rows(tmp_path / "row.csv", ReadOptions())
    with pytest.raises(FedloomError, match="There is no file"):
        read_rows(tmp_path / "*.csv", ReadOptions())
    with pytest.raises(FedloomError, match="is a folder of files that each hold many rows"):
        read_rows(tmp_path, ReadOptions())


def test_a_row_with_no_text_is_not_the_header_that_pandas_writes(read):
    rows = read(",0\nIt works.,1\nIt broke.,0\nWorth it.,1\n")
    assert (rows.reading["header_row"], rows.skipped) == (0, {"no text": 1})


@pytest.mark.parametrize(("above", "end"), [("sep=,\n", ""), ("# Exported today\n" * 4, ""), ("", ","), ("", ";")])
def test_one_column_is_read_under_a_preamble_and_beside_an_empty_one(load, above, end):
    texts = [f"This is sentence {number} of the file." for number in range(12)]
    assert load(above + "".join(f"{line}{end}\n" for line in ["text", *texts])).texts == texts


def test_a_table_of_many_chunks_keeps_its_cells_and_its_line_numbers(load):
    table = "text,label\n" + "".join(f'"line {number}\nand the next",{"ab"[number % 2]}\n' for number in range(9000))
    assert load(table).texts == [f"line {number}\nand the next" for number in range(9000)]
    assert "(line 18002 first)" in load(table + ",a\n").notes[-1]
