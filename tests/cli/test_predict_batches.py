"""`predict` writes each batch of rows before it predicts the next."""

import csv
import json
import stat
import weakref

import pytest
import tiny

from fedloom.errors import FedloomError
from fedloom.training.best_model import TrainedModel
from fedloom.training.inference import predict as inference

TEXTS = [text for text, _ in tiny.make_rows(23, seed=5)]


class Watched(dict):
    """Unlike a plain dict, it can be referred to weakly."""


@pytest.fixture
def run(train, monkeypatch):
    monkeypatch.setattr(inference, "_BATCH_ROWS", 5)
    return train(rounds=0)


def test_batches_keep_the_rows_and_their_order(run, cli, tmp_path):
    alone = [run.predict(text)[0] for text in TEXTS]
    code, printed, _ = cli("predict", run.path, *TEXTS, "--json", out=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert code == 0
    assert printed == json.dumps({"run": str(run.path), "predictions": run.predict(TEXTS)}) + "\n"
    assert printed == cli("predict", run.path, *TEXTS, "--json")[1]
    assert [(row["text"], row["label"]) for row in table] == [(each["text"], each["label"]) for each in alone]
    assert [float(row["score"]) for row in table] == pytest.approx([each["score"] for each in alone], abs=1e-4)
    assert stat.S_IMODE((tmp_path / "out.csv").stat().st_mode) == 0o600


@pytest.mark.parametrize("flags", [[], ["--json"], ["--out", "out.csv"], ["--json", "--out", "out.csv"]], ids=str)
def test_written_predictions_are_not_kept(run, cli, flags, monkeypatch, tmp_path):
    predict = TrainedModel.predict
    made = []
    alive = []

    def watching(self, corpus):
        alive.append(sum(each() is not None for each in made))
        found = list(map(Watched, predict(self, corpus)))
        made.extend(map(weakref.ref, found))
        return found

    monkeypatch.setattr(TrainedModel, "predict", watching)
    monkeypatch.chdir(tmp_path)
    assert cli("predict", run.path, *TEXTS, *flags)[0] == 0
    assert len(alive) == 5
    assert max(alive) <= 1


def test_a_failure_in_a_later_batch_leaves_no_file_and_prints_no_json(run, cli, monkeypatch, tmp_path):
    predict = TrainedModel.predict

    def failing(self, corpus):
        if corpus.texts[0] != TEXTS[0]:
            raise FedloomError("The second batch failed.")
        return predict(self, corpus)

    monkeypatch.setattr(TrainedModel, "predict", failing)
    (tmp_path / "out").mkdir()
    code, printed, errors = cli("predict", run.path, *TEXTS, "--json", out=tmp_path / "out" / "out.csv")
    assert code != 0
    assert "The second batch failed." in errors
    assert "predictions" not in printed
    assert list((tmp_path / "out").iterdir()) == []


def test_each_batch_draws_its_own_samples(train, job, monkeypatch):
    monkeypatch.setattr(inference, "_BATCH_ROWS", 1)
    run = train(**job("text"), rounds=1)
    found = run.predict(["we met"] * 3, temperature=1.0, max_new_tokens=10)
    assert len({each["output"] for each in found}) == 3
    assert run.predict(["we met"] * 3, temperature=1.0, max_new_tokens=10) == found
