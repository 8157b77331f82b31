import json
import multiprocessing
import random
import shutil
import signal
import time
from itertools import count

import crashing
import pandas as pd
import pytest
import tiny
from tiny import contents

import fedloom
from fedloom import FedloomError
from fedloom.runs import checkpoints
from fedloom.runs.folder import RunFolder
from fedloom.runs.writer import locked

KINDS = {
    "fedsgd": {"algorithm": "fedsgd", "epochs": 0.3, "fraction": 0.7, "eval_every": 2},
    "error feedback": {"compress": "lowrank:2", "eval_every": 4, "dropout": 0.1},
    "private state": {"algorithm": "fedavg", "compress": "topk:0.1", "fraction": 0.7, "server_optimizer": "yogi"},
    "frozen layers and baselines": {"tune": "last:1", "baselines": True, "baseline_clients": 1},
}


@pytest.fixture(scope="module")
def in_child():
    """Children fork from a server that has already imported torch, so each starts at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "fedloom.api.train",
            "transformers.models.bert.modeling_bert",
            "transformers.models.auto.modeling_auto",
            "transformers.models.auto.tokenization_auto",
        ]
    )

    def run(target, *arguments):
        child = context.Process(target=target, args=arguments)
        child.start()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        return child.exitcode != 0

    return run


@pytest.mark.parametrize("kind", ["private state", "fedsgd", "frozen layers and baselines", "error feedback"])
@pytest.mark.grid(every=6)
@pytest.mark.end_to_end
def test_a_run_killed_at_random_moments_resumes_to_the_same_bytes(in_child, topics, quick, tmp_path, kind):
    options, whole = quick | KINDS[kind] | {"clients": 4, "rounds": 12, "lr": 1e-3, "limit": 100}, tmp_path / "whole"
    in_child(int)
    started = time.monotonic()
    in_child(crashing.start_or_resume, topics, whole, options)
    seconds, draw, killed_after = time.monotonic() - started, random.Random(kind), set()
    for attempt in range(30):
        out = tmp_path / str(attempt)
        for patience in count():  # later kills come later, so the run ends however slow the machine has become
            if not in_child(
                crashing.killed_after, draw.uniform(0, 0.6 + patience / 10) * seconds, topics, out, options
            ):
                break
            killed_after.add(RunFolder(out).last_round())
        assert contents(out) == contents(whole)
        if len(killed_after) >= 5:
            break
    assert len(killed_after) >= 5


@pytest.mark.parametrize("method", [{"fraction": 1}, {"compress": "none"}], ids=["low-rank", "dense"])
@pytest.mark.grid(every=2)
@pytest.mark.end_to_end
def test_a_run_killed_in_any_write_resumes_to_the_same_bytes(in_child, topics, quick, tmp_path, request, method):
    options = quick | KINDS["fedsgd"] | method | {"clients": 3, "rounds": 2, "limit": 60}
    whole = fedloom.train(topics, out=tmp_path / "whole", quiet=True, **options).path
    for number in count(1, 1 if request.config.getoption("--all") else 3):
        if not in_child(crashing.killed_at_sync, number, topics, out := tmp_path / str(number), options):
            break
        if (out / "run.json").exists():
            assert fedloom.Run(out).summary()["status"] in ("interrupted", "finished")
        crashing.start_or_resume(topics, out, options)
        assert contents(out) == contents(whole), number
    assert number > 25


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("options", [{}, {"tune": "last:1"}, {"scratch": True, "tune": "head"}])
def test_an_interrupted_run_shows_predicts_and_exports_its_best_round_so_far(interrupted, train, tmp_path, options):
    options = options | {"val": 0, "schedule": "constant"}
    run, short = interrupted(**options), train(out="short", rounds=1, **options)
    assert [run.summary()[key] for key in ("status", "best_round", "test")] == ["interrupted", 1, None]
    assert run.predict("fruit1 word3") == short.predict("fruit1 word3")
    assert (run.export(tmp_path / "exported") / "model.safetensors").read_bytes() == tiny.model_bytes(short)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
def test_more_rounds_at_a_constant_learning_rate_equal_a_longer_run(train, algorithm):
    options = {"algorithm": algorithm, "schedule": "constant", "epochs": 0.5, "eval_every": 1}
    extended = fedloom.resume(train(rounds=2, **options), rounds=4, quiet=True)
    longer = train(out="long", rounds=4, **options)
    files, *rest = contents(extended.path)
    expected_files, *expected_rest = contents(longer.path)
    assert rest == expected_rest
    assert files.keys() == expected_files.keys()
    # The log of sums holds the plan that each round was trained by.
    assert all(files[name] == expected_files[name] for name in files if "sums-" not in name)


def test_resuming_a_finished_run_changes_nothing(train):
    run = train()
    before = run.summary(), contents(run.path)
    assert (fedloom.resume(run, quiet=True).summary(), contents(run.path)) == before
    with pytest.raises(FedloomError, match="2 are done"):
        fedloom.resume(run, rounds=1)


def test_a_run_resumes_from_another_directory_after_it_and_its_data_have_moved(
    interrupted, train, topics, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(topics, "here.csv")
    interrupted("here.csv").path.rename(tmp_path / "moved")
    monkeypatch.chdir("/")
    pd.read_csv(tmp_path / "here.csv").to_json(tmp_path / "there.jsonl", orient="records", lines=True)
    (tmp_path / "here.csv").unlink()
    with pytest.raises(FedloomError, match=r"here\.csv"):
        fedloom.resume(tmp_path / "moved")
    resumed = fedloom.resume(tmp_path / "moved", data=tmp_path / "there.jsonl", quiet=True)
    assert tiny.model_bytes(resumed) == tiny.model_bytes(train(out="whole", rounds=3))


def test_a_run_on_a_frame_resumes_when_given_the_frame_again(interrupted, train, topics):
    run = interrupted(pd.read_csv(topics))
    with pytest.raises(FedloomError, match="Pass it again, as data="):
        fedloom.resume(run)
    resumed = fedloom.resume(run, data=pd.read_csv(topics), quiet=True)
    assert tiny.model_bytes(resumed) == tiny.model_bytes(train(out="whole", rounds=3))


def test_a_changed_frozen_model_is_noticed(interrupted, tiny_model, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    run = interrupted(model=folder, tune="last:1")
    weights = {name: tensor + 0.01 for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(FedloomError, match="has changed since the run began"):
        fedloom.resume(run)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("damage", ["no checkpoints", "no events"])
def test_a_damaged_run_is_named_and_not_overwritten(interrupted, damage):
    folder = RunFolder(interrupted().path)
    if damage == "no checkpoints":
        shutil.rmtree(folder.checkpoints)
    else:
        folder.events_path.write_text("")
    before = contents(folder.path)[:2]
    with pytest.raises(FedloomError, match="is damaged or missing"):
        fedloom.resume(folder.path, quiet=True)
    assert contents(folder.path)[:2] == before


def test_one_writer_at_a_time(interrupted):
    run = interrupted()
    with locked(RunFolder(run.path)) as writer:
        writer.update(status="running")
        assert run.summary()["status"] == "running"
        with pytest.raises(FedloomError, match="Another process is writing"):
            fedloom.resume(run)
    assert run.summary()["status"] == "interrupted"


def test_a_newer_format_is_refused(train):
    path = train().path
    (path / "run.json").write_text(json.dumps(json.loads((path / "run.json").read_text()) | {"format": 99}))
    with pytest.raises(FedloomError, match=r"format 99.*Upgrade fedloom"):
        fedloom.Run(path)


def test_a_refused_extension_leaves_a_finished_run_as_it_was(train):
    run = train()
    shutil.rmtree(run.path / "checkpoints")
    before = run.summary(), contents(run.path), run.predict("fruit1")
    with pytest.raises(FedloomError, match="keeps no checkpoints"):
        fedloom.resume(run, rounds=4, quiet=True)
    assert (run.summary(), contents(run.path), run.predict("fruit1")) == before


def test_an_interrupted_run_can_end_where_it_stands(interrupted, train):
    ended = fedloom.resume(interrupted(), rounds=1, quiet=True)
    assert ended.summary()["status"] == "finished"
    assert tiny.model_bytes(ended) == tiny.model_bytes(train(out="short", rounds=1))


def test_a_resume_on_another_device_chooses_its_precision_anew(interrupted, monkeypatch):
    config = interrupted().path / "config.toml"
    config.write_text(config.read_text().replace('"cpu"', '"cuda:7"').replace('"fp32"', '"bf16"', 1))
    monkeypatch.setattr("fedloom.models.device._timings", lambda _: {"blas": 1, "bf16": 50})
    fedloom.resume(config.parent, device="cpu", quiet=True)
    assert '\nprecision = "fp32"' in config.read_text()


def test_a_clients_file_must_keep_its_name(interrupted, tmp_path):
    a, b = (tiny.write_csv(tmp_path / f"{name}.csv", tiny.make_rows(30, seed)) for seed, name in enumerate("ab"))
    run = interrupted([a, b])
    with pytest.raises(FedloomError, match="this run's are 'a', 'b'"):
        fedloom.resume(run, data=[a.rename(tmp_path / "a_copy.csv"), b])


def test_what_a_killed_write_left_beside_any_tensors_is_removed(tmp_path):
    (tmp_path / ".tmpot2ykJ").write_bytes(b"half")
    checkpoints.save(tmp_path / "state.safetensors", {}, {})
    assert [path.name for path in tmp_path.iterdir()] == ["state.safetensors"]
