"""Sizes past which a file is refused. Each is far above real use, and far below what would exhaust a machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fedloom.errors import FedloomError

FIELD = 2**25  # characters
NESTING = 64  # lists and objects within each other
UNPACKED = 2**31  # bytes
KEYS = 1000


def long_field(place: str, source: str) -> FedloomError:
    return FedloomError(
        f"A field at {place} of {source} is over the limit of {FIELD:,} characters. "
        "Cut it into shorter rows, or look for a quote that is never closed."
    )


def deep_nesting(place: str, source: str) -> FedloomError:
    return FedloomError(
        f"The value at {place} of {source} is nested over the limit of {NESTING} levels. Flatten or remove it."
    )


@contextmanager
def within_memory(source: object) -> Iterator[None]:
    """Turn running out of memory while `source` is read into a `FedloomError`.

    It belongs outside the readers, which take a `FedloomError` to mean that the file has another format.
    """
    try:
        yield
    except MemoryError:
        name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the rows"
        raise FedloomError(
            f"Memory ran out while reading {name}. Close other programs, raise the memory limit of the container "
            "or job, or keep only the rows and columns that are needed."
        ) from None


def check_unpacked(size: int, source: str) -> None:
    if size > UNPACKED:
        raise FedloomError(
            f"{source} unpacks to over the limit of {UNPACKED:,} bytes. Split it into smaller files, or keep only "
            "the rows and columns that training needs."
        )
