"""Format a table of results for the terminal, the dashboard, Markdown and CSV."""

import re
from typing import Any

from fedloom.studies.metrics import figure_title, figure_unit

ResultTable = dict[str, Any]  # a table, as study.json holds it
ResultRow = dict[str, Any]  # one of its `rows`

# An underscore between two letters or digits has no meaning in Markdown.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


def describe_figures(seeds: list[int]) -> str:
    """Return the sentences that say how to read a study's figures."""
    if len(seeds) > 1:
        origin = f"the mean ± the standard deviation over {len(seeds)} seeds"
    else:
        origin = f"from seed {seeds[0]}"
    return f"Each figure is {origin}. Scores are on test rows, and shares are in percent."


def column_titles(table: ResultTable) -> dict[str, str]:
    """Return the title of each of the table's figures."""
    headline_names = {row["score"] for row in table["rows"]}
    titles = {}
    for figure in table["figures"]:
        title = figure_title(figure, headline_names)
        titles[figure] = re.sub("^[a-z]", lambda initial: initial[0].upper(), title)  # ε stays small
    return titles


def table_cells(table: ResultTable) -> list[list[str]]:
    """Return the table as rows of text, with the header first. It has a column of notes only if a row has one."""
    text_rows = [[*table["axes"], *column_titles(table).values(), "Note"]]
    for row in table["rows"]:
        labels = [row["labels"].get(axis, "") for axis in table["axes"]]
        figures = [_format_figure(row, figure) for figure in table["figures"]]
        text_rows.append([*labels, *figures, "; ".join(row["notes"])])
    if any(row["notes"] for row in table["rows"]):
        return text_rows
    return [text_row[:-1] for text_row in text_rows]


def markdown_table(table: ResultTable) -> str:
    """Return the table in Markdown."""
    header, *rows = [[escape_markdown(cell) for cell in row] for row in table_cells(table)]
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def escape_markdown(text: str) -> str:
    """Return the text on one line, with nothing left in it that Markdown would interpret."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))


def csv_rows(table: ResultTable) -> list[dict[str, object]]:
    """Return the table's rows for a CSV file: unrounded, with scores as fractions of 1."""
    records = []
    for row in table["rows"]:
        record = {axis: row["labels"].get(axis, "") for axis in table["axes"]}
        for figure in table["figures"]:
            stats = row["figures"].get(figure, {})
            record[f"{figure}_mean"] = stats.get("mean")
            record[f"{figure}_sd"] = stats.get("sd")
        record["score_name"] = row["score"]
        record["notes"] = "; ".join(row["notes"])
        records.append(record)
    return records


def _format_figure(row: ResultRow, figure: str) -> str:
    unit = figure_unit(figure, row["score"])
    stats = row["figures"].get(figure, {})
    numbers = [stats[key] for key in ("mean", "sd") if stats.get(key) is not None]
    return " ± ".join(format(unit.scale * number, "z" + unit.format_spec) for number in numbers) or "-"
