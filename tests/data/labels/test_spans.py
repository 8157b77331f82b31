"""Tagged text gives the same words and tags in every format."""

import csv
import io
import json

import datasets
import pandas as pd
import pytest

from fedloom.errors import FedloomError

SENTENCES = [
    [("Ann", "B-PER"), ("Lee", "I-PER"), ("saw", "O"), ("Köln", "B-LOC"), ("Bonn", "B-LOC"), (".", "O")],
    [("#", "O"), ('"', "O"), ("It", "O"), ("rains", "O"), (",", "O"), ("sadly", "O")],
    [("Bob", "B-PER")],
    [("We", "O"), ("like", "O"), ("New", "B-LOC"), ("York", "I-LOC"), ("City", "I-LOC"), ("now", "O")],
]
WORDS = [[word for word, _ in sentence] for sentence in SENTENCES]
TAGS = [[tag for _, tag in sentence] for sentence in SENTENCES]
FRAME = pd.DataFrame({"id": range(4), "tokens": WORDS, "ner_tags": TAGS})
NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
TEXT = " Ann Lee's\r\nin Köln."
TAGGED_TEXT = [("Ann", "B-PER"), ("Lee", "I-PER"), ("'", "O"), ("s", "O"), ("in", "O"), ("Köln", "B-LOC"), (".", "O")]
SPANS = [[0, 8, "PER"], [15, 19, "LOC"]]


def tagged(rows):
    return [
        [(text[start:end], tag) for start, end, tag in zip(answer.starts, answer.ends, answer.tags, strict=True)]
        for text, answer in zip(rows.texts, rows.answers, strict=True)
    ]


def conll(line="{word}\t{tag}", gap="", top=""):
    blocks = [[line.format(n=n, word=word, tag=tag) for n, (word, tag) in enumerate(each, 1)] for each in SENTENCES]
    return top + "".join("\n".join([*block, gap]) + "\n" for block in blocks)


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def dataset():
    features = datasets.Features(tokens=[datasets.Value("string")], ner_tags=[datasets.ClassLabel(names=NAMES)])
    return datasets.Dataset.from_dict(
        {"tokens": WORDS, "ner_tags": [list(map(NAMES.index, t)) for t in TAGS]}, features
    )


WAYS = {
    "tabs": conll(),
    "spaces": conll("{word} {tag}"),
    "aligned": conll("{word:12}{tag}"),
    "tag first": conll("{tag}\t{word}"),
    "numbered, tag in the middle": conll("{n}\t{word}\t{tag}\t-\t-", "\n# text = a\tb"),
    "conll-2003": conll("{word} NN B-NP {tag}", top="-DOCSTART- -X- -X- O\n\n"),
    "nested entities last": conll("{n}\t{word}\t{tag}\tO"),
    "comments": conll("{word} {tag}", "\n# id = 4\n# note"),
    "header": conll(top="Token\tTag\n"),
    "a tab between sentences": conll(gap="\t"),
    "trailing tabs": conll("{word}\t{tag}\t\t", "\t\t\t"),
    "one line with spaces": conll().replace("Lee\t", "Lee  "),
    "no last line end": conll().rstrip(),
    "windows": conll().replace("\n", "\r\n").encode("utf-16"),
    "lower case": conll().replace("B-", "b-").replace("I-", "i-"),
    "spreadsheet tabs": table([row for each in SENTENCES for row in [*each, ("", "")]], delimiter="\t"),
    "all quoted": table([row for each in SENTENCES for row in [*each, ()]], delimiter="\t", quoting=csv.QUOTE_ALL),
    "a token of white space": conll().replace("saw\t", " \tO\nsaw\t"),
    "spreadsheet": table([row for each in SENTENCES for row in [*each, ("", "")]], delimiter=";"),
    "spreadsheet, header": table([("word", "tag"), *(row for each in SENTENCES for row in [*each, ("", "")])]),
    "numbered sentences": table(
        [("Sentence #", "Word", "POS", "Tag")]
        + [("" if at else f"Sentence: {n}", w, "NN", t) for n, s in enumerate(SENTENCES) for at, (w, t) in enumerate(s)]
    ),
    "sentence ids": table(
        [("sentence_id", "words", "labels"), *((n, *pair) for n, each in enumerate(SENTENCES) for pair in each)],
        delimiter="\t",
    ),
    "jsonl": FRAME.to_json(orient="records", lines=True),
    "json by column": FRAME.to_json(),
    "lists in csv": FRAME.to_csv(),
    "lists as numpy prints them": FRAME.to_csv().replace("', '", "' '"),
    "spaced strings": table([("sentence", "labels"), *zip(map(" ".join, WORDS), map(" ".join, TAGS), strict=True)]),
    "other names": FRAME.rename(columns={"tokens": "wörter", "ner_tags": "marken"}),
    "frame": FRAME,
    "parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("way", WAYS)
def test_tokens_and_tags_in_any_layout(load, way):
    rows = load(WAYS[way])
    assert (rows.form, tagged(rows), rows.skipped) == ("spans", SENTENCES, {})
    assert rows.texts[0] == "Ann Lee saw Köln Bonn ."
    assert tagged(load(WAYS[way], form="spans", prefer=rows.columns)) == SENTENCES


def test_numbered_classes_go_by_name_in_a_dataset_and_its_parquet_file(load, tmp_path):
    dataset().to_parquet(tmp_path / "train.parquet")
    assert tagged(load(dataset())) == tagged(load(tmp_path / "train.parquet")) == SENTENCES


def test_numbers_with_no_names_are_plain_tags_and_a_note_says_so(load):
    rows = load([{"tokens": ["Ann", "sings"], "ner_tags": [1, 0]}])
    assert (rows.form, rows.answers[0].tags) == ("words", ("1", "0"))
    assert "The tags are numbers" in " ".join(rows.notes)


@pytest.mark.parametrize(
    ("given", "tags"),
    [
        ("I-A I-A B-A O I-B I-A", "B-A I-A B-A O B-B B-A"),
        ("B-A E-A S-A O B-B I-B E-B", "B-A I-A B-A O B-B I-B I-B"),
        ("B-A L-A U-A O", "B-A I-A B-A O"),
        ("O O PER PER O LOC", "O O B-PER I-PER O B-LOC"),
        ("O O B I O B", "O O B-ENTITY I-ENTITY O B-ENTITY"),
        ("O O PER-B PER-I O", "O O B-PER I-PER O"),
        ("B-PER I-Per 0 B-PER", "B-PER I-PER O B-PER"),
        ("O O", "O O"),
    ],
)
def test_schemes_become_iob2(load, given, tags):
    rows = load([{"tokens": ["w"] * len(given.split()), "tags": given.split()}])
    assert (rows.form, " ".join(rows.answers[0].tags)) == ("spans", tags)


def test_parts_of_speech(load):
    rows = load("I\tO\nsaw\tV\nrain\tN\n\nDogs\tN\nlike\tV\nbones\tN\n")
    assert (rows.form, [answer.tags for answer in rows.answers]) == ("words", [("O", "V", "N"), ("N", "V", "N")])


def test_conllu(load):
    lines = [
        "# text = del mar",
        "1-2 del _ _ _",
        "1 de de ADP IN",
        "2 el el DET DT",
        "2.1 x x X X",
        "3 10~000 n NUM CD",
    ]
    content = "".join((line if line[0] == "#" else "\t".join(line.split()) + "\t_" * 5) + "\n" for line in lines)
    content = content.replace("~", " ")
    assert tagged(load(content)) == [[("de", "ADP"), ("el", "DET"), ("10 000", "NUM")]]
    assert load(content, label="XPOS").answers == load(content, label=5).answers != load(content).answers
    with pytest.raises(FedloomError, match=r"--label is 'ner'.*from 1 to 10, or one of id, form"):
        load(content, label="ner")


def test_a_sentence_with_a_missing_tag_is_counted(load):
    rows = load(conll().replace("rains\tO", "rains"))
    assert (len(rows.texts), rows.skipped) == (3, {"a token with no tag": 1})
    assert "line 11 first" in rows.notes[-1]
    lists = [{"tokens": words, "tags": tags} for words, tags in zip(WORDS, [*TAGS[:3], ["O"]], strict=True)]
    assert load(lists).skipped == {"tokens and tags that differ in number": 1}


def test_a_title_does_not_become_an_entity(load):
    rows = load(conll(top="Spring survey\n\n"))
    assert (tagged(rows), rows.skipped) == (SENTENCES, {"a tag outside the scheme": 1})


def test_words_with_a_class_each_are_not_sentences(load):
    assert load("word,label\nAnn,f\nBob,m\n,\nEve,f\nTom,m\n").form == "label"


def test_offsets_that_count_something_else_are_noticed(load):
    assert "1 of 1 span start or end within a word" in load([{"text": "Ann sings", "label": [[0, 2, "PER"]]}]).notes[-1]
    with pytest.raises(FedloomError, match="may count tokens or characters"):
        load([{"tokens": ["Ann", "sings"], "entities": [{"start": 0, "end": 1, "type": "PER"}]}])


def test_a_blank_token_hands_its_beginning_on(load):
    rows = load([{"tokens": ["Bob", " ", "Ann", ""], "tags": ["B-PER", "B-PER", "I-PER", "O"]}])
    assert tagged(rows) == [[("Bob", "B-PER"), ("Ann", "B-PER")]]


def test_one_token_a_row_with_no_sentences_is_refused(load):
    with pytest.raises(FedloomError, match=r"nothing says where its sentences end.*--task classify"):
        load("Ann\tB-PER\nsings\tO\nwell\tO\n" * 100)


@pytest.mark.parametrize(
    "content",
    [
        [{"id": 1, "text": TEXT, "label": SPANS, "Comments": []}],
        [{"text": TEXT, "entities": [{"id": 1, "label": t, "start_offset": s, "end_offset": e} for s, e, t in SPANS]}],
        [{"text": TEXT, "tokens": [{"text": "x"}], "spans": [{"start": s, "end": e, "label": t} for s, e, t in SPANS]}],
        [{"text": TEXT, "label": [{"start": s, "end": e, "labels": [t]} for s, e, t in SPANS]}],
        json.dumps([[TEXT, {"entities": SPANS}]], indent=1),
        pd.DataFrame({"text": [TEXT.replace("\r", " ")] * 2, "spans": [list(map(tuple, SPANS))] * 2}).to_csv(),
    ],
)
def test_spans_count_the_characters_of_the_untrimmed_text(load, content):
    assert tagged(load(content))[0] == TAGGED_TEXT


def test_spans_cut_words_and_those_that_cannot_be_kept_are_counted(load):
    spans = [[2, 5, "B"], [0, 3, "A"], [0, 3, "A"], [0, 1, "C"], [7, 8, "D"]]
    rows = load([{"text": "abcdefg h", "label": spans}, {"text": "abc", "label": [[1, 9, "A"]]}, {"text": "none"}])
    assert tagged(rows) == [[("abc", "B-A"), ("defg", "O"), ("h", "O")], [("none", "O")]]
    assert rows.skipped == {"a span outside the text": 1}
    assert "2 overlapping spans (line 1 first)" in rows.notes[1]
    assert "1 empty span" in rows.notes[2]


def test_rows_that_prodigy_s_user_did_not_accept_are_counted(load):
    row = {"text": "Ann", "spans": [{"start": 0, "end": 3, "label": "PER"}]}
    assert load([row | {"answer": verdict} for verdict in ("accept", "reject", "ignore")]).skipped == {
        "not accepted": 2
    }


def test_a_test_file_need_have_no_entity(load):
    assert tagged(load([{"text": "Rain", "label": []}], form="spans")) == [[("Rain", "O")]]
    assert tagged(load("It\tO\nrains\tO\n", form="spans")) == [[("It", "O"), ("rains", "O")]]


@pytest.mark.parametrize("counts_returns", [True, False])
def test_brat(load, save, counts_returns):
    start = 15 if counts_returns else 14
    save(TEXT, "notes/a.txt")
    save(
        f"T1\tPER 1 8\tAnn Lee\nR1\tIn Arg1:T1\nT2\tLOC {start} {start + 4}\tKöln\nT3\tX 1 2;9 10\tA s\n", "notes/a.ann"
    )
    save("Not annotated", "notes/b.txt")
    save("Changed since", "notes/c.txt")
    save("[entities]", "notes/annotation.conf")
    rows = load(save("T1\tPER 0 3\tAnn\n", "notes/c.ann").parent)
    assert tagged(rows) == [TAGGED_TEXT]
    assert rows.skipped == {"no .ann file": 1, "spans that do not match the text": 1}
    assert "1 discontinuous span" in rows.notes[0]


def test_a_file_with_no_tags_is_refused_for_tagging(load):
    with pytest.raises(FedloomError, match=r"holds tags or spans.*--label"):
        load("text,label\nIt works well,good\nIt broke at once,bad\n", task="tag")


@pytest.mark.parametrize("line", ["{word}\tB-NP\t{tag}", "{word};B-NP;{tag}"])
def test_a_chosen_column_of_tags_is_kept_for_resuming_and_evaluating(load, line):
    content = conll(line, gap=";;" * (";" in line)).replace('"', "'")
    trained = load(content, label="2")
    assert trained.answers != load(content).answers
    assert load(content, **trained.columns).answers == trained.answers
    assert load(content, form="spans", prefer=trained.columns | trained.reading).answers == trained.answers
