"""The page's figures say what they are of, and Compare sets only like against like."""

import json

import pytest
from pages import LAYOUT_FAULTS, button, card, chart, drawn, saved_table, settle, tab
from playwright.sync_api import expect

import fedloom
from fedloom.runs.folder import RunFolder

pytestmark = pytest.mark.end_to_end


def test_compare_counts_what_a_fork_inherited_and_keeps_unlike_scores_apart(page, train_run, topics, runs_folder, job):
    parent = fedloom.Run(runs_folder / "first")
    fork = train_run("fork", topics, fork=parent, fork_round="last", rounds=1, test=0.25, exclude="2")
    train_run("tagger", **job("spans"), limit=40, rounds=0, val=0.3, test=0.3, head_init="random")
    page.goto("#page=compare&runs=first&runs=fork&runs=tagger")
    expect(card(page, "Is “fork” better than “first”?")).to_contain_text(fedloom.compare(fork)["conclusion"])
    expect(card(page, "Is “tagger” better than “first”?")).to_contain_text("measure different things")
    curves = drawn(page, "Validation accuracy (one label a text)")
    assert (list(curves), [x for x, _ in curves["fork"]]) == (["first", "fork"], [3, 4])
    assert list(drawn(page, "Validation span F1 (entities)")) == ["tagger"]
    expect(card(page, "Costs")).to_contain_text("4 (3 inherited)")

    page.get_by_label("Against").first.select_option("bytes")
    page.reload()
    rounds = [*parent.summary()["rounds"], fork.summary()["rounds"][0]]
    first_point, _ = drawn(page, "Validation loss (one label a text)")["fork"]
    assert first_point[0] == sum(each["bytes_up"] + each["bytes_down"] for each in rounds)
    assert page.evaluate(LAYOUT_FAULTS) == []

    page.goto("#run=fork")
    expect(page.locator(".heading")).to_contain_text("2 clients, and 1 excluded")
    expect(card(page, "Which clients need a look?")).to_contain_text(" of 2")
    tab(page, "Updates")
    assert "client-2" not in drawn(page, "Contributions by round")
    tab(page, "Data")
    assert [row[0] for row in saved_table(page, "Labels by client")[1][1:]] == ["client-1", "client-3"]

    page.goto("#run=tagger&tab=predictions")
    _, (header, *lines) = saved_table(page, "Mistakes")
    assert header == ["Client", "Text", "Word", "True", "Predicted"]
    assert lines
    assert all(word in text and true != predicted for _, text, word, true, predicted in lines)


def test_a_harmful_client_leads_to_its_training_rows_and_to_a_layer_that_trains(page, train_run, topics, tmp_path, cli):
    options = {"clients": 4, "tune": "last:1", "head_init": "random", "algorithm": "fedavg", "lr": 1e-3, "test": 0.3}
    run = train_run("run", topics, fault="3:scale=50", baselines=True, baseline_clients=1, **options)
    results_path = RunFolder(run.path).results_path
    results = json.loads(results_path.read_text())
    results["test"]["accuracy"] = 13 / 16  # a tie, which Python and JavaScript round differently
    results_path.write_text(json.dumps(results))
    page.goto("#run=run&client=client-3")
    quality = card(page, "How good is the model?")
    expect(quality.locator("strong")).to_have_text("81.2%")
    expect(quality).to_contain_text("It labels 81.2%")

    tab(page, "Updates")
    groups = chart(page, "Updates by parameter group").evaluate("(e) => e.chart.getOption().series")
    assert [each["type"] for each in groups if each.get("name")] == ["bar", "bar"]
    tab(page, "Costs and gains")
    expect(card(page, "Alone and federated")).to_contain_text("A sample of 1 of the 4 clients")
    assert (
        drawn(page, "Alone and federated")["Pooled"][0]["value"][0] == run.summary()["baselines"]["pooled"]["accuracy"]
    )
    tab(page, "Attention")
    button(page, "Compare with client-3").click()
    expect(page.get_by_label("Layer", exact=True)).to_have_value("2")
    tab(page, "Predictions")
    rows = page.get_by_label("Rows", exact=True)
    expect(rows).to_have_value("train")
    expect(card(page, "Mistakes")).to_contain_text("suggest wrong labels")
    rows.select_option("test")
    expect(card(page, "Mistakes")).not_to_contain_text("suggest wrong labels")
    page.get_by_label("Client", exact=True).select_option("")
    expect(card(page, "Mistakes")).to_contain_text(f"wrong of {results['test']['rows']} rows")
    next_page = card(page, "Mistakes").get_by_label("Next page")
    while next_page.get_attribute("aria-disabled") != "true":
        next_page.click()
    expect(next_page).to_be_focused()

    cli("report", run.path, "--rows", out=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri() + "#tab=predictions")
    expect(rows.locator("option")).to_have_text(["Test", "Validation"])
    for split in ("val", "test"):
        rows.select_option(split)
    settle(page)
    expect(card(page, "Mistakes")).to_contain_text(f"wrong of {results['test']['rows']} rows")


def test_a_causal_models_masked_tokens_are_marked_and_blank_output_stays_short(page, train_run, job):
    train_run("run", **job("text"), limit=40, rounds=0, duplicates=0.2)
    page.goto("#run=run&tab=attention&client=client-1")
    page.get_by_label("Token", exact=True).select_option("1")
    weights = drawn(page, "Query and keys")[3]
    assert (sum(weights[:2]), set(weights[2:])) == (pytest.approx(1), {None})
    expect(page.get_by_role("link", name="Fork without it")).to_have_count(0)
    tab(page, "Data")
    _, (header, first_word, *_) = saved_table(page, "Typical words")
    assert (header[1], first_word[1]) == ("Client", "client-1")

    page.route("**/_/predict", lambda route: route.fulfill(json={"text": "once", "output": "a" + "\n" * 128 + "b"}))
    tab(page, "Predictions")
    page.get_by_label("Text", exact=True).fill("once")
    button(page, "Try it").click()
    expect(page.locator(".result dd")).to_have_count(2)
    assert page.locator(".result dd").all_text_contents() == ["once", "a\n\nb"]
