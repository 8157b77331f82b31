"""Predictions as lines, as JSON and as a table for a spreadsheet. Each is written as it comes, and none is kept."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from fedloom.reporting.format import printable
from fedloom.reporting.spreadsheets import write_csv
from fedloom.runs.files import wrap_io_errors

Predictions = Iterable[dict[str, Any]]


def print_lines(predictions: Predictions, *, redacted: bool) -> None:
    """A line for each text, except that what a model writes or redacts keeps its own lines."""
    for found in predictions:
        if "output" in found or redacted:
            text = found["text" if redacted else "output"]
            lines = [line.split("\t") for line in text.split("\n")]
        elif "spans" in found:
            lines = [[f"{span['start']}-{span['end']} {span['type']} {span['text']}" for span in found["spans"]]]
        else:
            lines = [found["labels"] if "labels" in found else [found["label"], f"{found['score']:.4f}"]]
        print("\n".join("\t".join(map(printable, cells)) for cells in lines))


def print_json(run: Path, predictions: Predictions) -> None:
    """Print one object, with the `run` and its `predictions`."""
    for _ in _written_as_json(run, predictions, sys.stdout):
        pass


def write_table(path: Path, predictions: Predictions) -> None:
    """Write a CSV file with a row for each text."""

    def cell(value: object) -> object:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value

    rows = ({key: cell(value) for key, value in found.items() if key != "scores"} for found in predictions)
    write_csv(path, rows, ["text"])


def write_table_and_print_json(path: Path, run: Path, predictions: Predictions) -> None:
    """The JSON waits on the table's disk, so that nothing is printed unless the table has been written."""
    with wrap_io_errors(path):
        waiting = tempfile.TemporaryFile("w+", encoding="utf-8", dir=path.parent)  # noqa: SIM115 - closed below
    with waiting:
        write_table(path, _written_as_json(run, predictions, waiting))
        waiting.seek(0)
        shutil.copyfileobj(waiting, sys.stdout)


def _written_as_json(run: Path, predictions: Predictions, file: IO[str]) -> Iterator[dict[str, Any]]:
    """Yield each prediction, once it has been written to `file` as part of one JSON object."""
    file.write(f'{{"run": {json.dumps(str(run))}, "predictions": [')
    separator = ""
    for found in predictions:
        file.write(separator + json.dumps(found, allow_nan=False))
        separator = ", "
        yield found
    file.write("]}\n")
    file.flush()
