"""Published datasets, read with no flag. The counts are those of their own descriptions."""

import os
from collections import Counter
from pathlib import Path

import pytest

from fedloom.config import ReadOptions
from fedloom.data.labels.vocabulary import count_labels
from fedloom.data.load import read_rows
from fedloom.errors import FedloomError

DATA = Path(os.environ.get("FEDLOOM_TEST_DATA", Path(__file__).resolve().parents[3] / "shared" / "data"))
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="FEDLOOM_TEST_DATA names no folder of the public datasets")

CLASSIFIED = [
    ("sst2/train.tsv", "text", 6920, 2, {}),
    ("sst2/dev.tsv", "text", 872, 2, {}),
    ("sst2/test.tsv", "text", 1821, 2, {}),
    ("ade_v2/ade.csv", "text", 23516, 2, {"related": 6821}),
    ("trial_stop_predicted/stopped_predictions.tsv", "stop_reason", 28833, 17, {"Success": 12}),
    ("banking77/train.csv", "text", 10003, 77, {}),
    ("banking77/test.csv", "text", 3080, 77, {}),
    ("trec6/train.tsv", "text", 5452, 6, {}),
    ("trec6/test.tsv", "text", 500, 6, {}),
    ("ag_news/test.csv", "3", 7600, 4, {"1": 1900}),
    ("ag_news/test_text_label.csv", "text", 7600, 4, {"Sci/Tech": 1900}),
    ("ag_news/train_text_label.csv", "text", 12375, 4, {}),
    ("imdb/train.csv", "text", 4000, 2, {"positive": 2000}),
    ("imdb/test.csv", "text", 2000, 2, {"positive": 1000}),
    ("spamassassin/messages.jsonl", "text", 6046, 2, {"spam": 1896}),
    ("reuters_r8/train.tsv", "text", 5485, 8, {}),
    ("reuters_r8/test.tsv", "text", 2189, 8, {}),
    ("rotten_tomatoes/reviews.csv", "text", 10662, 2, {"negative": 5331}),
    ("airline_tweets/Tweets.csv", "text", 14640, 3, {"neutral": 3099}),
    ("uci_sentences/all.csv", "text", 3000, 2, {"positive": 1500}),
    ("uci_sentences/amazon_cells_labelled.txt", "1", 1000, 2, {"1": 500}),
    ("uci_sentences/imdb_labelled.txt", "1", 1000, 2, {"1": 500}),
    ("uci_sentences/yelp_labelled.txt", "1", 1000, 2, {"1": 500}),
    ("wild/sms_spam_cp1252.csv", "v2", 3241, 2, {"spam": 436}),
    ("wild/german_news_semicolon.csv", "2", 102, 9, {}),
    ("wild/restaurant_reviews.xlsx", "Review", 1000, 2, {"0": 500, "1": 500}),
]
WNUT = "corporation creative-work group location person product"
MOVIE = "Actor Award Character_Name Director Genre Opinion Origin Plot Quote Relationship Soundtrack Year"
UPOS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
TAGGED = [
    ("wnut17/train.conll", 3394, WNUT, {}),
    ("wnut17/dev.conll", 1009, WNUT, {}),
    ("wnut17/test.conll", 1287, WNUT, {}),
    ("bc5cdr/train.conll", 4560, "Chemical Disease", {}),
    ("bc5cdr/dev.conll", 4581, "Chemical Disease", {}),
    ("bc5cdr/test.conll", 4797, "Chemical Disease", {}),
    ("uner_ewt/dev.iob2", 2001, "LOC ORG PER", {}),
    ("uner_ewt/test.iob2", 2077, "LOC ORG PER", {}),
    ("wild/wikigold_iob1_docstart.conll.txt", 1550, "LOC MISC ORG PER", {"words": 36175}),
    ("wild/ncbi_disease_bioes.tsv", 940, "Disease", {"words": 24497}),
    ("wild/mit_movie_tag_first.bio", 1340, MOVIE, {"words": 26660}),
    ("wild/en_pud.conllu", 212, UPOS, {"words": 4503}),
    ("wild/setswana_doccano.jsonl", 454, "DATE LOC MISC MONEY ORG PERSON TIME", {"spans": 444, "plain": 223}),
    ("wild/fashion_prodigy.jsonl", 114, "FASHION_BRAND", {"spans": 55, "plain": 84}),
]
UNLABELLED = [
    ("aeslc/train.jsonl", "target", 14436, ["body"], "subject"),
    ("aeslc/dev.jsonl", "target", 1960, ["body"], "subject"),
    ("aeslc/test.jsonl", "target", 1906, ["body"], "subject"),
    ("scitldr/train.jsonl", "target", 1992, ["source"], "target"),
    ("scitldr/dev.jsonl", "target", 619, ["source"], "target"),
    ("scitldr/test.jsonl", "target", 618, ["source"], "target"),
    ("wild/qna_bom.tsv", "target", 11, ["Question"], "Answer"),
    ("sonnets/sonnets.txt", "text", 154, [], None),
    ("shakespeare_plays/speeches.jsonl", "text", 7097, ["text"], None),
    ("shakespeare_plays/tinyshakespeare.txt", "text", 7222, [], None),  # 125 speakers' names have no speech
    ("haiku/haiku.csv", "text", 8242, ["1"], None),
    ("jokes/clean_jokes.csv", "text", 1622, ["Joke"], None),
    ("ag_news/classes.txt", "text", 4, [], None),
    ("banking77/categories.json", "text", 77, ["text"], None),
    ("wild/stock_chat.jsonl", "chat", 100, ["messages"], None),
]


def test_every_file_has_a_test():
    tested = {name for name, *_ in CLASSIFIED + TAGGED + UNLABELLED}
    found = {path.relative_to(DATA).as_posix() for path in DATA.glob("*/*")}
    assert found - tested == {"poetry/poems.csv", "wild/cooking_fasttext.txt"}


@pytest.mark.parametrize(("name", "text", "rows", "classes", "some"), CLASSIFIED)
def test_rows_and_labels(name, text, rows, classes, some):
    read = read_rows(DATA / name, ReadOptions())
    counts = Counter(read.answers)
    assert (read.form, read.text_columns, len(read.texts), len(counts)) == ("label", [text], rows, classes)
    assert some.items() <= counts.items()
    assert read.skipped == ({"no label": 39, "shifted columns": 1} if name.startswith("trial") else {})


@pytest.mark.parametrize(("name", "rows", "types", "totals"), TAGGED)
def test_sentences_and_types(name, rows, types, totals):
    read = read_rows(DATA / name, ReadOptions())
    counts = count_labels(read.form, read.answers)
    assert (read.task, len(read.texts), sorted(counts), read.skipped) == ("tag", rows, types.split(), {})
    words = sum(len(tagged.tags) for tagged in read.answers)
    plain = sum(set(tagged.tags) == {"O"} for tagged in read.answers)
    assert totals.items() <= {"words": words, "spans": counts.total(), "plain": plain}.items()


@pytest.mark.parametrize(("name", "form", "rows", "text", "target"), UNLABELLED)
def test_texts_to_write(name, form, rows, text, target):
    read = read_rows(DATA / name, ReadOptions())
    assert (read.form, len(read.texts), read.skipped) == (form, rows, {})
    assert read.columns == {"text": text, "pair": None, "label": None, "target": target}


def test_cooking_questions_have_several_labels():
    rows = read_rows(DATA / "wild/cooking_fasttext.txt", ReadOptions())
    assert (rows.form, len(rows.texts), len(count_labels(rows.form, rows.answers))) == ("labels", 1500, 540)
    assert sum(len(labels) > 1 for labels in rows.answers) == 1107


def test_natural_clients_and_other_units():
    speeches = read_rows(DATA / "shakespeare_plays/speeches.jsonl", ReadOptions(), client_column="speaker")
    assert (speeches.form, len(set(speeches.clients))) == ("text", 299)
    assert len(set(read_rows(DATA / "aeslc/train.jsonl", ReadOptions(), client_column="mailbox").clients)) == 143
    assert len(read_rows(DATA / "sonnets/sonnets.txt", ReadOptions(format="lines")).texts) == 2155
    headlines = read_rows(DATA / "ag_news/test.csv", ReadOptions(target=2))
    assert (headlines.form, headlines.text_columns, len(headlines.texts)) == ("target", ["3"], 7600)


def test_poetry_has_several_columns_that_could_be_the_label():
    with pytest.raises(FedloomError, match=r"--label.*--task lm"):
        read_rows(DATA / "poetry/poems.csv", ReadOptions())
    rows = read_rows(DATA / "poetry/poems.csv", ReadOptions(label="age"), client_column="author")
    assert (len(rows.texts), set(rows.answers), len(set(rows.clients))) == (573, {"Renaissance", "Modern"}, 67)
    poems = read_rows(DATA / "poetry/poems.csv", ReadOptions(), task="lm")
    assert (poems.text_columns, len(poems.texts)) == (["content"], 573)
