"""One label list across clients, for every form of data."""

import numpy as np
import pytest

from fedloom.config import DataOptions
from fedloom.data.dataset import load_dataset, scoring_corpus
from fedloom.data.fingerprint import fingerprint
from fedloom.data.trainability import why_untrainable
from fedloom.errors import FedloomError

NORTH = "Ann\tB-PERSON\nLee\tI-PERSON\nin\tO\nMay\tB-DATE\n\nIt\tO\nrains\tO\n"
SOUTH = "Bob\tB-PER\nin\tO\nRome\tB-LOC\n\nEve\tB-PER\nsings\tO\n"


def labelled(*sets):
    return [{"text": f"note {at}", "labels": labels} for at, labels in enumerate(sets)]


@pytest.fixture
def dataset(save):
    def dataset(files, test_file=None, **options):
        config = DataOptions(**{"val": 0, "test": 0} | options)
        server = {"test": save(test_file, "test")} if test_file else {}
        result = load_dataset(config, [save(content, name) for name, content in files.items()], server)
        return result, why_untrainable(config, result)

    return dataset


def test_clients_rename_their_types_and_name_those_they_never_marked(dataset):
    maps = {"tag_map": ["north:PERSON=PER,DATE=O", "loc=PLACE"], "unannotated": "north:place"}
    both, problem = dataset({"north": NORTH, "south": SOUTH}, SOUTH, **maps)
    assert (both.task, both.form, both.label_names, problem) == ("tag", "spans", ["PER", "PLACE"], None)
    tags = [" ".join(answer.tags) for answer in both.corpus.answers]
    assert tags == ["B-PER I-PER O O", "O O", *["B-PER O B-PLACE", "B-PER O"] * 2]
    assert [answer.unannotated for answer in both.corpus.answers] == [{"PLACE"}] * 2 + [set()] * 4
    assert both.labels.tolist() == [0, 2, 1, 0, 1, 0]
    assert both.label_counts(both.rows_of("train")).tolist() == [3, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tag_map": "nort:PERSON=PER"}, "names the client 'nort'.*Did you mean 'north'"),
        ({"tag_map": "PERSN=PER"}, "renames 'PERSN'.*Did you mean 'PERSON'"),
        ({"tag_map": "north:PERSON"}, "--tag-map cannot be"),
        ({"tag_map": "PER=A,PER=B"}, "two new names"),
        ({"unannotated": "east:LOC"}, "names the client 'east'"),
        ({"unannotated": "north:AGE"}, "names the type 'AGE'"),
        ({"unannotated": "LOC"}, "--unannotated cannot be"),
        ({"labels": "PER,LOC"}, "2 spans labelled 'PERSON', 'DATE', but --labels has only.*--tag-map"),
        ({"labels": "O,B-PER"}, "entity types alone"),
        ({"task": "lm", "tag_map": "PER=X"}, "--tag-map has no use here"),
    ],
)
def test_a_faulty_map_is_named(dataset, options, message):
    with pytest.raises(FedloomError, match=message):
        dataset({"north": NORTH, "south": SOUTH}, **options)


def test_an_entity_type_that_training_lacks_is_refused(dataset):
    with pytest.raises(FedloomError, match="'PERSON', 'DATE', but the training data has only 'LOC', 'PER'"):
        dataset({"south": SOUTH}, NORTH)


def test_one_file_of_several_labels_makes_all_so_and_unseen_labels_count_as_misses(dataset):
    files = {"north": labelled(["A"], []), "south": labelled(["a", "b"], ["a"])}
    both, _ = dataset(files, labelled(["c"], ["b"]))
    assert (both.form, both.label_names) == ("labels", ["a", "b", "c"])
    assert both.corpus.answers == [("a",), (), ("a", "b"), ("a",), ("c",), ("b",)]
    assert (both.labels.tolist(), both.label_counts(np.arange(6)).tolist()) == ([0, 3, 1, 0, 2, 1], [3, 2, 1])
    assert "'c', which no training row has" in both.server_files["test"].notes[-1]


def test_files_of_different_kinds_are_refused(dataset):
    with pytest.raises(FedloomError, match=r"north holds entities, but .*south holds several labels"):
        dataset({"north": NORTH, "south": labelled(["a", "b"])})


def test_scoring_applies_everyone_s_map_and_reports_what_the_model_cannot_know(load):
    corpus = scoring_corpus(load(NORTH), ["PER"], "the run", "", ["PERSON=PER,DATE=O", "north:PERSON=X"])
    assert corpus.answers[0].tags == ("B-PER", "I-PER", "O", "O")
    rows = load(labelled(["A", "c"], ["c"]))
    assert scoring_corpus(rows, ["a", "b"], "the run", "").answers == [("a",), ()]
    assert "2 labels named 'c', which the run lacks" in rows.notes[-1]
    with pytest.raises(FedloomError, match=r"1 row labelled 'c', but the run has only 'a'. Retrain"):
        scoring_corpus(load(labelled("a", "c")), ["a"], "the run", "Retrain.")


@pytest.mark.parametrize(
    ("content", "options", "problem"),
    [
        (labelled("a", "a"), {}, "holds only one class, 'a'"),
        ("It\tO\nrains\tO\n\nIt\tO\npours\tO\n", {}, "no row has an entity"),
        ("One line\n", {"test": 0.999}, "No row is left to train on"),
        (SOUTH, {"test": 0.999}, "No entity is left to train on"),
    ],
)
def test_why_nothing_can_be_trained(dataset, content, options, problem):
    assert problem in dataset({"data": content}, **options)[1]


def test_unlabelled_rows_have_one_stratum(dataset):
    text, problem = dataset({"data": "One line\nAnd another\n"})
    assert (text.label_names, text.labels.tolist(), text.corpus.answers, problem) == ([], [0, 0], [None, None], None)


def test_rows_that_share_a_text_but_not_a_pair_are_no_repeats(dataset):
    rows = [{"text": "The same", "claim": f"claim {at}", "label": at % 2} for at in range(60)]
    pairs, _ = dataset({"data": rows}, pair="claim", test=0.5)
    assert 15 < len(pairs.rows_of("test")) < 45
    assert (pairs.overlap("test", "train"), pairs.corpus.pairs[59]) == (0, "claim 59")


def test_a_fingerprint_follows_answers_and_pairs_but_not_the_layout(load):
    assert fingerprint(load(SOUTH)) == fingerprint(load(SOUTH.replace("\t", " ").replace("B-", "S-")))
    assert fingerprint(load(SOUTH)) != fingerprint(load(SOUTH.replace("LOC", "ORG")))
    rows = [{"text": "a", "one": "b", "two": "c", "label": "x"}]
    assert fingerprint(load(rows, pair="one")) != fingerprint(load(rows, pair="two"))
