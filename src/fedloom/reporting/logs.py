"""Show fedloom's warnings and errors on standard error. The command and its child processes use this.

A Python program configures the `fedloom` logger itself, as for any library.
"""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fedloom.errors import as_fedloom_error, first_line
from fedloom.reporting.format import printable

logger = logging.getLogger("fedloom")


class _TerminalHandler(logging.Handler):
    """Prints a record, below its traceback if it has one, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        lines = getattr(record, "traceback", "").splitlines()
        lines.append(record.getMessage())
        with suppress(OSError):  # there is nowhere else to report that standard error is full or closed
            for line in lines:
                print(printable(line), file=sys.stderr)  # looked up each time, since a progress bar replaces it


@contextmanager
def logging_to_terminal() -> Iterator[None]:
    """Print warnings and errors. `Progress` prints the records of lower levels itself."""
    handler = _TerminalHandler(logging.WARNING)
    propagated = logger.propagate
    logger.addHandler(handler)
    logger.propagate = False  # some libraries give the root logger a handler, which would print each record again
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated


def log_error(error: BaseException) -> None:
    """Log an error's cause. The traceback is included if it is a plug-in's, or if the error is unexpected."""
    known = as_fedloom_error(error)
    if known:
        logger.error("Error: %s", known, extra={"traceback": known.traceback})
    else:
        lines = traceback.format_exception(error)
        logger.error("Unexpected error: %s.", first_line(error), extra={"traceback": "".join(lines)})
