"""What a run under differential privacy chooses, forecasts and reports by default."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

import fedloom
from fedloom import FedloomError
from fedloom.client.noised_head import DirectionSummer
from fedloom.config.plan import Release
from fedloom.privacy.dp import lda_head
from fedloom.protocol.messages import Describe, SumDirections, Train
from fedloom.runs.journal import Journal
from fedloom.server.dp_budget import calibrate_noise
from fedloom.training import noised_scores

PRIVATE = {"dp": "sample", "epsilon": 3, "labels": list(tiny.TOPICS), "clients": 2}
BY_DEFAULT = PRIVATE | {"rounds": None, "lr": None}


def rows_file(tmp_path, count):
    return tiny.write_csv(tmp_path / f"{count}.csv", tiny.make_rows(count))


def test_a_run_that_would_be_near_chance_stops_and_names_what_would_do(train, tmp_path):
    few = rows_file(tmp_path, 80)
    with pytest.raises(FedloomError, match="near chance") as stop:
        train(few, **BY_DEFAULT, test=0)
    assert not (tmp_path / "run").exists()
    epsilon, rows = map(int, re.search(r"--epsilon (\d+), or about (\d+) distinct rows", str(stop.value)).groups())

    def forecast_of(data, out, **options):
        notes = " ".join(train(data, out, **BY_DEFAULT | options, test=0).summary()["notes"])
        return float(re.search(r"signal will be (\S+) times its noise", notes)[1])

    assert forecast_of(few, "epsilon", epsilon=epsilon) == pytest.approx(5.3, abs=0.35)
    assert forecast_of(rows_file(tmp_path, rows), "rows") == pytest.approx(5.2, abs=0.35)
    assert forecast_of(few, "insisted", accept_noise=True) < 2


def test_the_forecast_is_the_noise_that_the_heads_sum_gets(train, tmp_path, monkeypatch):
    deviations = []
    solve = lda_head.discriminant
    monkeypatch.setattr(lda_head, "discriminant", lambda *given: deviations.append(given[2]) or solve(*given))
    run = train(rows_file(tmp_path, 600), **BY_DEFAULT, test=0).summary()
    units = sum(client["train_rows"] for client in run["clients"])
    assert f"signal will be {units / 3 / (32**0.5 * deviations[0]):.3g} times" in " ".join(run["notes"])


@pytest.mark.grid(every=5)
@pytest.mark.parametrize(
    ("rows", "options", "rounds"),
    [
        (600, {}, 0),
        (600, {"lr": 1e-3}, 20),
        (600, {"tune": "lora"}, 20),
        (600, {"defaults": "0.1"}, 20),
        (600, {"head_init": "random"}, 20),
    ],
    ids=str,
)
def test_a_head_of_few_classes_gets_the_whole_budget_unless_rounds_are_asked_for(
    bench, tmp_path, rows, options, rounds
):
    assert bench(rows_file(tmp_path, rows), **BY_DEFAULT | options).plan.rounds == rounds


@pytest.mark.parametrize(("classes", "epsilon", "rounds"), [(5, 8, 20), (5, 0.5, 0), (4, 8, 0)])
def test_rounds_follow_the_head_if_the_classes_are_many_and_stand_out_from_the_noise(
    bench, tmp_path, classes, epsilon, rounds
):
    labels = [f"class {number}" for number in range(classes)]
    rows = [(text, labels[index % classes]) for index, (text, _) in enumerate(tiny.make_rows(600))]
    options = BY_DEFAULT | {"labels": labels, "epsilon": epsilon, "accept_noise": True}
    plan = bench(tiny.write_csv(tmp_path / "rows.csv", rows), **options).plan
    assert (plan.rounds, plan.lr) == (rounds, 0.01)


def test_a_taggers_noised_head_finds_its_spans(train, job, tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.privacy.dp.noise.uniform", np.random.default_rng(0).random)
    data = job("spans")
    public = tmp_path / data["data"].name
    public.write_text(data["data"].read_text().split("\n\n", 1)[1])
    labels = list(fedloom.inspect(data["data"])["labels"])
    options = data | {"labels": labels, "test": public, "rounds": None, "lr": None, "clients": 1}
    exact = train(out="exact", tune="head", **options).summary()["test"]
    options |= {"dp": "sample", "epsilon": 50, "accept_noise": True, "tune": "head"}
    scores = [train(out=f"private-{draw}", **options).summary()["test"]["f1"] for draw in range(3)]
    assert sorted(scores)[1] > 0.5 * exact["f1"] > 0


def test_a_run_that_is_killed_between_the_heads_sums_spends_nothing_twice(train, tmp_path, monkeypatch):
    sums = DirectionSummer.sums

    def stop_in_the_second_sum(summer, request):
        if request.centre is not None and summer._client.name == "client-2":
            raise KeyboardInterrupt
        return sums(summer, request)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DirectionSummer, "sums", stop_in_the_second_sum)
        train(rows_file(tmp_path, 600), **BY_DEFAULT)
    run = fedloom.resume(tmp_path / "run", quiet=True).summary()
    assert run["status"] == "finished"
    assert 2.9 < run["privacy"]["epsilon"] <= 3
    journals = list((tmp_path / "run").rglob("journal.jsonl"))
    assert [len(Journal(path).entries("release")) for path in journals] == [2, 2, 2]


@pytest.mark.parametrize(("options", "units"), [({}, 20), ({"defaults": "0.1"}, 60)])
def test_copies_of_a_text_are_one_unit(bench, tmp_path, options, units):
    rows = tiny.make_rows(20)
    data = tiny.write_csv(
        tmp_path / "rows.csv", [*rows, *rows, *[(text.replace(" ", "  "), label) for text, label in rows]]
    )
    client = bench(data, **PRIVATE | options | {"clients": 1}, test=0).clients["client-1"]
    assert len(np.unique(client.client.examples["train"].units)) == client.answer(Describe()).weight == units


def test_one_more_row_changes_neither_a_clients_description_nor_the_scale_of_its_noise(bench, tmp_path):
    seen = []
    for count in (41, 49):
        each = bench(rows_file(tmp_path, count), **PRIVATE | {"clients": 1}, test=0, tune="full", dp_noise=50)
        client = each.clients["client-1"]
        update = client.answer(Train(1, 0, each.plan, each.start, release=Release(50.0, 0.5)))
        seen.append((client.answer(Describe()), update.weight, update.count))
        assert float(update.values.std()) == pytest.approx(50 / (0.5 * 50), rel=0.02)
    assert seen[0] == seen[1]


@pytest.mark.parametrize(("defaults", "delta"), [("0.2", 1 / 200_000), ("0.1", 1e-5)])
def test_delta_is_well_under_one_over_the_units(bench, defaults, delta):
    each = bench(**PRIVATE, defaults=defaults, head_init="random")
    clients = [replace(client, weight=10_000) for client in each.federation.clients.described.values()]
    assert calibrate_noise(replace(each.plan, delta=None), clients, each.layout).delta == delta


def test_held_out_scores_are_noised_once_and_lie_near_the_exact_ones(train, cli, tmp_path, monkeypatch):
    noised = []
    add_noise = noised_scores.add_noise
    monkeypatch.setattr(noised_scores, "add_noise", lambda *given: noised.append(given[1]) or add_noise(*given))
    data = rows_file(tmp_path, 1000)
    run = train(data, **BY_DEFAULT, test=0.4)
    scores = run.summary()["test"]
    assert set(scores) == {"rows", "is_noised", "intervals", "loss", "accuracy"}
    assert noised == [pytest.approx(2 * 1.39, rel=0.02)]  # four sums, at the noise multiplier of ε = 3
    assert scores["accuracy"] == pytest.approx(run.evaluate(data, quiet=True)["test"]["accuracy"], abs=0.12)
    assert "with noise added to that score" in " ".join(cli("show", run.path)[1].split())

    (run.path / "results.json").unlink()
    assert fedloom.resume(run, quiet=True).summary()["test"] == scores
    assert len(noised) == 1


@pytest.mark.parametrize("form", ["label", "labels", "spans", "text"])
def test_one_unit_adds_at_most_1_to_each_sum_behind_the_scores(bench, job, form):
    each = bench(**job(form), clients=1)
    examples = each.clients["client-1"].examples["train"]
    names = ["loss", *noised_scores._SHARES_BY_FORM.get(form, ())]
    one_unit = replace(examples, groups=np.zeros(len(examples)))
    for scale in (1.0, 1e6, torch.nan):
        each.runner.bind(each.start * scale)
        sums = noised_scores.bounded_sums(each.simulation.task, each.runner, one_unit, names)
        assert sums.min() >= 0 and sums.max() == 1


def test_no_exact_figure_of_the_rows_is_in_the_summary(train, tmp_path):
    rows = [*tiny.make_rows(617), *[("", "fruit")] * 7, (" ".join(["fruit1"] * 600), "fruit")]
    data = tiny.write_csv(tmp_path / "rows.csv", rows)
    options = BY_DEFAULT | {"windows": 1, "max_length": 16}
    summary = train(data, **options).summary()
    assert all(client[f"{split}_rows"] % 10 == 0 for client in summary["clients"] for split in ("train", "test"))
    assert not re.search(r"\b(618|625|cut|Skipped)\b", json.dumps(summary["notes"]))
    assert summary["skipped"] == {}
    earlier = train(data, "earlier", **options | {"defaults": "0.1", "tune": "head"}).summary()
    assert re.search(r"\b618\b", json.dumps(earlier["notes"]))
    assert earlier["skipped"]


def test_under_client_level_privacy_only_a_public_file_is_scored(train, topics, tmp_path):
    options = {"dp": "client", "epsilon": 8, "clients": 3, "accept_noise": True, "rounds": 1}
    assert train(**options).summary()["test"] is None
    assert "confusion" in train(out="public", test=rows_file(tmp_path, 50), **options).summary()["test"]
    with pytest.raises(FedloomError, match="taken as public, and it holds the rows of a training file"):
        train(out="refused", test=topics, **options)


def test_a_partition_gives_all_the_copies_of_a_text_to_one_client(bench, tmp_path):
    data = tiny.write_csv(tmp_path / "rows.csv", tiny.make_rows(40) * 5)
    dataset = bench(data, **PRIVATE | {"clients": 4}, test=0).dataset
    texts = [{dataset.texts[row] for row in splits["train"]} for splits in dataset.clients.values()]
    assert sum(map(len, texts)) == 40


def test_the_forecast_counts_only_the_rows_that_the_head_is_solved_from(train, tmp_path):
    with pytest.raises(FedloomError, match="with --head-rows as high"):
        train(rows_file(tmp_path, 600), **BY_DEFAULT, head_rows=50)


def test_a_stored_configuration_gets_new_noise_for_another_budget(train, tmp_path):
    first = train(rows_file(tmp_path, 600), **PRIVATE, test=0)
    again = fedloom.train(config=first.path / "config.toml", epsilon=4, out=tmp_path / "again", quiet=True).summary()
    assert 3.9 < again["privacy"]["epsilon"] <= 4


def test_features_that_are_not_kept_are_computed_again(bench, monkeypatch):
    each = bench(**PRIVATE)
    first = SumDirections(0, 1.0, each.start, Release(4.0))
    second = replace(first, centre=torch.zeros(32, dtype=torch.float64))
    expected = DirectionSummer(each.clients["client-1"].client, is_one_unit=False).sums(second)
    monkeypatch.setattr("fedloom.client.noised_head._OUTPUTS_PER_CHUNK", 10)
    monkeypatch.setattr("fedloom.client.noised_head._MAX_KEPT_BYTES", 2 * 10 * 32 * 4)
    summer = DirectionSummer(each.clients["client-1"].client, is_one_unit=False)
    summer.sums(first)
    assert [len(kept) for kept in summer._features.values()] == [2]
    assert tiny.relative_error(summer.sums(second), expected) < 1e-5
