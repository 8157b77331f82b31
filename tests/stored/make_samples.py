"""Make the frozen samples of every stored format, with the code of a release.

    mkdir /tmp/release && git archive eee5a4b | tar -x -C /tmp/release
    python tests/stored/make_samples.py /tmp/release

It writes release-VERSION.tar.xz beside this file. An archive keeps the files' modes, which git does not. A committed
archive is never made again: the next release adds its own.

| In the archive       | Holds                                                                                     |
|----------------------|-------------------------------------------------------------------------------------------|
| models/, data/       | Tiny models and invented rows                                                             |
| runs/NAME/           | A run that has ended; NAME-unfinished is the same run, stopped in round 2                 |
| configs/             | A configuration as a user writes one, with relative paths and a stored partition          |
| studies/             | A study's file, its finished folder, and its folder when it was stopped in the second job |
| sites/               | Kits, the server's runs and the sites' reports, after three runs over TLS on loopback     |
| sites-NAME/          | A copy of sites/ from round 2 of the run NAME, as a power cut would leave it              |
| expected.json        | What the release's `summary`, `predict`, `study` and `join --dry-run` gave                |

The kits' keys were made for these samples and protect nothing.
"""

import argparse
import contextlib
import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import make_inputs
import transformers

# Stored files hold absolute paths. The tests replace this prefix with the folder that they unpack into.
ROOT = Path("/tmp/fedloom-samples")
TEXTS = ["the pear and a plum", "we met Ana near Elm Bay", "old saw with golf"]
LABELS = list(make_inputs.TOPICS)

MACHINE = {"threads": 1, "device": "cpu", "precision": "fp32", "kernel": "blas"}
TRAINING = {"rounds": 3, "lr": 0.02, "batch_size": 8, "val": 0.2, "test": 0.2}
WRITING = {"max_new_tokens": 4}
PRIVATE = {"dp": "sample", "epsilon": 3, "labels": LABELS, "head_init": "random", "val": 0}

# Each of these is stored twice: finished, and stopped in round 2 in the way that the first item names.
RESUMABLE = {
    "classify": ("interrupt", {"partition": "dirichlet:1", "baselines": True, "baseline_clients": 2}),
    "multilabel": ("interrupt", {"data": "multilabel.jsonl", "head_init": "random"}),
    "tag": ("interrupt", {"data": "names.conll"}),
    "seq2seq": ("interrupt", {"data": "targets.jsonl", "model": "t5", "task": "seq2seq"} | WRITING),
    "lm": ("interrupt", {"data": "texts.jsonl", "model": "gpt2", "task": "lm"} | WRITING),
    "chat-lora": ("interrupt", {"data": "chats.jsonl", "model": "llama", "tune": "lora", "lora_rank": 2} | WRITING),
    "lora": ("interrupt", {"tune": "lora", "lora_rank": 2, "head_init": "random", "personalize": "adapter"}),
    "fedsgd": ("full disk", {"algorithm": "fedsgd", "head_init": "random", "fraction": 0.7}),
    "scaffold": (
        "kill",
        {"algorithm": "scaffold", "optimizer": "sgd", "lr": 0.05, "head_init": "random", "personalize": "head"},
    ),
    "topk": ("kill", {"algorithm": "fedavg", "compress": "topk:0.5", "server_optimizer": "adam", "tune": "last:1"}),
    "dropped": (
        "interrupt",
        {"clients": 4, "head_init": "random", "fault": ["2:drop", "3:scale=1e30", "3:reverse=1e30"]},
    ),
    "secure": ("interrupt", {"secure": True, "dedup": "reweight", "duplicates": 0.3, "head_init": "random"}),
}
ENDED = {
    "out-of-budget": PRIVATE | {"algorithm": "fedsgd", "epochs": 1, "dp_noise": 2.5, "rounds": 10},
    "out-of-patience": {"head_init": "random", "lr": 1, "patience": 1, "eval_every": 1, "rounds": 10},
    "diverged": {"optimizer": "sgd", "lr": 1e6, "head_init": "random"},
    "fork": {"fork": ROOT / "runs/classify", "rounds": 1},
}
# Runs on sites, in the order in which they are served, each with the policy that every site then has.
SERVED = {
    "private": ("epsilon = 8\nsecure = true\nmin_sites = 3\n", PRIVATE | {"secure": True, "rounds": 2}),
    "secure": ('secure = true\nmin_sites = 3\ntasks = ["classify"]\n', {"secure": True, "dedup": "reweight"}),
    "scaffold": ('head_sums = "never"\n', {"algorithm": "scaffold", "optimizer": "sgd", "lr": 0.05}),
}

CONFIG = """\
data = "../data/topics.csv"
model = "../models/bert"
partition = "file:../runs/classify/partition.json"
head_init = "random"
algorithm = "fedprox"
mu = 0.1
rounds = 2
lr = 0.02
batch_size = 8
"""
STUDY = """\
title = "Two algorithms"
seeds = [0]

[base]
data = "../data/topics.csv"
model = "../models/bert"
clients = 3
rounds = 3
lr = 0.02
head_init = "random"
test = 0.3

[[table]]
report = ["score", "macro_f1", "gap"]

[[table.grid]]
algorithm = ["fedavg", "fedsgd"]
"""


def main():
    parser = argparse.ArgumentParser(description="Make the frozen samples with the code of a release.")
    parser.add_argument("release", type=Path, help="the unpacked tree of the release")
    source = parser.parse_args().release.resolve() / "src"
    sys.path.insert(0, str(source))
    os.environ["PYTHONPATH"] = str(source)
    import fedloom

    if not Path(fedloom.__file__).is_relative_to(source):
        parser.error(f"{source} holds no fedloom")
    archive = Path(__file__).resolve().with_name(f"release-{fedloom.__version__}.tar.xz")
    if archive.exists():
        parser.error(f"{archive} exists, and samples are never made again")

    os.umask(0o022)
    ROOT.mkdir()
    try:
        make_inputs.write_models(ROOT / "models")
        make_inputs.write_data(ROOT / "data")
        expected = make_runs(fedloom) | make_config(fedloom) | make_studies(fedloom) | make_sites(fedloom)
        (ROOT / "expected.json").write_text(json.dumps({"root": str(ROOT), "texts": TEXTS, "samples": expected}))
        with tarfile.open(archive, "w:xz") as file:
            file.add(ROOT, ".", filter=without_owner)
    finally:
        shutil.rmtree(ROOT)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def observe(run):
    """Return what the release says of a run."""
    return {"summary": run.summary(), "predictions": run.predict(TEXTS)}


@contextlib.contextmanager
def in_round_2(action):
    """Call `action` when the clients have trained in round 2, just before the round is saved."""
    from fedloom.runs.writer import RunWriter

    commit = RunWriter.commit

    def act_and_commit(writer, standing, *rest):
        if standing["round"] == 2:
            action()
        commit(writer, standing, *rest)

    with mock.patch.object(RunWriter, "commit", act_and_commit):
        yield


def interrupt():
    raise KeyboardInterrupt


def make_runs(fedloom):
    runs = ROOT / "runs"

    def train(name, options):
        options = MACHINE | TRAINING | {"data": "topics.csv", "model": "bert", "clients": 3} | options
        options["data"] = ROOT / "data" / options["data"]
        options["model"] = ROOT / "models" / options["model"]
        return fedloom.train(out=runs / name, **options)

    for name, (stop, options) in RESUMABLE.items():
        unfinished = f"{name}-unfinished"
        if stop == "kill":  # a copy of a running run is what SIGKILL leaves
            with in_round_2(lambda name=name, unfinished=unfinished: shutil.copytree(runs / name, runs / unfinished)):
                train(name, options)
            continue
        train(name, options)
        if stop == "interrupt":
            with in_round_2(interrupt), contextlib.suppress(KeyboardInterrupt):
                train(unfinished, options)
        else:
            with in_round_2(fill_the_disk), contextlib.suppress(fedloom.FedloomError):
                train(unfinished, options)
    for name, options in ENDED.items():
        train(name, options)
    with in_round_2(interrupt), contextlib.suppress(KeyboardInterrupt):
        train("private-unfinished", PRIVATE | {"rounds": 4})
    with crashing_client("client-2"):
        train("crashed-client", {"head_init": "random"})
    analysis = fedloom.Run(runs / "classify").analyze(slope=True, pairs=True)

    expected = {f"runs/{path.name}": observe(fedloom.Run(path)) for path in sorted(runs.iterdir())}
    expected["runs/classify"]["analysis"] = analysis
    for name in ("scaffold", "lora"):
        expected[f"runs/{name}"]["personal"] = personal_predictions(fedloom.Run(runs / name))
    # The noise is new each time, so only the privacy spent can be compared after a resume.
    copy = shutil.copytree(runs / "private-unfinished", runs / "copy")
    expected["runs/private-unfinished"]["resumed"] = fedloom.resume(copy).summary()
    shutil.rmtree(copy)
    return expected


def personal_predictions(run):
    """Return what transformers predicts with the exported personal model of the first client."""
    with tempfile.TemporaryDirectory() as folder:
        run.export(folder, client="client-1")
        return transformers.pipeline("text-classification", folder, device="cpu")(TEXTS)


def fill_the_disk():
    from fedloom.runs.files import writing

    with writing(ROOT / "runs"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def crashing_client(name):
    """Make one client raise in every round. The release drops it, and stores the exception's text as the reason."""
    from fedloom.client.client import Client

    train = Client._train

    def train_or_raise(client, request):
        if client.name == name:
            raise RuntimeError("a fault in a plug-in")
        return train(client, request)

    return mock.patch.object(Client, "_train", train_or_raise)


def make_config(fedloom):
    (ROOT / "configs").mkdir()
    (ROOT / "configs/run.toml").write_text(CONFIG)
    run = fedloom.train(config=ROOT / "configs/run.toml", out=ROOT / "runs/configured", **MACHINE)
    return {"runs/configured": observe(run)}


def make_studies(fedloom):
    from fedloom.studies.work import work

    studies = ROOT / "studies"
    studies.mkdir()
    (studies / "study.toml").write_text(STUDY)
    result = fedloom.study(studies / "study.toml", out=studies / "finished", jobs=1, **MACHINE)
    started = []

    @contextlib.contextmanager
    def work_in_this_process(module, settings, environment):
        started.append(settings.pop("log"))
        with contextlib.ExitStack() as stack:
            if len(started) == 2:
                stack.enter_context(in_round_2(interrupt))
            work(**settings)
        yield SimpleNamespace(poll=lambda: 0, returncode=0)

    with mock.patch("fedloom.studies.lanes.child", work_in_this_process), contextlib.suppress(KeyboardInterrupt):
        fedloom.study(studies / "study.toml", out=studies / "unfinished", jobs=1, **MACHINE)
    return {"studies/finished": result}


def make_sites(fedloom):
    sites = ROOT / "sites"
    kits = sites / "kits"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with lasting_certificates():
        fedloom.provision(kits, server=f"localhost:{port}", sites="a,b,c")
    fedloom.provision(sites / "request", request="d")

    expected = {}
    for name, (policy, options) in SERVED.items():
        for site in "abc":
            (kits / site / "policy.toml").write_text(f"version = 1\n{policy}")
        served = serve(fedloom, name, options)
        expected[f"sites/served/{name}"] = observe(served)
    for report in sorted(sites.glob("reports/*/run.json")):
        expected[str(report.parent.relative_to(ROOT))] = observe(fedloom.Run(report.parent))

    for folder in ("sites", "sites-secure"):
        command = [sys.executable, "-m", "fedloom", "join", ROOT / folder / "kits/a", "--data", ROOT / "data/a.csv"]
        output = subprocess.run([*command, "--dry-run", "--json"], check=True, stdout=subprocess.PIPE).stdout
        expected[f"{folder}/kits/a"] = json.loads(output)
    return expected


def serve(fedloom, name, options):
    """Serve one run to three `join` processes, and copy sites/ in its round 2."""
    sites = ROOT / "sites"

    def copy_sites():
        if name != "private":
            shutil.copytree(sites, ROOT / f"sites-{name}", ignore=shutil.ignore_patterns("reports"))
        if name == "scaffold":
            # With its folder taken, c cannot write its report, and keeps the final model in its kit.
            (sites / "reports/scaffold-c").mkdir()
            (sites / "reports/scaffold-c/notes.txt").touch()

    with contextlib.ExitStack() as stack:
        processes = []
        for site in "abc":
            command = [sys.executable, "-m", "fedloom", "join", sites / "kits" / site]
            command += ["--data", ROOT / f"data/{site}.csv", "--out", sites / f"reports/{name}-{site}"]
            command += ["--threads", "1", "--kernel", "blas", "--device", "cpu"]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            processes.append(process)
        options = MACHINE | TRAINING | {"model": ROOT / "models/bert", "head_init": "random"} | options
        with in_round_2(copy_sites):
            served = fedloom.serve(sites / "kits/server", out=sites / "served" / name, **options)
        for process in processes:
            process.wait()
    return served


def lasting_certificates():
    """Have the release sign certificates that are valid from 2020 to 2200, so that no test depends on the date."""
    from fedloom.runtimes.sites.authority import generate_cert

    span = {"not_valid_before": datetime(2020, 1, 1, tzinfo=UTC), "not_valid_after": datetime(2200, 1, 1, tzinfo=UTC)}

    def generate(*arguments, **options):
        return generate_cert(*arguments, **options | span)

    return mock.patch("fedloom.runtimes.sites.authority.generate_cert", generate)


if __name__ == "__main__":
    main()
