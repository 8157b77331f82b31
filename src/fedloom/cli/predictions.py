"""Predictions as lines for a terminal or a pipe, and as a table for a spreadsheet."""

import json
from pathlib import Path
from typing import Any

from fedloom.api.spreadsheets import write_csv
from fedloom.api.wording import printable


def print_predictions(result: dict[str, Any], *, redacted: bool) -> None:
    """A line for each text, except that what a model writes or redacts keeps its own lines."""
    for found in result["predictions"]:
        if "output" in found or redacted:
            lines = [line.split("\t") for line in found.get("output", found["text"]).split("\n")]
        elif "spans" in found:
            lines = [[f"{span['start']}-{span['end']} {span['type']} {span['text']}" for span in found["spans"]]]
        else:
            lines = [found["labels"] if "labels" in found else [found["label"], f"{found['score']:.4f}"]]
        print("\n".join("\t".join(map(printable, cells)) for cells in lines))


def write_table(path: Path, predictions: list[dict[str, Any]]) -> None:
    """A row for each text."""

    def cell(value: object) -> object:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value

    rows = [{key: cell(value) for key, value in found.items() if key != "scores"} for found in predictions]
    write_csv(path, rows, ["text"])
