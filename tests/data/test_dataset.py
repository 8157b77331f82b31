import numpy as np
import pytest
import tiny

from fedloom import FedloomError
from fedloom.config import DataOptions
from fedloom.data import dataset

HEADER = ("text", "label", "site", "patient", "fold")
ROWS = [
    (f"note number {n}", "ab"[n % 2], f"site {n % 3}", f"p{n // 5}", ["train", "train", "train", "Dev", "test"][n % 5])
    for n in range(300)
]


@pytest.fixture
def table(tmp_path):
    return tiny.write_csv(tmp_path / "notes.csv", ROWS, HEADER)


def load_dataset(data, **options):
    config = DataOptions(data=data, **options)
    files = {split: path for split in ("val", "test") if isinstance(path := getattr(config, split), str)}
    return dataset.load_dataset(config, config.data, files)


def client_and_split_of_rows(dataset):
    return {
        int(row): (name, split)
        for name, splits in dataset.clients.items()
        for split, rows in splits.items()
        for row in rows
    }


@pytest.mark.parametrize("partition", ["iid", "blocks", "dirichlet:0.3"])
def test_every_row_is_assigned_once_and_its_split_ignores_the_partition(table, partition):
    dataset, pooled = load_dataset(table, clients=7, partition=partition), load_dataset(table, clients=1)
    assert sorted(np.concatenate([dataset.rows_of(split) for split in ("train", "val", "test")])) == list(range(300))
    assert np.array_equal(dataset.rows_of("test"), pooled.rows_of("test"))


@pytest.mark.parametrize("partition", ["iid", "blocks", "dirichlet:0.3"])
def test_a_group_stays_in_one_client_and_one_split(table, partition):
    where = client_and_split_of_rows(load_dataset(table, group_column="patient", partition=partition))
    assert all(where[row] == where[row - row % 5] for row in range(300))
    assert {split for _, split in where.values()} == {"train", "val", "test"}


def test_columns_can_name_the_clients_and_the_splits(table):
    where = client_and_split_of_rows(load_dataset(table, client_column="site", split_column="fold"))
    assert where == {n: (row[2], row[4].replace("Dev", "val")) for n, row in enumerate(ROWS)}


def test_rows_marked_for_a_split_that_is_off_are_not_trained_on(table):
    dataset = load_dataset(table, split_column="fold", test=0)
    assert [len(dataset.rows_of(split)) for split in ("train", "val", "test")] == [180, 60, 0]


def test_files_are_clients_that_may_hold_one_class_and_spell_it_their_own_way(tmp_path):
    north = tiny.write_csv(
        tmp_path / "north.csv", [(f"one {n}", label) for n, label in enumerate(["Yes"] * 9 + ["no"] * 9)]
    )
    south = tiny.write_csv(tmp_path / "south.csv", [("yes", f"two {n}") for n in range(5)], ("Label", "Text"))
    dataset = load_dataset([north, south], val=0, test=0)
    assert (list(dataset.clients), dataset.label_names) == (["north", "south"], ["Yes", "no"])
    assert dataset.labels[dataset.clients["south"]["train"]].tolist() == [0] * 5


def test_files_with_one_stem_are_told_apart_and_one_file_twice_is_refused(tmp_path):
    paths = [tiny.write_csv(tmp_path / site / "train.csv", tiny.make_rows(20)) for site in "ab"]
    assert list(load_dataset(paths).clients) == ["a/train.csv", "b/train.csv"]
    with pytest.raises(FedloomError, match="named 2 times"):
        load_dataset([paths[0], paths[0]])


def test_val_and_test_files_belong_to_the_server(table, tmp_path):
    other = tiny.write_csv(tmp_path / "dev.csv", [("note number 1", "B"), ("a new note", "a")])
    dataset = load_dataset(table, val=other, test=0, limit=100)
    assert [len(splits["val"]) for splits in dataset.clients.values()] == [0] * 10
    assert [(dataset.texts[row], dataset.labels[row]) for row in dataset.rows_of("val")] == [
        ("note number 1", 1),
        ("a new note", 0),
    ]
    assert (len(dataset.rows_of("train")), dataset.overlap("val", "train")) == (100, 1)


def test_a_sample_comes_from_all_over_a_sorted_file_whatever_the_seed(tmp_path):
    data = tiny.write_csv(tmp_path / "sorted.csv", [(f"review {n}", ["bad", "good"][n // 500]) for n in range(1000)])
    dataset = load_dataset(data, sample=100)
    numbers = [int(text.split()[1]) for text in dataset.texts]
    assert numbers == sorted(set(numbers)) and len(numbers) == 100 and 35 < sum(dataset.labels) < 65
    assert load_dataset(data, sample=100, seed=1).texts == dataset.texts
    assert len(load_dataset(data, sample=5000).texts) == 1000


def test_labels_sort_by_value_unless_they_are_declared(tmp_path):
    data = tiny.write_csv(tmp_path / "stars.csv", [(f"review {n}", [10, 2, -1][n % 3]) for n in range(60)])
    assert load_dataset(data).label_names == ["-1", "2", "10"]
    assert load_dataset(data, labels="10, 5,2,-1").labels[:3].tolist() == [0, 2, 3]


def test_a_label_that_only_the_users_test_split_has_is_refused(tmp_path):
    data = tiny.write_csv(tmp_path / "notes.csv", [*ROWS, ("odd note", "c", "site 0", "p0", "test")], HEADER)
    with pytest.raises(FedloomError, match="labelled 'c', but the training data has only 'a', 'b'"):
        load_dataset(data, split_column="fold")


def test_a_title_above_the_training_file_costs_a_test_file_no_rows(tmp_path):
    rows = tiny.make_rows(50)
    titled, plain = (tiny.write_csv(tmp_path / name, rows) for name in ("titled.csv", "plain.csv"))
    titled.write_text("Survey of 2020\nNot for release\n" + titled.read_text())
    dataset = load_dataset(titled, header_row=3, val=titled, test=plain)
    assert [len(dataset.rows_of(split)) for split in ("train", "val", "test")] == [50, 50, 50]
