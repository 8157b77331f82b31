"""Read sources whose columns have types: pandas frames, Hugging Face datasets and Parquet files."""

import json
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import duckdb

from fedloom.data.readers import limits
from fedloom.data.readers.cells import to_cell
from fedloom.data.readers.database import open_database
from fedloom.data.readers.json_records import columns_from_cells
from fedloom.data.readers.table import Columns
from fedloom.errors import FedloomError, quoted_list

_PARQUET_SIGNATURE = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]")  # the control character rules out a text
_BATCH_ROWS = 1000


def read_frame(data: Any) -> Columns:
    """Return the columns of a pandas `DataFrame` or a Hugging Face `Dataset`. Raise for any other object."""
    if _is_instance(data, "pandas", "DataFrame"):
        return _read_pandas(data)
    if _is_instance(data, "datasets", "Dataset"):
        return _read_dataset(data)
    if _is_instance(data, "datasets", "DatasetDict"):
        split = "train" if "train" in data else next(iter(data), "train")
        raise FedloomError(
            f"The dataset has the splits {quoted_list(data)}. Pass one of them, such as dataset[{split!r}]."
        )
    raise FedloomError(
        f"Cannot read rows from an object of type {type(data).__name__}. "
        "Give a path, a pandas DataFrame or a Hugging Face Dataset."
    )


def is_parquet(data: bytes) -> bool:
    """Return whether bytes start as a Parquet file does."""
    return _PARQUET_SIGNATURE.match(data) is not None


def read_parquet(source: str, data: bytes) -> Columns:
    """Return the columns of a Parquet file, with class names if the `datasets` library recorded them."""
    with open_database(data) as (database, path):
        try:
            return _query_parquet(source, database, path)
        except duckdb.OutOfMemoryException:
            raise  # the file is not at fault
        except duckdb.Error as error:
            reason = str(error).replace(path, source).partition("\n")[0]
            raise FedloomError(
                f"{source} is a Parquet file that cannot be read ({reason}). Check that it is complete."
            ) from None


def _is_instance(data: object, library: str, class_name: str) -> bool:
    """Test an object's class without importing its library. Whoever has such an object has imported it already."""
    return isinstance(data, getattr(sys.modules.get(library), class_name, ()))


def _read_pandas(frame: Any) -> Columns:
    source = "the data frame"
    names = [str(to_cell(key)) for key in frame.columns]
    cells = []
    for index, name in enumerate(names):
        series = frame.iloc[:, index].astype(object)
        values = series.where(series.notna(), None).tolist()
        cells.append(_to_cells(source, name, values))
    return _to_columns(source, "frame", names, cells)


def _read_dataset(dataset: Any) -> Columns:
    source = "the dataset"
    # The Arrow format leaves images and sound undecoded, and sets aside a format that the user chose.
    table = dataset.with_format("arrow")[:]
    features = dataset.features.to_dict()
    cells = []
    for name in dataset.column_names:
        values = _with_class_names(table.column(name).to_pylist(), features[name])
        cells.append(_to_cells(source, name, values))
    return _to_columns(source, "dataset", [to_cell(name) for name in dataset.column_names], cells)


def _query_parquet(source: str, database: duckdb.DuckDBPyConnection, path: str) -> Columns:
    stored_size = database.execute("SELECT sum(total_uncompressed_size) FROM parquet_metadata(?)", [path]).fetchall()
    limits.check_unpacked_size(stored_size[0][0] or 0, source)
    metadata = database.execute("SELECT key, value FROM parquet_kv_metadata(?)", [path]).fetchall()
    features = _dataset_features(dict(metadata))

    table = database.read_parquet(path)
    expressions = []
    for number, column_type in enumerate(table.types, 1):
        cast = "::VARCHAR" if "TIME" in str(column_type) else ""  # a time with a zone would need pytz to reach Python
        expressions.append(f"#{number}{cast}")
    result = database.execute(f"SELECT {', '.join(expressions)} FROM read_parquet(?)", [path])

    cells: list[list[str]] = [[] for _ in expressions]
    size = 0
    for batch in iter(lambda: result.fetchmany(_BATCH_ROWS), []):
        batch_columns = zip(*batch, strict=True)
        for name, column, values in zip(table.columns, cells, batch_columns, strict=True):
            new_cells = _to_cells(source, name, _with_class_names(values, features.get(name)))
            column.extend(new_cells)
            size += sum(map(len, new_cells))
        limits.check_unpacked_size(size, source)  # the stored size counts a repeated value only once
    return _to_columns(source, "parquet", table.columns, cells)


def _dataset_features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """Return what the `datasets` library recorded about each column of a Parquet file, if it wrote the file."""
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _with_class_names(values: Iterable[Any], feature: Any) -> Iterable[Any]:
    """Replace the ids of a `ClassLabel`, or of lists of them, by names. An id with no name, such as -1, is None."""
    if isinstance(feature, list) and feature:
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return values
    if "feature" in feature:  # each value is a list
        item_feature = feature["feature"]
        return [list(_with_class_names(value, item_feature)) if isinstance(value, list) else value for value in values]
    if feature.get("_type") == "ClassLabel":
        name_by_id = dict(enumerate(feature["names"]))
        return map(name_by_id.get, values)
    return values


def _to_cells(source: str, name: str, values: Iterable[object]) -> list[str]:
    try:
        return list(map(to_cell, values))
    except RecursionError:
        raise limits.deep_nesting_error(f"column {name!r}", source) from None


def _to_columns(source: str, format_name: str, names: list[str], cells: list[list[str]]) -> Columns:
    row_count = len(cells[0]) if cells else 0
    columns = columns_from_cells(source, names, cells, range(1, row_count + 1), "row")
    return replace(columns, reading={"format": format_name})
