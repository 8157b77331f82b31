"""The page, in a browser."""

import csv
import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
from pages import LAYOUT_FAULTS, TABS, card, chart, drawn, point_at, tab
from playwright.sync_api import expect

import fedloom
from fedloom.runs.folder import RunFolder
from fedloom.runs.journal import Journal, now
from fedloom.runs.writer import locked

pytestmark = pytest.mark.end_to_end

MARKUP = "<img src=x onerror=alert(1)></script>{a|b}"


def test_a_user_trains_finds_the_client_that_hurts_and_forks_without_it(page, runs_folder, quick, tmp_path):
    page.goto("#page=new")
    page.get_by_label("Upload training files").set_input_files(
        tiny.write_csv(tmp_path / "topics.csv", tiny.make_rows(200))
    )
    expect(card(page, "Preview")).to_contain_text("200 rows for the task classify, across 10 clients")
    page.get_by_label("Clients", exact=True).fill("4")
    expect(card(page, "Preview")).to_contain_text("across 4 clients")
    dataset = fedloom.inspect(runs_folder / "uploads" / "topics.csv", clients=4, model=quick["model"])["clients"]
    assert [bar["value"][0] for bar in drawn(page, "Labels by client")["tool"]] == [
        c["labels"]["tool"] for c in dataset
    ]

    for summary in card(page, "Settings").locator("summary").all():
        summary.click()
    settings = {"model": quick["model"], "rounds": 500, "epochs": 0.5, "lr": 1e-3, "threads": 1}
    for key, value in (settings | {"eval_every": 1, "fault": "3:scale=50"}).items():
        page.locator(f"#field-{key}").fill(str(value))
    page.get_by_label("Validation share").fill("0.2")
    page.locator("#field-algorithm").select_option("fedsgd")
    page.locator("#field-precision").select_option("fp32")
    page.locator("#field-kernel").select_option("blas")
    page.get_by_label("Name of the run").fill("with-all")
    expect(page.locator(".command")).to_contain_text(f"--kernel blas --out {runs_folder / 'with-all'}")
    page.get_by_role("button", name="Start the run").click()

    heading, slider = page.get_by_role("heading", level=1), page.get_by_label("Round", exact=True)
    expect(heading).to_have_text("with-all Running")
    seen = max(int(slider.get_attribute("max")), 2)
    page.wait_for_function("(seen) => document.querySelector('[aria-label=Round]').max > seen", arg=seen)
    page.get_by_role("button", name="Stop").click()
    expect(heading).to_have_text("with-all Interrupted")
    run = fedloom.Run(runs_folder / "with-all")
    rounds = RunFolder(run.path).rounds()
    expect(slider).to_have_attribute("max", str(len(rounds) - 1))
    assert drawn(page, "Loss")["Validation"] == [[each["round"], each["val"]["loss"]] for each in rounds]
    assert drawn(page, "Validation scores")["Macro recall"] == [[e["round"], e["val"]["macro_recall"]] for e in rounds]

    card(page, "Which clients need a look?").get_by_role("button", name="client-3").click()
    expect(page.locator("tr.chosen")).to_contain_text("times as large as its rows explain")
    own = [each["clients"]["client-3"] for each in rounds[1:]]
    assert [y for _, y in drawn(page, "Loss")["client-3: training"]] == pytest.approx([e["train_loss"] for e in own])
    point_at(page, "Loss", 2, rounds[2]["val"]["loss"])
    page.mouse.down(), page.mouse.up()
    expect(slider).to_have_value("2")
    expect(page.locator("tr.chosen")).to_contain_text(f"{own[1]['share']:.1%}")
    tab(page, "Updates")
    page.reload()
    found = run.analyze(round=2, pairs=True)["updates"]
    assert drawn(page, "Contributions by round")["client-3"] == pytest.approx([each["norm"] for each in own])
    outline = [norm for norm, _ in drawn(page, "Updates by parameter group")["client-3"][:-1]]
    assert outline == pytest.approx(list(found["clients"][2]["layer_norms"].values()))
    cells = [cell["value"] for cell in drawn(page, "Similarity of updates")[0]]
    assert [cosine for _, _, cosine, _ in cells] == pytest.approx([found["pairs"][y][x] for x, y, _, _ in cells])
    points = chart(page, "Map of the clients").evaluate("(e) => e.chart.getOption().series")
    assert max(points, key=lambda each: each["symbolSize"])["name"] == "client-3"

    page.get_by_role("link", name="Fork without it").click()
    expect(page.get_by_label("The pretrained model")).to_be_checked()
    page.locator("#field-rounds").fill("2")
    page.get_by_label("Name of the run").fill("without")
    page.get_by_role("button", name="Start the run").click()
    expect(heading).to_have_text("without Finished")
    fork = RunFolder(runs_folder / "without")
    assert (fork.config().exclude, fork.config().fork, fork.config().parent) == (["client-3"], None, str(run.path))
    page.get_by_role("link", name="Compare with its parent").click()
    expect(page.locator(".verdict")).to_have_text(fedloom.compare(fork.path)["conclusion"])
    curves = drawn(page, "Validation accuracy")
    assert curves["without"] == [[each["round"], each["val"]["accuracy"]] for each in fork.rounds()]
    assert len(curves["with-all"]) == len(rounds)
    differing = card(page, "Settings that differ").locator("tbody th").all_inner_texts()
    assert sorted(differing) == ["exclude", "parent", "rounds"]
    shutil.rmtree(run.path)
    expect(page.get_by_role("navigation", name="Runs").locator("strong")).to_have_text(["without", "first"])


@pytest.mark.parametrize(
    ("form", "charts"),
    [
        ("labels", ["Scores by label"]),
        ("spans", ["Adjacent tags: difference", "Predicted tags"]),
        ("target", ["Lengths", "Typical words"]),
        ("text", ["Lengths", "Typical words"]),
    ],
)
@pytest.mark.grid(every=4)
def test_every_view_draws_for_every_task(page, train_run, job, form, charts):
    run = train_run("run", **job(form), limit=60, test=0.3, lr=1e-3)
    page.goto("#run=run&client=client-2")
    for title in TABS:
        tab(page, title)
        if title == "Data":
            assert all(any(drawn(page, name).values()) for name in charts)
        elif title == "Attention":
            page.get_by_role("button", name="Compare with client-2").click()
            assert drawn(page, "Attention of a client's model")[0] != drawn(page, "Attention of the global model")[0]
        elif title == "Predictions":
            page.get_by_label("Text", exact=True).fill("we met Ada")
            page.get_by_role("button", name="Try it").click()
            found, result = run.predict("we met Ada")[0], page.locator(".result")
            if form == "spans":
                assert found["spans"]
                expect(result.locator("mark")).to_have_text([f"{s['text']} {s['type']}" for s in found["spans"]])
            elif form == "labels":
                expect(result).to_contain_text(f"tool{found['scores']['tool']:.1%}")
            else:
                output = found["output"].strip() or "(The output is empty, or only white space.)"
                expect(result.locator("dd")).to_have_text(["we met Ada", output])
        refused = [text for text in page.locator(".empty").all_inner_texts() if "no mistake" not in text]
        assert (title, refused, page.evaluate(LAYOUT_FAULTS)) == (title, [], [])


def test_markup_stays_text_on_the_page_in_tooltips_in_csv_and_in_the_report(
    page, train_run, piece_model, tmp_path, cli
):
    draw, names = random.Random(0), [f"={MARKUP}", "plain"]
    rows = [
        (f"{MARKUP} secret {text}", draw.choice([MARKUP, "b"]), draw.choice(names)) for text, _ in tiny.make_rows(60)
    ]
    data = tiny.write_csv(tmp_path / "marked.csv", rows, ("text", "label", "site"))
    run = train_run("<b>run", data, clients=None, client_column="site", test=0.4, model=piece_model("bert"))
    for flags, name in ((), "bare.html"), (["--rows"], "rows.html"):
        assert cli("report", run.path, *flags, out=tmp_path / name)[0] == 0
    assert ["secret word" in (tmp_path / name).read_text() for name in ("bare.html", "rows.html")] == [False, True]
    assert cli("report", run.path, out=tmp_path / "bare.html")[0] == 2

    for address in ("#run=<b>run", (tmp_path / "rows.html").as_uri()):
        page.goto(address)
        expect(card(page, "Clients").get_by_role("button", name=names[0])).to_be_visible()
        tab(page, "Data")
        point_at(page, "Labels by client", 1, 0)
        expect(page.locator(".tip")).to_contain_text(f"{names[0]}{MARKUP}: ")
        with page.expect_download() as saved:
            page.get_by_label("Save Labels by client as CSV").click()
        table = list(csv.reader(Path(saved.value.path()).read_text(encoding="utf-8-sig").splitlines()))
        counts = run.summary()["clients"][0]["train_labels"].values()
        assert table[:2] == [["Client", MARKUP, "b"], [f"'{names[0]}", *map(str, counts)]]
        with page.expect_download() as saved:
            page.get_by_label("Save Confusion matrix as an image").click()
        assert Path(saved.value.path()).read_bytes().startswith(b"\x89PNG")
        tab(page, "Attention")
        assert {bool(lines) for lines in list(drawn(page, "All heads").values())[:4]} == {False, True}  # an empty band
        tab(page, "Predictions")
        expect(page.locator(".quote").first).to_contain_text(f"{MARKUP} secret")
        assert page.locator("img, b").count() == 0
    page.goto((tmp_path / "bare.html").as_uri() + "#tab=predictions")
    expect(card(page, "Mistakes")).to_contain_text("not in this report")
    tab(page, "Updates")
    assert all(drawn(page, "Map of the clients")[name] for name in names)


def test_damaged_runs_are_named_beside_a_good_one_and_privacy_says_what_it_withholds(page, runs_folder):
    shutil.copytree(Path(__file__).parents[1] / "runs" / "format1", runs_folder / "stored")
    damages = {"cut": ("run.json", '{"format": 1, "sta'), "hollow": ("run.json", json.dumps({"format": 1}))}
    for name, (file, text) in (damages | {"torn": ("events.jsonl", "{}\n")}).items():
        (shutil.copytree(runs_folder / "first", runs_folder / name) / file).write_text(text)
        page.goto(f"#run={name}")
        expect(page.get_by_role("main")).to_contain_text(str(runs_folder / name))
        expect(page.get_by_role("main")).to_contain_text("is damaged")
    page.get_by_role("link", name="stored/plain").click()
    assert len(drawn(page, "Loss")["Validation"]) == 2
    page.get_by_role("link", name="stored/private").click()
    expect(card(page, "Loss")).to_contain_text("Withheld: under --dp")
    tab(page, "Updates")
    assert page.locator(".empty", has_text="Withheld").count() == 1
    tab(page, "Costs and gains")
    assert drawn(page, "Privacy spent")["Spent"][1] == [1, pytest.approx(0.596, abs=1e-3)]


def test_the_page_follows_who_is_connected(page, runs_folder):
    folder = RunFolder(runs_folder / "first")
    log, names = Journal(folder.sites_path), [each["name"] for each in folder.manifest()["clients"]]
    with locked(folder) as writer:
        writer.update(status="running", served={"kit": "kits/server"})
        for name in names:
            log.add("connected", time=now(), site=name, why="")
        page.goto("#run=first")
        expect(card(page, "Sites")).to_contain_text("3 of 3 sites connected now")
        log.add("disconnected", time=now(), site=names[1], why="it fell silent")
        expect(card(page, "Sites").get_by_role("listitem").nth(1)).to_contain_text("Away")
        expect(card(page, "Sites")).to_contain_text("2 of 3 sites connected now")


def test_a_study_shows_its_table_and_plot_and_leads_to_its_runs(page, runs_folder, design, started):
    tables = f"[choices.Kind]\n'{MARKUP}' = {{}}\n[[table]]\n[[table.grid]]\nKind = '{MARKUP}'\nclients = [2, 3]"
    found = fedloom.study(design(tables, 'keep = "scores"'), out=runs_folder / "sizes", quiet=True)
    page.goto("")
    page.get_by_role("link", name="sizes Study · 2 of 2 jobs").click()
    row, shown = found["tables"][0]["rows"][1], card(page, "Results").get_by_role("row").nth(2)
    expect(shown.get_by_role("cell")).to_have_text(
        [MARKUP, "3", f"{100 * row['figures']['score']['mean']:.1f}", *row["notes"], "seed 0"]
    )
    page.wait_for_function("() => document.querySelector('.study img').naturalWidth > 0")
    shown.get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(row["runs"][0])
    expect(page.get_by_role("button", name="Save a report")).to_be_visible()
    expect(page.get_by_role("button", name="Go on to round")).to_have_count(0)
    tab(page, "Attention")
    expect(page.locator("main")).to_contain_text("keeps no model")
    page.get_by_role("link", name="Fork", exact=True).click()
    expect(card(page, "Start from")).to_contain_text('keep = "all"')
    expect(page.get_by_role("radio")).to_have_count(1)
