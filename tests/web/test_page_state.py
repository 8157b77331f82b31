"""A run's page keeps what was typed and chosen, and says when what it shows is stale or could not be had."""

from pathlib import Path

import pytest
from pages import LAYOUT_FAULTS, button, card, chart, drawn, hold, point_at, saved_table, settle, tab
from playwright.sync_api import expect

pytestmark = pytest.mark.end_to_end


def test_typed_texts_and_choices_are_kept_and_a_stale_view_says_so(page):
    text = page.get_by_label("Text", exact=True)
    release = hold(page, "example_texts")
    page.goto("#run=first&tab=attention")
    text.fill("fruit1 word2")
    release()
    page.get_by_label("Layer", exact=True).select_option(index=2)
    expect(text).to_have_value("fruit1 word2")
    page.get_by_label("Head", exact=True).select_option(index=3)
    page.get_by_label("Client", exact=True).select_option(value="1")
    button(page, "Compare with client-2").click()
    expect(button(page, "Stop comparing")).to_be_focused()
    settle(page)

    release = hold(page, "attention")
    button(page, "Show attention").click()
    expect(page.locator(".updating")).to_have_text("Running the model…")
    assert page.evaluate(LAYOUT_FAULTS) == []
    release()
    expect(page.get_by_label("Token", exact=True).locator("option")).to_have_count(5)
    for leave_and_return in (
        lambda: None,
        lambda: (tab(page, "Predictions"), text.fill("tool3"), page.go_back()),
        page.reload,
    ):
        leave_and_return()
        expect(chart(page, "Attention of a client's model")).to_be_visible()
        expect(text).to_have_value("fruit1 word2")
        assert [page.get_by_label(name, exact=True).input_value() for name in ("Layer", "Head")] == ["2", "3"]
    tab(page, "Predictions")
    expect(text).to_have_value("tool3")

    page.get_by_label("Client", exact=True).select_option(value="2")
    page.go_back()
    expect(card(page, "Texts")).to_be_visible()
    expect(page.get_by_label("Client", exact=True)).to_have_value("2")


def test_the_views_recover_once_the_server_is_back(page, server):
    page.goto("#run=first&tab=predictions")
    page.get_by_label("Text", exact=True).fill("fruit1 " * 600)
    settle(page)
    server.stop()
    button(page, "Try it").click()
    expect(card(page, "Try the model")).to_contain_text("does not answer")
    expect(card(page, "Try the model").get_by_role("button", name="Try again")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(2)
    server.start()
    expect(card(page, "Try the model")).to_contain_text("too long for the model, which read only its start")
    expect(page.get_by_role("alert")).to_have_count(0)
    with page.expect_response("**/_/predict"):
        button(page, "Try it").click()
    # The browser itself logs each connection that was refused.
    page.faults[:] = [fault for fault in page.faults if "net::ERR_" not in fault]


def test_a_chart_keeps_its_round_and_its_hidden_lines_and_its_files_name_their_subject(page, trained):
    page.goto("#run=first&client=client-2&round=1")
    slider = page.get_by_label("Round", exact=True)
    loss = chart(page, "Loss")
    loss.evaluate("(e) => e.chart.dispatchAction({type: 'legendToggleSelect', name: 'Training'})")
    slider.fill("2")
    expect(card(page, "Clients").get_by_role("columnheader", name="Loss")).to_contain_text("round 2")
    assert loss.evaluate("(e) => e.chart.getOption().legend[0].selected")["Training"] is False

    loss.evaluate("(e) => e.chart.dispatchAction({type: 'dataZoom', start: 10, end: 90})")
    point_at(page, "Loss", 1, drawn(page, "Loss")["Training"][0][1])
    page.clock.install()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
    page.clock.run_for(1000)
    assert loss.evaluate("(e) => e.chart.getOption().dataZoom[0].end") == 100
    assert "round=2" in page.url

    name, (header, *_) = saved_table(page, "Clients")
    assert name == "Clients - first - client-2 - round 2.csv"
    assert {"Loss, round 2", f"Test, round {trained.summary()['best_round']}"} <= set(header)
    with page.expect_download() as saved:
        page.get_by_label("Save Loss as an image").click()
    assert saved.value.suggested_filename == "Loss - first - client-2 - round 2.png"
    assert Path(saved.value.path()).read_bytes().startswith(b"\x89PNG")


def test_a_chart_that_is_left_while_it_draws_over_several_frames_raises_no_error(page):
    page.goto("#run=first")
    # Whether a drawing needs another frame depends on the clock, so this one is made to need them for ever.
    chart(page, "Loss").evaluate(
        """({chart}) => {
          const {painter} = chart.getZr();
          const paint = painter._doPaintList.bind(painter);
          painter._doPaintList = (shapes, ...rest) => paint(shapes, ...rest) && !shapes.length;
          painter.refresh(true);
        }"""
    )
    tab(page, "Settings")
    assert page.faults == []
