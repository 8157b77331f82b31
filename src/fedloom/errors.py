"""The errors that a user can put right, and help with wording them."""

import difflib
import os
import re
from collections.abc import Iterable

from fedloom.reasons import StopReason


class FedloomError(Exception):
    """A mistake in the input or the surroundings. The message names the cause and the remedy."""

    code = StopReason.ERROR

    def __init__(self, message: str, traceback: str = "") -> None:
        """`traceback` is shown above the message, where the fault is in the user's own code."""
        super().__init__(message)
        self.traceback = traceback


class PluginError(FedloomError):
    """A researcher's own code has failed."""

    code = StopReason.PLUGIN_ERROR


class OutOfMemoryError(FedloomError):
    """Memory has run out, and smaller micro-batches did not help."""

    code = StopReason.OUT_OF_MEMORY


class DamagedFileError(FedloomError):
    """A stored file is missing, or is not what was written."""

    code = StopReason.DAMAGED_FILE

    def __init__(self, finding: str, remedy: str = "") -> None:
        """`finding` is a sentence that names the file and its fault."""
        super().__init__(f"{finding} {remedy}".rstrip())
        self.finding = finding

    def with_remedy(self, remedy: str) -> "DamagedFileError":
        return DamagedFileError(self.finding, remedy)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether Python, NumPy or torch could not allocate memory."""
    if isinstance(error, MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    # torch has no error type for a failed allocation on the CPU. accelerate knows each backend's error.
    from accelerate.utils.memory import should_reduce_batch_size

    return bool(should_reduce_batch_size(error))


def as_fedloom_error(error: BaseException) -> FedloomError | None:
    """Return `error` as one that a user can put right, or None if it is unexpected."""
    if isinstance(error, FedloomError):
        return error
    if is_out_of_memory(error):
        return OutOfMemoryError(
            "Memory ran out. Free some and resume, "
            "or train again with --checkpointing on, --tune lora, a lower --max-length or a smaller --model."
        )
    return None


def first_line(error: BaseException) -> str:
    """Return an error's type and the first line of its text, for use within a sentence."""
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".: ")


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


def quoted_list(names: Iterable[object], most: int = 8) -> str:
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
