"""Sites as real processes, over TLS on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import tiny
from comparing import difference, flags_of, last_weights
from crashing import allow_ctrl_c

import fedloom

pytestmark = pytest.mark.end_to_end

MARKER = "zq7marker"
# Sites then order their rows as a simulation does, and not by a secret.
WITH_THE_PLANS_SEED = """
import sys

if "join" not in sys.orig_argv:
    from fedloom.client.client import Client

    Client._seed = lambda client, plan: plan.seed
"""


@pytest.fixture
def start(kits, files, tmp_path):
    """Start `join` for a site, or `serve`. What it says goes to a file of its name."""
    started = []

    def command(name, *flags):
        own = {"SITE": name, "DATA": str(files[name])} if name in files else {}
        verb = (
            ["join", kits / name, "--data", files[name], "--no-alone", "--kernel", "blas"]
            if own
            else ["serve", kits / name]
        )
        path = os.pathsep.join(
            map(str, [Path(__file__).parent, tmp_path / "python", Path(fedloom.__file__).parents[1]])
        )
        environment = os.environ | own | {"TRAPS": str(tmp_path), "PYTHONPATH": path}
        with (tmp_path / f"{name}.log").open("a") as log:
            arguments = [sys.executable, "-m", "fedloom", *verb, "--json", *flags]
            options = {"stdout": subprocess.PIPE, "stderr": log, "env": environment, "preexec_fn": allow_ctrl_c}
            started.append(psutil.Popen(arguments, **options))
        return started[-1]

    yield command
    for process in started:
        if process.poll() is None:
            for each in [*process.children(), process]:
                each.kill()
        process.communicate()


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.02)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_process_two_workers_and_three_sites_give_one_model(start, kits, trusting, files, quick, train, tmp_path):
    sites = [start(name, "--threads", "1") for name in files]
    options = {"rounds": 1, "dropout": 0, "lr": 1e-3, "secure": True, "dedup": "reweight", "batch_size": 64}
    options |= {"head_init": "means"}
    options |= {"val": 0, "test": 0}  # the sites' secrets then change nothing but the order within a batch
    served = fedloom.serve(kits / "server", out=tmp_path / "served", **quick | options)
    local, runtime_factory = (train(list(files.values()), out=f"w{n}", workers=n, **options) for n in (1, 2))
    assert max(difference(local, served), difference(local, runtime_factory)) < 1e-5
    for site in sites:
        assert tiny.model_bytes(json.loads(site.communicate(timeout=60)[0])["run"]) == tiny.model_bytes(served)


def test_a_run_outlasts_every_kind_of_death_and_the_server_learns_nothing_of_an_error(
    start, kits, files, quick, train, tmp_path
):
    def sprung(trap):
        until(lambda: (tmp_path / f"{trap}.sprung").exists())
        return psutil.Process(int((tmp_path / f"{trap}.sprung").read_text()))

    def kill_and_join_again(name, job):
        sites[name].kill()
        until(lambda: is_gone(job), 10)
        sites[name] = start(name, "--threads", "1")

    (tmp_path / "python").mkdir()
    (tmp_path / "python" / "sitecustomize.py").write_text(WITH_THE_PLANS_SEED)
    (tmp_path / MARKER).mkdir()
    files["c"] = files["c"].rename(tmp_path / MARKER / "c.csv")
    files["c"].write_text(files["c"].read_text() + f"a pear {MARKER},fruit\n")
    for name in files:
        (kits / name / "policy.toml").write_text('version = 1\nplugins = ["traps:Plain"]')
    for trap in ("a-training-2", "b-upload-2", "c-training-2", "a-training-3", "b-training-5", "c-error-5"):
        (tmp_path / trap).touch()
    out, options = tmp_path / "served", {"lr": 1e-3, "head_init": "random", "compress": "topk:0.5", "eval_every": 2}
    options |= {"val": 0, "test": 0}
    flags = flags_of(quick | options | {"algorithm": "traps:Plain", "rounds": 5, "out": out, "quorum": 3})
    sites, server = {name: start(name, "--threads", "1") for name in files}, start("server", *flags)

    kill_and_join_again("a", sprung("a-training-2"))
    assert [each["connected"] for each in fedloom.Run(out).summary()["sites"]][1:] == [True, True]
    uploading = sprung("b-upload-2")
    part = kits / "server" / ".spool" / "b"
    until(lambda: part.exists() and part.stat().st_size == 4096)
    kill_and_join_again("b", uploading)
    sprung("c-training-2").kill()

    job = sprung("a-training-3")
    assert not [each for each in job.net_connections() if each.status == psutil.CONN_LISTEN]
    assert len([each for each in server.net_connections() if each.status == psutil.CONN_LISTEN]) == 1
    server.kill()
    server.wait()
    assert [each["round"] for each in fedloom.Run(out).summary()["rounds"]] == [0, 1, 2]
    (tmp_path / "released").touch()
    until(lambda: "connection to localhost" in (tmp_path / "a.log").read_text())
    until(lambda: "Trained in round 3" in (tmp_path / "a.log").read_text())
    (tmp_path / "released").unlink()
    server = start("server", *flags, "--quorum", "1", "--deadline", "4")

    (stalled := sprung("b-training-5")).suspend()
    until(lambda: len(fedloom.Run(out).summary()["rounds"]) == 6)
    (tmp_path / "released").touch()
    stalled.resume()
    summary = json.loads(server.communicate(timeout=60)[0])
    assert [each["round"] for each in summary["rounds"]] == list(range(6)) and summary["status"] == "finished"
    lost = {"b": "it missed the deadline", "c": "an error, which the site's administrator can read"}
    assert [each["dropped"] for each in summary["rounds"]] == [{}] * 5 + [lost]
    assert all(json.loads(site.communicate(timeout=60)[0])["status"] == "finished" for site in sites.values())
    for name in "ab":  # the server's death has put no library's words on their terminals
        assert not re.search("grpc|Error|Traceback", (tmp_path / f"{name}.log").read_text(), re.IGNORECASE)
    assert all(fedloom.audit(kits / name, out)["passed"] for name in files)

    undisturbed = train(list(files.values()), rounds=4, algorithm="fedavg", embeddings="frozen", **options)
    reached = safetensors.torch.load_file(out / "checkpoints" / "round-000004.safetensors")
    assert all(reached[name].equal(weights) for name, weights in last_weights(undisturbed).items())

    assert (tmp_path / "c.log").read_text().count(MARKER) >= 3
    servers = [tmp_path / "server.log", *out.rglob("*"), *(kits / "server").rglob("*")]
    assert not [path for path in servers if path.is_file() and MARKER.encode() in path.read_bytes()]


def test_default_rounds_outlast_the_death_of_a_site_and_of_the_server(start, kits, files, quick, tmp_path):
    def has_reached(round):
        return (out / "checkpoints" / f"sums-{round:06}.safetensors").exists()

    options = quick | {"rounds": 40, "lr": 1e-3, "dropout": 0.1, "grace": 1, "deadline": 1}
    sites = {name: start(name, "--threads", "1") for name in files}
    out = tmp_path / "served"
    server = start("server", *flags_of(options | {"out": out}))
    until(lambda: has_reached(5))
    (job,) = sites["a"].children()
    job.kill()  # its supervisor starts it again
    until(lambda: has_reached(10))
    (stalled,) = sites["b"].children()
    stalled.suspend()
    until(lambda: "lacks 'b'" in (tmp_path / "server.log").read_text())
    stalled.resume()
    until(lambda: has_reached(20))
    server.kill()
    server.wait()
    assert not has_reached(40)
    summary = json.loads(start("server", *flags_of(options | {"out": out})).communicate(timeout=120)[0])
    assert summary["privacy"]["secure"] and len(summary["rounds"]) == 41
    assert not any(each["dropped"] or each["abandoned"] for each in summary["rounds"])
    for site in sites.values():
        assert tiny.model_bytes(json.loads(site.communicate(timeout=60)[0])["run"]) == tiny.model_bytes(out)


def test_after_200_rounds_each_sites_copy_equals_the_servers_whatever_its_threads_and_kernels(
    start, kits, files, quick, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # four parties share the cores, so no thread may spin
    sites = [start("a", "--threads", "1"), start("b", "--threads", "2", "--kernel", "onednn")]
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")  # no vector instructions
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    sites.append(start("c", "--threads", "1"))
    served = fedloom.serve(kits / "server", out=tmp_path / "served", quiet=True, rounds=200, val=0, **quick)
    assert served.summary()["best_round"] == 200

    expected = tiny.saved_weights(served)
    for name, site in zip(files, sites, strict=True):
        found = tiny.saved_weights(json.loads(site.communicate(timeout=60)[0])["run"])
        assert max(float((found[key] - expected[key]).abs().max()) for key in expected) < 1e-5
        assert "Computing it again" not in (tmp_path / f"{name}.log").read_text()


def test_ctrl_c_leaves_no_process_behind(start, quick, tmp_path):
    site, server = start("a"), start("server", *flags_of(quick))
    until(lambda: "a is connected" in (tmp_path / "server.log").read_text())
    family = [site, server, *site.children(recursive=True), *server.children(recursive=True)]
    for process in (site, server):
        process.send_signal(signal.SIGINT)
        assert process.wait(15) == 130
    assert len(family) == 3 and all(map(is_gone, family))
    assert "Traceback" not in (tmp_path / "a.log").read_text() + (tmp_path / "server.log").read_text()
