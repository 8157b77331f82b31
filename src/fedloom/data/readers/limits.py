"""Refuse a file that is too large to read. Each limit is far above real use, and far below a machine's memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fedloom.errors import FedloomError

FIELD = 2**25  # characters in one cell, or in one line of a CSV
NESTING = 64  # lists and objects within each other
UNPACKED = 2**31  # bytes, after decompression
KEYS = 1000  # different keys among JSON rows


def long_field_error(location: str, source: str) -> FedloomError:
    """Return the error for a field of more than `FIELD` characters."""
    return FedloomError(
        f"A field at {location} of {source} is over the limit of {FIELD:,} characters. "
        "Cut it into shorter rows, or look for a quote that is never closed."
    )


def deep_nesting_error(location: str, source: str) -> FedloomError:
    """Return the error for a value of more than `NESTING` levels."""
    return FedloomError(
        f"The value at {location} of {source} is nested over the limit of {NESTING} levels. Flatten or remove it."
    )


def check_unpacked_size(size: int, source: str) -> None:
    """Raise if a compressed source unpacks to more than `UNPACKED` bytes."""
    if size > UNPACKED:
        raise FedloomError(
            f"{source} unpacks to over the limit of {UNPACKED:,} bytes. Split it into smaller files, or keep only "
            "the rows and columns that training needs."
        )


@contextmanager
def explain_memory_error(source: object) -> Iterator[None]:
    """Turn running out of memory while `source` is read into a `FedloomError`.

    Use it outside the readers, which may take a `FedloomError` to mean that the file has another format.
    """
    try:
        yield
    except MemoryError:
        name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the rows"
        raise FedloomError(
            f"Memory ran out while reading {name}. Close other programs, raise the memory limit of the container "
            "or job, or keep only the rows and columns that are needed."
        ) from None
