"""What a default run on sites shows the server, and how it treats faulty, absent and new sites."""

import re
import shutil
from collections import Counter, defaultdict
from dataclasses import replace

import crashing
import numpy as np
import pytest
import samples
import tiny
from comparing import difference
from scipy import stats

import fedloom
from fedloom.client.client import Client
from fedloom.client.masking_client import MaskingClient
from fedloom.privacy.secagg.masker import Masker
from fedloom.protocol import secure, serialization
from fedloom.runs.folder import RunFolder
from fedloom.sites.server.event_log import EventLog
from fedloom.sites.server.runtime import SitesRuntime
from fedloom.sites.site.site import Site, SiteSeeds
from fedloom.sites.transport.calls import Unreachable
from fedloom.web.views.overview import overview

LOW_RANK = {"algorithm": "fedsgd", "rounds": 3, "val": 0.25, "test": 0.25}


def with_sites(hospitals, names, tmp_path, rows=200):
    hospitals.kits = tmp_path / "other kits"
    fedloom.provision(hospitals.kits, server="localhost", sites=names)
    hospitals.files = {
        name: tiny.write_csv(tmp_path / f"{name}.csv", tiny.make_rows(rows + 7 * seed, seed))
        for seed, name in enumerate(names)
    }


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("names", [list("ab"), list("abcde")], ids=len)
def test_beyond_a_few_listed_bytes_all_that_the_server_receives_is_masked(hospitals, tmp_path, names):
    with_sites(hospitals, names, tmp_path, rows=600 // len(names))
    hospitals.usual = {}
    served = hospitals.serve()
    summary = served.summary()
    assert summary["privacy"]["secure"] and summary["test"]["rows"] >= 32
    assert RunFolder(served.path).config().compress == "lowrank:2"

    received = defaultdict(list)
    for name, call, data in hospitals.calls:
        assert call == "put" or not data
        if data:
            reply = serialization.from_bytes(data)
            received[reply.kind].append((name, reply))
    unmasked = {"Findings", "KeyOffer", "SealedSecrets", "Description", "LabelDistance", "Diagnostics", "Receipt"}
    assert received.keys() == unmasked | {"Masked"}
    for _, info in received["Findings"]:
        assert vars(info).keys() == {"form", "has_pairs", "labels", "gives_head_sums", "versions"}
    for _, description in received["Description"]:
        assert all(rows % 10 == 0 for rows in description.rows.values())
        assert description.examples == description.rows["train"]
        assert not any([*description.tokens.values(), *description.labels, description.weight])
        assert description.adjacent_tags is description.target_counts is description.holders is None
    assert [len(reply.value) for _, reply in received["LabelDistance"]] == [1] * len(names)
    assert {len(reply.values) for _, reply in received["Diagnostics"]} == {4}
    assert set(Counter(name for name, _ in received["Diagnostics"]).values()) == {len(summary["rounds"])}
    for _, masked in received["Masked"]:
        data = np.concatenate([masked.narrow.numpy().view(np.uint8), masked.wide.numpy().view(np.uint8)])
        assert (data == 0).mean() < 0.1
        if len(data) > 2560:
            assert stats.chisquare(np.bincount(data, minlength=256)).pvalue > 1e-9

    assert all(client["test"] is client["val"] is None for client in summary["clients"])
    assert sum(hospitals.report(name).summary()["test"]["rows"] for name in names) == summary["test"]["rows"]
    assert overview(RunFolder(served.path))["withheld"].keys() == {"updates", "labels", "own_scores", "rows"}


@pytest.mark.parametrize("form", ["label", "spans", "labels", "target", "chat"])
@pytest.mark.grid(every=6)
def test_a_simulations_file_is_served_unchanged_and_gives_its_scores(
    hospitals, train, job, tmp_path, monkeypatch, form
):
    monkeypatch.setattr(Site, "_seeds", lambda self, exchange, keys: SiteSeeds(None, None))
    options = job(form)
    del options["data"]
    whole = samples.write(form, tmp_path, 210).read_text()
    between = "\n\n" if form == "spans" else "\n"
    rows = whole.strip().split(between)
    for index, name in enumerate("abc"):
        hospitals.files[name] = tmp_path / f"{name}.{'conll' if form == 'spans' else 'jsonl'}"
        hospitals.files[name].write_text(between.join(rows[index::3]) + "\n")
    shares = {"val": 0.25, "test": 0.25, "algorithm": "fedsgd", "rounds": 3, "lr": None}
    simulated = train(list(hospitals.files.values()), **options | shares)
    assert 'secure = "auto"' in (simulated.path / "config.toml").read_text()

    hospitals.usual = {}
    hospitals.quick = {}
    served = hospitals.serve(config=simulated.path / "config.toml")
    ours, theirs = (RunFolder(run.path).config() for run in (served, simulated))
    for key in ("algorithm", "compress", "head_init", "rounds", "epochs", "lr", "dropout"):
        assert getattr(ours, key) == getattr(theirs, key)
    assert ours.secure is True
    assert served.summary()["test"]["rows"] == simulated.summary()["test"]["rows"]
    assert served.summary()["test"]["loss"] == pytest.approx(simulated.summary()["test"]["loss"], rel=0.02)
    assert hospitals.report("a").predict("the pear") == served.predict("the pear")


def test_few_rows_start_the_head_from_class_means_in_a_simulation_and_on_sites(hospitals, train, tmp_path):
    for name, file in hospitals.files.items():
        hospitals.files[name] = tiny.write_csv(file, tiny.make_rows(20, ord(name)))
    options = {"rounds": None, "val": 0, "test": 0}
    for run in (hospitals.serve(**options), train(list(hospitals.files.values()), **options)):
        config = RunFolder(run.path).config()
        assert (config.head_init, config.rounds) == ("means", 15)
        assert config.epochs * 60 == pytest.approx(34)
    sent = [serialization.from_bytes(data) for _, _, data in hospitals.calls if data]
    assert {tuple(shape) for each in sent for name, _, shape in getattr(each, "parts", []) if name == "xx"} == {(33,)}


def test_scores_over_too_few_rows_stay_at_the_sites_unless_they_release_them(hospitals, tmp_path):
    summary = hospitals.serve(test=0.05).summary()
    assert summary["test"] is None and any("test rows are not scored" in note for note in summary["notes"])
    hospitals.policy("own_scores = true", "a")
    summary = hospitals.serve(test=0.3, out=tmp_path / "released").summary()
    assert [client["test"] for client in summary["clients"]] == [hospitals.report("a").summary()["test"], None, None]
    assert summary["test"]["rows"] == sum(hospitals.report(name).summary()["test"]["rows"] for name in "abc")


def test_a_site_with_no_held_out_rows_adds_zeros(hospitals, tmp_path):
    for name in "abc":
        splits = ["train"] if name == "c" else ["train", "test"]
        rows = [(*row, splits[index % len(splits)]) for index, row in enumerate(tiny.make_rows(60, ord(name)))]
        hospitals.files[name] = tiny.write_csv(tmp_path / f"{name}.csv", rows, ("text", "label", "part"))
        hospitals.join(name, split_column="part")
    assert hospitals.serve().summary()["test"]["rows"] == 60


def test_if_one_site_keeps_its_counts_back_no_sum_shows_the_others(hospitals):
    hospitals.policy("label_counts = false", "b")
    served = hospitals.serve(test=0.3)
    total = RunFolder(served.path).manifest()["served"]["total"]
    assert (total["labels"], total["rows"]["test"], served.summary()["test"]) == ([0, 0, 0], 0, None)


def test_label_names_leave_only_from_a_column_that_is_named_or_has_a_usual_name(hospitals, cli):
    hospitals.files["a"].write_text(hospitals.files["a"].read_text().replace("text,label", "text,patient"))
    with pytest.raises(fedloom.FedloomError, match=r"'a' .* only guessed its label column"):
        hospitals.serve()
    assert not any(b"fruit" in data for name, _, data in hospitals.calls if name == "a")
    assert "only a guess" in " ".join(
        cli("join", hospitals.kits / "a", "--dry-run", data=hospitals.files["a"])[1].split()
    )
    hospitals.restart()
    hospitals.join("a", label="patient")
    assert hospitals.serve().summary()["labels"] == ["fruit", "sport", "tool"]


def test_the_server_names_a_harmful_site(hospitals, cli, monkeypatch):
    def scaled(client, plan, residual):
        return [lambda update: replace(update, values=update.values * (1000 if client.name == "b" else 1))]

    monkeypatch.setattr(Client, "_transforms", scaled)
    served = hospitals.serve(**LOW_RANK | {"head_init": "random"})
    flags = {client["name"]: [flag["kind"] for flag in client["flags"]] for client in served.summary()["clients"]}
    assert [name for name in flags if "harmful" in flags[name]] == ["b"]
    assert re.search(r"b\b.*times as large", " ".join(cli("show", served.path)[1].split()))


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("fault", ["bit", "weight", "declared weight"])
def test_a_sum_that_one_site_spoils_is_refused(hospitals, monkeypatch, fault):
    mask = Masker.mask

    def spoil(self, terms, tensors, **options):
        is_faulty = self.keyring.name == "b"
        if is_faulty and fault == "weight" and terms.round == 2 and "numbers" in tensors:
            tensors = tensors | {"numbers": tensors["numbers"] * 1e6}
        if is_faulty and fault == "declared weight" and "weight" in tensors:
            tensors = tensors | {"weight": tensors["weight"] + 2**30}
        reply = mask(self, terms, tensors, **options)
        if is_faulty and fault == "bit" and terms.round == 2:
            reply.narrow[0] ^= 1
        return reply

    monkeypatch.setattr(Masker, "mask", spoil)
    if fault == "declared weight":
        with pytest.raises(fedloom.FedloomError, match="does not fit the rows that they declared"):
            hospitals.serve()
        return
    rounds = hospitals.serve(**LOW_RANK | {"eval_every": 3}).summary()["rounds"]
    assert [(each["overflows"], bool(each["train_loss"])) for each in rounds[1:]] == [(0, True), (1, False), (0, True)]


def test_a_peer_cannot_compare_more_rows_than_the_policy_allows(hospitals):
    hospitals.policy("duplicate_counts = true\nmax_peer_rows = 100")
    hospitals.files["c"] = tiny.write_csv(hospitals.files["c"], tiny.make_rows(400))
    hospitals.serve(dedup="reweight")
    assert "'c' claims more rows" in "".join(path.read_text() for path in hospitals.kits.glob("[ab]/ledger.jsonl"))


def test_after_dedup_the_server_has_one_sum_of_counts_and_only_rounded_rows(hospitals):
    hospitals.policy("duplicate_counts = true")
    hospitals.serve(dedup="drop")
    sent = [serialization.from_bytes(data) for name, _, data in hospitals.calls if data and name == "a"]
    assert sum(each.kind == "Masked" and "labels" in str(each.parts) for each in sent) == 1
    descriptions = [each for each in sent if each.kind == "Description"]
    assert len(descriptions) == 2
    assert all(each.rows["train"] % 10 == 0 and not any(each.labels) for each in descriptions)


def test_the_server_waits_for_an_absent_site_and_says_how_to_go_on(hospitals, monkeypatch):
    said = []
    add = EventLog.add

    def away_until_it_is_missed(name, header, data):
        if name == "c" and not said and RunFolder(hospitals.out).last_round() >= 1:
            raise Unreachable
        return header, data

    def watch(self, kind, site="", why="", **details):
        add(self, kind, site, why, **details)
        if kind == "waiting":
            said.append(why)

    hospitals.tamper = away_until_it_is_missed
    monkeypatch.setattr(EventLog, "add", watch)
    rounds = hospitals.serve(grace=0.1, **LOW_RANK).summary()["rounds"]
    assert not any(each["abandoned"] or each["dropped"] for each in rounds)
    assert "lacks 'c'" in said[0] and "--fork RUN --exclude c" in said[0]


def test_a_run_goes_on_without_a_site_as_a_fork_once_the_others_consent(hospitals, tmp_path):
    parent = hospitals.serve(out=tmp_path / "parent", **LOW_RANK)
    consent = ""
    for _ in range(2):  # to the weights, and to the sites
        with pytest.raises(fedloom.FedloomError) as refusal:
            hospitals.serve("ab", fork=parent.path, exclude="c")
        consent += re.search(r"`((server_weights|key_code) = .*?)`", str(refusal.value))[1] + "\n"
        hospitals.restart()
        hospitals.policy(consent, "ab")
    forked = hospitals.serve("ab", fork=parent.path, exclude="c")
    assert tiny.model_bytes(hospitals.report("a")) == tiny.model_bytes(forked)


def test_where_all_accept_fewer_a_round_is_announced_for_those_that_are_there(hospitals, monkeypatch):
    hospitals.policy("min_sites = 2")
    exchange = SitesRuntime.exchange
    away = set()

    def leave_in_round_2(runtime, requests, accumulator):
        request = next(iter(requests.values()), None)
        if isinstance(request, secure.Mask) and request.request.kind == "SumRightFactors" and request.round == 2:
            away.add("c")
        if isinstance(request, secure.RollCall) and request.round == 4:
            away.clear()
            while "c" not in runtime.poll():
                pass
        return exchange(runtime, requests, accumulator)

    def unless_away(name, header, data):
        if name in away:
            raise Unreachable
        return header, data

    monkeypatch.setattr(SitesRuntime, "exchange", leave_in_round_2)
    hospitals.tamper = unless_away
    served = hospitals.serve(grace=0.2, **LOW_RANK | {"rounds": 4, "eval_every": 4})
    rounds = served.summary()["rounds"][1:]
    assert [bool(each["abandoned"]) for each in rounds] == [False, True, False, False]
    assert [list(each["dropped"]) for each in rounds] == [[], ["c"], ["c"], []]
    assert tiny.model_bytes(hospitals.report("c")) == tiny.model_bytes(served)


STEPS = ["SumFeatures", "CountOutputs", "TryScales", "Evaluate", "SumLeftFactors", "SumRightFactors", "GetDiagnostics"]


@pytest.fixture
def same_secrets(monkeypatch):
    monkeypatch.setattr(Site, "_seeds", lambda self, exchange, keys: SiteSeeds(split=1, own=2))


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.grid(every=15)
def test_server_and_sites_that_die_at_any_step_end_in_the_same_bytes_and_mask_nothing_twice(
    hospitals, same_secrets, monkeypatch, tmp_path, step, moment
):
    options = LOW_RANK | {"dropout": 0.1, "eval_every": 2, "patience": 1}  # the head is then solved in round 2
    whole = hospitals.serve(out=tmp_path / "whole", **options)
    exchange = SitesRuntime.exchange
    masked = Counter()
    mask = MaskingClient._mask

    def die_in_round_2(runtime, requests, accumulator):
        request = next(iter(requests.values()), None)
        is_due = request and secure.without_mask(request).kind == step and request.round == 2
        if is_due and moment == "before":
            raise KeyboardInterrupt
        failures = exchange(runtime, requests, accumulator)
        if is_due:
            raise KeyboardInterrupt
        return failures

    def count(client, terms):
        masked[client.name, terms.round, terms.request.kind, getattr(terms.request, "split", "")] += 1
        return mask(client, terms)

    monkeypatch.setattr(MaskingClient, "_mask", count)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SitesRuntime, "exchange", die_in_round_2)
        hospitals.serve(**options)
    hospitals.restart()
    assert difference(hospitals.serve(**options), whole) == 0
    assert set(masked.values()) == {1}


@pytest.mark.parametrize(
    "options", [{"algorithm": "fedavg", "server_optimizer": "adam"}, {"compress": "none"}], ids=str
)
@pytest.mark.grid(every=2)
def test_dense_rounds_resume_from_the_log_too(hospitals, same_secrets, monkeypatch, tmp_path, options):
    options = LOW_RANK | options
    hospitals.policy("local_steps = true")
    whole = hospitals.serve(out=tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        crashing.interrupt_in_round(patch, 3)
        hospitals.serve(**options)
    hospitals.restart()
    resumed = hospitals.serve(**options)
    assert difference(resumed, whole) == 0
    assert tiny.model_bytes(hospitals.report("a")) == tiny.model_bytes(resumed)


def test_more_rounds_need_the_sites_to_join_again(hospitals, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        crashing.interrupt_in_round(patch, 2)
        hospitals.serve(**LOW_RANK)
    with pytest.raises(fedloom.FedloomError, match="once `join` is run again"):
        fedloom.resume(hospitals.out, rounds=4, quiet=True)
    hospitals.restart()
    for name in "abc":
        hospitals.join(name)
    rounds = fedloom.resume(hospitals.out, rounds=4, quiet=True).summary()["rounds"]
    assert [bool(each["train_loss"]) for each in rounds] == [False, True, False, True, True]


def test_all_parties_print_one_key_code_and_a_lost_key_needs_consent(hospitals, tmp_path, capsys):
    hospitals.serve(out=tmp_path / "first")
    hospitals.restart()
    codes = re.findall(r"key code.*? is\s+([0-9a-f-]{39})", capsys.readouterr().err, re.DOTALL)
    assert len(codes) == 4 and len(set(codes)) == 1
    split_secret = (hospitals.kits / "b" / "split.key").read_bytes()

    for name in ("identity.key", "split.key", "peers.json"):
        (hospitals.kits / "a" / name).unlink()
    shutil.rmtree(hospitals.kits / "a" / "state")
    with pytest.raises(fedloom.FedloomError, match="the key of 'a' has changed") as refusal:
        hospitals.serve()
    hospitals.restart()
    hospitals.policy(re.search(r"`(key_code = .*?)`", str(refusal.value))[1])
    assert hospitals.serve().summary()["status"] == "finished"
    new_secrets = {(hospitals.kits / name / "split.key").read_bytes() for name in "abc"}
    assert len(new_secrets) == 1 and split_secret not in new_secrets  # whoever has the lost key knows the old one
