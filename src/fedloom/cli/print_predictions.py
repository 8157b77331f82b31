"""Write predictions as lines, as JSON or as a CSV file. Each is written as it comes, and none is kept in memory."""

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
    """Print a line of tab-separated cells for each text. Generated or redacted text keeps its own lines."""
    for prediction in predictions:
        for cells in _lines_of(prediction, redacted):
            print("\t".join(map(printable, cells)))


def print_json(run: Path, predictions: Predictions) -> None:
    """Print one object, with the `run` and its `predictions`."""
    for _ in _tee_to_json(run, predictions, sys.stdout):
        pass


def write_table(path: Path, predictions: Predictions) -> None:
    """Write a CSV file with a row for each text."""
    write_csv(path, map(_csv_row, predictions), ["text"])


def write_table_and_print_json(path: Path, run: Path, predictions: Predictions) -> None:
    """Write the CSV file, and then print the JSON. It is buffered on disk, so a failure prints nothing."""
    with wrap_io_errors(path):
        buffer = tempfile.TemporaryFile("w+", encoding="utf-8", dir=path.parent)  # noqa: SIM115 - closed below
    with buffer:
        write_table(path, _tee_to_json(run, predictions, buffer))
        buffer.seek(0)
        shutil.copyfileobj(buffer, sys.stdout)


def _lines_of(prediction: dict[str, Any], redacted: bool) -> list[list[str]]:
    """Return the cells of each line that is printed for a prediction."""
    if redacted or "output" in prediction:
        text = prediction["text"] if redacted else prediction["output"]
        return [line.split("\t") for line in text.split("\n")]
    if "spans" in prediction:
        return [[f"{span['start']}-{span['end']} {span['type']} {span['text']}" for span in prediction["spans"]]]
    if "labels" in prediction:
        return [prediction["labels"]]
    return [[prediction["label"], f"{prediction['score']:.4f}"]]


def _csv_row(prediction: dict[str, Any]) -> dict[str, object]:
    """Return a prediction without its scores for all labels or the key that only some rows have. Lists are JSON."""
    row = {key: value for key, value in prediction.items() if key not in ("scores", "truncated")}
    for key, value in row.items():
        if isinstance(value, list):
            row[key] = json.dumps(value, ensure_ascii=False)
    return row


def _tee_to_json(run: Path, predictions: Predictions, file: IO[str]) -> Iterator[dict[str, Any]]:
    """Yield each prediction, once it has been written to `file` as part of one JSON object."""
    file.write(f'{{"run": {json.dumps(str(run))}, "predictions": [')
    separator = ""
    for prediction in predictions:
        file.write(separator + json.dumps(prediction, allow_nan=False))
        separator = ", "
        yield prediction
    file.write("]}\n")
    file.flush()
