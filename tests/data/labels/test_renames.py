import pytest
import tiny

from fedloom import FedloomError
from fedloom.config import DataOptions
from fedloom.data.dataset import load_dataset
from fedloom.data.labels.renames import parse_renames

LABELS = ["0", "1", "a:b", ">=50K", "Mythology, Folklore", "x=1,y=2"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("0=bad", {"": {"0": "bad"}}),
        ("north: 0 = bad, 1 = good", {"north": {"0": "bad", "1": "good"}}),
        ("a:b=c:d", {"": {"a:b": "c:d"}}),
        ("north:a:b=c", {"north": {"a:b": "c"}}),
        ("host:1:0=bad", {"host:1": {"0": "bad"}}),
        ("north:>=50K=high", {"north": {">=50K": "high"}}),
        ("1=>=50K,0=<50K", {"": {"1": ">=50K", "0": "<50K"}}),
        ("Mythology, Folklore=Myth, Tale", {"": {"Mythology, Folklore": "Myth, Tale"}}),
        ("x=1,y=2=z", {"": {"x=1,y=2": "z"}}),
        (r"0=x\=1\,y\=2,Mythology\, Folklore=b", {"": {"0": "x=1,y=2", "Mythology, Folklore": "b"}}),
    ],
)
def test_a_map_is_read_by_the_labels_that_the_data_has(entry, expected):
    assert parse_renames("label", [entry], LABELS) == expected


@pytest.mark.parametrize("entry", ["0", "0=", "=a", "0=bad, awful,1=good"])
def test_a_map_with_no_reading_or_with_two_is_refused(entry):
    with pytest.raises(FedloomError, match="--label-map cannot be"):
        parse_renames("label", [entry], LABELS)


@pytest.fixture
def answers(tmp_path):
    def load(north, south, test=None, **options):
        def write(name, labels):
            return tiny.write_csv(tmp_path / name, [(f"note {n} of {name}", each) for n, each in enumerate(labels)])

        server = {"test": write("held.csv", test)} if test else {}
        config = DataOptions(data=[write("north.csv", north), write("south.csv", south)], val=0, test=0, **options)
        return load_dataset(config, config.data, server).corpus.answers

    return load


def test_a_clients_map_goes_before_everyones_and_none_is_applied_twice(answers):
    found = answers(["0", "1"], ["0", "1"], ["0", "1"], label_map=["0=no,1=yes", "south:0=yes,1=no", "test:0=yes"])
    assert found == ["no", "yes", "yes", "no", "yes", "yes"]
    assert answers(["0", "1"], ["0", "1"], label_map="south:0=1,1=0") == ["0", "1", "1", "0"]


def test_several_labels_of_a_row_are_renamed_and_merged(answers):
    found = answers(["a|b", "a"], ["x|y", "y|z|b", "x"], label_map="south:x=a,y=b,z=b", label_separator="|")
    assert found == [("a", "b"), ("a",), ("a", "b"), ("b",), ("a",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_map": "suoth:0=no"}, "names the client 'suoth'.*Did you mean 'south'"),
        ({"label_map": "south:yess=1"}, "renames 'yess'.*Did you mean 'yes'"),
        ({"label_map": ["0=no", "0=yes"]}, "two new names"),
        ({"tag_map": "0=no"}, "--tag-map has no use here.*Give --label-map"),
    ],
)
def test_a_faulty_map_is_named(answers, options, message):
    with pytest.raises(FedloomError, match=message):
        answers(["no", "yes"], ["0", "1"], **options)
