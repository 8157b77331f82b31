import json
import re
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file

from fedloom import FedloomError
from fedloom.runs.folder import RunFolder
from fedloom.simulation.simulation import build_simulation
from fedloom.training.reload import reload_dataset_for_analysis

TEXTS = [text for text, _ in tiny.make_rows(20, seed=5)]


def said(run):
    return " ".join(run.summary()["notes"])


def assert_same_predictions(run, parent):
    for found, expected in zip(run.predict(TEXTS), parent.predict(TEXTS), strict=True):
        assert found["label"] == expected["label"]
        assert found["scores"] == pytest.approx(expected["scores"], abs=1e-5)


def relabelled(run, folder, labels):
    folder = shutil.copytree(run.path / "model", folder)
    settings = json.loads((folder / "config.json").read_text())
    settings["id2label"] = dict(enumerate(labels))
    settings["label2id"] = {label: row for row, label in enumerate(labels)}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    "options",
    [{"head_init": "random"}, {"aggregate": "median"}, {"head_init": "random", "labels": "tool,fruit,sport"}],
    ids=str,
)
def test_a_trained_head_for_the_same_labels_is_kept(trained, train, options):
    run = train(model=trained.path / "model", rounds=0, clients=3, test=0.25, **options)
    assert_same_predictions(run, trained)
    assert run.summary()["test"]["accuracy"] == trained.summary()["test"]["accuracy"]
    assert "the run starts from it" in said(run)


def test_a_fork_keeps_a_closed_form_head(trained, train):
    assert_same_predictions(train(fork=trained, rounds=0, head_init="random"), trained)


def test_a_tagger_keeps_its_head(train, job):
    parent = train(out="parent", **job("spans"), rounds=0)
    options = job("spans") | {"model": parent.path / "model", "head_init": "random", "labels": "PER,LOC"}
    run = train(**options, rounds=0)
    assert run.summary()["test"]["f1"] == parent.summary()["test"]["f1"] > 0


@pytest.mark.parametrize(
    ("stored", "names"),
    [(["FRUIT", "SPORT", "TOOL"], ["fruit", "sport", "tool"]), (["LABEL_0", "LABEL_1", "LABEL_2"], ["0", "1", "2"])],
)
def test_labels_match_in_any_case_and_by_number(trained, train, tmp_path, stored, names):
    renamed = dict(zip(tiny.TOPICS, names, strict=True))
    data = tiny.write_csv(tmp_path / "rows.csv", [(text, renamed[label]) for text, label in tiny.make_rows(60)])
    run = train(data, model=relabelled(trained, tmp_path / "model", stored), rounds=0, head_init="random")
    assert [each["label"] for each in run.predict(TEXTS)] == [renamed[each["label"]] for each in trained.predict(TEXTS)]


def test_a_head_is_never_replaced_without_a_note(trained, train, tmp_path):
    model = trained.path / "model"
    others = relabelled(trained, tmp_path / "others", ["a", "b", "c"])
    cases = {
        "for other labels, 'a', 'b', 'c'": {"model": others, "head_init": "random"},
        "as --new-head asks": {"model": model, "new_head": True},
        "solved from these rows": {"model": model, "limit": 60},
    }
    before = tiny.saved_weights(trained)["classifier.weight"]
    for number, (note, options) in enumerate(cases.items()):
        run = train(out=str(number), rounds=0, **options)
        assert note in said(run)
        assert not torch.allclose(tiny.saved_weights(run)["classifier.weight"], before)
    assert "trained head" not in said(trained)


def test_a_new_head_is_not_fitted_in_closed_form(train):
    with pytest.raises(FedloomError, match="Leave one out"):
        train(new_head=True, head_init="solved")


def test_a_run_from_before_the_option_starts_with_a_new_head_as_it_did(trained, train):
    run = train(model=trained.path / "model", new_head=True, rounds=0)
    folder = RunFolder(run.path)
    expected = load_file(folder.weights_path(0))["classifier.weight"].clone()
    folder.config_path.write_text(re.sub(r"new_head = .*\n", "", folder.config_path.read_text()))
    settings, dataset = reload_dataset_for_analysis(folder)
    assert torch.equal(build_simulation(settings, dataset).runner.trainable.last.weight, expected)
