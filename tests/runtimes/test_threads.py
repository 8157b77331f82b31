"""Clients that run in threads give what they give in turn."""

import threading

import pytest
import tiny
import torch

from fedloom.models import memory
from fedloom.models.runner import ModelRunner
from fedloom.runtimes.threads import Job, run_jobs, thread_count

SHARED = {
    "clients": 6,
    "threads": 2,
    "optimizer": "sgd",
    "lr": 0.05,
    "dropout": 0.1,
    "limit": 60,
    "rounds": 1,
    "micro_batch": 64,
}


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def pass_threads(monkeypatch):
    """The threads in which the model has run."""
    names = set()
    features = ModelRunner.features

    def note(self, *arguments):
        names.add((threading.current_thread() is threading.main_thread(), id(self)))
        return features(self, *arguments)

    monkeypatch.setattr(ModelRunner, "features", note)
    return names


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("label", {"algorithm": "fedsgd", "pooling": "mean", "micro_batch": 512, "clients": 12, "epochs": 1}),
        ("spans", {"algorithm": "scaffold", "batch_size": 8}),
        ("target", {"algorithm": "fedavg", "tune": "lora", "cache_mb": 0, "val": 0}),
        ("label", {"algorithm": "fedavg", "batch_size": 8, "head_init": "random", "pooling": "first"}),
        ("text", {"algorithm": "fedsgd", "compress": "int8"}),
        ("label", {"algorithm": "ditto", "batch_size": 8}),
    ],
)
def test_the_weights_and_the_scores_are_the_same_with_dropout_too(bench, job, pass_threads, form, options):
    def run(parallel_clients):
        each = bench(**job(form) | SHARED | options)
        each.runner.parallel_clients = parallel_clients
        pass_threads.clear()
        return each.run() - each.start, each.records[-1]["clients"]

    expected, expected_clients = run(1)
    assert len(pass_threads) == 1
    state = torch.get_rng_state()
    found, found_clients = run(2)
    assert len({runner for is_main, runner in pass_threads if not is_main}) >= 2
    assert tiny.relative_error(found, expected) < 1e-3
    assert list(found_clients) == list(expected_clients)
    for name, record in expected_clients.items():
        assert found_clients[name]["train_loss"] == pytest.approx(record["train_loss"], rel=1e-3)
        if record["val"]:
            assert found_clients[name]["val"]["loss"] == pytest.approx(record["val"]["loss"], rel=1e-3)
    assert torch.equal(run(2)[0], found)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(("tokens", "expected"), [([5, 5], 2), ([9, 1], 1), ([4, 3, 2, 1], 2), ([5], 1), ([0, 0], 1)])
def test_threads_are_used_only_if_the_jobs_keep_them_busy(bench, tokens, expected):
    runner = bench(threads=2).runner
    runner.parallel_clients = 2
    assert thread_count([Job([], count, print) for count in tokens], runner) == expected


def test_an_error_in_one_thread_stops_the_other_and_is_raised(bench):
    runner = bench(threads=2).runner
    runner.parallel_clients = 2
    on_work = runner.on_work

    def endless(own):
        while True:
            own.on_work(1)

    with pytest.raises(ZeroDivisionError):
        run_jobs([Job(["a"], 9, lambda own: 1 / 0), Job(["b"], 10, endless)], runner, 2, print)
    assert runner.on_work is on_work


@pytest.mark.parametrize(
    ("options", "free_bytes", "expected"),
    [
        ({}, 1e10, 2),
        ({}, 2e7, 1),
        ({"threads": 1}, 1e10, 1),
        ({"defaults": "0.1"}, 1e10, 1),
        ({"checkpointing": "on"}, 1e10, 1),
        ({"reference": True}, 1e10, 1),
    ],
)
def test_a_wide_model_takes_a_thread_for_each_core_if_they_fit(bench, monkeypatch, options, free_bytes, expected):
    assert bench(threads=2).runner.parallel_clients == 1
    monkeypatch.setattr(memory, "_MIN_PARALLEL_WIDTH", 1)
    monkeypatch.setattr(memory, "free_bytes", lambda device: free_bytes)
    runner = bench(**{"threads": 2} | options).runner
    assert runner.parallel_clients == expected

    monkeypatch.setattr(memory, "free_bytes", lambda device: 1e10 + 2e7 - free_bytes)
    assert bench(**options | runner.options()).runner.parallel_clients == expected  # as when it is resumed
