"""The errors that a user can put right, and help with wording them."""

import difflib
import os
import re
from collections.abc import Iterable

from fedloom.reasons import StopReason

_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")  # how Rust's standard library prints an error number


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
        """Return the same finding with another remedy."""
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

    Libraries that are written in Rust, such as safetensors and tokenizers, raise their own types, and give the error
    number only in the text. Writing their files from Python is no way out: `safetensors.torch.save` holds two more
    copies of the weights, and transformers' `save_pretrained` calls both libraries itself.
    """
    if isinstance(error, OSError):
        return error
    match = _RUST_OS_ERROR.search(str(error))
    if match is None:
        return None
    number = int(match[1])
    return OSError(number, os.strerror(number))


def quoted_list(names: Iterable[object], most: int = 8) -> str:
    """Return the first few names in quotes, and how many more there are."""
    quoted = [repr(name) for name in names]
    listed = ", ".join(quoted[:most])
    if len(quoted) > most:
        return f"{listed} and {len(quoted) - most} more"
    return listed


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "1,200 rows"."""
    if count == 1:
        return f"{count:,} {noun}"
    return f"{count:,} {noun}s"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, after a space. It is empty if no word is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]!r}?"
