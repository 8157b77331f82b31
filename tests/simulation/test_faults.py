import re
from collections import Counter

import pytest
import torch

from fedloom import FedloomError
from fedloom.protocol.messages import Train
from fedloom.simulation.inputs import gather_inputs


def corpora(data, fault):
    """The rows as they are, with the fault in client 2, and that client's training rows."""
    clean, spoilt = (
        gather_inputs(data, None, {"clients": 3, "fault": given}).load_dataset()[1] for given in ([], f"2:{fault}")
    )
    return clean.corpus, spoilt.corpus, set(clean.clients["client-2"]["train"].tolist())


def changed(before, after):
    return {row for row, (old, new) in enumerate(zip(before, after, strict=True)) if old != new}


@pytest.mark.parametrize("share", [1, 0.25])
def test_wrong_labels_fall_on_that_share_of_one_clients_training_rows(topics, share):
    clean, spoilt, own = corpora(topics, f"labels={share}")
    assert changed(clean.answers, spoilt.answers) <= own
    assert len(changed(clean.answers, spoilt.answers)) == round(share * len(own))
    assert clean.texts == spoilt.texts


@pytest.mark.parametrize("form", ["labels", "spans", "target", "completion", "chat"])
def test_other_answers_can_be_wrong_too(job, form):
    clean, spoilt, own = corpora(job(form)["data"], "labels")
    assert changed(clean.answers, spoilt.answers) <= own
    assert len(changed(clean.answers, spoilt.answers)) > len(own) / 2


@pytest.mark.parametrize("form", ["label", "spans", "text"])
def test_scrambled_text_keeps_its_letters_and_the_places_of_its_words(job, form):
    clean, spoilt, own = corpora(job(form)["data"], "text")
    assert changed(clean.texts, spoilt.texts) == own
    for old, new in zip(clean.texts, spoilt.texts, strict=True):
        assert Counter(old) == Counter(new)
        assert list(map(len, old.split())) == list(map(len, new.split()))


def test_a_chats_prompts_are_scrambled_and_its_replies_are_not(job):
    clean, spoilt, own = corpora(job("chat")["data"], "text")
    assert changed(*([chat.messages[0] for chat in each.answers] for each in (clean, spoilt))) == own
    assert not changed(*([chat.messages[1] for chat in each.answers] for each in (clean, spoilt)))


@pytest.mark.parametrize(("fault", "factor"), [("scale", 10), ("reverse", -1), ("reverse=2.5", -2.5)])
def test_an_update_is_scaled(bench, fault, factor):
    clean, spoilt = bench(), bench(fault=f"client-2:{fault}")
    for name, expected in (("client-1", 1), ("client-2", factor)):
        ours, theirs = (each.clients[name].answer(Train(1, 0, each.plan, each.start)) for each in (clean, spoilt))
        assert torch.equal(ours.values * expected, theirs.values)
        assert ours.shrink * expected == theirs.shrink


def test_a_client_drops_out_of_its_share_of_the_rounds(bench):
    each = bench(fault="1,3:drop=0.25", rounds=8, epochs=0.2)
    each.run()
    assert Counter(name for record in each.records for name in record["dropped"]) == {"client-1": 2, "client-3": 2}


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("labels", "Name clients and one of"),
        ("2:lables", "Did you mean 'labels'"),
        ("2:drop=2", "a share above 0 and at most 1"),
        ("2:scale=big", "a factor above 0"),
        ("11:scale", "names the client '11'"),
        ("2:labels", "plain text, which has none"),
    ],
)
def test_a_fault_that_cannot_be_planted_says_why(job, fault, said):
    with pytest.raises(FedloomError, match=said):
        gather_inputs(job("text")["data"], None, {"fault": fault}).load_dataset()


def test_a_round_that_every_client_drops_out_of_is_empty(bench):
    each = bench(clients=2, fault="1,2:drop=0.75", rounds=4, epochs=0.2)
    each.run()
    missed = [record for record in each.records if len(record["dropped"]) == 2]
    assert (each.ending.status, len(each.records)) == ("finished", 5)
    assert [record["train_loss"] for record in missed] in ([None] * 2, [None] * 3)


def test_a_client_whose_update_wrecks_the_run_is_named(train):
    run = train(clients=3, fault="2:scale=1e6").summary()
    times = re.search(r"after an update from 'client-2' of ([\d,]+) times", run["reason"])[1]
    assert (run["status"], float(times.replace(",", ""))) == ("diverged", pytest.approx(1e6, rel=0.3))
