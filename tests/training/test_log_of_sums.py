"""The log of sums as the checkpoint of low-rank rounds."""

import crashing
import pytest
import tiny
from tiny import contents

import fedloom
from fedloom import FedloomError
from fedloom.runs import time_budget
from fedloom.runs.folder import RunFolder

LOW_RANK = {"compress": "lowrank:2", "clients": 3, "rounds": 6, "eval_every": 2, "dropout": 0.1}


@pytest.fixture
def stopped_after(train, monkeypatch, tmp_path):
    def run(round, **options):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            crashing.interrupt_in_round(patch, round, once_saved=True)
            train(**LOW_RANK | options)
        return RunFolder(tmp_path / "run")

    return run


@pytest.fixture
def saves_every_round(monkeypatch):
    monkeypatch.setattr(time_budget.TimeBudget, "is_due", lambda self: True)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def test_full_weights_are_saved_only_at_the_start_and_the_end(train):
    folder = RunFolder(train(**LOW_RANK, val=0).path)
    assert folder.logged_rounds() == list(range(7))
    assert folder.rounds_with("round") == [0, 6]
    assert folder.sums_path(1).stat().st_size < folder.weights_path(0).stat().st_size / 3


@pytest.mark.grid(every=4)
@pytest.mark.parametrize(
    "options",
    [{}, {"fraction": 0.7}, {"fault": "client-2:drop=0.5"}, {"head_init": "random", "embeddings": "trained"}],
    ids=str,
)
def test_a_resume_from_the_sums_alone_ends_in_the_same_bytes(stopped_after, train, options):
    folder = stopped_after(4, **options)
    assert (folder.last_round(), folder.rounds_with("round")) == (4, [0])
    fedloom.resume(folder.path, quiet=True)
    assert contents(folder.path) == contents(train(out="whole", **LOW_RANK | options).path)


def test_a_resume_from_weights_that_were_saved_on_the_time_budget_does_too(stopped_after, train, monkeypatch):
    whole = train(out="whole", **LOW_RANK)
    due = iter([False, True])
    monkeypatch.setattr(time_budget.TimeBudget, "is_due", lambda self: next(due, False))
    folder = stopped_after(4)
    assert folder.rounds_with("optimizer") == [2]
    fedloom.resume(folder.path, quiet=True)
    assert contents(folder.path) == contents(whole.path)


def test_saves_are_spaced_by_what_they_cost(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time_budget.time, "monotonic", lambda: now)
    budget = time_budget.TimeBudget()
    now = 299
    assert not budget.is_due()
    now = 300
    assert budget.is_due()
    with budget.saving():
        now += 10
    now += 999
    assert not budget.is_due()
    now += 1
    assert budget.is_due()


def test_an_interrupted_run_predicts_from_a_round_whose_weights_were_never_saved(stopped_after, train):
    options = {"val": 0, "schedule": "constant", "epochs": 0.5}
    run = fedloom.Run(stopped_after(4, **options).path)
    short = train(out="short", **LOW_RANK | options | {"rounds": 4})
    assert run.predict("fruit1 word3") == short.predict("fruit1 word3")


def test_damaged_weights_are_rebuilt_from_the_log(stopped_after, train, saves_every_round):
    folder = stopped_after(4)
    flip_a_byte(folder.optimizer_path(3))
    fedloom.resume(folder.path, quiet=True)
    assert tiny.model_bytes(folder.path) == tiny.model_bytes(train(out="whole", **LOW_RANK))


def test_the_rounds_from_a_damaged_sum_on_are_trained_again(stopped_after, train, caplog):
    folder = stopped_after(4)
    flip_a_byte(folder.sums_path(3))
    fedloom.resume(folder.path, quiet=True)
    assert "Going back to the checkpoint of round 2" in caplog.text
    assert contents(folder.path) == contents(train(out="whole", **LOW_RANK).path)


def test_a_resume_cannot_change_the_rank(stopped_after):
    folder = stopped_after(2)
    folder.config_path.write_text(folder.config_path.read_text().replace("lowrank:2", "lowrank:3"))
    with pytest.raises(FedloomError, match='Put compress = "lowrank:2" back'):
        fedloom.resume(folder.path, quiet=True)


def test_a_fork_starts_from_any_round_of_the_log(train):
    options = LOW_RANK | {"val": 0, "schedule": "constant", "epochs": 0.5, "head_init": "random"}
    parent = train(out="parent", **options)
    fork = train(out="fork", fork=parent.path, fork_round=3, rounds=0, head_init="random")
    assert tiny.model_bytes(fork) == tiny.model_bytes(train(out="short", **options | {"rounds": 3}))


def test_a_low_rank_fork_resumes_to_the_same_bytes(stopped_after, train):
    parent = train(out="parent")
    folder = stopped_after(3, fork=parent.path)
    fedloom.resume(folder.path, quiet=True)
    assert contents(folder.path) == contents(train(out="whole", fork=parent.path, **LOW_RANK).path)


def test_a_resumed_run_clips_again_as_it_did(stopped_after, train, monkeypatch):
    monkeypatch.setattr("fedloom.algorithms.clipping._TIMES_THE_MEDIAN", 0.5)
    folder = stopped_after(3, limit=120)
    fedloom.resume(folder.path, quiet=True)
    assert contents(folder.path) == contents(train(out="whole", limit=120, **LOW_RANK).path)
