"""Whatever a command writes is for its owner alone, whatever the umask. Only an export follows the umask."""

import shutil
import stat
import time

import pytest
import tiny
from comparing import flags_of
from permissions import modes, open_to_others, umask
from starlette.testclient import TestClient

import fedloom
from fedloom.cli.app import COMMANDS
from fedloom.web.access import TOKEN_HEADER, AccessControl
from fedloom.web.server import create_app


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working directory that others can read, with fedloom's cache in it. It must keep its own permissions."""
    home = tmp_path / "home"
    home.mkdir()
    home.chmod(0o755)
    monkeypatch.chdir(home)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "matplotlib"))  # its list of fonts is not ours
    with umask(0):
        yield home
    assert stat.S_IMODE(home.stat().st_mode) == 0o755


@pytest.mark.end_to_end
def test_no_command_writes_anything_that_others_can_read(cli, home, tmp_path, topics, quick, design, monkeypatch):
    monkeypatch.setattr("fedloom.simulation.demo_data.PACKAGES", ("http", "logging"))
    monkeypatch.setattr("fedloom.api.demo.train", lambda data, **options: fedloom.train(data, **quick | options))
    other = tiny.write_csv(tmp_path / "other.csv", tiny.make_rows(30, seed=1))
    small = [topics, *flags_of(quick | {"clients": 3, "limit": 60, "rounds": 1})]
    commands = [
        ["demo"],
        ["inspect", topics, "--model", quick["model"], "--save-partition", "partition.json"],
        ["train", *small, "--out", "new/plain", "--algorithm", "scaffold", "--personalize", "head", "--baselines"],
        ["train", *small, "--tune", "lora", "--secure", "--dp", "client", "--epsilon", 8, "--accept-noise"],
        ["train", *small, "--dedup", "drop"],
        ["resume", "new/plain", "--rounds", 2],
        ["show", "new/plain"],
        ["analyze", "new/plain", "--slope"],
        ["evaluate", "new/plain", other],
        ["predict", "new/plain", "--file", other, "--out", "predictions.csv"],
        ["report", "new/plain", "--rows"],
        ["dedup", topics, other, "--out", "deep/counts"],
        ["study", design("[[table]]\n[[table.grid]]\nlimit = [60]"), "--out", "studies/one"],
        ["provision", "--server", "localhost", "--sites", "a,b", "--out", "federation/kits"],
        ["provision", "--request", "c", "--out", "own/kit"],
        ["provision", "--sign", "own/kit/request.json", "--out", "federation/kits"],
        ["approve", "federation/kits/a"],
        ["audit", "federation/kits/a"],
        ["compare", "new/plain", "new/plain"],
    ]
    for command in commands:
        code, _, said = cli(*command)
        assert code == 0, said
        assert (command[0], open_to_others(home)) == (command[0], {})
    written = " ".join(modes(home))
    for part in ("docstrings.jsonl", "journal.jsonl", "adapter_model", "personal.", "other.csv", ".log", "root.key"):
        assert part in written
    # Each of the rest has a test of its own: below, in test_bundle.py and in sites/test_private.py.
    assert COMMANDS.keys() - {command[0] for command in commands} == {"ui", "export", "bundle", "serve", "join"}


@pytest.mark.end_to_end
def test_the_dashboard_writes_nothing_that_others_can_read(home, topics, quick):
    app = create_app(home / "runs", AccessControl("127.0.0.1", "right"))
    client = TestClient(app, base_url="http://localhost", headers={TOKEN_HEADER: "right"})
    path = client.post("/_/upload", params={"name": "a.csv"}, content=topics.read_bytes()).json()["path"]
    model = shutil.copytree(quick["model"], home / "runs" / "uploads" / "model")
    values = {"data": [path], "model": str(model), "device": "cuda:99"}  # it starts, and is then refused
    assert client.post("/_/start", json={"values": values, "name": "run"}).json() == {"run": "run"}
    while client.post("/_/runs", json={}).json()["runs"][0]["status"] == "starting":
        time.sleep(0.1)
    shutil.rmtree(model)
    assert {path.suffix for path in home.rglob("*") if path.is_file()} == {".csv", ".json", ".log"}
    assert open_to_others(home) == {}


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("mask", [0o022, 0o007, 0o077])
def test_an_export_follows_the_umask(train, tmp_path, mask):
    run = train(clients=2, limit=60, rounds=1, tune="lora", personalize="adapter")
    shared = tmp_path / "shared"
    with umask(mask):
        run.export(shared / "model")
        run.export(shared / "adapter", adapter=True)
        run.export(shared / "personal", client="client-1")
    found = modes(shared)
    assert {"model/model.safetensors", "adapter/adapter_model.safetensors", "personal/model.safetensors"} <= set(found)
    assert {mode for name, mode in found.items() if (shared / name).is_file()} == {0o666 & ~mask}
    assert {mode for name, mode in found.items() if (shared / name).is_dir()} == {0o777 & ~mask}
