"""Forecasts of disk, against the folders of real runs; and what the forecast of memory counts."""

import math
import os
import re
from dataclasses import replace

import pytest
import tiny
import transformers

import fedloom
from fedloom import resources
from fedloom.data.dataset import load_server_dataset
from fedloom.simulation.simulation import build_simulation
from fedloom.training.forecast import resources as forecast_resources
from fedloom.training.forecast import traffic
from fedloom.training.forecast.disk import DiskForecast, forecast_disk
from fedloom.training.forecast.memory import memory_to_come


@pytest.fixture
def measured(train, tmp_path, monkeypatch):
    """Return a function that makes a run, and gives its forecast and the most that its folder held."""
    forecasts = []
    sizes = []

    def noted_forecast(*run):
        forecasts.append(forecast_disk(*run))
        return forecasts[-1]

    def measure(descriptor):
        """Each file is synced before it replaces another, and before older ones are deleted."""
        blocks = [math.ceil(path.stat().st_size / 4096) for path in (tmp_path / "run").rglob("*")]
        sizes.append(4096 * sum(blocks))

    def run(**options):
        train(**options)
        return forecasts[0], max(sizes)

    monkeypatch.setattr(forecast_resources, "forecast_disk", noted_forecast)
    monkeypatch.setattr(os, "fsync", measure)
    return run


def check_bounds(forecast, peak):
    assert forecast.least <= peak <= forecast.most <= 2 * peak


@pytest.mark.grid(every=10)
@pytest.mark.parametrize(
    "options",
    [
        {"rounds": 30, "algorithm": "fedsgd"},
        {"rounds": 6, "algorithm": "fedavg", "baselines": True, "baseline_clients": 1, "unseen": "client-1"},
        {"rounds": 6, "algorithm": "scaffold", "fraction": 0.5, "personalize": "finetune"},
        {"rounds": 4, "tune": "lora", "secure": True, "server_optimizer": "adam"},
        {"rounds": 4, "dp": "client", "epsilon": 8, "secure": True, "accept_noise": True},
        {"rounds": None, "lr": None, "dp": "sample", "epsilon": 8, "labels": "fruit,sport,tool", "accept_noise": True},
        {"rounds": 1, "personalize": "adapter", "compress": "topk"},
        {"rounds": 3, "algorithm": "ditto"},
        {"rounds": 3, "algorithm": "ditto", "compress": "topk"},
        {"rounds": None, "lr": None, "tune": "head", "personalize": "head"},
    ],
    ids=str,
)
def test_the_disk_forecast_is_an_upper_bound_within_twice_the_peak(measured, options):
    check_bounds(*measured(clients=4, **options))


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    "options",
    [
        {"tune": "lora"},
        {"algorithm": "scaffold", "personalize": "finetune"},
        {"algorithm": "ditto", "compress": "topk"},
    ],
    ids=str,
)
def test_the_disk_forecast_is_close_where_the_weights_outweigh_the_records(measured, tmp_path, options):
    model = tiny.make_model("bert", tmp_path / "model")
    wider = transformers.AutoConfig.from_pretrained(model, hidden_size=256, intermediate_size=512)
    transformers.AutoModel.from_config(wider).save_pretrained(model)
    forecast, peak = measured(model=model, clients=2, limit=30, **options)
    assert forecast.least <= peak <= forecast.most <= 1.1 * peak


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("form", ["labels", "spans", "target", "chat"])
def test_the_disk_forecast_holds_for_every_task(measured, job, form):
    check_bounds(*measured(clients=3, rounds=1, **job(form)))


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("labels", [100, 300])
def test_the_disk_forecast_holds_for_many_labels(measured, tmp_path, labels):
    rows = [(f"{text} {row}", f"ярлык {row % labels}") for row, (text, _) in enumerate(tiny.make_rows(4 * labels))]
    data = tiny.write_csv(tmp_path / "labels.csv", rows)
    forecast, peak = measured(data=data, clients=5, rounds=1, test=0.5, personalize="head", personal_epochs=1)
    assert peak <= forecast.most <= 2.5 * peak  # how many labels a client's scores list depends on the predictions


@pytest.mark.parametrize(("most", "words"), [(1_400_001, "2 MB"), (1_410_000_000, "1.5 GB"), (3_000_000, "3 MB")])
def test_the_bound_is_rounded_up(bench, tmp_path, monkeypatch, most, words):
    each = bench()
    monkeypatch.setattr(forecast_resources, "forecast_disk", lambda *_: DiskForecast(0, most))
    assert (
        f"up to {words} of disk"
        in forecast_resources.check_resources(each.config, each.plan, each.simulation, tmp_path)[0]
    )


def test_the_memory_forecast_counts_the_vectors_of_baselines_and_of_a_server_optimiser(bench):
    each = bench(algorithm="fedavg", head_init="random", head_rows=10**6)
    weights = 4 * each.layout.size
    plain = memory_to_come(each.config, each.plan, each.simulation)
    with_adam = replace(each.plan, server_optimizer="adam", server_epsilon=1e-3)
    assert memory_to_come(each.config, with_adam, each.simulation) - plain == pytest.approx(2 * weights)
    with_baselines = each.config.model_copy(update={"baselines": True})
    assert memory_to_come(with_baselines, each.plan, each.simulation) - plain >= 6 * weights


def test_the_memory_forecast_counts_every_worker(bench):
    each = bench()
    one, _ = forecast_resources.forecast_memory(each.config, each.plan, each.simulation)
    three, _ = forecast_resources.forecast_memory(
        each.config.model_copy(update={"workers": 3}), each.plan, each.simulation
    )
    assert three == pytest.approx(3 * one, rel=0.05)


@pytest.mark.parametrize(("available", "warnings"), [(10**7, ["10 MB"]), (10**12, [])])
def test_a_run_warns_when_its_container_has_too_little_memory(bench, tmp_path, monkeypatch, available, warnings):
    each = bench()
    monkeypatch.setattr(resources, "available_memory", lambda: available)
    said = " ".join(forecast_resources.check_resources(each.config, each.plan, each.simulation, tmp_path))
    assert re.findall(r"Only (.*) of memory is free", said) == warnings


def test_the_forecasts_count_a_personal_model_and_a_residual_for_each_client(bench):
    fedavg = bench(algorithm="fedavg", rounds=2, micro_batch=64)  # so that a pass is as large, shared or not
    ditto_config = fedavg.config.model_copy(update={"algorithm": "ditto"})
    ditto = replace(fedavg.plan, algorithm="ditto", mu=0.1)
    with_topk = replace(ditto, compress="topk")
    state_files = 2 * len(fedavg.simulation.dataset.clients)
    personal_model = 4 * fedavg.layout.size
    residual = 4 * fedavg.layout.trained

    runs = [(fedavg.config, fedavg.plan), (ditto_config, ditto), (ditto_config, with_topk)]
    disk = [forecast_disk(config, plan, fedavg.simulation).least for config, plan in runs]
    assert disk[1] - disk[0] == state_files * personal_model
    assert disk[2] - disk[1] == state_files * residual
    memory = [memory_to_come(config, plan, fedavg.simulation) for config, plan in runs]
    assert memory[1] - memory[0] >= 3 * personal_model
    assert memory[2] - memory[1] == pytest.approx(3 * residual)


def test_a_server_of_real_sites_counts_nothing_that_the_sites_hold(bench, tmp_path):
    run = bench(algorithm="ditto", rounds=2)
    sites = run.federation.clients.described
    dataset = load_server_dataset(
        run.config.model_copy(update={"labels": run.simulation.dataset.label_names}), "label", {}
    )
    server = build_simulation(run.config, dataset)

    simulated = forecast_disk(run.config, run.plan, run.simulation)
    served = forecast_disk(run.config, run.plan, server, sites)
    assert simulated.least - served.least == 2 * len(sites) * 4 * run.layout.size
    assert served.least < served.most < simulated.most
    assert (
        0 < memory_to_come(run.config, run.plan, server, sites) < memory_to_come(run.config, run.plan, run.simulation)
    )
    assert forecast_resources.check_resources(run.config, run.plan, server, tmp_path, sites)[0].startswith(
        "Expect about"
    )


@pytest.mark.grid(every=5)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fraction": 0.5, "eval_every": 2},
        {"tune": "lora", "algorithm": "scaffold"},
        {"algorithm": "fedavg", "compress": "int8", "head_init": "random"},
        {"algorithm": "fedsgd", "compress": "topk:0.1", "val": 0, "head_init": "random"},
    ],
    ids=str,
)
def test_inspect_and_train_forecast_the_bytes_that_a_client_moves(train, topics, quick, monkeypatch, options):
    monkeypatch.setattr(traffic, "_EXCHANGE_BYTES_UP", 0)  # a run counts only the tensors
    monkeypatch.setattr(traffic, "_EXCHANGE_BYTES_DOWN", 0)
    options = {"clients": 4, "rounds": 16, "link": 0.5} | options
    summary = train(**options).summary()
    forecast = summary["traffic"]
    for key in ("bytes_up", "bytes_down"):
        assert forecast[key] == pytest.approx(sum(each[key] for each in summary["rounds"]) / 4, rel=0.15)
    assert forecast["hours"] == pytest.approx(8 * (forecast["bytes_up"] + forecast["bytes_down"]) / 0.5e6 / 3600, 1e-3)
    assert fedloom.inspect(topics, model=quick["model"], **options)["traffic"].items() >= forecast.items()
