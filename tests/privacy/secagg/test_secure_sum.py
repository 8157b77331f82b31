"""Secure sums, against plain ones."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from scipy import stats

import fedloom
from fedloom import FedloomError
from fedloom.config.faults import DroppedOut
from fedloom.models.flat_params import zeros
from fedloom.privacy.channel import Refusal, keyrings
from fedloom.privacy.secagg import masks
from fedloom.privacy.secagg.masker import Masker
from fedloom.protocol.messages import Mask, Masked, ShareKeys, SumFeatures, Train, Unmask
from fedloom.protocol.serialization import from_bytes, to_bytes
from fedloom.reasons import DropReason
from fedloom.runs.journal import Journal
from fedloom.server.accumulators import Failure, Gather, Sum
from fedloom.server.secagg import fixed_point_step
from fedloom.server.updates import RunningMean

UNEQUAL = {"clients": 10, "partition": "quantity:1", "dropout": 0, "batch_size": 8}
LOST = ["client-02", "client-05", "client-10"]


class Wire:
    """Carries every message as bytes, and keeps the replies. `lost` never get a request of that `step`."""

    def __init__(self, inner, step=(), lost=()):
        self.inner, self.step, self.lost, self.replies = inner, step, lost, []

    def exchange(self, requests, accumulator):
        lost = {name for name, request in requests.items() if isinstance(request, self.step) and name in self.lost}
        carried = {name: from_bytes(to_bytes(request)) for name, request in requests.items() if name not in lost}
        failures = self.inner.exchange(carried, answers := Gather())
        for name, reply in answers.replies.items():
            self.replies.append(from_bytes(to_bytes(reply)))
            accumulator.add(name, from_bytes(to_bytes(reply)))
        return failures | dict.fromkeys(lost, Failure(DropReason.NO_ANSWER, "it did not answer"))


def wired(bench, *loss):
    bench.route_through(lambda runtime: Wire(runtime, *loss))
    return bench


def mean_of(bench, names):
    updates = RunningMean(bench.layout, zeros(bench.layout.trained, bench.runner.device))
    summed = bench.federation.sum_replies(
        bench.plan, dict.fromkeys(names, Train(1, 0, bench.plan, bench.start)), updates
    )
    return summed, updates.finish(), sum(each.weight for each in updates.records.values())


@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
@pytest.mark.parametrize("step", [(), ShareKeys, Mask, Unmask])
def test_the_sum_is_the_plain_one_to_the_step_though_three_of_ten_drop_out(bench, algorithm, step):
    secure = wired(bench(secure=True, algorithm=algorithm, epochs=1, **UNEQUAL), step, LOST)
    summed, found, weight = mean_of(secure, secure.clients)
    # A client that leaves after it has sent its part stays in the sum.
    assert summed == [name for name in secure.clients if name not in LOST or step not in (ShareKeys, Mask)]
    _, expected, plain_weight = mean_of(bench(algorithm=algorithm, epochs=1, **UNEQUAL), summed)
    rounding = (
        len(summed) * fixed_point_step(secure.plan, secure.federation.clients.described.values(), 10) / 2 / weight
    )
    assert (found.values - expected.values).abs().max() <= rounding < expected.values.abs().max() / 1000
    assert (weight, found.loss) == pytest.approx((plain_weight, expected.loss))
    assert found.shrink == pytest.approx(expected.shrink, abs=1e-8)
    assert secure.federation.overflows == 0


def test_the_sums_of_the_head_are_the_plain_ones(bench):
    found, expected = Sum(), Sum()
    secure, plain = wired(bench(secure=True, **UNEQUAL), Mask, LOST), bench(**UNEQUAL)
    request = SumFeatures(0, 1.0, plain.start)
    summed = secure.federation.sum_replies(secure.plan, dict.fromkeys(secure.clients, request), found)
    plain.federation.sum_replies(plain.plan, dict.fromkeys(summed, request), expected)
    torch.testing.assert_close(found.finish(), expected.finish(), atol=7 * 2.0**-27, rtol=0)


def test_a_whole_run_learns_the_same_and_nothing_to_be_summed_travels_unmasked(bench):
    secure, plain = wired(bench(secure=True, algorithm="fedavg", **UNEQUAL)), bench(algorithm="fedavg", **UNEQUAL)
    assert tiny.relative_error(secure.run() - secure.start, plain.run() - plain.start) < 1e-2
    kinds = {reply.kind for reply in secure.federation.clients.runtime.replies}
    assert kinds == {"Shares", "Masked", "Unmasking", "Tally"}
    assert all(own.keys() == {"val"} for record in secure.records for own in record["clients"].values())


def test_a_single_masked_update_is_uniform(bench, monkeypatch):
    def chance():
        secure = wired(bench(secure=True, **UNEQUAL))
        mean_of(secure, secure.clients)
        ring = next(each for each in secure.federation.clients.runtime.replies if isinstance(each, Masked)).narrow
        assert len(ring) == secure.layout.trained  # embeddings that the client never used are covered too
        places = ring.numpy().view(np.uint8).reshape(-1, 4).T
        return min(stats.chisquare(np.bincount(place, minlength=256)).pvalue for place in places)

    assert chance() > 1e-7
    monkeypatch.setattr(masks, "apply", lambda pads, rings: None)
    assert chance() < 1e-7


@pytest.mark.parametrize("step", [ShareKeys, Mask, Unmask])
@pytest.mark.parametrize("losses", [5, 10])
def test_below_the_threshold_the_round_is_given_up_and_the_model_kept(bench, step, losses):
    secure = bench(secure=True, head_init="random", rounds=1, **UNEQUAL)
    assert torch.equal(wired(secure, step, list(secure.clients)[:losses]).run(), secure.start)
    assert secure.records[1]["abandoned"].startswith(f"only {10 - losses} of 10 clients")
    assert secure.ending.status == "finished"


def test_a_client_sends_no_update_without_masks(bench):
    secure = bench(secure=True)
    for request in (Train(1, 0, replace(secure.plan, secure=False), secure.start), SumFeatures(0, 1.0, secure.start)):
        with pytest.raises(Refusal, match="without masks"):
            secure.clients["client-1"].answer(request)


NAMES = list("abcde")


def after_share_keys(folder, **for_b):
    """A new masker, as after a crash, and the shares that its peers sent it."""
    maskers = {name: Masker(ring, Journal(folder / name)) for name, ring in keyrings(NAMES).items()}
    terms = ShareKeys("round 1", NAMES, 1e-6)
    shares = {name: maskers[name].share_keys(replace(terms, **for_b) if name == "b" else terms) for name in NAMES}
    return maskers["a"], {peer: shares[peer].encrypted_shares["a"] for peer in NAMES[1:]}


def masked(folder):
    masker, encrypted_shares = after_share_keys(folder)
    masker.take_masks("round 1", encrypted_shares)
    return masker


def test_a_client_answers_for_one_set_of_survivors_even_after_a_crash(tmp_path):
    first = masked(tmp_path)
    assert first.unmask(Unmask("round 1", NAMES[:4])).shares.keys() == set(NAMES)
    for masker in (first, masked(tmp_path)):
        for others in (NAMES, NAMES[:3]):
            with pytest.raises(Refusal, match="answered for other survivors"):
                masker.unmask(Unmask("round 1", others))
        assert masker.unmask(Unmask("round 1", NAMES[:4])).shares


@pytest.mark.parametrize(
    ("survivors", "message"),
    [("ab", "only 2 of 5"), ("aabb", "only 2 of 5"), ("bcd", "are not it and"), ("abz", "are not it and")],
)
def test_a_client_refuses_survivors_that_would_not_hide_it(tmp_path, survivors, message):
    with pytest.raises(Refusal, match=message):
        masked(tmp_path).unmask(Unmask("round 1", list(survivors)))


def test_masks_are_used_once_and_only_among_enough_peers_that_agree_on_the_terms(tmp_path):
    masker, encrypted_shares = after_share_keys(tmp_path)
    masker.take_masks("round 1", encrypted_shares)
    with pytest.raises(Refusal, match="used these masks already"):
        masker.take_masks("round 1", encrypted_shares)
    masker, encrypted_shares = after_share_keys(tmp_path)
    with pytest.raises(Refusal, match="only 2 of 5 members sent their shares"):
        masker.take_masks("round 1", {"b": encrypted_shares["b"]})
    for terms in ({"members": NAMES[:3]}, {"step": 1e30}):
        masker, encrypted_shares = after_share_keys(tmp_path, **terms)
        with pytest.raises(Refusal, match="not the one that 'b' sealed"):
            masker.take_masks("round 1", encrypted_shares)


def test_a_resume_repeats_a_lost_sum_for_the_same_survivors_or_skips_it(interrupted, monkeypatch):
    run = interrupted(secure=True, clients=5, head_init="random")
    answer = Masker.share_keys

    def without_one(self, request):
        if self._keyring.name == "client-5":
            raise DroppedOut
        return answer(self, request)

    monkeypatch.setattr(Masker, "share_keys", without_one)
    rounds = fedloom.resume(run, quiet=True).summary()["rounds"]
    assert "unmasked before an interruption" in rounds[2]["abandoned"]
    assert (rounds[2]["train_loss"], rounds[3]["abandoned"], list(rounds[3]["dropped"])) == (None, None, ["client-5"])
    lines = (run.path / "journal.jsonl").read_text().splitlines()
    assert [len(json.loads(line)["survivors"]) for line in lines] == [5, 5, 4]


def test_values_that_would_overflow_are_counted_and_reported(cli, topics, quick, tmp_path):
    options = quick | {"clients": 3, "rounds": 1, "fault": "1:scale=1e6", "head_init": "random"}
    _, out, err = cli("train", topics, "--secure", out=tmp_path / "run", algorithm="fedsgd", **options)
    cut = fedloom.Run(tmp_path / "run").summary()["rounds"][1]["overflows"]
    assert cut > 0
    assert f"{cut:,} values were too large" in " ".join(out.split())
    assert f"{cut:,} values were too large" in " ".join(err.split())


@pytest.mark.parametrize("members", [3, 4, 7, 8, 1000])
def test_the_largest_values_of_all_members_do_not_wrap_around(members):
    ring, cut = masks.to_fixed(np.array([1e30, -1e30, 2.6], np.float32), 1.0, members, truncates=False)
    assert (cut, ring[2]) == (2, 3)
    assert (ring * np.int32(members)).tolist() == [int(each) * members for each in ring]


@pytest.mark.parametrize(
    ("options", "message"), [({"clients": 2}, "Add clients"), ({"fraction": 0.2}, "Raise --fraction")]
)
def test_too_few_clients_are_refused(train, options, message, tmp_path):
    with pytest.raises(FedloomError, match=message):
        train(secure=True, **options)
    assert not (tmp_path / "run").exists()
