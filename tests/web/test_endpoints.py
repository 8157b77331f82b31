import base64
import json
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest
import samples
import torch
import transformers
from safetensors.torch import load_file

import fedloom
from fedloom.analysis.directions import project_updates, similarity
from fedloom.analysis.updates import RoundUpdates
from fedloom.corpus import Corpus, Tagged
from fedloom.runs.folder import RunFolder
from fedloom.simulation.inputs import Inputs
from fedloom.web.model_cache import ModelCache
from fedloom.web.views.example_texts import most_similar_pair
from fedloom.web.views.token_labels import token_labels
from fedloom.web.views.vocabulary import typical_words


def unpack(packed, *shape):
    return np.frombuffer(base64.b64decode(packed), "<f4").reshape(shape)


@pytest.mark.parametrize(
    ("form", "kind", "stock"),
    [
        ("spans", "distilbert", "TokenClassification"),
        ("text", "gpt2", "CausalLM"),
        ("target", "t5", "Seq2SeqLM"),
        ("chat", "llama", "CausalLM"),
    ],
)
def test_attention_is_the_models_own_and_follows_from_its_queries_and_keys(post, train_run, job, form, kind, stock):
    folder = train_run("run", **job(form, kind), limit=30, rounds=1, val=0, test=0, lr=1e-2).path / "model"
    model = getattr(transformers, f"AutoModelFor{stock}").from_pretrained(folder, attn_implementation="eager")
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(folder), {"text": "we met Ada near Oslo"}
    inputs = tokenizer(texts["text"], return_tensors="pt")
    if kind == "t5":
        inputs["labels"], texts["second"] = tokenizer("wrote to it", return_tensors="pt")["input_ids"], "wrote to it"
    with torch.no_grad():
        outputs = model(**inputs, output_attentions=True)
    parts = post("attention", run="run", **texts)["parts"]
    assert [part["name"] for part in parts] == (["encoder", "decoder", "cross"] if kind == "t5" else ["self"])
    for part in parts:
        expected = torch.cat(outputs[f"{part['name']}_attentions".removeprefix("self_")]).numpy()
        shape = part["layers"], part["heads"], len(part["from"]), len(part["to"])
        np.testing.assert_allclose(unpack(part["weights"], *shape), expected, atol=1e-6)

    found = post("vectors", run="run", **texts, place=[len(parts) - 1, 1, 3])  # T5 adds no bias across the two sides
    queries, keys = (unpack(found[side], -1, found["width"]) for side in ("queries", "keys"))
    scores = torch.tensor(keys @ queries[-1]) / (1 if kind == "t5" else found["width"] ** 0.5)
    np.testing.assert_allclose(scores.softmax(0), expected[1, 3, -1], atol=1e-5)


def test_a_lone_clients_model_is_the_next_global_one(train_run, topics):
    run = train_run("run", topics, clients=1, limit=40, val=0, algorithm="fedavg", head_init="random", lr=1e-2)
    own, title = ModelCache(folder := RunFolder(run.path)).model_of("client-1")
    assert title == "The model of round 1 at client-1, after its own steps"
    for name, expected in load_file(folder.weights_path(2)).items():
        torch.testing.assert_close(own.runner.model.get_parameter(name).data, expected)


def test_ditto_is_in_the_form_and_the_report_and_its_personal_models_are_shown(post, train_run, topics):
    (field,) = [field for field in post("form")["fields"] if field["key"] == "algorithm"]
    assert "ditto" in field["help"]
    train_run("run", topics, algorithm="ditto", limit=60, val=0, test=0.3, head_init="random")
    assert len(post("run", run="run")["personal"]["clients"]) == 3
    assert post("attention", run="run", text="fruit1", client="client-1")["title"] == "The personal model of client-1"
    assert "--algorithm ditto" in post("report", run="run")["page"]


def test_only_the_options_that_read_and_partition_the_data_make_the_form_read_it_again(post, topics, monkeypatch):
    readings = []
    read_dataset = Inputs.read_dataset
    monkeypatch.setattr(Inputs, "read_dataset", lambda inputs: readings.append(inputs) or read_dataset(inputs))
    values = {"data": [str(topics)], "clients": "7"}
    for changes in ({}, {"lr": "0.1"}, {"rounds": "3", "algorithm": "fedavg"}, {"exclude": "2"}):
        assert post("review", values=values | changes)["faults"] == []
    assert len(readings) == 1
    for changes in ({"text": ["1"]}, {"clients": "2"}, {"partition": "blocks"}, {"val": "0.2"}):
        post("review", values=values | changes)
    assert len(readings) == 5


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"clients": "500"}, "clients"),
        ({"label": "absent"}, "label"),
        ({"exclude": "9x"}, "exclude"),
        ({"tune": "last:99"}, "tune"),
        ({"best_by": "f2"}, "best_by"),
        ({"rounds": "2.5"}, "rounds"),
        ({"min_rows": "999"}, "min_rows"),
        ({"secure": True, "fraction": "0.1"}, "secure"),
        ({"dp": "sample", "epsilon": "0.1", "labels": "fruit,sport,tool"}, "epsilon"),
        (
            {"dp": "sample", "epsilon": "1", "labels": "fruit,sport,tool", "accept_noise": True, "dp_noise": "0.2"},
            "dp_noise",
        ),
        ({"fork": "first", "tune": "last:1"}, "tune"),
        ({"fork": "first", "fork_round": "9"}, "fork"),
    ],
)
@pytest.mark.grid(every=3)
def test_the_form_finds_before_a_start_what_train_would_refuse(post, topics, quick, runs_folder, options, field):
    options = options | {"model": str(quick["model"])}
    if "fork" in options:
        options["fork"] = str(runs_folder / options["fork"])
    (fault,) = post("review", values={"data": [str(topics)]} | options)["faults"]
    with pytest.raises(fedloom.FedloomError) as refusal:
        fedloom.train(topics, out=runs_folder / "refused", quiet=True, **quick | options)
    assert fault["message"] == str(refusal.value)
    assert field in fault["fields"]


def test_the_form_refuses_a_rename_in_one_file_that_would_change_another(post, topics, quick, runs_folder):
    held = str(shutil.copy(topics, runs_folder / "held.csv"))
    values = {"data": [str(topics)], "test": held, "model": str(quick["model"])}
    rename = {"label_map": {"tool": "sport"}}
    (fault,) = post("review", values=values, choices={str(topics): rename})["faults"]
    assert "renames that label in held.csv too" in fault["message"] and fault["fields"] == ["columns"]
    assert post("review", values=values, choices={str(topics): rename, held: rename})["faults"] == []

    named_test = str(shutil.copy(topics, runs_folder / "test.csv"))
    (fault,) = post("review", values=values | {"data": [named_test]})["faults"]
    assert "gives its client the name 'test'" in fault["message"]


def test_byte_tokens_and_white_space_are_named_so_that_they_can_be_read():
    tokenizer = samples.make_tokenizer("gpt2")
    labels = token_labels(tokenizer, tokenizer("a\n😀é")["input_ids"])
    assert labels == ["a", "↵", "😀 1/4", "😀 2/4", "😀 3/4", "😀 4/4", "é 1/2", "é 2/2"]


@pytest.mark.parametrize("seed", range(5))
def test_the_example_pair_has_the_highest_cosine_of_all_pairs(seed):
    sentences = samples.tagged_sentences(7, seed)
    sentences += [[("Ada", "B-PER"), ("in", "O"), ("Rio", "I-LOC")] * 2] * 2 + [[("we", "O")], [("it", "O")]]
    texts = [" ".join(word for word, _ in each) for each in sentences]
    counts = [Counter(tag for _, tag in each if tag != "O") for each in sentences]

    def cosine(a, b):
        return sum(n * counts[b][tag] for tag, n in counts[a].items()) / np.prod(
            [np.linalg.norm(list(counts[each].values())) for each in (a, b)]
        )

    pairs = [(a, b) for a, b in combinations(range(len(texts)), 2) if counts[a] and counts[b] and texts[a] != texts[b]]
    corpus = Corpus(texts, [Tagged((), (), tuple(tag for _, tag in each)) for each in sentences])
    first, second, found = most_similar_pair(corpus)
    assert texts[first] != texts[second]
    assert found == pytest.approx(cosine(first, second)) == pytest.approx(max(cosine(*pair) for pair in pairs))
    assert most_similar_pair(corpus.take([7, 8, 9, 10])) is most_similar_pair(corpus.take([9, 10])) is None


def test_mistakes_are_those_that_the_test_counted(post, train_run, job, tmp_path):
    test = (run := train_run("labels", **job("label"), test=0.4, rounds=0, head_init="random")).summary()["test"]
    found = post("mistakes", run="labels")
    assert len(found["mistakes"]) == round((1 - test["accuracy"]) * test["rows"]) > 0
    assert [each["said"] for each in found["mistakes"]] == [
        p["label"] for p in run.predict(m["text"] for m in found["mistakes"])
    ]

    sentences = samples.tagged_sentences(20, seed=3)
    file = samples.write_conll(tmp_path / "test.conll", sentences)
    test = train_run("tags", **job("spans"), test=file, rounds=0, head_init="random").summary()["test"]
    found, tags = post("mistakes", run="tags"), post("run", run="tags")["tags"]
    assert sum(each["score"] for each in found["mistakes"]) == round((1 - test["accuracy"]) * sum(map(len, sentences)))
    true = Counter(pair for each in sentences for pair in pairwise(tag for _, tag in each))
    assert (
        found["adjacent_tags"]["true"] == [[true[a, b] for b in tags] for a in tags] != found["adjacent_tags"]["said"]
    )


def test_the_projection_keeps_distances_and_groups_hold_mean_cosines():
    random = np.random.default_rng(0)
    directions = random.standard_normal((60, 2)) @ np.linalg.qr(random.standard_normal((200, 2))).Q.T
    updates = RoundUpdates(list(map(str, range(60))), [], np.empty((60, 0)), directions)
    drawn, cosines = project_updates(updates), updates.cosines()
    assert drawn.shown == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(np.square(drawn.points[:, None] - drawn.points).sum(2), 2 - 2 * cosines, atol=1e-4)
    mirrored = type(drawn)(drawn.clients, drawn.points[:, ::-1], 1)
    np.testing.assert_allclose(mirrored.aligned_to(drawn).points, drawn.points, atol=1e-4)
    groups, means = similarity(updates, drawn.points, 7)
    assert sorted(at for group in groups for at in group) == list(range(60))
    expected = [[np.mean([cosines[a, b] for a in one for b in other if a != b]) for other in groups] for one in groups]
    np.testing.assert_allclose(means, expected, atol=1e-5)


def test_a_typical_word_is_one_above_its_overall_rate():
    found = typical_words(Counter(the=50, lord=9, once=1), Counter(the=560, lord=30, once=1, other=9))
    assert found == [{"word": "lord", "z": pytest.approx((9 - 3) / 2), "own": 150, "overall": 50}]


def test_a_runs_command_line_trains_it_again(post, cli, runs_folder, trained):
    assert (
        cli(*shlex.split(post("run", run="first")["command"])[1:], "--no-baselines", out=runs_folder / "again")[0] == 0
    )
    assert fedloom.Run(runs_folder / "again").summary()["test"] == trained.summary()["test"]


def test_the_summary_holds_for_a_run_that_sampled_few_clients_and_was_extended(post, train_run, topics):
    options = {"algorithm": "fedavg", "head_init": "random", "limit": 40, "val": 0, "max_length": 8, "exclude": "2"}
    fedloom.resume(train_run("run", topics, clients=21, fraction=0.05, rounds=0, **options), rounds=1, quiet=True)
    found = post("run", run="run")
    assert found["words"]["cost"][0].startswith("1 client trained for 1 round")
    assert " --rounds 1 " in found["command"]
    attention = post("attention", run="run", text="word1 " * 9, client="client-02")
    assert (attention["cut_at"], "had it trained" in attention["title"]) == (8, True)


def wait_for(post, name, is_reached):
    for _ in range(1200):
        if is_reached(entry := next(each for each in post("runs")["runs"] if each["name"] == name)):
            return entry
        time.sleep(0.1)
    raise AssertionError(entry)


@pytest.mark.end_to_end
def test_a_run_goes_on_from_the_page_and_one_that_cannot_begin_says_why(post, runs_folder, topics):
    assert post("resume", run="first", rounds=4) == {}
    assert "already running" in post("resume", run="first")["refusal"]
    assert wait_for(post, "first", lambda _: True)["status"] == "starting"
    assert wait_for(post, "first", lambda each: not each.get("can_stop"))["round"] == 4
    assert "not running" in post("stop", run="first")["refusal"]

    assert "'absent'" in post("start", values={"data": [str(topics)], "label": "absent"})["refusal"]
    values = {"data": [str(topics)], "device": "cuda:99", "model": post("run", run="first")["model"]}
    assert post("start", values=values, name="wrong") == {"run": "wrong"}
    entry = wait_for(post, "wrong", lambda each: each["status"] != "starting")
    assert (entry["status"], entry["values"], "cuda:99" in entry["error"]) == ("refused", values, True)
    manifest = RunFolder(runs_folder / "first").manifest_path
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"created": "9999-01-01T00:00:00+00:00"}))
    assert [each["name"] for each in post("runs")["runs"]] == ["first", "wrong"]  # a newer run comes above it
    post("forget", run="wrong")
    assert [each["name"] for each in post("runs")["runs"]] == ["first"]


def test_a_deleted_run_is_told_from_one_that_never_began_whatever_its_log_says(post, runs_folder, topics, monkeypatch):
    popen = subprocess.Popen

    def launch(name, code):
        monkeypatch.setattr(subprocess, "Popen", lambda _, **options: popen([sys.executable, "-c", code], **options))
        assert post("start", values={"data": [str(topics)]}, name=name) == {"run": name}

    launch("never", "import sys; sys.exit('Read a row that says\\nWriting to you.\\nNo such column.')")
    entry = wait_for(post, "never", lambda each: "No such column." in each["log"])
    assert (entry["status"], entry["error"]) == ("refused", "The run did not begin. No such column.")

    launch(
        "never", f"import shutil; shutil.copy({str(runs_folder / 'first/run.json')!r}, {str(runs_folder / 'never')!r})"
    )
    wait_for(post, "never", lambda each: each["status"] != "refused")
    shutil.rmtree(runs_folder / "never")
    assert [each["name"] for each in post("runs")["runs"]] == ["first"]

    launch("dismissed", "pass")
    post("forget", run="dismissed")
    assert not (runs_folder / "dismissed").exists()
