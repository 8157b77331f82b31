"""The entry point: run a command, and turn its outcome into an exit code.

It imports next to nothing until it can catch Ctrl-C.
"""

import atexit
import contextlib
import errno
import gc
import io
import os
import signal
import sys

from fedloom.errors import FedloomError, as_fedloom_error

_USER_ERROR = 2
_UNEXPECTED_ERROR = 3
_INTERRUPTED = 130
_BROKEN_PIPE = 141  # what a shell reports for a program that SIGPIPE has ended


def main() -> None:
    """Run the command that `sys.argv` names, and exit."""
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's request to stop is a Ctrl-C
        code = _run_and_report(sys.argv[1:])
    except KeyboardInterrupt:
        code = _INTERRUPTED
    _close_unwritable_output()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # from here on, Ctrl-C ends the process without a traceback
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    atexit.register(gc.freeze)  # or Python's last collections would visit a million objects, which takes a second
    sys.exit(code)


def _run_and_report(arguments: list[str]) -> int:
    """Run a command, print the cause if it fails, and return the exit code."""
    from fedloom.cli.app import run_command
    from fedloom.models.process_settings import tune_process
    from fedloom.reporting.logs import log_error, logging_to_terminal

    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with logging_to_terminal():
        try:
            code = run_command(arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            return _BROKEN_PIPE
        except SystemExit as error:
            if isinstance(error.__context__, BrokenPipeError):  # rich exits when its output is closed
                return _BROKEN_PIPE
            raise
        except OSError as error:
            log_error(_explain(error))
            return _USER_ERROR
        except Exception as error:
            log_error(error)
            return _USER_ERROR if as_fedloom_error(error) else _UNEXPECTED_ERROR
    return code


def _explain(error: OSError) -> FedloomError:
    """Return a message for an error of the operating system that nothing else has explained."""
    cause = error.strerror or str(error)
    if error.filename:
        return FedloomError(f"Cannot use {error.filename}: {cause}. Put that right, and try again.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return FedloomError(
            f"Cannot write to standard output or to the temporary folder: {cause}. Free some space, and try again."
        )
    return FedloomError(f"{cause.rstrip('.')}. Put that right, and try again.")


def _close_unwritable_output() -> None:
    """Discard output that cannot be written. Python would try again at exit, print an error and change the code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
