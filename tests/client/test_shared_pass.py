"""Clients that share a pass give what they give one by one."""

import gc

import pytest
import tiny
import torch
from comparing import difference

import fedloom
from fedloom import FedloomError
from fedloom.algorithms.diagnostics import UpdateSketcher
from fedloom.client import shared_pass
from fedloom.client.client import Client
from fedloom.models.fast import client_gradients
from fedloom.protocol.messages import Train
from fedloom.server.accumulators import Metered
from fedloom.server.updates import RunningMean

SMALL = {"algorithm": "fedsgd", "dropout": 0, "clients": 4, "partition": "quantity:3", "limit": 32, "epochs": 1}
SMALL |= {"val": 0, "test": 0, "head_init": "random", "micro_batch": 4096}
ONE_STEP = {"algorithm": "fedavg", "batch_size": 64}


@pytest.fixture
def alone(monkeypatch):
    """The names of the clients that have trained on their own."""
    names = []
    train = Client._train

    def note(self, request):
        names.append(self.name)
        return train(self, request)

    monkeypatch.setattr(Client, "_train", note)
    return names


def one_round(each, *, together, clip=None, weights=None):
    """Return the accumulator of a round, its mean and its bytes. `together` leaves it to the runtime."""
    sketcher = UpdateSketcher(each.layout, len(each.clients), 0) if each.plan.keeps_sketches else None
    updates = RunningMean(each.layout, torch.empty(each.layout.trained), sketcher, clip)
    metered = Metered(updates)
    request = Train(1, 0, each.plan, each.start if weights is None else weights, clip=clip)
    if together:
        assert each.federation.clients.runtime.exchange(dict.fromkeys(each.clients, request), metered) == {}
    else:
        for name, client in each.clients.items():
            metered.add(name, client.answer(request))
    return updates, updates.finish(), metered.bytes


def assert_same_round(each, alone, *, clip=None, tolerance=1e-4):
    """Compare a round with its clients' one by one, and return who trained alone in it."""
    ours, our_mean, our_bytes = one_round(each, together=True, clip=clip)
    trained_alone = list(alone)
    theirs, their_mean, their_bytes = one_round(each, together=False, clip=clip)
    assert tiny.relative_error(our_mean.values, their_mean.values) < tolerance
    assert our_mean.shrink == pytest.approx(their_mean.shrink)
    assert our_bytes == their_bytes
    assert ours.total_weight == pytest.approx(theirs.total_weight)
    if each.plan.keeps_sketches:
        assert ours.records.keys() == theirs.records.keys()
        for name, expected in theirs.records.items():
            found = ours.records[name]
            assert (found.count, found.weight) == (expected.count, pytest.approx(expected.weight))
            assert found.loss == pytest.approx(expected.loss, rel=tolerance)
            assert found.sketch.layer_norms == pytest.approx(expected.sketch.layer_norms, rel=tolerance)
            assert tiny.relative_error(found.sketch.sample, expected.sketch.sample) < tolerance
    return trained_alone


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    ("form", "kind", "options"),
    [
        ("label", None, {"pooling": "mean", "head_init": "solved"}),
        ("label", "distilbert", {"compress": "none", "embeddings": "trained"}),
        ("text", None, {}),
        ("text", None, {"dedup": "reweight", "duplicates": 0.5}),
        ("spans", None, {"weighting": "uniform"}),
        ("labels", "modernbert", {"head_init": "solved"}),
        ("label", None, ONE_STEP | {"optimizer": "sgd", "embeddings": "trained"}),
        ("label", None, ONE_STEP | {"optimizer": "sgd", "skip_diagnostics": True}),
        ("target", None, {"skip_diagnostics": True}),
        ("target", None, {"tune": "lora", "cache_mb": 0}),
        ("chat", None, {}),
        ("label", None, {"max_length": 8, "windows": 4}),
    ],
)
def test_the_mean_and_each_clients_figures_are_the_same(bench, job, alone, monkeypatch, form, kind, options):
    monkeypatch.setitem(client_gradients._BLOCK_VALUES, "cpu", 500)  # so that a matrix takes several blocks
    each = bench(**job(form, kind) | SMALL | options)
    each.runner.logits_chunk_size = 50 if each.runner.trainable.is_generative else 1000
    assert assert_same_round(each, alone) == []


def test_adams_first_step_is_the_same(bench, alone):
    each = bench(**SMALL | ONE_STEP)
    # Adam magnifies the rounding of gradients near 0, such as those of attention's key biases.
    assert assert_same_round(each, alone, tolerance=5e-3) == []


def test_in_bf16_they_differ_by_its_rounding(bench, alone):
    assert assert_same_round(bench(**SMALL, precision="bf16"), alone, tolerance=0.05) == []


@pytest.mark.parametrize(("share_of_the_median", "trains_alone"), [(1.0, 0), (0.001, 4)])
def test_large_updates_are_clipped_alike(bench, alone, share_of_the_median, trains_alone):
    each = bench(**SMALL)
    updates, unclipped, _ = one_round(each, together=True)
    clip = share_of_the_median * sorted(record.sketch.norm for record in updates.records.values())[1]
    assert tiny.relative_error(one_round(each, together=True, clip=clip)[1].values, unclipped.values) > 0.01
    alone.clear()
    assert len(assert_same_round(each, alone, clip=clip)) == trains_alone


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    ("form", "options", "trains_alone"),
    [
        ("label", {"fault": "2:reverse"}, 1),
        ("label", {"compress": "int8"}, 4),
        ("label", {"algorithm": "fedprox"}, 4),
        ("target", {}, 4),  # T5's position bias belongs to no row
        ("text", {"embeddings": "trained"}, 4),  # they are the output layer too
        ("label", {"checkpointing": "on"}, 4),
        ("label", {"defaults": "0.1"}, 4),
        ("label", {"algorithm": "fedavg", "batch_size": 1}, 4),
        ("label", {"micro_batch": 16}, 4),
    ],
)
def test_a_client_that_cannot_share_a_pass_trains_alone(bench, job, alone, form, options, trains_alone):
    assert len(assert_same_round(bench(**job(form) | SMALL | options), alone)) == trains_alone


def test_groups_shrink_until_their_pass_fits_in_memory(bench, alone, monkeypatch):
    each = bench(**SMALL | {"clients": 16, "partition": "iid"})
    tokens = sum(int(client.examples["train"].tokens.sizes.sum()) for client in each.clients.values())
    each.runner.micro_batch_tokens = tokens  # two groups, of about half of that
    record_pass = shared_pass._record_pass
    refused = []

    def in_little_memory(runner, examples, *others):
        if examples.tokens.sizes.sum() > 0.4 * tokens:
            refused.append(len(examples))
            raise MemoryError
        return record_pass(runner, examples, *others)

    monkeypatch.setattr(shared_pass, "_record_pass", in_little_memory)
    one_round(each, together=True)
    assert refused
    assert sorted(alone) == sorted(each.clients)
    assert each.runner.micro_batch_tokens >= tokens // 4

    refused.clear()
    alone.clear()
    assert len(assert_same_round(each, alone)) < len(each.clients)
    assert not refused


def test_an_update_that_is_not_finite_costs_only_its_own_client(bench):
    each = bench(**SMALL)
    ids_by_client = {name: set(client.examples["train"].tokens.ids.tolist()) for name, client in each.clients.items()}
    faulty, ids = ids_by_client.popitem()
    each.runner.model.get_input_embeddings().weight.data[min(ids.difference(*ids_by_client.values()))] = torch.nan
    updates = RunningMean(each.layout, torch.empty(each.layout.trained), UpdateSketcher(each.layout, 4, 0))
    requests = dict.fromkeys(each.clients, Train(1, 0, each.plan, each.start))
    assert list(each.federation.clients.runtime.exchange(requests, updates)) == [faulty]
    assert updates.records.keys() == ids_by_client.keys()
    assert updates.finish().values.isfinite().all()


@pytest.mark.parametrize("skip_diagnostics", [False, True])
def test_it_computes_at_the_weights_that_the_request_carries(bench, skip_diagnostics):
    """Another worker's model is not bound to the server's own weights."""
    each = bench(**SMALL, skip_diagnostics=skip_diagnostics)
    moved = each.start + 0.01
    ours, theirs = (one_round(each, together=together, weights=moved)[1].values for together in (True, False))
    assert tiny.relative_error(ours, theirs) < 1e-5


def test_a_pass_leaves_no_tensor_for_the_garbage_collector(bench):
    each = bench(**SMALL)
    gc.collect()
    gc.disable()
    try:
        one_round(each, together=True)
        assert not any(type(item) is client_gradients.ClientGradients for item in gc.get_objects())
    finally:
        gc.enable()


def test_it_resumes_to_the_same_weights_and_says_what_it_did_not_keep(train, interrupted):
    options = {"algorithm": "fedsgd", "skip_diagnostics": True}
    resumed = fedloom.resume(interrupted(**options), quiet=True)
    whole = train(out="whole", rounds=3, **options)
    assert difference(resumed, whole) == 0
    assert whole.analyze()["updates"] is None
    with pytest.raises(FedloomError, match="--skip-diagnostics"):
        whole.analyze(pairs=True)
