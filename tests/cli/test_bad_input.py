"""A user's mistake exits with 2 and one message that names the cause and the remedy, and harms no earlier result."""

import errno
import http.server
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading

import pytest
import tiny

import fedloom


def message(outcome):
    code, out, err = outcome
    (error,) = (line for line in err.splitlines() if line.startswith("Error: "))
    assert (code, out) == (2, "")
    assert "Traceback" not in err
    return error


@pytest.fixture
def refusal(cli, topics, quick, tmp_path):
    def run(data=topics, *arguments, **options):
        error = message(cli("train", data, *arguments, **quick | {"out": tmp_path / "run"} | options))
        assert not (tmp_path / "run").exists()
        return error

    return run


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_missing_file(refusal, topics, tmp_path):
    assert "nowhere.csv" in refusal(tmp_path / "nowhere.csv")
    assert "nowhere.csv" in refusal(topics, test=tmp_path / "nowhere.csv")


@pytest.mark.parametrize(("content", "cause"), [("", "empty"), ("\n \n", "empty"), ("text,label\n", "no rows")])
def test_an_empty_file(refusal, tmp_path, content, cause):
    (tmp_path / "rows.csv").write_text(content)
    error = refusal(tmp_path / "rows.csv")
    assert "rows.csv" in error
    assert cause in error.replace(str(tmp_path), "")


@pytest.mark.parametrize("option", ["text", "label", "client_column", "group_column", "split_column"])
def test_an_unknown_column(refusal, option):
    error = refusal(**{option: "lable"})
    assert all(part in error for part in ("--" + option.replace("_", "-"), "'lable'", "'text', 'label'"))


def test_one_class_only(refusal, tmp_path):
    data = tiny.write_csv(tmp_path / "sorted.csv", sorted(tiny.make_rows(90), key=lambda row: row[1]))
    assert "only one class, 'fruit', and a classifier needs two. Raise --limit" in refusal(data, limit=10)
    data = tiny.write_csv(tmp_path / "same.csv", [(text, "spam") for text, _ in tiny.make_rows(40)])
    assert "only one class, 'spam'" in refusal(data)


def test_a_test_label_never_seen_in_training(refusal, cli, trained, tmp_path):
    test = tiny.write_csv(tmp_path / "test.csv", [*tiny.make_rows(9), ("word1 word2", "music")])
    error = refusal(test=test)
    assert all(part in error for part in ("test.csv has 1 row labelled 'music'", "--labels"))
    assert "'music', but the model has only" in message(cli("evaluate", trained.path, test))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"clients": 241}, "has only 240 rows to partition. Lower --clients."),
        ({"round": 3}, "--rounds"),
        ({"algorithm": "fedavgg"}, "--algorithm cannot be 'fedavgg': give auto, fedavg, fedsgd"),
        ({"partition": "dirchlet:0.5"}, "Did you mean 'dirichlet'?"),
        ({"rounds": "three"}, "--rounds cannot be 'three'"),
        ({"lr": "nan"}, "--lr cannot be 'nan'"),
        ({"fraction": 0}, "--fraction cannot be '0'"),
        ({"val": 20}, "--val cannot be '20': a share must be"),
        ({"val": 0.5, "test": 0.5}, "leave no rows to train on"),
        ({"tune": "last:4"}, "the model's 3 layers"),
        ({"tune": "lats:1"}, "give full, head, lora, or last:N"),
        ({"max_length": 100}, "reads at most 66 tokens"),
        ({"labels": "fruit,sport"}, "labelled 'tool', but --labels has only"),
        ({"client_column": "label", "clients": 2}, "Leave --clients out"),
        ({"patience": 1, "val": 0}, "--patience watches the validation score"),
        ({"device": "cuda:99"}, "Use --device cpu"),
        ({"model": "/no/such/folder"}, "There is no model folder"),
    ],
)
def test_a_wrong_option(refusal, options, said):
    assert said in refusal(**options)


def test_a_misspelt_option_in_a_file_or_in_python(refusal, topics, tmp_path):
    (tmp_path / "run.toml").write_text("batchsize = 4\n")
    assert "run.toml: There is no option 'batchsize'. Did you mean 'batch_size'?" in refusal(
        config=tmp_path / "run.toml"
    )
    (tmp_path / "run.toml").write_text("rounds = 2\nlr = \n")
    assert "line 2" in refusal(config=tmp_path / "run.toml")
    with pytest.raises(fedloom.FedloomError, match="Did you mean 'clients'"):
        fedloom.train(topics, cilents=3)


@pytest.mark.parametrize(
    ("missing", "said"),
    [("*.safetensors", "Cannot load the model"), ("tokenizer*", "tokenizer"), ("config.json", "Cannot load the model")],
)
def test_an_incomplete_model_folder(refusal, tiny_model, tmp_path, missing, said):
    assert said in refusal(
        model=shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns(missing))
    )


def test_a_model_that_cannot_classify_text(refusal, tiny_model):
    assert "Give --model an encoder" in refusal(model=tiny_model("bert-generation"))


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def train_against_hub(port, topics, tmp_path):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    impatient = "import time; time.sleep = int; from fedloom.cli.main import main; main()"  # the hub's client retries
    command = [sys.executable, "-c", impatient, "train", topics, "--model", "nobody/nothing", "--out", tmp_path / "run"]
    done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
    assert not (tmp_path / "run").exists()
    return message((done.returncode, done.stdout, done.stderr))


@pytest.mark.end_to_end
def test_an_unknown_model(topics, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        error = train_against_hub(hub.server_port, topics, tmp_path)
        hub.shutdown()
    assert all(part in error for part in ("'nobody/nothing'", "the hub shows no such model", "Check the name"))


@pytest.mark.end_to_end
def test_no_network(topics, tmp_path):
    with socket.socket() as deaf:  # bound and never listening, so it refuses every connection
        deaf.bind(("127.0.0.1", 0))
        error = train_against_hub(deaf.getsockname()[1], topics, tmp_path)
    assert all(part in error for part in ("'nobody/nothing'", "connect", "give --model a folder"))


def test_a_disk_that_is_too_full_to_start(refusal, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=50_000))
    assert "has 50 kB free. Free some space" in refusal()


@pytest.mark.parametrize("failing_sync", range(1, 17))
@pytest.mark.grid(every=16)
def test_a_disk_that_fills_during_a_run(cli, train, monkeypatch, failing_sync):
    options = {"schedule": "constant", "limit": 30, "clients": 2, "val": 0}
    run, calls, sync = train(rounds=1, **options), iter(range(failing_sync - 1)), os.fsync
    earlier = tiny.model_bytes(run)

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        error = message(cli("resume", run.path, rounds=2))
    assert all(part in error for part in ("The disk is full: free some space", "fedloom resume"))
    whole = tiny.model_bytes(train(out="whole", rounds=2, **options))
    assert tiny.model_bytes(run) in (earlier, whole)
    assert not list(run.path.rglob("*partial"))
    assert tiny.model_bytes(fedloom.resume(run, rounds=2, quiet=True)) == whole


def test_a_write_that_the_system_cuts_short(cli, train):
    run, limits = train(rounds=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    earlier = snapshot(run.path / "checkpoints")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        outcome = cli("resume", run.path, rounds=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message(outcome)
    assert snapshot(run.path / "checkpoints") == earlier


def test_an_out_that_holds_another_run_or_other_files(refusal, trained, tmp_path):
    before = snapshot(trained.path)
    assert "already holds a run. Give --out another folder" in refusal(out=trained.path)
    assert snapshot(trained.path) == before
    (tmp_path / "config.toml").write_text("mine")
    assert "already holds other files" in refusal(out=tmp_path)
    assert "Not a directory" in refusal(out=tmp_path / "config.toml")
    assert (tmp_path / "config.toml").read_text() == "mine"


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("changed", ["train.csv", "val.csv"])
def test_data_that_changed_before_a_resume(cli, train, tmp_path, changed):
    rows = tiny.make_rows(40)
    run = train(tiny.write_csv(tmp_path / "train.csv", rows), val=tiny.write_csv(tmp_path / "val.csv", rows))
    tiny.write_csv(tmp_path / changed, [(rows[0][0] + " word1", rows[0][1]), *rows[1:]])
    before = snapshot(run.path)
    assert f"{changed} has changed since the run began" in message(cli("resume", run.path, rounds=3))
    assert snapshot(run.path) == before


@pytest.mark.parametrize("command", [["show"], ["resume"], ["predict", "text"], ["evaluate", "x.csv"], ["export", "x"]])
def test_a_folder_that_holds_no_run(cli, tmp_path, command):
    assert "holds no run" in message(cli(command[0], tmp_path / "nothing", *command[1:]))
    assert not (tmp_path / "nothing").exists()
