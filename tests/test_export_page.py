"""Run the examples of docs/how-to/export.md on tiny models' exports, and compare them with `predict`."""

import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import samples
import tiny
import torch

from fedloom import FedloomError

pytestmark = pytest.mark.end_to_end

PAGE = Path(__file__).parents[1] / "docs" / "how-to/export.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
SHORT = [text for text, _ in tiny.make_rows(40, seed=7) if len(text.split()) < 8][:5]
LONG = " ".join(text for text, _ in tiny.make_rows(30, seed=8))
NOTE = " ".join(word for sentence in samples.tagged_sentences(30, seed=3) for word, _ in sentence)
SENTENCES = "we met Emmy Noether near Oslo. then Ada wrote to it!\nwe met near St. Gallen\n\nand Ada Lovelace wrote"
TESTED = ["ticket", "review", "topics", "pair", "names", "notes", "subject", "reply", "chat"]


def run_example(folder):
    (code,) = [code for code in EXAMPLES if f'"{folder}"' in code]
    names = {}
    exec(code, names)
    return names


@pytest.fixture(params=["model", "adapter"])
def example(request, train, tmp_path, monkeypatch):
    """Train, export to the folder that an example names, and return the run and the example's variables."""
    monkeypatch.chdir(tmp_path)

    def run(folder, **options):
        defaults = {"clients": 2, "batch_size": 8, "lr": 3e-3, "val": 0, "test": 0, "algorithm": "fedavg"}
        if request.param == "adapter":
            defaults |= {"tune": "lora", "lora_targets": "all-linear", "lr": 1e-2}
        trained = train(**defaults | options)
        trained.export(folder, adapter=request.param == "adapter")
        return trained, run_example(folder)

    return run


def test_every_example_has_a_test():
    named = [re.search(r'"(\w+-(?:model|adapter))"', code)[1] for code in EXAMPLES]
    assert named == [*(f"{name}-model" for name in TESTED), "chat-adapter"]


def test_classification(example, job):
    run, names = example("ticket-model", **job("label"), max_length=32, windows=1)
    for prediction in run.predict([*SHORT, LONG]):
        assert len(prediction["scores"]) == 3
        assert names["classify"](prediction["text"]) == pytest.approx(prediction["scores"], abs=1e-3)


@pytest.mark.grid(every=4)
@pytest.mark.parametrize("pooling", [{"pooling": "first"}, {"pooling": "mean", "prefix": "we met"}], ids=str)
def test_long_texts(example, job, pooling):
    run, names = example("review-model", **job("label"), max_length=32, **pooling)
    predictions = run.predict([SHORT[0], LONG[:150], LONG[:300], LONG])
    assert [prediction.get("truncated") for prediction in predictions] == [None, None, None, True]
    for prediction in predictions:
        assert names["classify"](prediction["text"]) == pytest.approx(prediction["scores"], abs=1e-4)


def test_several_labels(example, job):
    run, names = example("topics-model", **job("labels"), val=0.3, max_length=32, windows=1)
    predicted = run.predict([*SHORT, LONG])
    assert any(len(prediction["labels"]) > 1 for prediction in predicted)
    expected = [sorted(prediction["labels"]) for prediction in predicted]
    assert [names["labels_of"](prediction["text"]) for prediction in predicted] == expected


@pytest.mark.grid(every=2)
def test_pairs(example, piece_model, tmp_path):
    rows = [(text, "we met", label) for text, label in tiny.make_rows(60)]
    data = tiny.write_csv(tmp_path / "pairs.csv", rows, ("text", "second", "label"))
    options = {"data": data, "text": "text", "pair": "second", "model": piece_model("bert"), "max_length": 32}
    run, names = example("pair-model", **options)
    pairs = [(SHORT[0], SHORT[1]), (LONG, SHORT[2]), (SHORT[3], LONG), (LONG, LONG[50:])]
    for pair, prediction in zip(pairs, run.predict(pairs), strict=True):
        assert names["classify_pair"](*pair) == pytest.approx(prediction["scores"], abs=1e-3)


def predicted_spans(run, text):
    return [(span["start"], span["end"], span["type"]) for span in run.predict(text)[0]["spans"]]


@pytest.mark.grid(every=2)
def test_tagging_with_the_pipeline(example, job):
    run, names = example("names-model", **job("spans"), rounds=4, max_length=48)
    short = "we met Emmy Noether near Rio de Janeiro"
    assert names["find_spans"](short) == predicted_spans(run, short) != []
    assert names["find_spans"](SENTENCES) == predicted_spans(run, SENTENCES)
    # On a long sentence they agree wherever one window alone reads it.
    options = {"truncation": True, "return_overflowing_tokens": True, "return_offsets_mapping": True}
    windows = names["tagger"].tokenizer(NOTE, stride=names["overlap"], **options)["offset_mapping"]
    overlaps = [(later[1][0], earlier[-2][1]) for earlier, later in pairwise(windows)]

    def outside_the_overlaps(spans):
        return [span for span in spans if all(span[1] + 1 < start or span[0] - 1 > end for start, end in overlaps)]

    expected = outside_the_overlaps(predicted_spans(run, NOTE))
    assert expected[-1][0] > overlaps[2][1]
    assert outside_the_overlaps(names["find_spans"](NOTE)) == expected


@pytest.mark.grid(every=6)
@pytest.mark.parametrize(
    ("kind", "max_length", "context"), [("bert", 100, None), ("roberta", 48, None), ("bert", 48, "text")]
)
def test_tagging_window_by_window(example, job, kind, max_length, context):
    run, names = example("notes-model", **job("spans", kind), max_length=max_length, context=context)
    assert len(names["tokenizer"](NOTE)["input_ids"]) > 5 * 48
    for text in (NOTE, f"{SENTENCES}. {NOTE}. {SENTENCES}"):
        assert names["find_spans"](text) == predicted_spans(run, text) != []


def assert_generates_the_same(run, generate, texts):
    outputs = [prediction["output"] for prediction in run.predict(texts)]
    assert len(set(outputs)) > 1
    assert list(map(generate, texts)) == outputs


@pytest.mark.grid(every=2)
def test_sequence_to_sequence(example, job):
    options = {"prefix": "summarize:", "beams": 2, "no_repeat": 2, "max_length": 48, "rounds": 6}
    run, names = example("subject-model", **job("target"), **options)
    assert_generates_the_same(run, names["summarize"], [*SHORT, LONG])


@pytest.mark.grid(every=2)
def test_completion(example, job):
    run, names = example("reply-model", **job("completion"), rounds=4)
    assert_generates_the_same(run, names["complete"], SHORT)


@pytest.mark.grid(every=2)
def test_chat(example, job):
    run, names = example("chat-model", **job("chat"), rounds=4)
    assert_generates_the_same(run, names["answer"], SHORT)


def test_peft_loads_an_adapter_without_its_copy_of_the_base_model(train, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(**job("chat"), tune="lora", clients=2, lr=1e-2, val=0, test=0)
    run.export("chat-model")
    (run.export("chat-adapter", adapter=True) / "model.safetensors").unlink()
    merged = run_example("chat-model")["model"]
    adapted = run_example("chat-adapter")["model"]
    ids = torch.arange(10, 30)[None]
    assert torch.allclose(adapted(ids).logits, merged(ids).logits, atol=1e-5)
    assert adapted.generation_config.max_new_tokens == merged.generation_config.max_new_tokens == 6


def test_an_adapter_that_was_stored_without_its_base_is_exported_with_it(train, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(**job("label"), tune="lora", clients=2, lr=1e-2, val=0)
    (run.path / "adapter" / "model.safetensors").unlink()
    manifest = json.loads((run.path / "run.json").read_text())
    del manifest["checksums"]  # such runs have none
    (run.path / "run.json").write_text(json.dumps(manifest))
    shutil.rmtree(run.path / "checkpoints")
    run.export("ticket-model", adapter=True)
    classify = run_example("ticket-model")["classify"]
    for prediction in run.predict(SHORT):
        assert classify(prediction["text"]) == pytest.approx(prediction["scores"], abs=1e-3)


def test_a_stored_adapter_is_exported_as_it_is_if_its_base_has_gone(train, tiny_model, tmp_path, caplog):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    run = train(model=base, tune="lora", rounds=1)
    (run.path / "adapter" / "model.safetensors").unlink()
    manifest = json.loads((run.path / "run.json").read_text())
    del manifest["checksums"]
    (run.path / "run.json").write_text(json.dumps(manifest))
    shutil.rmtree(base)
    exported = run.export(tmp_path / "exported", adapter=True)
    assert {file.name for file in exported.iterdir()} == {file.name for file in (run.path / "adapter").iterdir()}
    assert "exported without it" in caplog.text


def test_an_adapter_is_refused_as_the_model_of_a_run(train):
    adapter = train(out="first", tune="lora", rounds=0).path / "adapter"
    with pytest.raises(FedloomError, match=r"holds an adapter\. Give --model the merged model"):
        train(model=adapter)
