import json
import math

import numpy as np
import pytest
import samples
import tiny
import torch
import transformers
from seqscore.encoding import get_encoding
from seqscore.model import AnnotatedSequence
from seqscore.scoring import compute_scores

import fedloom
from fedloom.corpus import Corpus, Tagged
from fedloom.tasks.metrics.spans import Scheme
from fedloom.tasks.tag import IS_WORD, TAG, Tag
from fedloom.tasks.tokenization import TextTokenizer

TASK = Tag(Scheme(("LOC", "PER"), has_spans=True))
TAGS = TASK.scheme.tags


def corpus(sentences, unannotated=frozenset()):
    texts, answers = [], []
    for sentence in sentences:
        words, tags = zip(*sentence, strict=True)
        ends = np.cumsum([len(word) + 1 for word in words]) - 1
        texts.append(" ".join(words))
        answers.append(Tagged(tuple((ends - list(map(len, words))).tolist()), tuple(ends.tolist()), tags, unannotated))
    return Corpus(texts, answers)


def encode(sentences, max_length=128, kind="bert", task=TASK, **more):
    return task.encode(TextTokenizer(samples.make_tokenizer(kind), max_length), corpus(sentences, **more)).examples


def pieces_read(examples, kind="bert"):
    tokens = examples.tokens
    return samples.make_tokenizer(kind).convert_ids_to_tokens(
        tokens.ids[np.repeat(tokens.starts, tokens.outputs) + tokens.output_positions].tolist()
    )


def test_a_word_is_tagged_at_its_first_token_and_after_each_mark():
    examples = encode([[("Ada", "B-PER"), ("Lovelace", "I-PER"), ("met", "O"), ("St.Gallen", "B-LOC")]])
    assert pieces_read(examples) == ["Ada", "Love", "met", "S", ".", "Gallen"]
    assert [TAGS[tag] for tag in examples.targets[:, TAG]] == ["B-PER", "I-PER", "O", "B-LOC", "I-LOC", "I-LOC"]
    assert examples.targets[:, IS_WORD].tolist() == [1, 1, 1, 1, 0, 0]


def test_a_word_that_the_tokenizer_drops_is_still_scored():
    examples = encode([[("we", "O"), ("\u200b", "B-PER"), ("met", "O")], [("\u200b", "B-LOC")]])
    assert TASK.label_counts(examples) == [1, 1]
    assert pieces_read(examples) == ["we", "met", "met", "<unk>"]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize("max_length", [4, 7, 12, 30])
def test_windows_tag_every_word_once_and_lose_no_span(kind, max_length):
    sentences = samples.tagged_sentences(40)
    whole, windows = encode(sentences, 999, kind), encode(sentences, max_length, kind)
    assert windows.tokens.lengths.max() == max_length < whole.tokens.lengths.max()
    assert pieces_read(windows, kind) == pieces_read(whole, kind)
    assert windows.rows == len(whole) == 40
    spans = [sum(tag == f"B-{name}" for each in sentences for _, tag in each) for name in TASK.scheme.types]
    assert TASK.label_counts(windows) == spans


def test_a_word_at_a_windows_edge_is_tagged_where_it_has_context():
    tokens = encode([[("we", "O")] * 100], 18).tokens
    reads = np.split(tokens.output_positions, np.cumsum(tokens.outputs)[:-1])
    assert all(own.min() == 3 for own in reads[1:])  # a special token, and two of the four that overlap
    assert all(own.max() == 14 for own in reads[:-1])


@pytest.mark.parametrize("noise", [0.3, 1, 5])
def test_span_scores_summed_over_clients_equal_seqscores(noise):
    sentences = samples.tagged_sentences(300, seed=3)
    examples = encode(sentences, 12)
    draw = torch.Generator().manual_seed(0)
    logits = TASK.head_targets(torch.from_numpy(examples.targets))
    logits += noise * torch.randn(logits.shape, generator=draw)
    client_counts = []
    for rows in np.array_split(np.arange(300), 4):
        places = examples.tokens.output_indices(np.flatnonzero(np.isin(examples.owners, rows)))
        client_counts.append(TASK.count([(logits[places], np.arange(len(places)))], examples.of_rows(rows)))
    found = TASK.report({name: sum(each[name] for each in client_counts) for name in client_counts[0]})

    said = iter(TAGS[tag] for tag in logits.argmax(1)[examples.targets[:, IS_WORD] > 0])
    predicted, true = [[next(said) for _ in each] for each in sentences], [[t for _, t in each] for each in sentences]
    bio = get_encoding("BIO")

    def documents(tags):
        repaired = [bio.repair_labels(own, "conlleval") for own in tags]
        return [[AnnotatedSequence.from_tokens_and_labels(["w"] * len(own), own, bio) for own in repaired]]

    theirs, _ = compute_scores(documents(predicted), documents(true))
    assert 0 < theirs.f1 < 1
    for name in ("precision", "recall", "f1"):
        assert found[name] == pytest.approx(getattr(theirs, name), abs=1e-12)
        for kind, own in theirs.type_scores.items():
            assert found["classes"][kind][name] == pytest.approx(getattr(own, name), abs=1e-12)
    flat_true, flat_said = np.concatenate(true), np.concatenate(predicted)
    assert found["accuracy"] == pytest.approx((flat_true == flat_said).mean())
    assert found["any_entity_recall"] == pytest.approx((flat_said[flat_true != "O"] != "O").mean())


def test_a_type_that_was_left_unannotated_is_neither_trained_as_o_nor_scored():
    task = Tag(TASK.scheme, (frozenset(), frozenset({"PER"})))
    examples = encode([[("Ada", "O"), ("Oslo", "B-LOC")]], task=task, unannotated=frozenset({"PER"}))
    shares = torch.tensor([[0.1, 0.05, 0.05, 0.6, 0.2], [0.2, 0.5, 0.1, 0.1, 0.1]])  # O, B-LOC, I-LOC, B-PER, I-PER
    assert task.loss(shares.log(), torch.from_numpy(examples.targets)) == pytest.approx(-math.log(0.9 * 0.5))
    assert task.scores(task.count([(shares.log(), np.arange(len(shares)))], examples))["precision"] == 1


LEARNING = {"algorithm": "fedsgd", "rounds": 40, "epochs": 0.5, "lr": 5e-3, "dropout": 0}


def test_clients_that_mark_other_types_under_other_names_teach_one_model(train, piece_model, tmp_path):
    def write(name, seed, rename):
        sentences = [
            [(word, rename(tag)) for word, tag in each] for each in samples.tagged_sentences(count[name], seed)
        ]
        return samples.write_conll(tmp_path / f"{name}.conll", sentences)

    count = {"small": 30, "large": 90, "test": 40}
    small = write("small", 1, lambda tag: tag.replace("PER", "NAME"))
    large = write("large", 2, lambda tag: "O" if "PER" in tag else tag)
    options = {"model": piece_model("bert"), "test": write("test", 3, str), "val": 0, "tag_map": "small:NAME=PER"}
    told, untold = (
        train([small, large], out=name, **options, **LEARNING, **more).summary()["test"]["classes"]["PER"]["recall"]
        for name, more in [("told", {"unannotated": "large:PER"}), ("untold", {})]
    )
    assert told > 0.8
    assert untold < 0.3


@pytest.fixture(scope="module")
def tagger(job, quick, tmp_path_factory):
    options = quick | job("spans") | LEARNING | {"max_length": 24, "clients": 2}
    return fedloom.train(**options, out=tmp_path_factory.mktemp("tagger") / "run", quiet=True)


def test_predict_gives_character_offsets_however_long_the_text(tagger):
    text = "we met Emmy Noether near Oslo, and  then " * 30
    found, empty = tagger.predict([text, " "])
    assert [(span["text"], span["type"]) for span in found["spans"]] == [("Emmy Noether", "PER"), ("Oslo", "LOC")] * 30
    assert all(text[span["start"] : span["end"]] == span["text"] for span in found["spans"])
    assert empty["spans"] == []


def test_the_stock_pipeline_finds_the_same_spans(tagger):
    text = "we met Emmy Noether near Oslo"
    stock = transformers.pipeline("ner", str(tagger.path / "model"), aggregation_strategy="first", device="cpu")(text)
    spans = [(span["start"], span["end"], span["type"]) for span in tagger.predict(text)[0]["spans"]]
    assert spans == [(each["start"], each["end"], each["entity_group"]) for each in stock] != []


def test_redaction_leaves_nothing_of_a_span_in_any_output(tagger, cli, tmp_path):
    text = "we met Emmy Noether\nnear Oslo"
    assert cli("predict", tagger.path, text, "--redact")[:2] == (0, "we met [PER]\nnear [LOC]\n")
    _, printed, _ = cli("predict", tagger.path, text, "--redact", "--json", "--out", tmp_path / "out.csv")
    (found,) = json.loads(printed)["predictions"]
    assert [found["text"][span["start"] : span["end"]] for span in found["spans"]] == ["[PER]", "[LOC]"]
    assert not any(word in printed + (tmp_path / "out.csv").read_text() for word in ("Emmy", "Oslo"))


def test_the_closed_form_head_does_not_depend_on_the_partition(bench, job):
    one, many = (bench(**job("spans"), head_init="solved", rounds=0, clients=n) for n in (1, 5))
    assert tiny.relative_error(many.run() - many.start, one.run() - one.start) < 1e-4
    assert one.records[0]["val"]["f1"] > 0.5


def test_plain_word_tags_are_scored_by_accuracy(train, piece_model, tmp_path):
    tag = {"PER": "PROPN", "LOC": "PROPN", "": "OTHER"}
    rows = [{"tokens": [w for w, _ in s], "tags": [tag[t[2:]] for _, t in s]} for s in samples.tagged_sentences(80)]
    run = train(samples.write_jsonl(tmp_path / "pos.jsonl", rows), model=piece_model("bert"), clients=2, **LEARNING)
    test = run.summary()["test"]
    assert test["f1"] == test["accuracy"] > 0.9
    assert [span["type"] for span in run.predict("we met Emmy Noether")[0]["spans"]] == ["OTHER"] * 2 + ["PROPN"] * 2
