import json
import os
import signal
import subprocess
import sys
import time

import pandas
import psutil
import pytest
from comparing import difference, flags_of

import fedloom
from fedloom.runtimes.balance import balance

pytestmark = pytest.mark.end_to_end

EXACT = {"clients": 5, "partition": "quantity:1,8", "rounds": 1, "dropout": 0, "batch_size": 8}
METHODS = [
    {"aggregate": "median", "compress": "int8", "fault": "2:scale=2"},
    # Under a tiny model's solved head, plain SGD at this rate diverges.
    {"algorithm": "scaffold", "optimizer": "sgd", "head_init": "random", "rounds": 2}
    | {"fault": ["2:scale=2", "3:drop"], "personalize": "head"},
    {"algorithm": "fedsgd", "compress": "topk:0.5", "fraction": 0.2, "optimizer": "sgd", "rounds": 2},
    {"algorithm": "fedprox", "server_optimizer": "sgd", "unseen": "1", "baselines": True, "baseline_clients": 1},
    {"secure": True, "dedup": "reweight", "duplicates": 0.3},
    {"tune": "last:1", "dedup": "drop", "duplicates": 0.3, "logit_adjust": 1},
]


def test_the_largest_clients_are_dealt_first_and_each_to_the_least_loaded_worker():
    assert balance({"a": 3, "b": 10, "c": 4, "d": 2, "e": 2}, 2) == {"b": 0, "c": 1, "a": 1, "d": 1, "e": 1}


@pytest.mark.grid(every=6)
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_two_workers_train_what_one_does(train, topics, method):
    frame = pandas.read_csv(topics)  # which no worker could read for itself
    others = psutil.Process().children()
    alone, runtime_factory = (train(frame, out=f"w{n}", workers=n, **EXACT | method) for n in (1, 2))
    assert difference(alone, runtime_factory) < 1e-5
    one, two = alone.summary(), runtime_factory.summary()
    assert one["status"] == two["status"] == "finished"
    for key in ("bytes_up", "bytes_down", "dropped"):
        assert [each[key] for each in one["rounds"]] == [each[key] for each in two["rounds"]]
    assert [each["updates"]["rounds"] for each in one["clients"]] == [e["updates"]["rounds"] for e in two["clients"]]
    assert one["test"]["accuracy"] == two["test"]["accuracy"]
    assert set(psutil.Process().children()) <= set(others)


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("form", ["target", "spans", "chat"])
def test_every_task_runs_on_more_workers_than_it_needs(train, job, form):
    options = job(form) | {"clients": 2, "rounds": 1, "dropout": 0, "algorithm": "fedsgd", "optimizer": "sgd"}
    alone, runtime_factory = (train(out=f"w{n}", workers=n, **options) for n in (1, 3))
    assert difference(alone, runtime_factory) < 1e-5


def test_noise_and_its_account_work_across_workers(train, topics):
    labels = list(fedloom.inspect(topics)["labels"])
    run = train(workers=2, clients=3, dp="sample", epsilon=3, accept_noise=True, labels=labels, secure=True).summary()
    assert 2.9 < run["privacy"]["epsilon"] <= 3 and [each["dropped"] for each in run["rounds"]] == [{}] * 3


def test_a_dead_worker_ends_the_run_with_a_message_and_one_worker_resumes_it(train, topics, quick, tmp_path):
    options = quick | {"clients": 4, "rounds": 14, "algorithm": "scaffold", "lr": 1e-4, "optimizer": "sgd", "val": 0}
    out, options = tmp_path / "killed", options | {"head_init": "random", "dropout": 0}
    command = [sys.executable, "-m", "fedloom", "train", topics, "--out", out, "--workers", "2", *flags_of(options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        while not (out / "checkpoints" / "round-000002.safetensors").exists():
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.01)
        (worker,) = psutil.Process(first.pid).children()
        os.kill(worker.pid, signal.SIGKILL)
        said = first.communicate(timeout=30)[1]
    assert first.returncode == 2 and "Error: Worker 1 was killed" in said and "Traceback" not in said
    assert fedloom.Run(out).summary()["status"] == "failed"
    resumed = fedloom.resume(out, workers=1, quiet=True)
    assert [each["round"] for each in resumed.summary()["rounds"]] == list(range(15))
    assert difference(resumed, train(**options)) < 1e-5


def test_torchrun_starts_the_workers(train, topics, quick, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command = ["-m", "fedloom", "train", topics, "--out", tmp_path / "launched", "--json", "--lr", "1e-3"]
    done = subprocess.run([*launch, *command, *flags_of(quick | EXACT)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert difference(fedloom.Run(json.loads(done.stdout)["run"]), train(**EXACT)) < 1e-5
    again = [*launch, "-m", "fedloom", "resume", tmp_path / "launched"]
    assert "already ended" in subprocess.run(again, capture_output=True, text=True, timeout=120, check=True).stderr
