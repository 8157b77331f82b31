import pytest
import tiny
import torch
from safetensors.torch import load_file

from fedloom.algorithms import losses
from fedloom.client import sampler
from fedloom.protocol.messages import Train
from fedloom.runs.folder import RunFolder

PLAIN = {"dropout": 0, "head_init": "random", "batch_size": 20, "val": 0, "test": 0}


def by_torch(each, name, make_optimizer, extra=lambda weights: 0, turn=0):
    """A client's change in an ordinary loop over the stock model, with `extra(weights)` added to each loss."""
    runner, examples, weights = each.runner, each.clients[name].examples["train"], each.start.clone().requires_grad_()
    optimizer = make_optimizer([weights])
    for rows in sampler.batches(sampler.passes(0, name, len(examples), 1, turn), 20):
        inputs = runner.padded(examples.tokens.take(rows)) | {"labels": examples.targets_of(rows, "cpu")}
        optimizer.zero_grad()
        (
            torch.func.functional_call(runner.model, each.layout.named(weights), (), inputs).loss + extra(weights)
        ).backward()
        optimizer.step()
    return weights.detach() - each.start


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("options", "stock"),
    [
        ({"optimizer": "sgd", "lr": 0.05}, lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9)),
        ({"optimizer": "adam"}, lambda weights: torch.optim.Adam(weights, 1e-3)),
        ({"optimizer": "adagrad"}, lambda weights: torch.optim.Adagrad(weights, 1e-3)),
    ],
)
def test_a_clients_optimiser_matches_torch(bench, options, stock, reference):
    each = bench(clients=1, limit=70, algorithm="fedavg", reference=reference, **PLAIN | options)
    assert tiny.relative_error(each.first_update(), by_torch(each, "client-1", stock)) < 1e-3


def test_fedprox_without_a_pull_is_fedavg(bench):
    ours, theirs = bench(algorithm="fedprox", mu=0, **PLAIN), bench(algorithm="fedavg", **PLAIN)
    assert tiny.relative_error(ours.run() - ours.start, theirs.run() - theirs.start) < 1e-4


def test_fedprox_descends_its_papers_loss(bench):
    each = bench(clients=1, limit=70, algorithm="fedprox", mu=5, optimizer="sgd", momentum=0, lr=0.05, **PLAIN)
    expected, free = (
        by_torch(
            each,
            "client-1",
            lambda w: torch.optim.SGD(w, 0.05),
            lambda w, mu=mu: mu / 2 * (w - each.start).square().sum(),
        )
        for mu in (5, 0)
    )
    assert tiny.relative_error(each.first_update(), expected) < 1e-3 < 0.1 < tiny.relative_error(free, expected)


def test_scaffold_under_sgd_is_the_papers_second_option(bench):
    each = bench(clients=3, algorithm="scaffold", optimizer="sgd", momentum=0, lr=0.05, **PLAIN)
    client, size = each.clients["client-1"], each.layout.trained
    shared, own = 0.01 * torch.randn(size, generator=torch.Generator().manual_seed(0)), torch.zeros(size)
    for turn in range(2):
        update = client.answer(Train(turn + 1, turn, each.plan, each.start, shared))
        drift = shared - own
        expected = by_torch(each, "client-1", lambda w: torch.optim.SGD(w, 0.05), lambda w, d=drift: w @ d, turn)
        assert tiny.relative_error(update.values, expected) < 1e-3
        change = -shared - expected / (4 * 0.05)  # cᵢ⁺ − cᵢ = −c + (x − y) / (K η)
        assert tiny.relative_error(update.control / 80, change) < 1e-3
        own = own + change


@pytest.mark.parametrize("weighting", ["size", "uniform"])
def test_the_servers_control_is_the_mean_of_all_clients_own(train, weighting):
    options = {"clients": 4, "partition": "quantity:2,20", "fraction": 0.5, "rounds": 3, "fault": "2:drop"}
    run = train(algorithm="scaffold", weighting=weighting, **options)
    folder, total, weight = RunFolder(run.path), 0, 0
    for client in run.summary()["clients"]:
        size, states = (
            client["train_rows"] if weighting == "size" else 1,
            folder.client_folder(client["name"]).glob("*"),
        )
        total, weight = total + size * sum(load_file(path)["kept"] for path in sorted(states)[-1:]), weight + size
    assert tiny.relative_error(load_file(folder.optimizer_path(3))["control"], total / weight) < 1e-5


def test_logit_adjustment_worked_by_hand():
    loss = losses.adjusted(lambda logits, _: logits, client_counts=[7, 0], global_shares=[0.25, 0.75], power=1)
    # With one row of the overall mix the client holds 7.25 and 0.75 of 8.
    assert loss(torch.zeros(1, 2), None).exp().tolist() == [pytest.approx([7.25 / 8 / 0.25, 0.75 / 8 / 0.75])]


def test_logit_adjustment_spares_a_client_of_one_class_from_learning_its_mix(bench):
    options = PLAIN | {"partition": "shards:3", "algorithm": "fedavg", "optimizer": "sgd", "rounds": 1}
    plain, adjusted = bench(**options), bench(logit_adjust=1, **options)
    plain.run(), adjusted.run()
    assert adjusted.records[1]["train_loss"] < plain.records[1]["train_loss"] / 2


@pytest.mark.parametrize(
    ("form", "kind", "count", "expected"),
    [
        ("label", "bert", 2, ["bert.pooler.dense", "classifier"]),
        ("label", "distilbert", 3, ["distilbert.transformer.layer.2.ffn.lin2", "pre_classifier", "classifier"]),
        ("spans", "bert", 2, ["bert.encoder.layer.2.output.dense", "classifier"]),
        ("text", "gpt2", 2, ["transformer.h.2.mlp.c_fc", "transformer.h.2.mlp.c_proj"]),
        ("target", "t5", 1, ["decoder.block.1.layer.2.DenseReluDense.wo"]),
    ],
)
def test_only_the_last_linear_layers_train(bench, job, form, kind, count, expected):
    fast, stock = (
        bench(**job(form, kind), tune=f"linear:{count}", dropout=0, reference=each) for each in (False, True)
    )
    assert {name.rpartition(".")[0] for name in fast.layout.slots} == set(expected)
    assert tiny.relative_error(fast.first_update(), stock.first_update()) < 1e-3
