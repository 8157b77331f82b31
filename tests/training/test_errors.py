"""An error stops a run so that it can be resumed. Only a drop-out, a refusal or a non-finite reply drops a client."""

import json
import logging
import sys

import pytest
import tiny
import torch
from tiny import contents

import fedloom
from fedloom import FedloomError
from fedloom.client.client import Client
from fedloom.models.runner import ModelRunner

FAULTY_PLUGINS = """
import itertools, os, sys

calls = itertools.count()


def fail_if_told():
    if os.environ.get("PLUGIN_FAILS"):
        raise ValueError("a mistake of the researcher's")


class MostClientsFail:
    def __init__(self):
        self.fails = next(calls) % 6 > 0

    def loss(self, logits, targets, usual):
        if self.fails:
            fail_if_told()
        return usual(logits, targets)


class GradientFails:
    def gradient(self, gradient, weights, start):
        fail_if_told()


class CannotBeMade(GradientFails):
    def __init__(self):
        fail_if_told()


class Exits:
    def loss(self, logits, targets, usual):
        if os.environ.get("PLUGIN_FAILS"):
            sys.exit(0)
        return usual(logits, targets)


class BreaksBackward:
    def loss(self, logits, targets, usual):
        odds = logits.exp()
        if os.environ.get("PLUGIN_FAILS"):
            odds += 1
        return usual(odds.log(), targets)


class ReturnsNothing:
    def loss(self, logits, targets, usual):
        usual(logits, targets)


def aggregator(updates):
    import torch

    fail_if_told()
    return torch.cat([part.mean(0) for part in updates.slices()])
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_PLUGINS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PLUGIN_FAILS", "1")
    yield
    sys.modules.pop("faulty", None)


@pytest.mark.grid(every=5)
@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"algorithm": "faulty:MostClientsFail"}, "in fail_if_told"),
        ({"algorithm": "faulty:GradientFails"}, "in fail_if_told"),
        ({"algorithm": "faulty:CannotBeMade"}, "in __init__"),
        ({"algorithm": "faulty:Exits"}, "sys.exit(0)"),
        ({"aggregate": "faulty:aggregator"}, "in aggregator"),
    ],
)
def test_a_plugins_error_stops_the_run_with_its_traceback(
    plugins, cli, train, topics, quick, tmp_path, monkeypatch, options, shown
):
    options = options | {"clients": 6, "rounds": 2, "lr": 1e-3}
    code, out, err = cli("train", topics, "--quiet", out=tmp_path / "run", **quick | options)
    assert (code, out) == (2, "")
    assert "faulty.py" in err
    assert shown in err
    assert err.splitlines()[-1].startswith("Error: --a")
    summary = fedloom.Run(tmp_path / "run").summary()
    assert (summary["status"], summary["reason_code"]) == ("failed", "plugin_error")
    assert [each["round"] for each in summary["rounds"]] == [0]

    monkeypatch.delenv("PLUGIN_FAILS")
    resumed = fedloom.resume(tmp_path / "run", quiet=True)
    assert resumed.summary()["reason_code"] is None
    assert contents(resumed.path) == contents(train(out="whole", **options).path)


@pytest.mark.end_to_end
def test_a_plugins_error_at_another_worker_is_shown(plugins, cli, topics, quick, tmp_path):
    (tmp_path / "second.py").write_text(
        "import torch.distributed\n"
        "class Fails:\n"
        "    def gradient(self, *vectors):\n"
        "        assert torch.distributed.get_rank() == 0, 'at the second worker'\n"
    )
    code, _, err = cli("train", topics, out=tmp_path / "run", algorithm="second:Fails", workers=2, **quick)
    assert code == 2
    assert 'second.py", line 4, in gradient' in err
    assert fedloom.Run(tmp_path / "run").summary()["reason_code"] == "plugin_error"


def test_a_fault_that_shows_in_the_backward_pass_is_the_plugins(plugins, train):
    with pytest.raises(FedloomError, match=r"--algorithm faulty:BreaksBackward raised RuntimeError.*inplace"):
        train(algorithm="faulty:BreaksBackward")


def test_a_lack_of_memory_while_a_model_loads_is_not_taken_for_damage(trained, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: torch.empty(2**58))
    for use in (lambda: trained.predict("fruit1"), lambda: trained.export(tmp_path / "exported")):
        with pytest.raises(FedloomError, match=r"^Memory ran out while"):
            use()


def test_a_loss_that_returns_no_tensor_is_named(plugins, train):
    with pytest.raises(FedloomError, match="`loss` of --algorithm faulty:ReturnsNothing must return a tensor"):
        train(algorithm="faulty:ReturnsNothing")


@pytest.mark.parametrize("source", ["import a_module_that_is_absent", "raise SystemExit(0)"])
def test_a_plugin_that_fails_on_import_shows_where(cli, topics, quick, tmp_path, monkeypatch, source):
    (tmp_path / "broken.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    code, _, err = cli("train", topics, aggregate="broken:Any", **quick)
    assert code == 2
    assert 'broken.py", line 1' in err


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("options", [{}, {"secure": True}])
def test_an_unexpected_error_at_one_client_stops_the_run(cli, train, topics, quick, tmp_path, monkeypatch, options):
    answer = Client._train

    def fail_at_one(self, request):
        if self.name == "client-2" and request.round == 2:
            raise KeyError("oops")
        return answer(self, request)

    options = options | {"clients": 3, "rounds": 2, "lr": 1e-3, "algorithm": "fedavg"}
    with monkeypatch.context() as patch:
        patch.setattr(Client, "_train", fail_at_one)
        flags = ["--secure"] * options.pop("secure", False)
        code, _, err = cli("train", topics, *flags, out=tmp_path / "run", **quick | options)
    assert code == 3
    assert "in fail_at_one" in err
    assert err.endswith("Unexpected error: KeyError: 'oops'.\n")
    summary = fedloom.Run(tmp_path / "run").summary()
    assert [summary[key] for key in ("status", "reason_code")] == ["failed", "unexpected_error"]
    resumed = fedloom.resume(tmp_path / "run", quiet=True)
    assert tiny.model_bytes(resumed) == tiny.model_bytes(train(out="whole", secure=bool(flags), **options))


@pytest.fixture
def memory_for(monkeypatch):
    """Make a forward pass over more than so many tokens ask torch for more memory than any machine has."""

    def limit(most_tokens):
        features = ModelRunner.features

        def limited(self, tokens, rows):
            if tokens.sizes[rows].sum() > most_tokens:
                torch.empty(2**60, dtype=torch.uint8)
            return features(self, tokens, rows)

        monkeypatch.setattr(ModelRunner, "features", limited)

    return limit


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "fedavg", "optimizer": "sgd"},
        {"algorithm": "fedsgd", "optimizer": "sgd", "skip_diagnostics": True},
    ],
)
def test_a_lack_of_memory_is_met_with_smaller_micro_batches(train, memory_for, caplog, options):
    options = options | {"clients": 3, "dropout": 0, "head_init": "random", "val": 0, "lr": 0.05}
    with_enough = train(out="enough", **options)
    memory_for(100)
    run = train(**options)
    assert "Memory ran out. Trying again with --micro-batch 64." in caplog.text
    assert [each["dropped"] for each in run.summary()["rounds"]] == [{}, {}, {}]
    torch.testing.assert_close(tiny.saved_weights(run), tiny.saved_weights(with_enough), atol=1e-5, rtol=0)
    assert run.summary()["test"]["accuracy"] == with_enough.summary()["test"]["accuracy"]
    assert len(run.predict(["fruit1 word3 word4"] * 100)) == 100


def test_a_row_that_does_not_fit_in_memory_stops_the_run(train, memory_for, monkeypatch, tmp_path):
    memory_for(30)
    with pytest.raises(FedloomError, match=r"Memory ran out.*--max-length"):
        train()
    summary = fedloom.Run(tmp_path / "run").summary()
    assert (summary["status"], summary["reason_code"]) == ("failed", "out_of_memory")
    monkeypatch.undo()
    assert fedloom.resume(tmp_path / "run", quiet=True).summary()["status"] == "finished"


def test_dropped_clients_have_codes(train):
    run = train(clients=4, fault=["1:drop=1", "2:scale=1e30", "2:scale=1e30"], algorithm="fedavg")
    assert run.summary()["rounds"][1]["dropped_codes"] == {"client-1": "no_answer", "client-2": "update_not_finite"}


def test_the_wording_of_a_stored_reason_changes_nothing(train):
    run = train(clients=4, fault=["2:scale=1e30", "2:scale=1e30"], algorithm="fedavg")
    flags = [each["flags"] for each in run.summary()["clients"]]
    assert flags[1][0]["kind"] == "harmful"
    events = run.path / "events.jsonl"
    records = [json.loads(line) for line in events.read_text().splitlines()]
    reworded = [each | {"dropped": dict.fromkeys(each["dropped"], "other words")} for each in records]
    events.write_text("".join(json.dumps(each) + "\n" for each in reworded))
    assert [each["flags"] for each in run.summary()["clients"]] == flags


def test_progress_goes_to_the_logging_module_even_when_quiet(train, caplog, capsys):
    with caplog.at_level(logging.INFO, logger="fedloom"):
        train(quiet=True)
    assert any(message.startswith("Round 2 of 2") for message in caplog.messages)
    assert "Round 2 of 2" not in capsys.readouterr().err
