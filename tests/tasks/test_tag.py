import json
import math
from dataclasses import replace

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
from fedloom.corpus import Corpus, Tagged, word_bounds
from fedloom.tasks.metrics.spans import Scheme
from fedloom.tasks.tag import IS_READ, IS_WORD, TAG, Tag
from fedloom.tasks.tokenization import TextTokenizer

TASK = Tag(Scheme(("LOC", "PER"), has_spans=True))
TASK_OF_FIRST_RELEASE = replace(TASK, by_sentence=False, trains_every_token=False, scores_as_predicted=False)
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


def test_a_words_later_tokens_continue_its_tag():
    examples = encode([[("Noether", "B-PER"), ("met", "O"), ("St.Gallen", "B-LOC"), ("so", "O")]])
    assert pieces_read(examples) == ["Noe", "##ther", "met", "S", "##t", ".", "Gallen", "s", "##o"]
    assert [TAGS[tag] for tag in examples.targets[:, TAG]] == ["B-PER", "I-PER", "O", "B-LOC", *["I-LOC"] * 3, "O", "O"]
    assert examples.targets[:, IS_WORD].tolist() == [1, 0, 1, 1, 0, 0, 0, 1, 0]
    assert examples.targets[:, IS_READ].tolist() == [1, 0, 1, 1, 0, 1, 1, 1, 0]


def test_the_first_release_tags_a_word_at_its_first_token_and_after_each_mark():
    sentence = [("Ada", "B-PER"), ("Lovelace", "I-PER"), ("met", "O"), ("St.Gallen", "B-LOC")]
    examples = encode([sentence], task=TASK_OF_FIRST_RELEASE)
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


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_note_gives_the_examples_of_its_sentences(kind):
    sentences = [[*sentence, ("it", "O"), (".", "O")] for sentence in samples.tagged_sentences(40)]
    sentences = [sentence for sentence in sentences if sentence[0][0] != ","]
    apart = encode(sentences, 30, kind)
    joined = encode([[word for sentence in sentences for word in sentence]], 30, kind)
    assert joined.rows == 1
    for name in ("ids", "lengths", "outputs", "output_positions"):
        np.testing.assert_array_equal(getattr(joined.tokens, name), getattr(apart.tokens, name))
    np.testing.assert_array_equal(joined.targets, apart.targets)


def test_a_span_that_crosses_the_end_of_a_sentence_stays_one_span():
    examples = encode([[("we", "O"), ("Ada", "B-PER"), ("!", "I-PER"), ("Emmy", "I-PER"), ("met", "O")]])
    assert len(examples) == 2
    assert TASK.label_counts(examples) == [0, 1]
    logits = TASK.head_targets(torch.from_numpy(examples.targets))
    assert TASK.scores(TASK.count([(logits, np.arange(len(logits)))], examples))["f1"] == 1


def test_a_long_run_with_no_full_stop_is_read_in_short_windows():
    assert encode([[("we", "O")] * 126], 256).tokens.lengths.tolist() == [128]
    assert encode([[("we", "O")] * 127], 256).tokens.lengths.max() == 48
    whole_texts = replace(TASK, by_sentence=False)
    assert encode([[("we", "O")] * 200], 256, task=whole_texts).tokens.lengths.tolist() == [202]


def scores_if_said(task, examples, tags):
    logits = torch.eye(len(TAGS))[[TAGS.index(tag) for tag in tags]]
    return task.scores(task.count([(logits, np.arange(len(logits)))], examples))


def test_a_name_that_redaction_would_leave_half_of_is_not_scored_as_found():
    sentence = [("Ada-Emmy", "B-PER"), ("met", "O"), ("Oslo", "B-LOC")]
    said = ["B-PER", "O", "O", "O", "B-LOC"]
    scores = scores_if_said(TASK, encode([sentence]), said)
    assert (scores["recall"], scores["precision"], scores["any_entity_recall"]) == (1 / 2, 1 / 2, 2 / 4)
    first_release = scores_if_said(TASK_OF_FIRST_RELEASE, encode([sentence], task=TASK_OF_FIRST_RELEASE), said)
    assert first_release["recall"] == first_release["any_entity_recall"] == 1


def test_a_span_that_starts_within_a_word_is_scored_by_the_words_tag():
    tagged = Tagged((0, 4), (4, 8), ("O", "B-PER"))
    examples = TASK.encode(TextTokenizer(samples.make_tokenizer("bert"), 99), Corpus(["Lovelace"], [tagged])).examples
    assert pieces_read(examples) == ["Love", "##lace"]
    assert scores_if_said(TASK, examples, ["O", "B-PER"])["any_entity_recall"] == 0  # `predict` reads the O
    assert scores_if_said(TASK, examples, ["B-PER", "O"])["any_entity_recall"] == 1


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

    # "St.Gallen" is three words to `predict`.
    true = [
        [tag.replace("B-", "I-") if at else tag for word, tag in each for at in range(len(word_bounds(word)))]
        for each in sentences
    ]
    said = iter(TAGS[tag] for tag in logits.argmax(1)[examples.targets[:, IS_READ] > 0])
    predicted = [[next(said) for _ in each] for each in true]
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
    said_at_words = [TAGS[tag] for tag in logits.argmax(1)[examples.targets[:, IS_WORD] > 0]]
    given = np.array([tag for each in sentences for _, tag in each])
    assert found["accuracy"] == pytest.approx((given == said_at_words).mean())
    assert found["any_entity_recall"] == pytest.approx((flat_said[flat_true != "O"] != "O").mean())


def test_a_type_that_was_left_unannotated_is_neither_trained_as_o_nor_scored():
    task = Tag(TASK.scheme, (frozenset(), frozenset({"PER"})))
    examples = encode([[("Ada", "O"), ("Oslo", "B-LOC")]], task=task, unannotated=frozenset({"PER"}))
    shares = torch.tensor([[0.1, 0.05, 0.05, 0.6, 0.2], [0.2, 0.5, 0.1, 0.1, 0.1]])  # O, B-LOC, I-LOC, B-PER, I-PER
    assert task.loss(shares.log(), torch.from_numpy(examples.targets)) == pytest.approx(-math.log(0.9 * 0.5))
    assert task.scores(task.count([(shares.log(), np.arange(len(shares)))], examples))["precision"] == 1


LEARNING = {"algorithm": "fedsgd", "rounds": 40, "epochs": 0.5, "lr": 5e-3, "dropout": 0}
LEARNING |= {"embeddings": "trained", "compress": "none"}  # the model's weights are random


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
    assert 'tag_tokens = "first"' in (tmp_path / "told" / "config.toml").read_text()
    assert 'tag_tokens = "all"' in (tmp_path / "untold" / "config.toml").read_text()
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


@pytest.mark.parametrize("strategy", ["first", "simple"])
def test_the_stock_pipeline_finds_the_same_spans(tagger, strategy):
    text = "we met Emmy Noether near Rio de Janeiro"
    stock = transformers.pipeline("ner", str(tagger.path / "model"), aggregation_strategy=strategy, device="cpu")(text)
    spans = [(span["start"], span["end"], span["type"]) for span in tagger.predict(text)[0]["spans"]]
    assert spans == [(each["start"], each["end"], each["entity_group"]) for each in stock] != []


def test_the_test_scores_are_those_of_predicts_spans(train, job, tmp_path):
    sentences = samples.tagged_sentences(60, seed=5)
    notes = [[word for each in sentences[at : at + 6] for word in [*each, (".", "O")]] for at in range(0, 60, 6)]
    run = train(**job("spans"), test=samples.write_conll(tmp_path / "notes.conll", notes), rounds=0, head_init="solved")
    rows = corpus(notes)
    true = []
    for row, tagged in enumerate(rows.answers):
        for start, end, tag in zip(tagged.starts, tagged.ends, tagged.tags, strict=True):
            if tag.startswith("I-"):
                start = true.pop()[1]
            if tag != "O":
                true.append((row, start, end, tag[2:]))
    predictions = enumerate(run.predict(rows.texts))
    found = {(row, span["start"], span["end"], span["type"]) for row, each in predictions for span in each["spans"]}
    test = run.summary()["test"]
    assert 0 < test["f1"] < 1
    assert test["recall"] == pytest.approx(len(found & set(true)) / len(true))
    assert test["precision"] == pytest.approx(len(found & set(true)) / len(found))


def found_characters(run, texts):
    """Return the characters that lie in a span, counted through the texts as if they were joined by spaces."""
    characters = set()
    offset = 0
    for prediction in run.predict(texts):
        for span in prediction["spans"]:
            characters.update(offset + at for at in range(span["start"], span["end"]) if prediction["text"][at] != " ")
        offset += len(prediction["text"]) + 1
    return characters


SENTENCES = [
    f"we met {person} near {place} and wrote about it ." for person in samples.PEOPLE for place in samples.PLACES
]
NOTE = " ".join(SENTENCES)
HEAD_ONLY = {"tune": "head", "clients": 2}


def test_a_tagger_finds_in_a_note_what_it_finds_in_the_sentences(train, job):
    run = train(**job("spans"), **HEAD_ONLY)
    assert 'context = "sentence"' in (run.path / "config.toml").read_text()
    assert found_characters(run, [NOTE]) == found_characters(run, SENTENCES) != set()
    whole_texts = train(**job("spans"), **HEAD_ONLY, context="text", out="whole")
    assert found_characters(whole_texts, SENTENCES) - found_characters(whole_texts, [NOTE])


def test_redaction_removes_from_lines_with_no_full_stop_what_it_finds_in_each_line(train, job):
    run = train(**job("spans"), **HEAD_ONLY)
    lines = [sentence.removesuffix(" .") for sentence in SENTENCES]
    note = "\n".join(lines)
    in_lines = found_characters(run, lines)
    in_note = found_characters(run, [note])
    assert in_lines - in_note
    (redacted,) = run.predict(note, redact=True)
    left = "".join(character for at, character in enumerate(note) if at not in in_note | in_lines)
    assert "".join(redacted["text"].replace("[PER]", "").replace("[LOC]", "").split()) == "".join(left.split())


def test_a_tagger_of_the_first_release_predicts_as_it_did_and_redacts_what_either_reading_finds(train, job):
    run = train(**job("spans"), **HEAD_ONLY, defaults="0.1")
    in_note = found_characters(run, [NOTE])
    in_sentences = found_characters(run, SENTENCES)
    assert in_sentences - in_note
    (redacted,) = run.predict(NOTE, redact=True)
    left = "".join(character for at, character in enumerate(NOTE) if at not in in_note | in_sentences)
    assert redacted["text"].replace("[PER]", "").replace("[LOC]", "").replace(" ", "") == left.replace(" ", "")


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
