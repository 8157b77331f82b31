import json

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import fedloom
from fedloom import FedloomError
from fedloom.data.partition.spec import PARTITIONS, parse_partition
from fedloom.simulation.inputs import gather_inputs

LABELS = np.repeat(np.arange(200), 500)


def counts(spec, clients=10, labels=LABELS, seed=0):
    """(clients, labels)"""
    owners, kinds = parse_partition(spec).assign(labels, clients, np.random.default_rng(seed)), labels.max() + 1
    return np.bincount(owners * kinds + labels, minlength=clients * kinds).reshape(clients, kinds)


def partitioned_rows(data, **options):
    dataset = gather_inputs(data, None, options).load_dataset()[1]
    return {name: sorted(np.concatenate(list(own.values())).tolist()) for name, own in dataset.clients.items()}


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([*PARTITIONS, "clusters:3"]), st.lists(st.integers(0, 6), min_size=40, max_size=200))
def test_every_row_goes_to_one_client(spec, labels):
    partition, labels = parse_partition(spec), np.array(labels)
    clients = partition.count_clients(labels) if partition.count_clients else 4
    owners = partition.assign(labels, clients, np.random.default_rng(0))
    assert owners.shape == labels.shape
    assert set(owners.tolist()) <= set(range(clients))


def test_blocks_are_equal_runs_in_file_order():
    assert parse_partition("blocks").assign(np.zeros(7), 3, None).tolist() == [0, 0, 0, 1, 1, 2, 2]


def test_iid_gives_equal_numbers_of_mixed_rows():
    dataset = counts("iid")
    assert dataset.sum(1).tolist() == [10_000] * 10
    assert dataset.std() == pytest.approx(np.sqrt(500 * 0.1 * 0.9), rel=0.1)


@pytest.mark.parametrize("alpha", [0.001, 0.1, 1, 30])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    dataset = counts(f"dirichlet:{alpha}")
    assert dataset.sum(0).tolist() == [500] * 200
    assert (dataset / 500).var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


@pytest.mark.parametrize(
    "spec",
    [
        "dirichlet",
        "dirichlet:0",
        "dirichlet:-1",
        "dirichlet:nan",
        "dirichlet:a",
        "iid:2",
        "",
        "shards:2.5",
        "ratios:",
        "ratios:3,0",
        "clusters:1",
        "clusters:3,odd",
        "quantity:1,2,3",
    ],
)
def test_a_bad_partition_is_named(spec):
    with pytest.raises(FedloomError, match=f"--partition cannot be '{spec}'"):
        parse_partition(spec)


@pytest.mark.parametrize("shards", [10, 40, 200])
def test_shards_are_equal_and_hold_neighbouring_labels(shards):
    dataset = counts(f"shards:{shards}", labels=np.random.default_rng(1).permutation(LABELS))
    assert dataset.sum(1).tolist() == [10_000] * 10
    assert set(dataset.ravel()) == {0, 500}
    holders = dataset.argmax(0).reshape(shards, -1)
    assert (holders == holders[:, :1]).all()
    assert holders[:, 0].tolist() != sorted(holders[:, 0])


@pytest.mark.parametrize("alpha", [0.1, 3])
def test_quantity_skews_sizes_above_a_minimum_and_not_labels(alpha):
    labels = np.arange(2000) % 2
    dataset = np.concatenate([counts(f"quantity:{alpha},50", labels=labels, seed=seed) for seed in range(200)])
    sizes = dataset.sum(1)
    assert sizes.min() >= 50
    assert ((sizes - 50) / 1500).var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)
    assert (dataset[:, 0] / sizes).std() < 0.07


def test_per_class_makes_its_own_number_of_clients_and_spreads_each_class_evenly():
    labels = np.repeat([0, 1, 2], [500, 301, 200])
    clients = parse_partition("per-class:30").count_clients(labels)
    assert clients == 12  # ⌈1001 ÷ 90⌉
    dataset = counts("per-class:30", clients, labels)
    assert np.ptp(dataset, axis=0).max() == np.ptp(dataset.sum(1)) == 1


def test_ratios_give_the_sizes():
    assert counts("ratios:40,20,15,5", 4).sum(1).tolist() == [50_000, 25_000, 18_750, 6_250]


@pytest.mark.parametrize(("clients", "labels_held", "holders"), [(4, 1, 1), (8, 1, 2), (2, 2, 1)])
def test_a_cluster_goes_to_a_client(clients, labels_held, holders):
    held = counts("clusters:4", clients, np.arange(400) % 4) > 0
    assert set(held.sum(1)) == {labels_held}
    assert set(held.sum(0)) == {holders}


def test_a_label_mix_is_met_and_the_others_take_the_rest(tmp_path, tiny_model):
    rows = [(f"word{n}", "ab"[n % 2]) for n in range(400)]
    options = {"partition": "ratios:1,1,2", "model": tiny_model(), "data": tiny.write_csv(tmp_path / "a.csv", rows)}
    found = fedloom.inspect(**options, label_mix=["1:a=9,b=1", "client-2:A=1"])
    assert [list(each["labels"].values()) for each in found["clients"]] == [[90, 10], [100, 0], [10, 190]]
    with pytest.raises(FedloomError, match="asks for 300 rows of 'a', and there are 200"):
        fedloom.inspect(**options, label_mix=["1:a=1", "3:a=1"])


@pytest.mark.parametrize("form", ["labels", "spans", "target", "text", "chat"])
@pytest.mark.parametrize("spec", ["shards:10", "dirichlet:0.3", "per-class:5", "clusters:3", "clusters:3,even"])
def test_every_task_is_partitioned_whole(job, piece_model, form, spec):
    held = partitioned_rows(job(form)["data"], partition=spec, embedder=piece_model("bert"))
    assert len(held) > 1
    assert sorted(row for rows in held.values() for row in rows) == list(range(90))


def test_clusters_separate_dissimilar_texts_and_stand_in_for_labels(tmp_path, tiny_model):
    texts = [f"{word} {word} {word} {word} word{n}" for n in range(30) for word in ("fruit1", "sport1", "tool1")]
    (data := tmp_path / "texts.txt").write_text("\n".join(texts))
    for options in ({"partition": "clusters:3"}, {"partition": "shards:3", "clusters": 3}):
        held = partitioned_rows(data, embedder=tiny_model(), **options)
        assert sorted(held.values()) == [list(range(first, 90, 3)) for first in range(3)]


def test_a_saved_partition_assigns_alike_under_another_seed(topics, tiny_model, train, tmp_path):
    saved, options = tmp_path / "saved.json", {"partition": "dirichlet:0.2", "clients": 7, "seed": 5}
    fedloom.inspect(topics, model=tiny_model(), save_partition=saved, **options)
    assert partitioned_rows(topics, partition=f"file:{saved}") == partitioned_rows(topics, **options)
    assert (train(rounds=0, **options).path / "partition.json").read_bytes() == saved.read_bytes()
    with pytest.raises(FedloomError, match="partitions 240 other rows than the 100"):
        partitioned_rows(topics, partition=f"file:{saved}", limit=100)
    with pytest.raises(FedloomError, match="already exists"):
        fedloom.inspect(topics, model=tiny_model(), save_partition=saved)
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"clients": 2}))
    with pytest.raises(FedloomError, match="not all from 1 to 2"):
        partitioned_rows(topics, partition=f"file:{saved}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "shards:4", "clients": 5}, "counts all shards"),
        ({"partition": "quantity:1,30"}, "30 rows for each of 10 clients, and there are 240"),
        ({"partition": "ratios:1,2", "clients": 3}, "makes 2 clients, and --clients is 3"),
        ({"label_mix": "1:fruit=1"}, "Add --partition ratios"),
        ({"partition": "ratios:1,2", "label_mix": "1:fruit"}, "--label-mix cannot be '1:fruit'"),
        ({"partition": "ratios:1,2", "label_mix": "1:music=1"}, "names 'music', but the labels are"),
        ({"partition": "ratios:1,2", "label_mix": "3:fruit=1"}, "names the client '3'"),
        ({"partition": "clusters:500"}, "too few for 500 clusters"),
        ({"clusters": 4}, "--clusters stands in for labels"),
        ({"partition": "file:none.json", "label_mix": "1:fruit=1"}, "Add --partition ratios"),
        ({"partition": "clusters:3", "embedder": "/no/such/model"}, "Give --embedder a folder"),
        ({"partition": "file:none.json"}, "Cannot read the partition none.json: No such file"),
    ],
)
def test_a_partition_that_cannot_be_made_says_why(topics, options, message):
    with pytest.raises(FedloomError, match=message):
        partitioned_rows(topics, **options)


def test_options_that_a_partition_would_override_are_refused(tmp_path, tiny_model):
    rows = [(*row, f"site{at % 5}") for at, row in enumerate(tiny.make_rows(40))]
    data, saved = tiny.write_csv(tmp_path / "a.csv", rows, ("text", "label", "site")), tmp_path / "saved.json"
    fedloom.inspect(data, model=tiny_model(), save_partition=saved)
    for options in ({"client_column": "site"}, {"partition": f"file:{saved}"}, {"partition": "clusters:3"}):
        with pytest.raises(FedloomError, match="--clusters stands in for labels"):
            partitioned_rows(data, clusters=4, embedder=tiny_model(), **options)
    with pytest.raises(FedloomError, match="assigns a group to several clients"):
        partitioned_rows(data, partition=f"file:{saved}", group_column="site")
