import csv
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.deduplication.counts_csv import text_cells
from fedloom.reporting.spreadsheets import all_as_text, as_text, write_csv

SPACES = [chr(code) for code in range(sys.maxunicode) if unicodedata.category(chr(code)) in ("Zs", "Zl", "Zp", "Cf")]
BLANKS = ["", *SPACES, "\x0b", "\x7f", "\x85", "\u034f", "\u2800", "\u3164", "\ufe0f", " \u00a0\u200b "]
FORMULAS = [f"{blank}{start}1+1" for blank in BLANKS for start in "=+-@＝\t"]
PLAIN = ["", " ", "\u00a0a=1", "1+1", 'a "b"', "服务"]


def predictions_cells(texts, folder):
    write_csv(folder / "out.csv", ({"text": text} for text in texts))
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        return [row["text"] for row in csv.DictReader(file)]


def dedup_cells(texts, folder):
    return [cell for (cell,) in csv.reader(text_cells(texts))]


@pytest.mark.parametrize("cells", [predictions_cells, dedup_cells])
def test_a_formula_after_spaces_or_invisible_characters_gets_an_apostrophe(cells, tmp_path):
    assert cells(FORMULAS + PLAIN, tmp_path) == [f"'{text}" for text in FORMULAS] + PLAIN


@given(st.lists(st.text(" \u3164\u200b=-+@＝\t\nab", max_size=3), max_size=4))
def test_many_cells_at_once_are_what_each_is_alone(cells):
    assert list(all_as_text(cells)) == [as_text(cell) for cell in cells]
