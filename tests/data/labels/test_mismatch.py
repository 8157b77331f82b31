import random
import re
import shlex

import pytest
import tiny

from fedloom.config import DataOptions
from fedloom.data.dataset import load_dataset
from fedloom.data.labels.mismatch import Party, find_mismatches
from fedloom.data.trainability import why_untrainable

SECTIONS = ["ALLERGY", "FAMILY", "HPI", "MEDS", "PMH", "ROS"]
OTHER_NAMES = dict(zip(SECTIONS, ["ALLERGY", "SOCHX", "GENHX", "DRUGS", "OLDHX", "SYSTEMS"], strict=True))


def notes(classes, count, seed, names=None):
    """Return rows in which each class has words of its own, among filler and the words of one party's style."""
    draw = random.Random(seed)
    rows = []
    for index in range(count):
        label = classes[index % len(classes)]
        words = [f"{label}{draw.randrange(8)}" for _ in range(4)] + draw.choices(tiny.FILLER, k=8)
        words += [f"style{seed}x{draw.randrange(4)}" for _ in range(3)]
        rows.append((" ".join(words), (names or {}).get(label, label)))
    return rows


@pytest.fixture
def federation(tmp_path):
    """Return a dataset of each client's rows, and why it cannot be trained on."""

    def load(clients, **options):
        paths = [tiny.write_csv(tmp_path / f"{name}.csv", rows) for name, rows in clients.items()]
        config = DataOptions(data=paths, **options)
        dataset = load_dataset(config, config.data, {})
        return dataset, why_untrainable(config, dataset)

    return load


def flags_in(message, flag):
    return [shlex.split(text)[0] for text in re.findall(rf"`{flag} (.*?)`", message)]


@pytest.mark.parametrize(
    ("classes", "names"),
    [
        (["negative", "positive"], {"negative": "0", "positive": "1"}),
        (["negative", "neutral", "positive"], {"negative": "2", "neutral": "0", "positive": "1"}),
        (["ham", "spam"], {"ham": "fine", "spam": "junk"}),
        (["0", "1", "2", "3"], {"0": "1", "1": "2", "2": "3", "3": "4"}),
        (["low", "high"], {"low": "a:b, c", "high": "x=y"}),
        (SECTIONS, {"HPI": "GENHX"}),
        (SECTIONS, OTHER_NAMES),
    ],
)
def test_other_names_stop_the_run_and_the_map_in_the_message_puts_them_right(federation, classes, names):
    clients = {"north": notes(classes, 300, 1), "east": notes(classes, 60, 2), "south": notes(classes, 60, 3, names)}
    dataset, problem = federation(clients)
    assert len(dataset.label_names) > len(classes)
    assert problem.startswith("'south' has the labels")

    dataset, remaining_problem = federation(clients, label_map=flags_in(problem, "--label-map"))
    assert remaining_problem is None
    assert dataset.label_names == sorted(classes)
    assert dataset.corpus.answers[-60:] == [label for _, label in notes(classes, 60, 3)]


def test_declared_labels_and_runs_of_the_first_release_are_not_compared(federation):
    clients = {"north": notes(SECTIONS, 120, 1), "south": notes(SECTIONS, 60, 2, {"HPI": "GENHX"})}
    [declared] = flags_in(federation(clients)[1], "--labels")
    for options in ({"labels": declared}, {"defaults": "0.1"}):
        dataset, problem = federation(clients, **options)
        assert (len(dataset.label_names), problem) == (7, None)


def test_a_client_column_is_compared_as_files_are(tmp_path):
    rows = [(*row, "north") for row in notes(["no", "yes"], 20, 1)]
    rows += [(*row, "south") for row in notes(["no", "yes"], 20, 2, {"no": "0", "yes": "1"})]
    config = DataOptions(data=tiny.write_csv(tmp_path / "a.csv", rows, ("text", "label", "at")), client_column="at")
    assert "`--label-map south:0=no,1=yes`" in why_untrainable(config, load_dataset(config, config.data, {}))


@pytest.mark.parametrize(
    "classes",
    [
        [[label] for label in SECTIONS],
        [SECTIONS[:2], SECTIONS[2:4], SECTIONS[4:]],
        [SECTIONS[:3], SECTIONS[3:]],
        [SECTIONS, SECTIONS[:5], SECTIONS[:5]],
        [SECTIONS[1:], SECTIONS[:5]],
        [["0"], ["1"], ["-1"]],
        [["1", "2", "3"], ["unknown"]],
    ],
)
def test_skew_alone_stops_no_simulation(federation, classes):
    clients = {f"site{seed}": notes(own, 90, seed) for seed, own in enumerate(classes)}
    assert federation(clients)[1] is None


def guesses(*parties, form="label"):
    """Return what is found from the parties' counts alone, as on real sites."""
    named = {f"site{index}": Party(sorted(counts), counts) for index, counts in enumerate(parties)}
    return {mismatch.party: mismatch.guesses for mismatch in find_mismatches(form, named)}


def evenly(labels, rows=20):
    return dict.fromkeys(labels.split(), rows)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("negative positive", "0 1", {"0": "negative", "1": "positive"}),
        ("positive", "1", {"1": "positive"}),
        ("negative positive", "1 2", {"1": None, "2": None}),
        ("negative neutral positive", "0 1 2", {"0": None, "1": None, "2": None}),
        ("negative positive", "neg pos", {"neg": "negative", "pos": "positive"}),
        ("not_spam spam other", "not-spam", {"not-spam": "not_spam"}),
        ("0 1", "LABEL_0 LABEL_1", {"LABEL_0": "0", "LABEL_1": "1"}),
        ("HPI MEDS ROS", "GENHX MEDS ROS", {"GENHX": "HPI"}),
        ("HPI MEDS ROS", "GENHX DRUGS SYSTEMS", {"GENHX": None, "DRUGS": None, "SYSTEMS": None}),
    ],
)
def test_without_texts_a_map_is_guessed_only_where_names_or_elimination_give_it(first, second, expected):
    assert guesses(evenly(first, 50), evenly(second)) == {"site1": expected}


@pytest.mark.parametrize(
    "parties",
    [
        [evenly("a b c") | {"rare": 2}, evenly("a b c") | {"scarce": 3}],
        [evenly("a b c x"), evenly("a b c y"), evenly("a b c")],
        [{"a": 200, "b": 2, "x": 30}, {"a": 3, "b": 150, "y": 40}],
        [evenly("a b c"), evenly("d e f"), evenly("g h i")],
        [evenly("toxic clean"), evenly("toxic_severe clean")],
        [evenly("C"), evenly("C++"), evenly("C#")],
        [evenly("A+"), evenly("A-")],
        [evenly("hypertension"), evenly("hypotension")],
        [evenly("class1"), evenly("class10")],
    ],
)
def test_without_texts_skew_and_classes_with_similar_names_pass(parties):
    assert guesses(*parties) == {}


def test_entity_types_are_compared_by_name_alone():
    assert guesses(evenly("PER LOC ORG", 50), evenly("PERSON LOC ORG"), form="spans") == {"site1": {"PERSON": "PER"}}
    assert guesses(evenly("PER LOC DATE"), evenly("PER LOC AGE"), form="spans") == {}
