"""Reading with a full disk, or with too little memory."""

import subprocess
import sys

import duckdb
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from fedloom import resources
from fedloom.config import ReadOptions
from fedloom.data.load_unlabelled import read_texts
from fedloom.data.readers.database import open_database
from fedloom.errors import FedloomError

READ_WITHOUT_WRITING = """
import resource, sys
from fedloom.config import ReadOptions
from fedloom.data.load import read_rows
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(len(read_rows(sys.argv[1], ReadOptions()).texts))
"""


@pytest.fixture(params=["csv", "parquet"])
def table(request, tmp_path):
    path = tmp_path / f"rows.{request.param}"
    rows = "SELECT 'this is the text of row ' || range AS text, 'class ' || range % 2 AS label FROM range(20000)"
    duckdb.sql(f"COPY ({rows}) TO '{path}'")
    return path


def test_a_table_is_read_where_no_byte_can_be_written(table):
    done = subprocess.run([sys.executable, "-B", "-c", READ_WITHOUT_WRITING, table], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("20000\n", "")


def test_no_copy_of_the_rows_stays_in_memory(table, load):
    load(table)
    assert not MemoryFileSystem.store


@pytest.mark.parametrize("options", [{}, {"task": "lm"}])
def test_too_little_memory_is_named_and_the_file_is_not_read_as_plain_text(table, load, monkeypatch, options):
    monkeypatch.setattr(resources, "available_memory", lambda: 100_000)
    with pytest.raises(FedloomError, match=rf"^Memory ran out while reading .*{table.name}\. Close other"):
        load(table, **options)


def test_too_little_memory_is_named_for_input_to_predict_on(table, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 100_000)
    with pytest.raises(FedloomError, match=r"^Memory ran out .* needed\.$"):
        read_texts(table, ReadOptions())


def test_duckdb_does_not_spill_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resources, "available_memory", lambda: 10**7)
    with pytest.raises(MemoryError), open_database(b"") as (database, _):
        database.execute("CREATE TABLE rows AS SELECT md5(range::VARCHAR) FROM range(1000000)")
    assert not list(tmp_path.iterdir())
