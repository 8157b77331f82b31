import csv
import json
import shutil
import signal
import statistics
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest
import tiny

import fedloom
from fedloom import FedloomError
from fedloom.runs.folder import RunFolder
from fedloom.studies.estimate import Estimate
from fedloom.studies.jobs import JobFactory

MARKUP = "=<b>$x^$|*"
BRITTLE = """
import os, torch

def mean(updates):
    os.stat("mended")
    return torch.cat([part[0] for part in updates.slices()])
"""


def study(path, **options):
    return fedloom.study(path, **{"out": path.parent / "out", "quiet": True} | options)


def runs_of(found, row):
    return [fedloom.Run(f"{found['study']}/runs/{name}") for name in row["runs"]]


def test_a_grid_gives_each_rows_mean_and_deviation_and_shares_one_baseline_for_each_seed(design, started, train):
    path = design(
        f"""
        [choices.Kind]
        '{MARKUP}' = {{ algorithm = "fedsgd" }}
        plain = {{}}
        [[table]]
        report = ["score", "gap", "rounds"]
        x = "clients"
        [[table.grid]]
        Kind = ['{MARKUP}', "plain"]
        clients = [2, 4]
        pooled.rounds = 2
        [[table]]
        report = ["macro_f1"]
        [[table.grid]]
        clients = [4]
        fraction = [1.0]
        """,
        "seeds = [3, 5]",
    )
    found = study(path)
    assert (found["jobs"], found["done"], len(started), found["failed"]) == (10, 10, 10, [])
    first, second = found["tables"]
    assert [row["labels"] for row in first["rows"]] == [
        {"Kind": k, "clients": n} for k in (MARKUP, "plain") for n in "24"
    ]
    assert second["rows"][0]["runs"] == first["rows"][3]["runs"]

    def accuracy(out, **options):
        return train(out=out, head_init="random", test=0.3, **options).summary()["test"]["accuracy"]

    own = [accuracy(f"own{seed}", clients=4, rounds=1, seed=seed) for seed in (3, 5)]
    pooled = [accuracy(f"pooled{n}", clients=1, algorithm="fedavg", schedule="linear", lr=None, seed=n) for n in (3, 5)]
    figures = first["rows"][3]["figures"]
    assert figures["score"] == {"mean": statistics.fmean(own), "sd": statistics.stdev(own), "values": own}
    assert figures["gap"]["values"] == [theirs - ours for ours, theirs in zip(own, pooled, strict=True)]

    out = path.parent / "out"
    with (out / first["csv"]).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["Kind"], float(rows[3]["score_sd"])) == (f"'{MARKUP}", statistics.stdev(own))
    page = (out / "report.md").read_text(encoding="utf-8")
    assert f"| plain | 4 | {100 * statistics.fmean(own):.1f} ± {100 * statistics.stdev(own):.1f} |" in page
    assert r"| =\<b\>\$x^\$\|\* | 2 |" in page
    assert MARKUP in set(ElementTree.parse(out / first["plot"]).getroot().itertext())
    assert json.loads((out / "study.json").read_text())["tables"][1]["rows"][0]["runs"] == second["rows"][0]["runs"]

    run = runs_of(found, first["rows"][0])[0]
    assert not (run.path / "checkpoints").exists() and run.predict("fruit1")[0]["label"] in tiny.TOPICS


def test_a_search_takes_the_best_validation_score_and_runs_other_seeds_with_that_alone(design, started):
    tables = "[[table]]\n[[table.grid]]\nrounds = 3\nbatch_size = 8\nsearch.lr = [1e-9, 3e-3, 1e-8]"
    found = study(design(tables, "seeds = [0, 1]"))
    assert [(job["options"]["lr"], job["options"]["seed"]) for job in started] == [
        (1e-9, 0),
        (3e-3, 0),
        (1e-8, 0),
        (3e-3, 1),
    ]
    assert found["tables"][0]["rows"][0]["labels"] == {"lr": "0.003"}

    loser = RunFolder(fedloom.Run(f"{found['study']}/runs/{started[0]['name']}").path)
    loser.results_path.write_text(json.dumps(loser.results() | {"test": loser.results()["test"] | {"accuracy": 1.1}}))
    assert study(design(tables, "seeds = [0, 1]"))["tables"][0]["rows"][0]["labels"] == {"lr": "0.003"}


def test_it_goes_on_past_a_failure_says_so_and_tries_that_run_again(design, started, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "brittle.py").write_text(BRITTLE)
    path = design('[[table]]\n[[table.grid]]\naggregate = ["brittle:mean", "median"]')
    code, printed, _ = cli("study", path)
    assert code == 1 and printed.count("failed") == 2
    assert "aggregate brittle:mean, seed 0: --aggregate brittle:mean raised FileNotFoundError" in printed
    (tmp_path / "mended").touch()
    code, printed, _ = cli("study", path, "--json")
    assert (code, json.loads(printed)["study"]) == (0, str(tmp_path / "runs" / "study"))
    assert [job["options"]["aggregate"] for job in started] == ["brittle:mean", "median", "brittle:mean"]


def test_moved_data_is_the_same_and_changed_data_or_a_new_metric_is_not(design, started, topics, tmp_path):
    tables = "[[table]]\nreport = {}\n[[table.grid]]\nval = 0"
    path = design(tables.format(["score"]), 'keep = "scores"', "topics.csv")
    first = study(path, data=topics.parent)
    assert [each.name for each in runs_of(first, first["tables"][0]["rows"][0])[0].path.glob("*/")] == ["updates"]
    shutil.copy(topics, tmp_path)
    assert study(path)["tables"] == first["tables"] and len(started) == 1
    assert study(path, estimate=True) == {"study": first["study"], "jobs": 1, "done": 1, "seconds": 0}

    sloped = study(design(tables.format(["slope"]), data="topics.csv"))
    assert len(started) == 2 and sloped["tables"][0]["rows"][0]["figures"]["slope"]["mean"]
    assert sloped["tables"][0]["rows"][0]["runs"] == first["tables"][0]["rows"][0]["runs"]
    fewer = design(tables.format(["slope"]), "analyze.most_clients = 2", "topics.csv")
    assert study(fewer, estimate=True)["done"] == 0
    assert study(design(tables.format(["score"]), data="topics.csv"), estimate=True)["done"] == 1
    tiny.write_csv(tmp_path / "topics.csv", tiny.make_rows(100, seed=1))
    assert study(path, estimate=True)["done"] == 0


def test_clients_that_the_data_names_are_pooled_within_the_run(design, started, topics, tmp_path):
    other = tiny.write_csv(tmp_path / "other.csv", tiny.make_rows(60, seed=2))
    path = design(f"[[table]]\nreport = ['gap']\n[[table.grid]]\ndata = [{[str(topics), str(other)]}]")
    path.write_text(path.read_text().replace("clients = 3\n", ""))
    (row,) = (found := study(path))["tables"][0]["rows"]
    assert row["figures"]["gap"]["mean"] == runs_of(found, row)[0].summary()["baselines"]["gap"]["accuracy"]


@pytest.mark.end_to_end
def test_a_study_that_is_killed_resumes_without_repeating_a_finished_run(design, started, tmp_path):
    path, out = (
        design("[[table]]\n[[table.grid]]\nalgorithm = 'fedsgd'\nrounds = [1, 15]\nlimit = 60"),
        tmp_path / "out",
    )
    command = [sys.executable, "-m", "fedloom", "study", path, "--out", out, "--jobs", "2"]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as parent:

        def long_run():
            return next((run for run in map(RunFolder, out.glob("runs/*")) if run.last_round() > 1), None)

        while not (long := long_run()):
            assert parent.poll() is None
            time.sleep(0.01)
        (child,) = [each for each in parent.children() if str(long.lock_path) in [f.path for f in each.open_files()]]
        child.suspend()
        while json.loads((out / "study.json").read_text())["done"] < 1:
            time.sleep(0.05)
        parent.send_signal(signal.SIGKILL)
    child.resume()
    while long.status() == "running":
        time.sleep(0.05)
    (short,) = set(out.glob("runs/*")) - {long.path}
    events, so_far = (short / "events.jsonl").read_bytes(), long.rounds()
    assert long.status() == "interrupted"

    assert study(path)["done"] == 2
    assert [job["name"] for job in started] == [long.path.name]
    assert (short / "events.jsonl").read_bytes() == events
    assert long.rounds()[: len(so_far)] == so_far and len(long.rounds()) == 16


def test_a_runs_name_is_part_of_the_stored_format(tmp_path):
    """A study that an earlier release began must find its finished runs."""
    (tmp_path / "a.csv").write_bytes(b"text,label\nup,good\n")
    settings = {"data": "a.csv", "seed": 1, "lr": 1e-4, "fraction": 1, "threads": 3}
    assert JobFactory(tmp_path, "0.1", frozenset(["threads"])).training_job("", settings).name == "a-seed1-8e359b91b3"


GRID = "[[table]]\n[[table.grid]]\n"


@pytest.mark.parametrize(
    ("top", "tables", "options", "said"),
    [
        ("", "", {}, "at table: it is missing"),
        ('version = "1"', "", {}, "at table: it is missing"),
        ("version = 2", GRID, {}, "Upgrade fedloom"),
        ("lr = 1", GRID, {}, r"at lr: a study has no such key. Options of `train` go under \[base\]"),
        ("seeds = [1, 1]", GRID, {}, "a seed is given twice"),
        ("", GRID, {"seeds": []}, "at least one seed"),
        ("", GRID + "seed = [1, 2]", {}, "Give `seeds`"),
        ("", GRID + "round = [1]", {}, "For round 1, seed 0: There is no option 'round'. Did you mean 'rounds'"),
        ("", GRID + "lr = []", {}, "lr is an empty list"),
        ("", GRID + "lr = [1, 2]", {"lr": 3}, "varies lr, so --lr cannot set it"),
        ("", GRID + "mu = [1]", {}, "For mu 1, seed 0: --mu weights a proximal term"),
        ("", GRID + "min_rows = [1, 999]", {}, "For min_rows 999, seed 0: No client is left"),
        ("", GRID + "val = 0\nsearch.lr = [1, 2]", {}, "a search chooses on validation data"),
        ("", GRID + "search.lr = 1", {}, "takes a list for each option"),
        ("", GRID + "val = 'absent.csv'", {}, "cannot read .*absent.csv: No such file"),
        ("", "[choices.M.a]\n" + GRID + "M = 'b'", {}, "M has no choice 'b'"),
        ("", "[choices.task.a]\n" + GRID, {}, "has an option's name"),
        ("", "[[table]]\nreport = ['acuracy']\n[[table.grid]]", {}, "Did you mean 'accuracy'"),
        ("", "[[table]]\nx = 'lr'\n[[table.grid]]\nrounds = [1]", {}, "`x` is 'lr', which is none of its axes"),
        ("", "[files]\n'a.csv' = 'from afar'\n" + GRID, {}, "lacks a.csv, which is from afar"),
        (
            "",
            "[choices.M]\na = {}\nquick = { rounds = 2 }\n" + GRID + "M = ['a', 'quick']",
            {"rounds": 3},
            "varies rounds",
        ),
        ("", "search.lr = [1]\n" + GRID, {}, "Move `search` into"),
        ("", "[table]", {}, "double brackets"),
        ("", GRID + "pooled.lrr = 1", {}, "Under `pooled`: There is no option 'lrr'"),
        ("", "[[table]]\nreport = ['slope']\n[[table.grid]]\nsecure = true", {}, "Under --secure and --dp nothing"),
        ("", GRID + "secure = true\nclients = [4, 1]", {}, "For clients 1, seed 0: --secure hides an update among"),
        ("", GRID + "baselines = true\ntest = 1e-9", {}, "no row fell into the test split"),
        ("", GRID + "personalize = 'adapter'\nlora_targets = 'nowhere'", {}, "nowhere"),
        (
            "",
            GRID + "dp = 'client'\nepsilon = 0.1\ndp_noise = 1",
            {"labels": list(tiny.TOPICS)},
            "one round passes the budget",
        ),
        ("", "[[table]]\nreport = ['personal']\n[[table.grid]]", {}, "none of its rows sets `personalize`"),
        ("", "[[table]]\nreport = ['epsilon']\n[[table.grid]]\ndp = 'none'", {}, "none of its rows sets `dp`"),
        ("", "seeds = [1, 2]\n" + GRID, {}, "Give `seeds` at the top"),
        ("seeds = 3", GRID, {}, "at seeds: it should be a list, in square brackets"),
        ("", GRID, {"size": "huge"}, "give quick or paper"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(design, tmp_path, top, tables, options, said):
    with pytest.raises(FedloomError, match=said):
        study(design(tables, top), **options)
    assert not (tmp_path / "out").exists()


def test_rows_that_differ_are_told_apart_and_what_is_amiss_is_noted(design, started):
    grids = "[[table.grid]]\nthreads = 1\n[[table.grid]]\nthreads = 2"
    base = "skip_diagnostics = true\nval = 0\npooled.lr = 1000"  # without validation the last round is the best
    path = design(f"{base}\n[[table]]\nreport = ['gap', 'harmful']\n{grids}")
    one, two = study(path)["tables"][0]["rows"]
    assert (one["labels"], two["labels"]) == ({"threads": "1"}, {"threads": "2"}) and one["runs"] != two["runs"]
    assert one["notes"] == ["with a baseline that diverged"] and one["figures"]["harmful"]["mean"] is None


def plotted(found):
    return set(ElementTree.parse(f"{found['study']}/table-1.svg").getroot().itertext())


def test_an_option_that_only_one_grid_sets_is_named_and_gets_a_line_of_its_own(design, started):
    grids = "[[table.grid]]\nclients = [2, 3]\n[[table.grid]]\nalgorithm = 'fedsgd'\nclients = [4]"
    found = study(design(f"[[table]]\nx = 'clients'\n{grids}"))
    assert found["tables"][0]["rows"][2]["labels"] == {"clients": "4", "algorithm": "fedsgd"}
    assert plotted(found) >= {"the base", "algorithm fedsgd"}

    found = study(design("[[table]]\nx = 'epochs'\n[[table.grid]]\nepochs = [0.5, 2]\n[[table.grid]]"))
    marks = (ElementTree.parse(f"{found['study']}/table-1.svg")).findall(".//{*}g[@clip-path]/{*}use")
    assert "default epochs" in plotted(found) and len(marks) >= 2


def test_the_curve_of_a_generative_model_is_of_what_was_validated(job, quick, started, tmp_path):
    (path := tmp_path / "study.toml").write_text("[[table]]\nx = 'round'\n[[table.grid]]\nrounds = 1\nclients = 2")
    options = quick | job("target") | {"best_by": "loss"}  # so no text is generated in validation
    path.write_text(path.read_text() + f"\ndata = '{options.pop('data')}'")
    (row,) = (found := study(path, **options))["tables"][0]["rows"]
    rounds = runs_of(found, row)[0].summary()["rounds"]
    assert row["curve"] == [(each["round"], each["val"]["perplexity"]) for each in rounds]
    assert row["score"] == "rouge1" and "Validation perplexity" in plotted(found)


def test_the_baseline_of_a_run_with_a_fault_has_the_corrupted_rows(design, started):
    found = study(design("[[table]]\nreport = ['gap']\n[[table.grid]]\nfault = '1:labels'"))
    (row,), (only,) = found["tables"][0]["rows"], started
    assert only["options"]["fault"]
    assert row["figures"]["pooled"]["mean"] == runs_of(found, row)[0].summary()["baselines"]["pooled"]["accuracy"]


def test_an_edited_plug_in_makes_new_runs(design, started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mended").touch()
    (tmp_path / "edited.py").write_text(BRITTLE)
    study(path := design(GRID + "aggregate = 'edited:mean'"))
    assert study(path, estimate=True)["done"] == 1
    (tmp_path / "edited.py").write_text(BRITTLE.replace("[0]", "[1]"))
    assert study(path, estimate=True)["done"] == 0


@pytest.mark.grid(every=4)
@pytest.mark.parametrize(("threads", "memory", "at_once"), [(1, 1e12, 4), (2, 1e12, 2), (8, 1e12, 1), (1, 1e8, 1)])
def test_runs_side_by_side_fit_the_cores_and_the_memory(design, started, cli, monkeypatch, threads, memory, at_once):
    monkeypatch.setattr("fedloom.studies.estimate.usable_cores", lambda: 4)
    monkeypatch.setattr("fedloom.resources.available_memory", lambda: memory)
    monkeypatch.setattr("fedloom.studies.command.run_jobs", lambda *_: None)
    path = design(GRID + "clients = [2, 3, 4, 5]")
    assert f"with {at_once} at a time" in cli("study", path, "--threads", threads, "--out", path.parent / "out")[2]


def test_the_time_left_counts_the_work_of_jobs_under_way_and_takes_no_pace_from_a_failure():
    expected = Estimate([{}, {}], {"a": 10, "b": 20, "c": 10, "d": 10, "x": 5, "y": 5}, exclusive_jobs=frozenset("xy"))
    assert expected.total_seconds == 50 / 2 + 10
    # Jobs take twice as long as expected, so b lacks 20 s, as do c and d.
    assert expected.seconds_left({"a": 20, "b": 20}, "a", "bcd") == 60 / 2
    assert (
        expected.seconds_left({"a": 20, "b": 21, "c": 1}, "a", "bd") == 20
    )  # c has failed, and one job fills one slot
    assert expected.seconds_left({"a": 20}, "a", "xy") == 20  # PSI benchmarks take turns
    assert expected.seconds_left({"a": 20}, "a", ["a search's winner"]) == 20
    assert expected.seconds_left({"a": 1}, "", "bcd") == 0


def test_the_time_left_is_said_after_each_job_but_the_last(design, started, cli):
    path = design(GRID + "clients = [2, 3]")
    said = cli("study", path, "--jobs", 1, "--out", path.parent / "out")[2]
    assert [line.endswith(" left.") for line in said.splitlines() if "Finished: " in line] == [True, False]


def test_the_figures_of_personal_models_and_canaries_are_the_runs_own(design, started, job):
    text = job("text")
    personal = "[[table]]\nreport = ['personal']\n[[table.grid]]\npersonalize = 'head'\n"
    canaries = "[[table]]\nreport = ['exposure']\n[[table.grid]]\ncanaries = 1\ntask = 'lm'\n"
    canaries += f"data = '{text['data']}'\nmodel = '{text['model']}'"
    found = study(design(personal + canaries))
    one, two = (table["rows"][0] for table in found["tables"])
    means = runs_of(found, one)[0].summary()["personal"]["mean"]
    assert [one["figures"][name]["mean"] for name in ("shared", "personal")] == [
        means[name]["accuracy"] for name in ("global", "personal")
    ]
    assert two["figures"]["exposure"]["mean"] == runs_of(found, two)[0].summary()["canaries"]["exposure"]


def test_ditto_has_the_figures_of_personal_models(design, started):
    found = study(design("[[table]]\nreport = ['personal']\n[[table.grid]]\nalgorithm = 'ditto'"))
    (row,) = found["tables"][0]["rows"]
    means = runs_of(found, row)[0].summary()["personal"]["mean"]
    assert row["figures"]["personal"]["mean"] == means["personal"]["accuracy"]


def test_figures_that_are_not_what_their_labels_promise_are_noted(design, started, tmp_path):
    grids = ["lr = 1e-12", "tune = 'head'\nhead_init = 'solved'", "test = 0\nbatch_size = 8\nrounds = 3"]
    tables = "[[table]]\nreport = ['rougeL']\n" + "".join(f"[[table.grid]]\n{grid}\n" for grid in grids)
    (table,) = (found := study(path := design(tables, "keep = 'all'")))["tables"]
    assert [row["notes"] for row in table["rows"]] == [
        ["best before any round", "without ROUGE-L"],
        ["without rounds", "without ROUGE-L"],
        ["without test rows"],
    ]
    assert table["plot"] is None
    fedloom.resume(runs_of(found, table["rows"][2])[0], rounds=4, quiet=True)
    assert study(path)["tables"][0]["rows"][2]["notes"] == ["trained further since", "without test rows"]


def test_a_pruned_run_is_not_trained_further_and_stays_as_it_is(design, started):
    (run,) = runs_of(found := study(design(GRID)), found["tables"][0]["rows"][0])
    before = (run.path / "run.json").stat().st_mtime_ns
    with pytest.raises(FedloomError, match=r'keeps no checkpoints\. .* keep = "all"'):
        fedloom.resume(run, rounds=2)
    (run.path / "checkpoints").mkdir()
    with pytest.raises(FedloomError, match="was recorded, but has no checkpoint"):
        fedloom.resume(run, rounds=2)
    assert (run.path / "run.json").stat().st_mtime_ns == before  # by which the dashboard knows to show the error


def test_numbers_are_drawn_in_order_and_a_smaller_study_leaves_no_stale_table(design, started, cli, tmp_path):
    title = "a long name for a choice, " * 4
    tables = f"[choices.M.'{title}']\n[[table]]\nx = 'lr'\npanels = 'clients'\n[[table.grid]]\nM = '{title}'\n"
    tables += "lr = [1e-2, 1e-4, 1e-3]\nclients = [2]\n"
    printed = cli("study", design(tables + tables[tables.index("[[table]]") :]), "--out", tmp_path / "out")[1]
    assert title.strip() in printed
    found = study(design(tables))
    texts = list(ElementTree.parse(tmp_path / "out" / "table-1.svg").getroot().itertext())
    assert texts.index("0.0001") < texts.index("0.001") < texts.index("0.01") and "clients 2" in plotted(found)
    assert sorted(path.name for path in (tmp_path / "out").glob("table-*")) == ["table-1.csv", "table-1.svg"]


def test_a_folder_of_other_files_is_left_alone(design, tmp_path):
    (tmp_path / ".lock").touch()  # as a run has
    with pytest.raises(FedloomError, match="holds other files, and no study"):
        study(design(GRID), out=tmp_path)
