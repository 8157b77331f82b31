"""By default a run ends once training has stopped helping."""

import pytest
import tiny

import fedloom
from fedloom import FedloomError
from fedloom.runs.folder import RunFolder
from fedloom.server.loop import RoundLoop
from fedloom.simulation.inputs import gather_inputs
from fedloom.web.views.overview import overview

# Both clients send the opposite of their gradient, so training can only spoil the features.
HARMFUL = {"rounds": None, "lr": 3e-4, "fault": "1,2:reverse", "clients": 2, "pooling": "mean", "val": 0.25}


def test_round_0_is_kept_and_the_run_ends_early(train):
    run = train(**HARMFUL)
    summary = run.summary()
    assert (summary["status"], summary["best_round"]) == ("stopped_early", 0)
    assert (len(summary["rounds"]) - 1, RunFolder(run.path).config().rounds) == (10, 15)
    head_only = train(out="head", **HARMFUL | {"rounds": 0})
    assert tiny.model_bytes(run.path) == tiny.model_bytes(head_only.path)

    # Asking for rounds overrules the default, and gives the run that would never have stopped.
    resumed = fedloom.resume(run, rounds=15, quiet=True).summary()
    whole = train(out="whole", **HARMFUL | {"rounds": 15}).summary()
    assert resumed["status"] == whole["status"] == "finished"
    assert [record["val"] for record in resumed["rounds"]] == [record["val"] for record in whole["rounds"]]


@pytest.mark.parametrize("options", [{"patience": 0}, {"defaults": "0.1"}, {"val": 0}])
def test_it_can_be_turned_off(bench, options):
    assert bench(**HARMFUL).plan.patience == 2
    assert not bench(**HARMFUL | options).plan.patience


def test_a_patience_that_was_asked_for_is_kept_to(train):
    run = train(**HARMFUL, patience=1)
    with pytest.raises(FedloomError, match="larger --patience"):
        fedloom.resume(run, rounds=40, quiet=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.0), ({"dropout": 0.2}, 0.2), ({"head_init": "random"}, 0.1), ({"defaults": "0.1"}, 0.1)],
)
def test_a_closed_form_head_trains_without_dropout(bench, options, expected):
    assert bench(**options).runner.model.config.hidden_dropout_prob == expected


def test_what_a_run_chose_for_itself_gives_way_when_its_configuration_is_used_with_other_options(train, tmp_path):
    def again(config, **options):
        return gather_inputs(None, config, options).config

    rows = [(text, "rare" if at % 12 == 0 else "usual") for at, (text, _) in enumerate(tiny.make_rows(240))]
    data = tiny.write_csv(tmp_path / "rare.csv", rows)
    chosen = train(data, out="chosen", rounds=None, clients=2).path / "config.toml"
    assert again(chosen).patience
    assert again(chosen).threshold == "f1"
    assert again(chosen, rounds=100).patience is None
    assert again(chosen, fork=chosen.parent).threshold is None
    assert (again(chosen, val=0).patience, again(chosen, val=0).threshold) == (None, None)

    asked_for = train(data, out="asked", patience=3, clients=2).path / "config.toml"
    assert again(asked_for, rounds=100).patience == 3


@pytest.mark.parametrize(
    ("options", "solved_in"),
    [
        ({"rounds": 15, "eval_every": 8}, [0, 8, 15]),  # by round 8 the old head is worse than guessing
        ({}, [0, 10]),  # round 5 was no better
        ({"patience": 1, "eval_every": 5}, [0, 5]),
        ({"val": 0, "rounds": 15}, [0, 5, 10, 15]),
        ({"defaults": "0.1", "rounds": 15, "algorithm": "fedsgd"}, [0, 5, 10, 15]),
    ],
)
def test_between_the_first_and_the_last_round_the_head_is_solved_only_where_it_is_needed(bench, options, solved_in):
    each = bench(**HARMFUL | options)
    each.run()
    assert [record["round"] for record in each.records if record["head"]] == solved_in


@pytest.mark.parametrize(
    ("losses", "solved_in"),
    [([5, 4, 3, 2, 1], [0, 4]), ([5, 6, 3, 2, 1], [0, 2, 4]), ([5, 4, 6, 6, 1], [0, 3, 4])],
)
def test_the_head_is_solved_again_after_a_validation_that_found_nothing_better(bench, monkeypatch, losses, solved_in):
    monkeypatch.setattr(RoundLoop, "_validate", lambda loop, round: ({"loss": losses[round]}, {}))
    each = bench(algorithm="fedsgd", clients=2, rounds=4, eval_every=1, lr=1e-7, best_by="loss", pooling="mean")
    each.run()
    assert [record["round"] for record in each.records if record["head"]] == solved_in


@pytest.mark.parametrize(("algorithm", "skips"), [("fedsgd", True), ("fedavg", False)])
def test_a_baseline_skips_solutions_only_if_its_run_does(train, algorithm, skips):
    run = train(algorithm=algorithm, clients=2, limit=60, baselines=True, baseline_clients=1)
    plans = [entry["plan"] for entry in RunFolder(run.path).results()["baselines"]]
    assert [plan["skips_head_solves"] for plan in plans] == [skips, skips]


def test_the_user_is_told_which_validations_have_an_old_head(train, caplog):
    caplog.set_level("INFO", "fedloom")
    run = train(algorithm="fedsgd", clients=2, head_init="solved", rounds=2, eval_every=1, lr=1e-7, pooling="mean")
    rounds = [message for message in caplog.messages if message.startswith("Round ")]
    assert ["an earlier round's head" in message for message in rounds] == [False, True, False]
    [sentence] = overview(RunFolder(run.path))["words"]["curves"]
    assert sentence.startswith("In round 1 the head was not solved again")


@pytest.mark.parametrize(
    "options",
    [
        {"head_init": "random"},
        {"head_init": "means"},
        {"algorithm": "fedavg"},
        {"dp": "sample", "epsilon": 8, "labels": list(tiny.TOPICS), "accept_noise": True},
    ],
    ids=str,
)
def test_the_dashboard_names_no_old_head_in_a_run_that_has_none(train, options):
    run = train(**{"algorithm": "fedsgd", "clients": 2, "eval_every": 1, "head_init": "solved"} | options)
    assert overview(RunFolder(run.path))["words"]["curves"] == []
