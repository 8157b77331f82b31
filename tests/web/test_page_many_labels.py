"""The page of a run that has too many labels for a whole confusion matrix."""

import csv
from pathlib import Path

import pytest
import tiny

pytestmark = pytest.mark.end_to_end


def test_the_most_confused_labels_are_drawn_and_saved_as_text(page, train_run, tmp_path):
    rows = [(text, f"\u200b=code{row % 250}") for row, (text, _) in enumerate(tiny.make_rows(1000))]
    summary = train_run("many", tiny.write_csv(tmp_path / "codes.csv", rows), rounds=0, test=0.2).summary()
    labels = summary["labels"]
    expected = {(labels[true], labels[said]): count for true, said, count in summary["test"]["confusion_cells"]}
    page.goto("#run=many&tab=data")
    page.get_by_role("img", name="Confusion matrix", exact=True).wait_for(timeout=90_000)
    with page.expect_download() as saved:
        page.get_by_label("Save Confusion matrix as CSV").click()
    header, *table = csv.reader(Path(saved.value.path()).read_text(encoding="utf-8-sig").splitlines())
    assert len(table) == 30
    assert all(name.startswith("'\u200b=") for name in header[1:])
    names = [name.removeprefix("'") for name in header[1:]]
    assert [list(map(int, row[1:])) for row in table] == [
        [expected.get((true, said), 0) for said in names] for true in names
    ]
    worst = max(count for (true, said), count in expected.items() if true != said)
    assert max(expected.get((true, said), 0) for true in names for said in names if true != said) == worst
