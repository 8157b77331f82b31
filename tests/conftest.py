import functools
import gc
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from fedloom.models.process_settings import tune_process

tune_process()  # as the command does

pytest_plugins = ["grid"]


def pytest_itemcollected(item):
    if "over_grpc" in getattr(item, "fixturenames", ()) or item.get_closest_marker("pretrained"):
        item.add_marker("end_to_end")


def pytest_collection_finish():
    gc.freeze()  # so that a collection does not visit every imported module


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keep fedloom's cache apart from the user's, but not the hub's."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut can tell a file that was synced from one that was not, and a run syncs hundreds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def weights_are_still_tied():
    """Two threads in `from_pretrained` turn tying off for the process. This names the test that did it."""
    yield
    if module := sys.modules.get("transformers.modeling_utils"):
        assert module.PreTrainedModel.tie_weights.__name__ == "tie_weights"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return functools.cache(lambda kind="bert": tiny.make_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def piece_model(tmp_path_factory):
    """A tiny model whose tokenizer cuts words into pieces."""
    import samples

    return functools.cache(lambda kind: samples.make_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def job(tmp_path_factory, piece_model):
    """The `data`, `model` and other options of a small run on one form of data."""
    import samples

    folder = tmp_path_factory.mktemp("samples")
    file = functools.cache(lambda form: samples.write(form, folder))

    def options(form, kind=None):
        return {"data": file(form), "model": piece_model(kind or samples.MODELS[form])} | samples.OPTIONS.get(form, {})

    return options


@pytest.fixture(scope="session")
def topics(tmp_path_factory):
    import tiny

    return tiny.write_csv(tmp_path_factory.mktemp("data") / "topics.csv", tiny.make_rows(240))


@pytest.fixture(scope="session")
def quick(tiny_model):
    """Options for a run of a second or less."""
    return {"model": tiny_model(), "threads": 1, "device": "cpu", "precision": "fp32", "kernel": "blas"}


@pytest.fixture
def bench(topics, quick):
    import tiny

    return lambda data=topics, **options: tiny.Bench(data, **quick | {"clients": 3, "rounds": 2, "lr": 1e-3} | options)


@pytest.fixture
def train(topics, quick, tmp_path):
    import fedloom

    def run(data=topics, out="run", **options):
        return fedloom.train(data, out=tmp_path / out, **quick | {"rounds": 2, "lr": 1e-3, "quiet": True} | options)

    return run


@pytest.fixture
def interrupted(train, monkeypatch, tmp_path):
    import crashing

    import fedloom

    def run(*data, **options):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            crashing.interrupt_in_round(patch, 2)
            train(*data, rounds=3, **options)
        return fedloom.Run(tmp_path / "run")

    return run


@pytest.fixture(scope="session")
def trained(topics, quick, tmp_path_factory):
    """A finished run. Tests must leave it as it is."""
    import fedloom

    out = tmp_path_factory.mktemp("trained") / "run"
    return fedloom.train(
        topics,
        out=out,
        clients=3,
        rounds=3,
        batch_size=8,
        lr=3e-4,
        dropout=0,
        test=0.25,
        baselines=True,
        quiet=True,
        **quick,
    )


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process, and return its exit code, output and error output."""
    from fedloom.cli.main import main

    def run(*arguments, **options):
        flags = [part for key, value in options.items() for part in ("--" + key.replace("_", "-"), value)]
        monkeypatch.setattr(sys, "argv", ["fedloom", *map(str, [*arguments, *flags])])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def started(monkeypatch):
    """Jobs are done in this process, which spares each the imports. This lists them."""
    from fedloom.studies.worker import work

    jobs = []

    @contextmanager
    def child(module, settings, environment):
        jobs.append(settings["job"])
        work(**{key: value for key, value in settings.items() if key != "log"})
        yield SimpleNamespace(poll=lambda: 0, returncode=0)

    monkeypatch.setattr("fedloom.studies.scheduler.child_process", child)
    return jobs


@pytest.fixture
def design(topics, quick, tmp_path):
    """Write a study's file, around a base for runs of under a second."""

    def write(tables, top="", data=topics):
        base = quick | {"data": data, "clients": 3, "rounds": 1, "lr": 1e-3, "head_init": "random", "test": 0.3}
        lines = "".join(
            f"{key} = {value if type(value) in (int, float) else repr(str(value))}\n" for key, value in base.items()
        )
        (path := tmp_path / "study.toml").write_text(f"{top}\n[base]\n{lines}\n{tables}", encoding="utf-8")
        return path

    return write
