"""Run DuckDB on bytes that are in memory, so that no row is written to disk."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import duckdb
from fsspec.implementations.memory import MemoryFileSystem

from fedloom import resources


@contextmanager
def open_database(data: bytes) -> Iterator[tuple[duckdb.DuckDBPyConnection, str]]:
    """Yield a connection, and the path at which its queries find `data`.

    DuckDB's running out of memory is raised as `MemoryError`, so that no reader takes it for a fault in the file.
    """
    files = MemoryFileSystem()
    path = f"memory:///{uuid.uuid4().hex}"  # the whole process shares this file system
    files.pipe_file(path, data)
    try:
        with _database(os.getpid()).cursor() as connection:
            connection.execute(f"SET memory_limit = '{resources.available_memory()}B'")
            yield connection, path
    except duckdb.OutOfMemoryException as error:
        raise MemoryError from error
    finally:
        files.rm_file(path)


@cache
def _database(process_id: int) -> duckdb.DuckDBPyConnection:
    """Return a process's one database, which holds no table. Opening one takes longer than reading a small file."""
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "enable_external_file_cache": False,  # no row stays in memory
        "threads": 1,
        "temp_directory": "",  # by default it spills to .tmp in the working directory
    }
    database = duckdb.connect(config=settings)
    database.register_filesystem(MemoryFileSystem())
    return database
