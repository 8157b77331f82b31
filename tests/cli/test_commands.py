import io
import json
import signal
import subprocess
import sys

import pytest
import tiny
from crashing import allow_ctrl_c

import fedloom


def flags(options):
    return [str(part) for key, value in options.items() for part in (f"--{key}", value)]


def test_json_is_one_object_with_the_promised_keys_and_all_else_goes_to_standard_error(cli, topics, quick, tmp_path):
    code, out, err = cli("train", topics, "--json", "--baselines", clients=2, rounds=1, out=tmp_path / "run", **quick)
    result = json.loads(out)
    assert (code, result["run"], result["task"]) == (0, str(tmp_path / "run"), "classify")
    assert {"test", "best_round", "rounds", "clients", "peak_memory_mb", "baselines"} <= result.keys()
    assert {"round", "train_seconds", "val"} <= result["rounds"][0].keys()
    assert {"name", "rows", "flags"} <= result["clients"][0].keys()
    for said in ("text in 'text', labels in 'label'", "Algorithm: FedAvg", "of memory, and up to", "Round 1 of 1"):
        assert said in err
    for command in ("show", "resume"):
        assert json.loads(cli(command, tmp_path / "run", "--json")[1]) == result


def test_flags_override_the_file_whose_paths_start_from_its_own_folder(cli, quick, tmp_path):
    tiny.write_csv(tmp_path / "project" / "rows.csv", tiny.make_rows(40))
    (tmp_path / "project" / "run.toml").write_text('data = "rows.csv"\nclients = 4\nrounds = 5\nbaselines = true\n')
    _, out, _ = cli(
        "train",
        "--json",
        "--no-baselines",
        config=tmp_path / "project" / "run.toml",
        rounds=1,
        out=tmp_path / "run",
        **quick,
    )
    result = json.loads(out)
    assert (len(result["clients"]), len(result["rounds"]), "baselines" in result) == (4, 2, False)


def test_runs_with_no_folder_named_never_collide(cli, topics, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {json.loads(cli("train", topics, "--json", rounds=0, **quick)[1])["run"] for _ in range(3)}
    assert folders == set(map(str, (tmp_path / "runs").glob("topics-*")))
    assert len(folders) == 3


def test_the_summary_says_how_good_the_model_is_and_what_federation_cost(cli, trained):
    out, summary = cli("show", trained.path)[1], trained.summary()
    assert f"It labels {summary['test']['accuracy']:.1%} of the test rows correctly" in out
    assert f"Pooling all the data gets {summary['baselines']['pooled']['accuracy']:.1%}" in out
    assert "Gain by joining" in out


def test_predict_reads_arguments_a_file_or_standard_input(cli, trained, tmp_path, monkeypatch):
    texts = ["sport1 sport2 sport3", "fruit1 fruit2 fruit3", "tool1 tool2 tool4"]
    expected = cli("predict", trained.path, *texts)[1]
    assert [line.split("\t")[0] for line in expected.splitlines()] == ["sport", "fruit", "tool"]
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    table = tiny.write_csv(tmp_path / "table.csv", list(enumerate(texts)), ("id", "text"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(texts).encode())))
    for options in ({"file": tmp_path / "lines.txt"}, {"file": table}, {}):
        assert cli("predict", trained.path, **options)[1] == expected
    assert "use --file" in cli("predict", trained.path, table)[2]


def test_evaluate_inspect_and_export_answer_in_words_and_in_json(cli, trained, topics, tiny_model, tmp_path):
    assert json.loads(cli("evaluate", trained.path, topics, "--json")[1])["test"]["rows"] == 240
    assert "On 240 test rows" in cli("evaluate", trained.path, topics)[1]
    assert json.loads(cli("inspect", topics, "--json", model=tiny_model())[1])["rows"] == 240
    assert "client-10" in cli("inspect", topics, model=tiny_model())[1]
    assert cli("export", trained.path, tmp_path / "model")[0] == 0
    assert (tmp_path / "model" / "model.safetensors").read_bytes() == tiny.model_bytes(trained)


def test_users_text_stays_text_on_the_terminal(cli, quick, tmp_path):
    names = {"fruit": "[/bold]:smile:", "sport": "\x1b[2Jx", "tool": "[red]y"}
    rows = [(text, names[label], names[label]) for text, label in tiny.make_rows(90)]
    data = tiny.write_csv(tmp_path / "odd.csv", rows, ("text", "label", "site"))
    code, out, err = cli(
        "train", data, "--baselines", client_column="site", rounds=1, out=tmp_path / "it's a run", **quick
    )
    assert code == 0
    assert "\x1b" not in out + err
    for shown in ("[/bold]:smile:", "\\x1b[2Jx", "[red]y"):
        assert shown in out
        assert shown in err
    assert "it'\"'\"'s a run" in out


def test_help_and_show_load_no_torch(trained):
    for arguments in (["--help"], ["train", "--help"], ["show", str(trained.path)]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "fedloom", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "transformers", "duckdb"}
        assert ("pydantic" in imported) == (arguments != ["--help"])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.grid(every=2)
@pytest.mark.end_to_end
def test_ctrl_c_leaves_a_run_that_resumes(topics, quick, tmp_path, stop):
    options = quick | {"rounds": 12, "algorithm": "fedavg", "clients": 2, "limit": 80}
    command = [sys.executable, "-m", "fedloom", "train", topics, *flags(options), "--out", tmp_path / "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c) as child:
        next(line for line in child.stderr if line.startswith("Round 0 "))
        child.send_signal(stop)
        said = child.stderr.read()
    assert child.returncode == 130
    assert f"fedloom resume {tmp_path / 'run'}" in said
    assert "Traceback" not in said
    whole = fedloom.train(topics, out=tmp_path / "whole", quiet=True, **options)
    assert tiny.model_bytes(fedloom.resume(tmp_path / "run", quiet=True)) == tiny.model_bytes(whole)
