"""The form for a new run: it trains on the data that it shows, keeps what was typed, and shows faults in place."""

import shutil

import pytest
import tiny
from pages import button, card, drawn, hold
from playwright.sync_api import expect

pytestmark = pytest.mark.end_to_end


def upload(page, path, label="Upload training files"):
    page.get_by_label(label).set_input_files(path)


def test_the_run_gets_the_data_that_the_form_shows(page, runs_folder, tmp_path, launched, quick):
    rows = tiny.make_rows(150)
    north = tiny.write_csv(tmp_path / "north.csv", rows[:30])
    south = tiny.write_csv(tmp_path / "south.csv", [(*row, "fruit") for row in rows[50:90]], ("text", "kind", "label"))
    west = tiny.write_csv(tmp_path / "west.csv", [(text, label.replace("tool", "a,b")) for text, label in rows[90:130]])
    preview = card(page, "Preview")
    start = button(page, "Start the run")
    page.goto("#page=new")
    upload(page, north)
    expect(preview).to_contain_text("30 rows for the task classify")

    release = hold(page, "upload?*")
    upload(page, tiny.write_csv(north, rows[:50]))
    expect(card(page, "Start")).to_contain_text("Waiting for the upload")
    page.evaluate("location.hash = '#page=compare'")
    expect(card(page, "Start")).to_have_count(0)
    page.go_back()
    expect(card(page, "Start")).to_contain_text("Waiting for the upload")
    expect(start).to_be_disabled()
    release()
    expect(preview).to_contain_text("50 rows for the task classify")
    page.get_by_label("Remove the upload north.csv").click()
    expect(page.get_by_label("north.csv", exact=True)).to_have_count(0)
    assert not (runs_folder / "uploads" / "north.csv").exists()

    for path in (south, west):
        upload(page, path)
        expect(page.get_by_role("checkbox", name=path.name)).to_be_checked()
    upload(page, tiny.write_csv(tmp_path / "held.csv", rows[130:]), "Upload a test file")
    page.get_by_role("group", name="south.csv").get_by_label("Labels").select_option("kind")
    west_menus = page.get_by_role("group", name="west.csv").first
    west_menus.locator("summary").click()
    west_menus.get_by_label("a,b →").select_option("tool")
    page.locator("#field-model").fill(f"{quick['model']} ")
    expect(page.locator(".command")).to_contain_text(f"--model {quick['model']} --")
    expect(preview).to_contain_text("130 rows for the task classify, across 3 clients")
    expect(preview).to_contain_text("the test 20")
    assert [bar["value"][0] for bar in drawn(page, "Labels by client")["tool"]] == [
        sum(label == "tool" for _, label in part) for part in (rows[:50], rows[50:90], rows[90:130])
    ]

    uploads = runs_folder / "uploads"
    tiny.write_csv(uploads / "north-2.csv", rows[:45])
    start.click()
    expect(card(page, "Start")).to_contain_text("has changed on disk since it was previewed")
    expect(preview).to_contain_text("125 rows")
    assert launched == []
    start.click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Starting")
    assert launched[0][:-2] == [
        "train",
        *(str(uploads / name) for name in ("north-2.csv", "south.csv", "west.csv")),
        *("--test", str(uploads / "held.csv"), "--model", str(quick["model"])),
        *("--label", "south:kind", "--label-map", r"west:a\,b=tool"),
    ]


def test_what_was_typed_outlives_a_new_run_a_reload_and_a_look_at_another_page(page, runs_folder, tmp_path):
    moved = shutil.move(runs_folder / "first", tmp_path / "first")
    page.goto("")
    rounds = page.locator("#field-rounds")
    name = page.get_by_label("Name of the run")
    rounds.fill("17")
    name.fill("mine")
    shutil.move(moved, runs_folder / "first")
    link = page.get_by_role("navigation", name="Runs").get_by_role("link", name="first")
    expect(link).to_be_visible()
    for leave_and_return in (
        lambda: None,
        page.reload,
        lambda: (link.click(), card(page, "Loss").wait_for(), page.go_back()),
    ):
        leave_and_return()
        expect(rounds).to_have_value("17")
        expect(name).to_have_value("mine")
    button(page, "Reset the form").click()
    expect(rounds).to_have_value("")


def test_each_fault_shows_at_its_field_and_beside_start_which_is_disabled(page, tmp_path, launched):
    page.goto("#page=new&from=first&without=client-2")
    start = button(page, "Start the run")
    expect(start).to_be_enabled()
    expect(card(page, "Preview")).to_contain_text("across 2 clients. Excluded: client-2")
    assert len(drawn(page, "Labels by client")["tool"]) == 2
    expect(page.locator(".command")).to_contain_text("--best-by accuracy")
    assert "module:" not in card(page, "Settings").text_content()
    expect(page.locator("#field-partition")).to_have_attribute("placeholder", "e.g. dirichlet:0.5")

    def check_fault(field, value, said):
        old_value = field.input_value()
        field.fill(value)
        expect(page.locator(".fault", has_text=said)).to_be_visible()
        expect(field).to_have_attribute("aria-invalid", "true")
        expect(card(page, "Start").get_by_text(said)).to_be_in_viewport()
        expect(start).to_be_disabled()
        field.fill(old_value)

    page.locator("summary", has_text="Training").click()
    check_fault(page.locator("#field-best_by"), "f2", "--best-by cannot be 'f2'")
    check_fault(page.get_by_label("Test share"), "20%", "such as 0.2 for 20%")
    check_fault(page.get_by_label("Name of the run"), "first", "already exists")
    expect(start).to_be_enabled()
    expect(page.locator(".fault, .problem")).to_have_count(0)

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button(page, "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == page.locator(".command").text_content()

    page.get_by_label("Name of the run").fill("stopped")
    start.click()
    button(page, "Stop").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("stopped Cancelled")
    expect(page.locator(".problem")).to_have_count(0)

    page.get_by_role("link", name="New run").click()
    upload(page, tiny.write_csv(tmp_path / "one.csv", [(text, "same") for text, _ in tiny.make_rows(40)]))
    expect(card(page, "Data").locator(".fault")).to_contain_text("only one class")
    expect(start).to_be_disabled()


def test_only_actions_that_can_be_done_are_offered_and_an_error_goes_with_its_cause(page, post, launched, runs_folder):
    config = shutil.copytree(runs_folder / "first", runs_folder / "plugged") / "config.toml"
    config.write_text(config.read_text().replace('aggregate = "mean"', 'aggregate = "mine:Mean"'))
    actions = page.locator(".heading .actions").locator("a, button")
    page.goto("#run=plugged")
    expect(actions).to_have_text(["Save a report"])
    page.goto("#run=first")
    expect(actions).to_have_text(["Go on to round", "Fork", "Save a report"])

    rounds = page.get_by_label("Rounds in all")
    go_on = button(page, "Go on to round")
    for typed in ("1", "-1", "4.5", "", "3"):
        rounds.fill(typed)
        expect(go_on).to_be_disabled()
        expect(page.get_by_role("alert")).to_contain_text("a whole number above 3")
    assert "Give a later round" in post("resume", run="first", rounds=-1)["refusal"]
    assert launched == []

    rounds.fill("5")
    release = hold(page, "runs")
    post("resume", run="first", rounds=4)
    go_on.click()
    expect(page.get_by_role("alert")).to_contain_text("is already running")
    release()
    button(page, "Stop").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("first Finished")
    expect(page.get_by_role("alert")).to_have_count(0)
