"""FedSGD on all clients' rows at once gives what the clients give one by one."""

from dataclasses import replace

import pytest
import tiny
import torch
from comparing import difference

import fedloom
from fedloom import FedloomError
from fedloom.algorithms.diagnostics import SITE_SAMPLE
from fedloom.algorithms.local_training import LocalTrainer
from fedloom.protocol.messages import Train
from fedloom.runs.folder import RunFolder
from fedloom.server.updates import RunningMean

SHARED = {"algorithm": "fedsgd", "optimizer": "sgd", "lr": 0.1, "dropout": 0, "clients": 4, "partition": "quantity:1"}


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each gradient that is taken."""
    seen, gradient = [], LocalTrainer.gradient
    monkeypatch.setattr(LocalTrainer, "gradient", lambda self, rows: seen.append(len(rows)) or gradient(self, rows))
    return seen


@pytest.mark.grid(every=9)
@pytest.mark.parametrize(
    ("form", "options", "groups"),
    [
        ("label", {"pooling": "mean"}, 1),
        ("label", {"compress": "none", "embeddings": "trained", "head_init": "random"}, 1),
        ("spans", {"weighting": "uniform"}, 1),
        ("target", {"tune": "lora"}, 1),
        ("text", {"dedup": "reweight", "duplicates": 0.5}, 1),
        ("label", {"fault": "2:reverse"}, 2),
        ("label", {"aggregate": "median"}, 4),
        ("label", {"compress": "int8"}, 4),
        ("label", {"logit_adjust": 1}, 4),
    ],
)
def test_the_model_the_loss_and_the_bytes_are_the_same(train, job, passes, form, options, groups):
    options = job(form) | SHARED | {"epochs": 0.5, "test": 0} | options
    apart, rows = train(out="apart", **options), sum(passes)
    passes.clear()
    together = train(out="together", skip_diagnostics=True, **options)
    assert (len(passes), sum(passes)) == (2 * groups, rows)
    assert difference(apart, together) < 1e-5
    for ours, theirs in zip(together.summary()["rounds"][1:], apart.summary()["rounds"][1:], strict=True):
        assert ours["bytes_down"] == theirs["bytes_down"]
        if RunFolder(apart.path).manifest().get("rank"):  # a site then sends the sketch for the diagnostics itself
            assert 4 * 4 * SITE_SAMPLE < theirs["bytes_up"] - ours["bytes_up"] < 4 * 4 * (SITE_SAMPLE + 10)
        else:
            assert ours["bytes_up"] == theirs["bytes_up"]
        if not options.keys() & {"weighting", "dedup"}:  # there the joint loss is weighted as the gradient is
            assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=1e-5)


def test_it_computes_at_the_weights_that_the_request_carries(bench):
    """Another worker's model is not bound to the server's own weights."""
    each = bench(algorithm="fedsgd", head_init="random", dropout=0, skip_diagnostics=True)
    moved, found = each.start + 0.01, []
    for plan in (each.plan, replace(each.plan, skip_diagnostics=False)):
        mean = RunningMean(each.layout, torch.empty(each.layout.trained))
        each.federation.clients.runtime.exchange(dict.fromkeys(each.clients, Train(1, 0, plan, moved)), mean)
        found.append(mean.finish().values)
    assert tiny.relative_error(*found) < 1e-5


def test_it_resumes_to_the_same_weights_and_says_what_it_did_not_keep(train, interrupted):
    options = {"algorithm": "fedsgd", "skip_diagnostics": True}
    resumed, whole = fedloom.resume(interrupted(**options), quiet=True), train(out="whole", rounds=3, **options)
    assert difference(resumed, whole) == 0
    assert whole.analyze()["updates"] is None
    with pytest.raises(FedloomError, match="--skip-diagnostics"):
        whole.analyze(pairs=True)
