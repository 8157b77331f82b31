"""Every tab on real runs of pairs, of personal models, under differential privacy and on real sites."""

import pytest
import tiny
from pages import LAYOUT_FAULTS, TABS, button, card, drawn, tab
from playwright.sync_api import expect
from sites.conftest import files, hospitals, kits, provisioned  # noqa: F401 (fixtures)

import fedloom
from fedloom.web.static_report import report_page

pytestmark = pytest.mark.end_to_end

SECRET = "unused17"  # words that the tiny model knows, to mark the private and the public rows
PUBLIC = "unused23"
PRIVATE = {"epsilon": 8, "accept_noise": True, "labels": list(tiny.TOPICS)}


def visit_every_tab(page):
    """Yield each tab's title once it is drawn, with no fault of layout and no request refused."""
    for title in TABS:
        tab(page, title)
        assert (title, page.locator(".refusal").all_inner_texts(), page.evaluate(LAYOUT_FAULTS)) == (title, [], [])
        yield title


def test_pairs_with_personal_models_and_a_chosen_candidate(page, train_run, tmp_path, tiny_model):
    rows = tiny.make_rows(121)
    pairs = [(text, rows[at + 1][0], label) for at, (text, label) in enumerate(rows[:-1])]
    data = tiny.write_csv(tmp_path / "pairs.csv", pairs, ("first", "second", "label"))
    candidates = [str(tiny_model(kind)) for kind in ("bert", "distilbert")]
    options = {"text": "first", "pair": "second", "personalize": "head", "model": None, "candidates": candidates}
    run = train_run("run", data, rounds=1, test=0.3, **options)
    summary = run.summary()
    page.goto("#run=run")
    for title in visit_every_tab(page):
        if title == "Overview":
            (chosen,) = [each for each in summary["candidates"] if each["status"] == "chosen"]
            row = card(page, "Candidate models").locator("tr.chosen")
            expect(row).to_contain_text(f"{chosen['model']}{chosen['fit']:.3f}")
            expect(row).to_contain_text(chosen["reason"], ignore_case=True)
        elif title == "Predictions":
            page.get_by_label("Text", exact=True).fill("fruit1")
            page.get_by_label("Second text").fill("tool2 tool3")
            button(page, "Try it").click()
            (expected,) = run.predict([("fruit1", "tool2 tool3")])
            expect(page.locator(".result")).to_contain_text(f"{expected['label']}{expected['score']:.1%}")
        elif title == "Costs and gains":
            bars = drawn(page, "Global and personal models")["Personal"]
            assert [bar["value"][0] for bar in bars] == [
                each["personal"]["accuracy"] for each in summary["personal"]["clients"]
            ]
    assert str(tiny_model().parent) not in report_page(run.path, with_rows=False)


@pytest.fixture
def secret_rows(tmp_path):
    rows = [(f"{text} {SECRET}", label) for text, label in tiny.make_rows(150)]
    return tiny.write_csv(tmp_path / "patients.csv", rows)


@pytest.fixture
def public_rows(tmp_path):
    """Each text comes with two labels, so that any model makes mistakes."""
    rows = [(f"{text} {PUBLIC}", label) for text, _ in tiny.make_rows(15, 7) for label in ("fruit", "tool")]
    return tiny.write_csv(tmp_path / "public.csv", rows)


def test_a_default_private_run_shows_its_noised_score_and_no_row(page, post, train_run, secret_rows, tmp_path):
    run = train_run("run", secret_rows, dp="sample", rounds=None, test=0.3, **PRIVATE)
    summary = run.summary()
    assert (len(summary["rounds"]), summary["test"]["is_noised"]) == (1, True)
    headline = f"{summary['test']['accuracy']:.1%} test accuracy, with noise"
    page.goto("#run=run")
    for title in visit_every_tab(page):
        assert SECRET not in page.content()
        if title == "Overview":
            expect(page.locator(".headline").first).to_have_text(headline)
            expect(card(page, "Rounds")).to_contain_text("no rounds of training")
            expect(button(page, "Go on to round")).to_have_count(0)
        elif title == "Costs and gains":
            expect(card(page, "Privacy spent")).to_contain_text(f"ε = {summary['privacy']['epsilon']:.3g}")
    for split in (None, "train", "val", "test"):
        assert "Withheld" in post("mistakes", run="run", split=split)["refusal"]
    assert all("Withheld" in post(endpoint, run="run")["refusal"] for endpoint in ("words", "example_texts"))

    report = tmp_path / "report.html"
    report.write_text(report_page(run.path, with_rows=True), encoding="utf-8")
    assert SECRET not in report.read_text(encoding="utf-8")
    page.goto(report.as_uri())
    expect(page.locator(".headline").first).to_have_text(headline)
    tab(page, "Predictions")
    expect(card(page, "Mistakes")).to_contain_text("Withheld: under --dp")


@pytest.mark.parametrize("dp", ["client", "sample"])
@pytest.mark.grid(every=2)
def test_a_private_run_quotes_only_its_public_test_file(page, post, train_run, secret_rows, public_rows, dp):
    run = train_run("run", secret_rows, dp=dp, rounds=1, tune="last:1", test=public_rows, **PRIVATE)
    page.goto("#run=run&tab=predictions")
    expect(page.locator(".quote").first).to_contain_text(PUBLIC)
    expect(page.get_by_label("Rows", exact=True).locator("option")).to_have_text(["Test"])
    assert SECRET not in page.content()
    assert PUBLIC in post("example_texts", run="run")["text"]
    report = report_page(run.path, with_rows=True)
    assert (PUBLIC in report, SECRET in report) == (True, False)
    assert "Withheld" in post("mistakes", run="run", split="train")["refusal"]
    assert "Withheld" in post("words", run="run")["refusal"]
    assert "no rows that can be shown" in post("mistakes", run="run", client="client-1")["refusal"]


def test_secure_sites_show_their_flags_their_bytes_and_what_the_server_sees(page, hospitals, runs_folder, tmp_path):  # noqa: F811
    for name, label in (("a", "fruit"), ("b", None), ("c", None)):
        rows = [row for row in tiny.make_rows(300, seed=ord(name)) if label in (None, row[1])]
        tiny.write_csv(hospitals.files[name], rows[:70])
    held = tiny.write_csv(tmp_path / "held.csv", tiny.make_rows(40, seed=9))
    run = hospitals.serve(out=runs_folder / "served", test=held, val=0, labels=list(tiny.TOPICS), quiet=True)
    summary = run.summary()
    page.goto("#run=served&client=a")
    for title in visit_every_tab(page):
        if title == "Overview":
            expect(card(page, "Sites")).to_contain_text("3 of 3 sites received the final model")
            expect(card(page, "Which clients need a look?")).to_contain_text(
                summary["clients"][0]["flags"][0]["reason"]
            )
            expect(page.get_by_role("list", name="From each site")).to_contain_text("4 bytes a round")
            expect(page.get_by_role("list", name="Only as a sum")).to_contain_text("The update of each round")
            expect(page.get_by_role("link", name="Fork")).to_have_count(0)
        elif title == "Attention":
            page.get_by_label("Text", exact=True).fill("fruit1 word2")
            button(page, "Show attention").click()
            expect(card(page, "A client's model")).to_contain_text("Withheld: under --secure")
            expect(button(page, "Compare with a")).to_have_count(0)
        elif title == "Costs and gains":
            sent = {name: bars[0]["value"][0] for name, bars in drawn(page, "Bytes for each site").items() if bars}
            counted = sum(each["bytes_up"] for each in summary["rounds"]) / 3
            assert sent == {"Counted": pytest.approx(counted), "Forecast": summary["traffic"]["bytes_up"]}
    assert fedloom.compare(run, run)["rows"] == 40
    assert "Label counts, and the counts behind the scores" in report_page(run.path, with_rows=False)
