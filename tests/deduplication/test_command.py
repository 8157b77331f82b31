import csv
import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import fedloom
from fedloom.config import DataOptions
from fedloom.data.dataset import load_dataset
from fedloom.deduplication import pool, worker


def write(name, rows, header=("text", "label")):
    Path(name).parent.mkdir(exist_ok=True)
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return name


def labelled(*texts):
    return [(text, "xy"[at % 2]) for at, text in enumerate(texts)]


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def counts(result):
    return [party["counts"] for party in result["parties"]]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [
        write("a.csv", labelled("good day", "Café au lait", "good day", "only here")),
        write("b.csv", labelled("CAFE\u0301  AU LAIT", "see you", "Good Day")),
        write("c.csv", labelled("see you", "café au lait")),
    ]


COUNTS = [[3, 3, 3, 1], [3, 2, 3], [2, 3]]


def test_json_and_the_tables_give_each_rows_count_in_file_order(cli, files):
    code, out, err = cli("dedup", *files, "--json", out="counts")
    result = json.loads(out)
    assert (code, counts(result), result["covered"]) == (0, COUNTS, ["a", "b", "c"])
    assert [(party["file"], party["rows"]) for party in result["parties"]] == list(zip(files, [4, 3, 2], strict=True))
    assert (result["parties"][0]["repeated_rows"], result["parties"][0]["shared_rows"]) == (3, 3)
    assert result["seconds"] > 0
    assert "Read 4 rows from a.csv: text in 'text'" in err
    table = read("counts/b.csv")
    assert [(row["row"], row["count"], row["text"]) for row in table[1:]] == [
        ("2", "2", "see you"),
        ("3", "3", "Good Day"),
    ]
    assert [float(row["weight"]) for row in table] == pytest.approx([1 / math.log(n) for n in (4, 3, 4)], abs=1e-5)
    page = (Path(__file__).parents[2] / "docs" / "how-to/duplicates.md").read_text(encoding="utf-8")
    assert [key for key in [*result, *result["parties"][0], *table[0]] if f"`{key}`" not in page] == []


def test_the_report_says_whom_the_counts_cover_and_each_call_has_a_new_folder(cli, files):
    for _ in range(2):
        code, out, err = cli("dedup", *files, "--quiet")
        assert (code, err) == (0, "")
        assert "cover all 3 parties" in out
    assert len(list(Path("runs").glob("counts-*/a.csv"))) == 2


def test_parties_in_other_processes_count_the_same_and_none_loads_torch(files, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    Path("secrets.py").write_text("raise SystemExit('a file of the working folder was imported')")
    command = [sys.executable, "-P", "-m", "fedloom", "dedup", *files, "--workers", "2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = Counter(line.rpartition("|")[2].strip() for line in done.stderr.splitlines())
    assert counts(json.loads(done.stdout)) == COUNTS
    assert (imported["fedloom.deduplication.party"], imported["torch"], imported["transformers"]) == (2, 0, 0)


def test_a_process_that_dies_leaves_counts_that_cover_the_others(cli, files, monkeypatch):
    started, start, ask = [], subprocess.Popen, pool.WorkerPool.ask

    def kill_during_the_count(self, requests):
        if "1" in requests and requests["1"].kind == worker.PSI_STEP:
            started[0].kill()
        return ask(self, requests)

    monkeypatch.setattr(subprocess, "Popen", lambda *given, **more: started.append(start(*given, **more)) or started[0])
    monkeypatch.setattr(pool.WorkerPool, "ask", kill_during_the_count)
    code, out, _ = cli("dedup", *files, workers=2, out="counts")
    assert code == 0
    assert "cover only 2 of the 3 parties: 'a', 'c'" in out
    assert "dropped out, and have no counts: 'b'" in out
    tables = {path.name: [int(row["count"]) for row in read(path)] for path in Path("counts").iterdir()}
    assert tables == {"a.csv": [2, 2, 2, 1], "c.csv": [1, 2]}


def test_test_rows_that_another_party_trains_on_are_reported(cli):
    header = ("text", "label", "part")
    own = [("in their train", "test"), ("in their val", "test"), ("in our train", "test"), ("in our train", "train")]
    other = [("In their train", "test"), ("in their train", "train"), ("in their val", "val"), ("in our train", "val")]
    for name, rows in (("a.csv", own), ("b.csv", other)):
        write(name, [(text, "xy"[at % 2], part) for at, (text, part) in enumerate(rows)], header)
    result = fedloom.dedup("a.csv", "b.csv", split_column="part", out="counts", quiet=True)
    assert [party["leaked_rows"] for party in result["parties"]] == [[1], []]
    assert [(row["split"], row["leaked"]) for row in read("counts/a.csv")[:2]] == [("test", "1"), ("test", "0")]
    assert "a has 1 test row that another party trains on" in cli("dedup", "a.csv", "b.csv", split_column="part")[1]


@pytest.mark.parametrize("group_column", ["patient", None])
def test_rows_are_held_out_as_train_holds_them_out(group_column):
    names, options = ["a.csv", "b.csv"], {"group_column": group_column, "seed": 3, "val": 0.2, "test": 0.3}
    for name in names:
        write(
            name,
            [(f"a note, number {n}", "xy"[n % 2], f"{name}{n // 2}") for n in range(40)],
            ("text", "label", "patient"),
        )
    dataset = load_dataset(DataOptions(data=names, **options), names, {})
    texts = {
        name: {split: set(dataset.keys(rows)) for split, rows in held.items()} for name, held in dataset.clients.items()
    }
    expected = [
        sorted(int(text.split()[-1]) + 1 for text in texts[own]["test"] & texts[other]["train"])
        for own, other in ("ab", "ba")
    ]
    assert [party["leaked_rows"] for party in fedloom.dedup(names, quiet=True, **options)["parties"]] == expected
    assert all(expected) if group_column else expected == [[], []]


def test_text_stays_text_in_the_table():
    texts = ["=1+1", "@SUM(A1)", "-2 degrees", "＝cmd", 'say "hi", twice', "two\nlines", "a;=b"]
    write("a.csv", labelled(*texts))
    fedloom.dedup("a.csv", "b.csv", out="counts", quiet=True)
    assert [row["text"] for row in read("counts/a.csv")] == [f"'{text}" for text in texts[:4]] + texts[4:]


def test_targets_count_and_files_of_one_name_and_frames_get_tables_of_their_own():
    import pandas as pd

    rows = [("a long story", "short"), ("a long story", "brief")]
    sources = [write(name, rows[:size], ("source", "target")) for name, size in (("x/data.csv", 2), ("y/data.csv", 1))]
    frame = pd.DataFrame(rows[:1], columns=["source", "target"])
    result = fedloom.dedup(*map(Path, sources), frame, target="target", out="counts", quiet=True)
    assert counts(result) == [[3, 1], [3], [3]]
    assert [read(party["output"])[-1]["target"] for party in result["parties"]] == ["brief", "short", "short"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.csv"], "two files or more"),
        (["a.csv", "./a.csv"], "named twice"),
        (["a.csv", "missing.csv"], "missing.csv"),
        (["a.csv", "blank.csv", "--workers", "2"], "blank.csv is empty"),
        (["a.csv", "b.csv", "--text", "words"], "'words'"),
        (["a.csv", "pairs.csv"], "none could match"),
        (["a.csv", "b.csv", "--out", "."], "already exists"),
        (["a.csv", "b.csv", "--out", "c.csv"], "already exists"),
        (["a.csv", "b.csv", "--out", "c.csv/counts"], "Cannot write"),
        (["a.csv", "b.csv", "--test", "c.csv"], "--test cannot be"),
        (["a.csv", "b.csv", "--test", "0.9"], "no rows to train on"),
        (["a.csv", "b.csv", "--test", "0.2", "--split-column", "label"], "already splits"),
        (["a.csv", "b.csv", "--workers", "0"], "--workers cannot be"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(cli, arguments, message):
    Path("blank.csv").write_text("\n")
    write("pairs.csv", [("what is it", "it is this")], ("prompt", "completion"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, out, err = cli("dedup", *arguments, "--quiet")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_unknown_keyword_is_named(files):
    with pytest.raises(fedloom.FedloomError, match=r"no option 'split_colum'\. Did you mean 'split_column'"):
        fedloom.dedup(files, split_colum="part")
