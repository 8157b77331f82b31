import numpy as np
import pytest
import tiny

from fedloom.analysis.client_stats import ClientStats
from fedloom.analysis.flags import _medians_of_the_others, flag_clients
from fedloom.config import Config

OPTIONS = {"clients": 8, "lr": 2e-4, "batch_size": 8, "dropout": 0, "val": 0, "test": 0}
ALGORITHMS = [{"algorithm": "fedavg", "rounds": 3}, {"algorithm": "fedsgd", "rounds": 15, "lr": 5e-4}]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tiny.write_csv(tmp_path_factory.mktemp("flags") / "rows.csv", tiny.make_rows(640))


def flags_of(run):
    return {each["name"]: each["flags"] for each in run.summary()["clients"] if each["flags"]}


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=["fedavg", "fedsgd"])
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("labels", "harmful", "cannot learn its rows"),
        ("text", "harmful", "cannot learn its rows"),
        ("scale", "harmful", "times as large"),
        ("drop", "different", "it dropped out of"),
    ],
)
@pytest.mark.grid(every=9)
def test_a_planted_fault_is_named_and_no_other_client_is_called_harmful(train, rows, algorithm, fault, kind, words):
    flags = flags_of(train(rows, fault=f"3:{fault}", **OPTIONS | algorithm))
    assert any(flag["kind"] == kind and words in flag["reason"] for flag in flags.pop("client-3"))
    assert not any(flag["kind"] == "harmful" for own in flags.values() for flag in own)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=["fedavg", "fedsgd"])
def test_reversed_updates_are_flagged(train, rows, algorithm):
    flags = flags_of(train(rows, fault="3:reverse", head_init="random", **OPTIONS | algorithm))
    assert list(flags) == ["client-3"]
    assert "point against the others'" in flags["client-3"][0]["reason"]


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=["fedavg", "fedsgd"])
def test_other_labels_are_different_and_not_harmful(train, rows, algorithm, cli):
    run = train(rows, partition="shards:8", **OPTIONS | algorithm)
    assert [[flag["kind"] for flag in own] for own in flags_of(run).values()] == [["different"]] * 8
    shown = cli("show", run.path)[1]
    assert "--personalize head" in shown
    assert ("--algorithm fedsgd" in shown) == (algorithm["algorithm"] == "fedavg")


def test_show_says_how_to_leave_a_harmful_client_out_and_that_works(train, tmp_path, cli):
    names = ["St. Mary's, North", "b", "c", "d"]
    files = [tiny.write_csv(tmp_path / f"{name}.csv", tiny.make_rows(60, seed)) for seed, name in enumerate(names)]
    options = {"fault": f"{names[0]}:scale", "algorithm": "fedavg", "lr": 1e-4}
    advice = next(line for line in cli("show", train(files, **options).path)[1].splitlines() if "--exclude" in line)
    assert advice.endswith("""--exclude 'St. Mary'"'"'s, North'""")
    assert not flags_of(train(files, out="without", exclude=names[0], **options))


def test_each_client_is_held_to_the_weighted_median_of_the_others():
    draw = np.random.default_rng(0)
    for count in (2, 3, 10):
        signs, rows = draw.normal(size=(count, 4)), draw.integers(1, 100, count)
        expected = [
            np.quantile(np.delete(signs, at, 0), 0.5, 0, weights=np.delete(rows, at), method="inverted_cdf")
            for at in range(count)
        ]
        assert np.array_equal(_medians_of_the_others(signs, rows), expected)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"algorithm": "fedavg", "compress": "topk:0.5"}, ["clip", "fedsgd"]),
        ({"algorithm": "scaffold"}, ["fedsgd"]),
        ({"server_optimizer": "sgd"}, ["trimmed"]),
    ],
)
def test_no_advice_would_be_refused(train, options, advice):
    steps = " ".join(
        train(clients=4, partition="shards:4", fault="1:scale=20", lr=1e-5, **options).summary()["next_steps"]
    )
    assert [word for word in ("trimmed", "clip", "fedsgd") if word in steps] == advice


@pytest.mark.parametrize(
    ("options", "cosine", "label_distance", "is_harmful"),
    [({}, -0.2, 0.0, True), ({}, 0.2, 0.0, False), ({}, -0.2, 0.4, False), ({"defaults": "0.1"}, -0.2, 0.0, False)],
)
def test_wrong_tags_are_flagged_although_their_loss_is_far_below_guessing(options, cosine, label_distance, is_harmful):
    def client(name, loss, cosine, label_distance=0.0):
        updates = [{"train_loss": loss, "norm": 3.0, "agreement": cosine}] * 6
        return ClientStats(name, 100, {}, {}, label_distance, updates)

    clients = [client("odd", 0.72, cosine, label_distance), *(client(name, 0.3, 0.3) for name in "abcd")]
    flags = flag_clients(clients, Config(task="tag", algorithm="fedsgd", **options), output_count=5)
    assert [name for name, own in flags.items() if any(flag.kind == "harmful" for flag in own)] == ["odd"] * is_harmful


@pytest.mark.parametrize(
    ("norms", "options", "oversized"),
    [
        ([1, 4.4, 3.1], {}, ""),
        ([1, 1000, 4.4], {}, "b"),
        ([1, 4.4, 1], {}, "b"),
        ([1, 10, 10], {}, "bc"),
        ([1, 4.4], {}, "b"),
        ([1, 4.4, 3.1], {"defaults": "0.1"}, "b"),
    ],
)
def test_one_clients_small_updates_do_not_make_the_others_harmful(norms, options, oversized):
    clients = [
        ClientStats(name, 40, {}, {}, 0.0, [{"train_loss": 1.0, "norm": norm, "agreement": 0.3}] * 3)
        for name, norm in zip("abc", norms, strict=False)
    ]
    flags = flag_clients(clients, Config(task="classify", algorithm="fedsgd", **options), output_count=3)
    assert "".join(name for name in flags if flags[name]) == oversized


def client_of(name, head_losses, train_losses=(1.0, 0.5, 0.15), cosine=0.3):
    updates = [{"train_loss": loss, "norm": loss**0.5, "agreement": cosine} for loss in train_losses]
    return ClientStats(name, 400, {}, {}, 0.0, updates, head_losses)


def harmful_causes(odd, others_head_losses, **options):
    clients = [odd, *(client_of(name, others_head_losses) for name in "abcd")]
    flags = flag_clients(clients, Config(task="classify", algorithm="fedsgd", **options), output_count=6)
    assert not any(flags[name] for name in "abcd")
    return [flag.cause for flag in flags["odd"] if flag.kind == "harmful"]


@pytest.mark.parametrize(
    ("head_losses", "causes"),
    [({0: 1.0}, []), ({30: 0.15}, []), ({}, []), ({0: 2.5}, ["loss"]), ({30: 0.9}, ["loss"])],
)
def test_a_client_that_missed_a_solution_of_the_head_is_compared_on_the_others(head_losses, causes):
    assert harmful_causes(client_of("odd", head_losses), {0: 1.0, 30: 0.15}) == causes


def test_the_first_solution_counts_for_a_quarter():
    # The means are 1.0 against 0.36. With equal weights they would be 1.0 against 0.58.
    assert harmful_causes(client_of("odd", {0: 1.0, 30: 1.0}), {0: 1.0, 30: 0.15}) == ["loss"]


def test_before_the_second_solution_the_training_losses_show_who_does_not_learn():
    odd = client_of("odd", {0: 1.0}, train_losses=(1.0, 1.0, 1.0), cosine=-0.3)
    assert harmful_causes(odd, {0: 1.0}) == ["direction"]


@pytest.mark.parametrize("others_head_losses", [{30: 0.15}, {}], ids=str)
def test_a_loss_under_the_head_is_never_compared_with_a_training_loss(others_head_losses):
    assert harmful_causes(client_of("odd", {0: 1.2}), others_head_losses) == []
    assert harmful_causes(client_of("odd", {0: 1.2}, train_losses=(2.0, 2.0, 2.0)), others_head_losses) == ["loss"]


def test_where_few_clients_solve_the_head_they_are_compared_among_themselves():
    solvers = [client_of(name, {0: 1.8, 30: 1.2}) for name in "abc"]
    clients = [client_of("odd", {0: 3.0, 30: 3.0}), *solvers, *(client_of(name, {}) for name in "defghi")]
    flags = flag_clients(clients, Config(task="classify", algorithm="fedsgd"), output_count=6)
    assert [name for name in flags if flags[name]] == ["odd"]


def test_a_run_of_the_first_release_keeps_its_flags():
    not_learning = client_of("odd", {0: 1.0}, train_losses=(1.0, 1.0, 1.0), cosine=-0.3)
    assert harmful_causes(not_learning, {0: 1.0}, defaults="0.1") == []
    assert harmful_causes(client_of("odd", {0: 1.0}), {0: 1.0, 10: 0.1, 20: 0.1, 30: 0.1}, defaults="0.1") == ["loss"]
