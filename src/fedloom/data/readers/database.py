"""Run DuckDB on bytes that are in memory, so that no row is written to disk."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
from fsspec.implementations.memory import MemoryFileSystem

from fedloom import resources


@contextmanager
def open_database(data: bytes) -> Iterator[tuple[duckdb.DuckDBPyConnection, str]]:
    """Yield a connection, and the path at which its queries find `data`.

    DuckDB's running out of memory is raised as `MemoryError`, so that no reader takes it for a fault in the file.
    """
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "threads": 1,
        "memory_limit": f"{resources.available_memory()}B",
        "temp_directory": "",  # by default it spills to .tmp in the working directory
    }
    files = MemoryFileSystem()
    path = f"memory:///{uuid.uuid4().hex}"  # the whole process shares this file system
    files.pipe_file(path, data)
    try:
        with duckdb.connect(config=settings) as database:
            database.register_filesystem(files)
            yield database, path
    except duckdb.OutOfMemoryException as error:
        raise MemoryError from error
    finally:
        files.rm_file(path)
