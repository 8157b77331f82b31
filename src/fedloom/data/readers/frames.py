"""Typed columns: pandas frames, Hugging Face datasets and Parquet files."""

import json
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import duckdb

from fedloom.data.readers import limits
from fedloom.data.readers.cells import cell_of
from fedloom.data.readers.database import open_database
from fedloom.data.readers.json_records import from_cells
from fedloom.data.readers.table import Columns
from fedloom.errors import FedloomError, quoted_list


def read_object(data: Any) -> Columns:
    """A frame or a dataset. Whoever holds one has imported its library already, so fedloom need not."""
    if _is_instance(data, "pandas", "DataFrame"):
        series = [data.iloc[:, at].astype(object) for at in range(data.shape[1])]
        values = (column.where(column.notna(), None).tolist() for column in series)
        return _from_values("the data frame", "frame", data.columns, values)
    if _is_instance(data, "datasets", "Dataset"):
        # The Arrow format leaves images and sound undecoded, and sets aside a format that the user chose.
        table, features = data.with_format("arrow")[:], data.features.to_dict()
        values = (_by_name(table.column(name).to_pylist(), features[name]) for name in data.column_names)
        return _from_values("the dataset", "dataset", data.column_names, values)
    if _is_instance(data, "datasets", "DatasetDict"):
        first = "train" if "train" in data else next(iter(data), "train")
        raise FedloomError(
            f"The dataset has the splits {quoted_list(data)}. Pass one of them, such as dataset[{first!r}]."
        )
    raise FedloomError(
        f"Cannot read rows from an object of type {type(data).__name__}. "
        "Give a path, a pandas DataFrame or a Hugging Face Dataset."
    )


def read_parquet(source: str, data: bytes) -> Columns:
    with open_database(data) as (database, path):
        try:
            return _parquet_columns(source, database, path)
        except duckdb.OutOfMemoryException:
            raise  # the file is not at fault
        except duckdb.Error as error:
            reason = str(error).replace(path, source).partition("\n")[0]
            raise FedloomError(
                f"{source} is a Parquet file that cannot be read ({reason}). Check that it is complete."
            ) from None


def _parquet_columns(source: str, database: duckdb.DuckDBPyConnection, path: str) -> Columns:
    stored = database.execute("SELECT sum(total_uncompressed_size) FROM parquet_metadata(?)", [path]).fetchall()
    limits.check_unpacked(stored[0][0] or 0, source)
    features = _features(dict(database.execute("SELECT key, value FROM parquet_kv_metadata(?)", [path]).fetchall()))
    table = database.read_parquet(path)
    # A time with a zone would need pytz to reach Python.
    picks = [f"#{at}::VARCHAR" if "TIME" in str(kind) else f"#{at}" for at, kind in enumerate(table.types, 1)]
    rows = database.execute(f"SELECT {', '.join(picks)} FROM read_parquet(?)", [path])
    cells: list[list[str]] = [[] for _ in picks]
    size = 0
    while batch := rows.fetchmany(1000):
        for name, column, values in zip(table.columns, cells, zip(*batch, strict=True), strict=True):
            column += _cells(source, name, _by_name(values, features.get(name)))
            size += sum(map(len, column[-len(batch) :]))
        limits.check_unpacked(size, source)  # a value that repeats is stored once
    return _columns(source, "parquet", table.columns, cells)


def _features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """What the datasets library recorded about each column."""
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _by_name(values: Iterable[Any], feature: Any) -> Iterable[Any]:
    """The values of a ClassLabel, or of lists of them, as names. A number with no name, such as -1, is no label."""
    if isinstance(feature, list) and feature:
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return values
    if "feature" in feature:
        return [list(_by_name(each, feature["feature"])) if isinstance(each, list) else each for each in values]
    return map(dict(enumerate(feature["names"])).get, values) if feature.get("_type") == "ClassLabel" else values


def _is_instance(data: object, library: str, kind: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))


def _cells(source: str, name: str, values: Iterable[object]) -> list[str]:
    try:
        return list(map(cell_of, values))
    except RecursionError:
        raise limits.deep_nesting(f"column {name!r}", source) from None


def _from_values(source: str, kind: str, keys: Iterable[object], values: Iterable[Iterable[object]]) -> Columns:
    names = [str(cell_of(key)) for key in keys]
    return _columns(source, kind, names, [_cells(source, *named) for named in zip(names, values, strict=True)])


def _columns(source: str, kind: str, names: list[str], cells: list[list[str]]) -> Columns:
    positions = range(1, len(cells[0]) + 1 if cells else 1)
    return replace(from_cells(source, names, cells, positions, "row"), reading={"format": kind})
