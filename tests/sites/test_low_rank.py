"""Low-rank rounds on sites, each of which computes the model from the sums."""

import json

import crashing
import pytest
import safetensors.torch
import tiny
import transformers
from comparing import difference

import fedloom
from fedloom.algorithms.replica import Replica
from fedloom.client.client import Client
from fedloom.protocol.sums import RightSum
from fedloom.runs import time_budget
from fedloom.runs.folder import RunFolder
from fedloom.sites.transport.calls import Unreachable

LOW_RANK = {"compress": "lowrank:2", "rounds": 6, "eval_every": 3, "dropout": 0}
ALLOWS_HEAD_SUMS = 'head_sums = "always"'


def model_difference(one, other):
    ours = tiny.saved_weights(one)
    theirs = tiny.saved_weights(other)
    assert ours.keys() == theirs.keys()
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)


@pytest.mark.grid(every=4)
@pytest.mark.parametrize(
    "options",
    [
        {"head_init": "solved"},
        {"head_init": "random", "dropout": 0.1, "embeddings": "trained"},
        {"head_init": "random", "fraction": 0.6, "logit_adjust": 1},
        {"head_init": "random", "tune": "lora", "skip_diagnostics": True},
    ],
    ids=str,
)
def test_sites_train_what_their_simulation_does_and_end_with_the_servers_model(threads, train, monkeypatch, options):
    if "dropout" in options:  # simulated clients that share a pass draw other masks than sites do
        monkeypatch.setattr("fedloom.config.plan.Plan.shares_passes", False)
    threads.policy(ALLOWS_HEAD_SUMS)
    served = threads.serve(**LOW_RANK | options)
    simulated = train(list(threads.files.values()), **LOW_RANK | options)
    assert difference(served, simulated) < 1e-4
    for name in "abc":
        assert model_difference(threads.report(name), served) < 1e-6


@pytest.mark.grid(every=6)
@pytest.mark.parametrize("form", ["target", "spans", "labels", "text"])
def test_every_task_is_served_in_low_rank_rounds(threads, job, form):
    options = job(form)
    threads.files = dict.fromkeys("abc", options.pop("data"))
    columns = {key: options.pop(key) for key in ("text", "label", "target") if key in options}
    for name in "abc":
        threads.join(name, task=options.get("task"), **columns)
    served = threads.serve(**LOW_RANK | options | {"rounds": 2, "test": 0.3})
    assert not any(each["dropped"] for each in served.summary()["rounds"])
    assert threads.report("b").predict("the pear") == served.predict("the pear")


def test_no_weights_go_down_and_no_whole_gradient_goes_up(threads):
    threads.policy(ALLOWS_HEAD_SUMS)
    folder = RunFolder(threads.serve(**LOW_RANK).path)
    sizes = [len(data) for _, _, data in threads.calls + threads.received]
    assert 0 < max(sizes) < folder.weights_path(0).stat().st_size / 4


def test_the_server_and_the_sites_resume_to_the_same_bytes_and_no_part_of_a_sum_is_asked_for_again(
    threads, monkeypatch, tmp_path
):
    options = LOW_RANK | {"dropout": 0.1}
    whole = threads.serve(out=tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        crashing.interrupt_in_round(patch, 4)
        threads.serve(**options)
    threads.restart()
    ledger = threads.kits / "a" / "ledger.jsonl"
    lines_before = len(ledger.read_text().splitlines())

    resumed = threads.serve(**options)
    assert difference(resumed, whole) == 0
    kinds = [json.loads(line)["kind"] for line in ledger.read_text().splitlines()[lines_before:]]
    assert kinds.count("LeftFactors") == kinds.count("RightFactors") == 3  # of rounds 4 to 6


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_site_goes_on_from_its_own_checkpoint_or_without_it(threads, monkeypatch, tmp_path, is_damaged):
    whole = threads.serve(out=tmp_path / "whole", **LOW_RANK)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(time_budget.TimeBudget, "is_due", lambda self: True)
        crashing.interrupt_in_round(patch, 4)
        threads.serve(**LOW_RANK)
    threads.restart()
    (checkpoint,) = (threads.kits / "a").rglob("checkpoint.safetensors")
    if is_damaged:
        for path in checkpoint.parent.iterdir():
            path.write_bytes(path.read_bytes()[:-9])
    assert difference(threads.serve(**LOW_RANK), whole) == 0


def test_a_site_that_was_away_catches_up_from_the_sums(threads):
    folder = RunFolder(threads.out)

    def away_for_a_while(name, header, data):
        if name == "c" and 1 <= folder.last_round() < 3:
            raise Unreachable
        return header, data

    threads.tamper = away_for_a_while
    served = threads.serve(grace=0.5, **LOW_RANK | {"rounds": 40, "val": 0})
    dropped = [list(each["dropped"]) for each in served.summary()["rounds"]]
    assert ["c"] in dropped
    assert dropped[-1] == []
    assert model_difference(threads.report("c"), served) == 0


def test_a_copy_that_has_drifted_is_computed_again(threads, monkeypatch, tmp_path, capsys):
    whole = threads.serve(out=tmp_path / "whole", **LOW_RANK)
    apply = Replica.apply
    steps = []

    def apply_and_drift_once(self, entry):
        apply(self, entry)
        if isinstance(entry, RightSum) and entry.round == 2:
            steps.append(self)
            if len(steps) == 2:  # the server takes the first
                self.weights += 1e-3

    monkeypatch.setattr(Replica, "apply", apply_and_drift_once)
    assert difference(threads.serve(**LOW_RANK), whole) == 0
    assert capsys.readouterr().err.count("differs from the server's. Computing it again.") == 1


def test_a_fork_is_served(threads, train):
    parent = train(head_init="random")
    served = threads.serve(fork=parent.path, **LOW_RANK)
    assert model_difference(threads.report("a"), served) == 0


def test_a_fork_trains_embeddings_at_sites_only_if_that_is_asked_for(threads, train):
    parent = train(head_init="random", embeddings="trained")
    with pytest.raises(fedloom.FedloomError, match="--embeddings"):
        threads.serve(fork=parent.path, **LOW_RANK)


def test_more_rounds_cost_a_site_only_the_gradients_since_its_checkpoint(threads, monkeypatch):
    monkeypatch.setattr(time_budget.TimeBudget, "is_due", lambda self: True)
    served = threads.serve(**LOW_RANK)
    for name in "abc":
        threads.report(name)
    trained_rounds = []
    update = Client._update
    monkeypatch.setattr(
        Client, "_update", lambda self, r, *rest: trained_rounds.append(r.round) or update(self, r, *rest)
    )
    for name in "abc":
        threads.join(name)
    fedloom.resume(served, rounds=7, quiet=True)
    assert sorted(trained_rounds) == [6, 6, 6, 7, 7, 7]


def test_a_damaged_log_stops_a_served_run_before_anything_is_changed(threads):
    served = threads.serve(**LOW_RANK)
    for name in "abc":
        threads.report(name)
        threads.join(name)
    RunFolder(served.path).sums_path(2).write_bytes(b"")
    with pytest.raises(fedloom.FedloomError, match=r"sums-000002.* is damaged"):
        fedloom.resume(served, rounds=7, quiet=True)
    assert served.summary()["status"] == "finished"


def change_a_trained_weight(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["encoder.layer.1.output.dense.weight"][3, 3] += 1e-3
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def change_the_activation(folder):
    transformers.AutoConfig.from_pretrained(folder, hidden_act="relu").save_pretrained(folder)


def change_the_normaliser(folder):
    settings = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(settings | {"normalizer": {"type": "Lowercase"}}))


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    ("change", "part"),
    [(change_a_trained_weight, "weights"), (change_the_activation, "config"), (change_the_normaliser, "tokenizer")],
)
def test_a_site_whose_pretrained_model_differs_is_refused(threads, tmp_path, change, part):
    folder = tiny.make_model("bert", tmp_path / "other")
    change(folder)
    threads.join("b", model=folder)
    with pytest.raises(fedloom.FedloomError, match=rf"'b' .* they differ in their {part}\."):
        threads.serve(**LOW_RANK)
