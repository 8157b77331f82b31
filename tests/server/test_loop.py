import json
from dataclasses import fields, replace

import pytest
import tiny
import torch
from safetensors.torch import load_file

from fedloom import FedloomError
from fedloom.algorithms.fedavg import FedAvg
from fedloom.client.client import Client
from fedloom.config.plan import Plan
from fedloom.privacy.channel import Refusal
from fedloom.protocol import messages
from fedloom.protocol.base import MESSAGE_TYPES, Reply
from fedloom.protocol.messages import Evaluate, MetricCounts, Train
from fedloom.protocol.serialization import from_bytes, to_bytes

PRIVATE = {messages.SumDirections, messages.DirectionSums, messages.Ack}
COUNTING = {messages.PsiStep, messages.EncryptedMessage, messages.ApplyDedup}
OF_SITES = {messages.GetSiteInfo, messages.SiteInfo, messages.DeliverModel, messages.ApprovePlan, messages.Declined}
OF_SITES |= {messages.SumLeftFactors, messages.LeftFactors, messages.SumRightFactors, messages.RightFactors}


class ThroughBytes:
    """A runtime in which nothing but bytes passes either way."""

    def __init__(self, runtime):
        self.clients, self.kinds = runtime.clients, set()

    def exchange(self, requests, accumulator):
        for name, request in requests.items():
            reply = self.clients[name].answer(from_bytes(to_bytes(request)))
            accumulator.add(name, from_bytes(to_bytes(reply)))
            self.kinds |= {type(request), type(reply)}
        return {}


class Backwards:
    def __init__(self, runtime):
        self.runtime = runtime

    def exchange(self, requests, accumulator):
        return self.runtime.exchange(dict(reversed(requests.items())), accumulator)


def tamper(monkeypatch, change):
    """Pass every reply through `change(client's name, request, reply)`."""
    answer = Client.answer
    monkeypatch.setattr(Plan, "shares_passes", False)  # so that each client is asked
    monkeypatch.setattr(Client, "answer", lambda self, request: change(self.name, request, answer(self, request)))


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    "options", [{"algorithm": "fedavg"}, {"algorithm": "fedsgd", "epochs": 0.005}, {"reference": True}]
)
def test_messages_that_pass_through_bytes_give_the_same_model(bench, options):
    from fedloom.server.federation import describe_clients

    direct, wired = bench(**options), bench(**options)
    wired.route_through(ThroughBytes)
    runtime = wired.federation.clients.runtime
    assert describe_clients(runtime, wired.clients).described == direct.federation.clients.described
    ours, theirs = direct.run(), wired.run()
    assert torch.equal(ours, theirs)
    assert [record["val"] for record in direct.records] == [record["val"] for record in wired.records]
    reports = [each.federation.evaluate(ours, each.federation.clients, "test") for each in (direct, wired)]
    assert reports[0] == reports[1]
    all_messages = {each for each in MESSAGE_TYPES.values() if each.__module__ == messages.__name__}
    assert runtime.kinds == all_messages - PRIVATE - COUNTING - OF_SITES


def test_the_messages_of_privacy_pass_through_bytes_too(bench):
    noised = bench(dp="client", epsilon=3, dp_noise=6, rounds=1, test=0)
    secure, kinds = bench(secure=True, rounds=1), set()
    for each in (noised, secure):
        each.route_through(ThroughBytes)
        each.run()
        kinds |= each.federation.clients.runtime.kinds
    assert kinds >= PRIVATE
    assert {each.kind for each in kinds} >= {"RollCall", "Mask", "Masked", "GetDiagnostics", "Diagnostics"}
    counting = [messages.PsiStep("s", "a", 0, b""), messages.EncryptedMessage(b"\0\xff"), messages.ApplyDedup(["a"])]
    assert [from_bytes(to_bytes(message)) for message in counting] == counting
    assert set(map(type, counting)) == COUNTING


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
def test_the_order_of_replies_changes_nothing_beyond_rounding(bench, algorithm):
    options = {"algorithm": algorithm, "clients": 6, "rounds": 1, "epochs": 1, "pooling": "mean"}
    forwards, backwards = (bench(**options) for _ in range(2))
    backwards.route_through(Backwards)
    first, second, trained = forwards.run() - forwards.start, backwards.run() - backwards.start, forwards.layout.trained
    assert tiny.relative_error(first[:trained], second[:trained]) < 1e-4
    assert tiny.relative_error(first[trained:], second[trained:]) < 1e-4


@pytest.mark.grid(every=6)
@pytest.mark.parametrize("head_init", ["solved", "random"])
@pytest.mark.parametrize(("clients", "partition"), [(7, "iid"), (3, "blocks"), (10, "dirichlet:0.05")])
def test_a_fedsgd_round_over_all_rows_gives_the_same_model_under_any_partition(bench, head_init, clients, partition):
    options = {"algorithm": "fedsgd", "rounds": 1, "epochs": 1, "dropout": 0, "head_init": head_init, "head_rows": 120}
    pooled, dataset = bench(clients=1, **options), bench(clients=clients, partition=partition, **options)
    first, second, trained = dataset.run() - dataset.start, pooled.run() - pooled.start, dataset.layout.trained
    assert tiny.relative_error(dataset.first_update(), pooled.first_update()) < 1e-5
    # Adam's first step is the gradient's sign, which magnifies the rounding in gradients near zero.
    assert tiny.relative_error(first[:trained], second[:trained]) < 1e-2
    assert tiny.relative_error(dataset.start + first, pooled.start + second) < 1e-3


@pytest.mark.parametrize("weighting", ["size", "uniform"])
def test_a_round_is_the_weighted_mean_of_its_clients_models(bench, weighting):
    each = bench(partition="dirichlet:1", weighting=weighting, reference=True, rounds=1, head_init="random")
    updates = (client.answer(Train(1, 0, each.plan, each.start)) for client in each.clients.values())
    changes = [update.values + update.shrink * each.start for update in updates]
    sizes = [len(client.examples["train"]) for client in each.clients.values()]
    assert len(set(sizes)) == 3
    shares = sizes if weighting == "size" else [1, 1, 1]
    expected = sum(share * change for share, change in zip(shares, changes, strict=True)) / sum(shares)
    assert tiny.relative_error(each.run() - each.start, expected) < 1e-4


def test_a_fraction_of_the_clients_trains_and_each_goes_on_in_its_own_rows(bench, monkeypatch):
    turns = {}

    def note(name, request, reply):
        if isinstance(request, Train):
            turns.setdefault(name, []).append(request.turn)
        return reply

    tamper(monkeypatch, note)
    each = bench(clients=10, fraction=0.3, rounds=8, algorithm="fedsgd", val=0)
    each.run()
    assert [sum("count" in own for own in record["clients"].values()) for record in each.records] == [0] + [3] * 8
    assert len(turns) > 5
    assert all(seen == list(range(len(seen))) for seen in turns.values())


def test_clients_with_no_rows_are_left_out(train):
    summary = train(clients=30, partition="dirichlet:0.01").summary()
    assert len(summary["left_out"]) + len(summary["clients"]) == 30
    assert len(summary["left_out"]) > 15
    assert sum(client["rows"] for client in summary["clients"]) == 240
    assert not any(record["dropped"] for record in summary["rounds"])


@pytest.mark.parametrize("fault", ["nan", "refusal"])
def test_a_bad_client_is_dropped_from_the_round_and_reported(train, bench, cli, monkeypatch, fault):
    options = {"clients": 3, "rounds": 1, "val": 0, "head_init": "random"}
    without = bench(**options)
    monkeypatch.setattr(without.federation, "select", lambda *_: ["client-1", "client-3"])
    expected = without.layout.named(without.run())

    def spoil(name, request, reply):
        if name != "client-2" or not isinstance(request, Train):
            return reply
        if fault == "refusal":
            raise Refusal("it is unsafe")
        return replace(reply, values=reply.values.fill_(torch.nan))

    tamper(monkeypatch, spoil)
    run = train(**options)
    summary, reason = (
        run.summary(),
        "a refusal, since it is unsafe" if fault == "refusal" else "its update was not finite",
    )
    assert summary["rounds"][1]["dropped"] == {"client-2": reason}
    flags = {client["name"]: flag["kind"] for client in summary["clients"] for flag in client["flags"]}
    assert flags == {"client-2": "different" if fault == "refusal" else "harmful"}
    assert f"Dropped from a round: 'client-2' (the last time, {reason})." in cli("show", run.path)[1]
    assert all(torch.equal(tensor, tiny.saved_weights(run)[name]) for name, tensor in expected.items())


def test_when_every_client_refuses_the_run_stops_and_resumes_later(train, monkeypatch, tmp_path):
    import fedloom

    def fail(name, request, reply):
        if isinstance(request, Train) and request.round == 2:
            raise Refusal("it is unsafe")
        return reply

    monkeypatch.setattr(Plan, "shares_passes", False)  # in all three runs, as under `tamper`
    with monkeypatch.context() as patch:
        tamper(patch, fail)
        with pytest.raises(FedloomError, match=r"Every client asked failed.*it is unsafe"):
            train()
    assert fedloom.Run(tmp_path / "run").summary()["status"] == "failed"
    assert tiny.model_bytes(fedloom.resume(tmp_path / "run", quiet=True)) == tiny.model_bytes(train(out="whole"))


def script_validation(monkeypatch, right_of_ten):
    """Make one client's validation accuracy follow a script."""
    script = iter(right_of_ten)

    def scripted(name, request, reply):
        if not isinstance(request, Evaluate) or request.split != "val":
            return reply
        right = next(script)
        confusion = torch.tensor([[right, 10 - right, 0], [0] * 3, [0] * 3]).to_sparse()
        return MetricCounts({"loss": torch.tensor(1.0), "confusion": confusion})

    tamper(monkeypatch, scripted)


def test_the_best_round_is_chosen_on_validation_and_patience_stops_the_run(train, monkeypatch):
    options = {"clients": 1, "algorithm": "fedavg", "schedule": "constant"}
    script_validation(monkeypatch, [0, 1, 2, 3, *[3, 6, 5, 8, 7, 8, 9]])
    expected = train(out="short", rounds=3, **options)
    run = train(rounds=9, patience=2, **options)
    summary = run.summary()
    assert (summary["status"], summary["best_round"], len(summary["rounds"])) == ("stopped_early", 3, 6)
    assert tiny.model_bytes(run) == tiny.model_bytes(expected)
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == [
        f"round-00000{round}.safetensors" for round in (2, 3, 4, 5)
    ]


def test_without_validation_the_last_round_is_the_best(train):
    summary = train(val=0, test=0, rounds=3).summary()
    assert (summary["best_round"], summary["test"]) == (3, None)
    assert [record["val"] for record in summary["rounds"]] == [None] * 4


def test_rounds_are_validated_every_so_often_and_at_the_end(train):
    events = [json.loads(line) for line in (train(rounds=5, eval_every=2).path / "events.jsonl").open()]
    assert [event["round"] for event in events if event["val"]] == [0, 2, 4, 5]
    assert [event["round"] for event in events if event["head"]] == [0, 2, 4, 5]


@pytest.mark.grid(every=5)
@pytest.mark.parametrize("val", [0, 0.1])
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 1e30},
        {"lr": 10},
        {"lr": 1e30, "algorithm": "fedsgd"},
        {"lr": 100, "head_init": "random", "skip_diagnostics": True},  # so that no update is clipped
        {"lr": 1e38, "head_init": "random"},
    ],
)
def test_a_run_that_diverges_stops_says_so_and_keeps_its_best_model(train, val, options):
    run = train(rounds=6, val=val, **options)
    summary = run.summary()
    scores = [(each["val"]["accuracy"], -each["val"]["loss"]) for each in summary["rounds"] if each["val"]]
    # Without validation, the best is the last round that a solved head vouched for.
    sound = [event["round"] for event in map(json.loads, (run.path / "events.jsonl").open()) if event["head"]] or [0]
    assert (summary["status"], summary["best_round"]) == ("diverged", scores.index(max(scores)) if val else sound[-1])
    # A rate that overflows does so at once. Under a finite one, the round in which the features fail is chaotic.
    failed = summary["rounds"][-1]["round"] + 1
    assert summary["reason"].startswith(f"in round {failed} ")
    assert failed <= (2 if options["lr"] > 10 else 6)
    kept = load_file(run.path / "checkpoints" / f"round-00000{summary['best_round']}.safetensors")
    saved = tiny.saved_weights(run)
    assert all(torch.equal(tensor, saved[name]) and tensor.isfinite().all() for name, tensor in kept.items())


def test_the_docs_list_every_field_of_every_reply():
    page = (tiny.Path(__file__).parents[2] / "docs" / "reference/architecture.md").read_text(encoding="utf-8")
    for kind in {
        each for each in MESSAGE_TYPES.values() if issubclass(each, Reply) and each.__module__ == messages.__name__
    }:
        (row,) = [line for line in page.splitlines() if f"| `{kind.__name__}` |" in line]
        assert [field.name for field in fields(kind) if f"`{field.name}`" not in row] == []


def test_a_bad_client_that_is_the_only_one_chosen_does_not_end_the_run(train, monkeypatch):
    def spoil(name, request, reply):
        return replace(reply, loss=float("nan")) if name == "client-1" and isinstance(request, Train) else reply

    tamper(monkeypatch, spoil)
    summary = train(clients=3, fraction=0.3, rounds=12, algorithm="fedavg", val=0, head_init="random").summary()
    assert (summary["status"], len(summary["rounds"])) == ("finished", 13)
    assert {name for record in summary["rounds"] for name in record["dropped"]} == {"client-1"}
    assert [flag["kind"] for flag in summary["clients"][0]["flags"]] == ["harmful"]


def test_a_broken_model_is_noticed_with_one_client_a_round(train):
    summary = train(fraction=0.1, rounds=30, algorithm="fedavg", lr=1e30, val=0, head_init="random").summary()
    assert (summary["status"], summary["best_round"]) == ("diverged", 0)


def test_an_algorithm_is_told_the_size_of_the_clients_that_answered(bench, monkeypatch):
    federation = bench(algorithm="fedavg", rounds=1, fault="2:drop=1")
    rows = {name: len(client.examples["train"]) for name, client in federation.clients.items()}
    sizes = []
    monkeypatch.setattr(
        FedAvg, "server_update", lambda _, server: sizes.append((server.trained_size, server.total_size))
    )
    federation.run()
    assert sizes == [(rows["client-1"] + rows["client-3"], sum(rows.values()))]
