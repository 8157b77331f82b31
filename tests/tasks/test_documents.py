"""Classification beyond one short text and one label: windows, pairs, several labels, thresholds."""

import csv
import json
import random
from functools import reduce
from operator import add

import numpy as np
import pytest
import tiny
import torch
import transformers
from sklearn import metrics

from fedloom.cli.print_predictions import write_table
from fedloom.tasks.classify import MultiLabel
from fedloom.tasks.metrics import curves


def stock(run):
    folder = run.path / "model"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def test_windows_find_what_truncation_cuts_off_and_pool_by_the_mean_logit(train, tmp_path):
    rows = [(f"{' '.join(tiny.FILLER[:20])} {text}", label) for text, label in tiny.make_rows(200)]
    options = {"data": tiny.write_csv(tmp_path / "notes.csv", rows), "max_length": 12, "clients": 2, "test": 0.3}
    options |= {"algorithm": "fedsgd", "rounds": 30, "dropout": 0, "head_init": "random", "lr": 5e-3, "epochs": 0.3}
    options |= {"embeddings": "trained", "compress": "none"}  # the model's weights are random
    cut, whole = train(out="cut", **options, windows=1), train(**options)
    assert "200 texts are cut at 12 tokens; --windows 7 would cut none." in cut.summary()["notes"]
    (note,) = [note for note in whole.summary()["notes"] if " windows" in note]
    assert note.startswith("Texts of over 12 tokens, which are read in up to 8 windows: 200.")
    text_lengths = np.array([len(text.split()) for text, _ in rows])
    tokens_read = text_lengths + 2 * np.ceil(text_lengths / 10)
    assert note.endswith(f"Expect {tokens_read.mean() / 12:.1f} times the work of --windows 1.")
    assert "windows = 8" in (whole.path / "config.toml").read_text()
    assert cut.summary()["test"]["accuracy"] < 0.55 < 0.75 < whole.summary()["test"]["accuracy"]

    (model, tokenizer), words = stock(whole), rows[0][0].split()
    windows = tokenizer(
        [" ".join(words[at : at + 10]) for at in range(0, len(words), 10)], padding=True, return_tensors="pt"
    )
    expected = model(**windows).logits.mean(0).softmax(0).tolist()
    assert list(whole.predict(rows[0][0])[0]["scores"].values()) == pytest.approx(expected, abs=1e-5)


def test_a_pair_is_read_as_the_tokenizer_pairs_it(train, cli, piece_model, tmp_path):
    rows = [(text, label + "0", label) for text, label in tiny.make_rows(60)]
    data = tiny.write_csv(tmp_path / "pairs.csv", rows, ("premise", "claim", "label"))
    run = train(data, model=piece_model("bert"), text="premise", pair="claim", clients=2, max_length=20)
    (model, tokenizer), pair = stock(run), ("word1 " * 30, "fruit0")
    expected = model(**tokenizer(*pair, truncation=True, return_tensors="pt")).logits[0].softmax(0).tolist()
    (found,) = json.loads(cli("predict", run.path, *pair, "--json")[1])["predictions"]
    assert list(found["scores"].values()) == pytest.approx(expected, abs=1e-4)
    assert json.loads(cli("predict", run.path, "--json", file=data)[1])["predictions"][0]["pair"] == rows[0][1]
    assert "two arguments for each" in cli("predict", run.path, "one")[2]


def test_multi_label_scores_summed_over_clients_equal_scikit_learns():
    draw, task = np.random.default_rng(0), MultiLabel(tuple("abcde"))
    truth = draw.random((900, 5)) < np.linspace(0.05, 0.5, 5)
    logits = draw.normal(size=truth.shape) + 2 * truth - 1
    parts = zip(torch.from_numpy(logits).chunk(3), torch.from_numpy(truth).chunk(3), strict=True)
    client_counts = [task.count(x, y, full=True) for x, y in parts]
    found = task.report({name: reduce(add, (each[name] for each in client_counts)) for name in client_counts[0]})
    for average in ("micro", "macro"):
        assert found[f"{average}_f1"] == pytest.approx(metrics.f1_score(truth, logits > 0, average=average))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(truth, logits > 0))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(truth, logits), abs=2e-4)


@pytest.mark.parametrize("seed", range(4))
def test_thresholds_are_the_best_on_scikit_learns_curve(seed):
    draw = np.random.default_rng(seed)
    truth = draw.random(400) < 0.15
    odds = np.round(draw.normal(size=400) + 2 * truth - 3, 1)
    (counted,) = curves.label_histograms(
        curves.histograms(torch.from_numpy(odds[:, None]), torch.from_numpy(truth[:, None]))
    )
    precision, recall, _ = metrics.precision_recall_curve(truth, odds)
    best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
    assert metrics.f1_score(truth, odds > curves.threshold(counted, "f1")) == pytest.approx(best)
    for wanted in (0.5, 0.9, 1):
        said = odds > curves.threshold(counted, f"recall:{wanted}")
        false, true, _ = metrics.roc_curve(truth, odds, drop_intermediate=False)
        assert metrics.recall_score(truth, said) >= wanted
        assert said[~truth].mean() == pytest.approx(false[true >= wanted].min())


def test_a_wanted_recall_is_met_on_validation_data_by_the_stock_model(train, tmp_path):
    def write(name, seed):
        draw = random.Random(seed)
        rows = [
            (text, "yes" if label == "fruit" and draw.random() < 0.7 else "no")
            for text, label in tiny.make_rows(200, seed)
        ]
        return rows, tiny.write_csv(tmp_path / name, rows)

    (_, data), (rows, val) = write("train.csv", 0), write("val.csv", 1)
    recalls = []
    for name, more in [("plain", {}), ("wanted", {"threshold": "recall:0.95"})]:
        run = train(data, out=name, val=val, clients=2, rounds=0, **more)
        classify = transformers.pipeline("text-classification", str(run.path / "model"), device="cpu")
        recalls.append(
            np.mean([each["label"] == "yes" for each in classify([t for t, label in rows if label == "yes"])])
        )
    assert recalls[0] < 0.8 < 0.95 <= recalls[1] < 1
    assert 0 < run.summary()["thresholds"]["yes"] < 0.5


def test_several_labels_get_thresholds_that_raise_validation_f1(train, job):
    options = job("labels") | {"clients": 2, "rounds": 0, "limit": 50}
    options |= {"val": options["data"], "test": options["data"]}
    plain, tuned = train(out="plain", **options, threshold="none"), train(**options)
    assert tuned.summary()["test"]["macro_f1"] > plain.summary()["test"]["macro_f1"]
    (found,) = tuned.predict("fruit1 fruit2 sport1")
    assert set(found["labels"]) == {label for label, share in found["scores"].items() if share > 0.5}


def test_text_that_starts_like_a_formula_stays_text_in_a_written_table(trained, cli, tmp_path):
    texts, out = ["=1+1", "+cmd|x", "@SUM(A1)", " =A1", "\t-2", 'a, "b"\nc', "é = 1"], tmp_path / "out.csv"
    assert cli("predict", trained.path, *texts, out=out)[0] == 0
    with out.open(encoding="utf-8-sig", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["'" + text for text in texts[:5]] + texts[5:]
    before = out.read_bytes()
    assert "already exists" in cli("predict", trained.path, "a", out=out)[2]
    assert out.read_bytes() == before


def test_a_negative_class_is_no_formula(tmp_path):
    write_table(tmp_path / "out.csv", [{"text": "-1", "label": label} for label in ("-1", "-1+A1")])
    assert (tmp_path / "out.csv").read_text().splitlines()[1:] == ['"\'-1","-1"', '"\'-1","\'-1+A1"']
