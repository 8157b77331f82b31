"""A server that tries to choose the model, or to learn what a site has drawn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cheating import LABELS, LOW_RANK, changed

from fedloom.client.client import Client
from fedloom.privacy.channel import Refusal
from fedloom.privacy.secagg.masker import model_digest
from fedloom.protocol import messages as m
from fedloom.protocol import secure, serialization, sums


def test_a_site_takes_no_model_but_the_one_that_verified_sums_give(cheat):
    def attack(terms):
        crafted = torch.randn_like(terms.request.weights)
        with_weights = changed(terms, weights=crafted)
        with pytest.raises(Refusal, match="no model but"):
            cheat.ask("a", replace(with_weights, model=model_digest(with_weights.request)))

        link = serialization.from_bytes(cheat.runtime.rpc.read_sum(terms.model))
        genuine = link.entry
        plain = sums.ScaleSum(1, torch.zeros(13, dtype=torch.float64))
        for entry, previous, reason in [
            (sums.StartWeights(0, crafted), sums.PRETRAINED, "server_weights"),
            (plain, None, "no tag"),
            (replace(genuine, wide=genuine.wide + 1), link.previous, "fails its tag"),
            (genuine, None, "another model"),
            (sums.ThresholdShift(1, [9.0, 0.0, 0.0]), None, "its model"),
            (sums.ThresholdShift(1, [1e9, 0.0, 0.0]), None, "no validation can give"),
            (sums.ThresholdShift(1, [float("nan"), 0.0, 0.0]), None, "no validation can give"),
        ]:
            cheat.refused(cheat.on_log_with(terms, entry, previous), reason)

    cheat.run(attack, m.SumLeftFactors, round=2)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    "options",
    [{"algorithm": "fedavg"}, {"dp": "sample", "epsilon": 8, "labels": LABELS, "accept_noise": True}],
    ids=str,
)
def test_nor_does_it_in_dense_or_noised_rounds(cheat, options):
    def attack(terms):
        with pytest.raises(Refusal, match="no model but"):
            cheat.ask("a", replace(terms, model=model_digest(terms.request)))
        cheat.refused(m.ApprovePlan(replace(terms.plan, sites_check_sums=False)), "plan")

    cheat.hospitals.policy("local_steps = true")
    cheat.run(attack, m.Train, round=2, **options | {"val": 0, "dropout": None})


def test_the_cosine_is_to_the_true_sum_and_not_to_a_direction_that_the_server_chooses(cheat):
    def attack(request):
        message = cheat.as_sent(request)
        probe = replace(message, request=replace(request, sample_sum=-request.sample_sum))
        assert cheat.ask("a", probe) == cheat.ask("a", message)
        with pytest.raises(Refusal, match="no model but"):
            cheat.ask("a", request)

    cheat.run(attack, secure.GetDiagnostics, round=1)


def test_the_server_knows_neither_the_rows_of_a_round_nor_their_dropout(hospitals, same_split, monkeypatch, tmp_path):
    seeds = []
    batches = Client.batches

    def record(client, request):
        rows = batches(client, request)
        by_public_seed = batches(replace(client, secret_seed=None), request)
        assert not np.array_equal(np.sort(rows[0]), np.sort(by_public_seed[0]))
        seeds.append((client.name, client._seed(request.plan)))
        return rows

    monkeypatch.setattr(Client, "batches", record)
    for name in ("first", "second"):
        summary = hospitals.serve(out=tmp_path / name, **LOW_RANK | {"rounds": 1, "dropout": 0.1}).summary()
        assert summary["rounds"][1]["train_loss"]
    assert len(set(seeds)) == 6  # one for each site and run
