"""The error that a user can put right."""

import difflib
import os
import re
from collections.abc import Iterable


class FedloomError(Exception):
    """A mistake in the input or the surroundings. The message names the cause and the remedy."""


def as_os_error(error: BaseException) -> OSError | None:
    """Return the operating system's error that `error` is or reports, if there is one.

    Libraries that are written in Rust, such as safetensors, raise their own types with the error number in the text.
    """
    if isinstance(error, OSError):
        return error
    found = re.search(r"\(os error (\d+)\)", str(error))
    if found is None:
        return None
    number = int(found[1])
    return OSError(number, os.strerror(number))


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote the first few names for a message."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
