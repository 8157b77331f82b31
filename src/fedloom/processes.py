"""Start Python child processes.

Each child is a new interpreter: `multiprocessing` would run the user's script again, or fork amid other libraries'
threads. No child outlives its parent, except one from `start_detached`.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple


class Pipes(NamedTuple):
    """One process's ends of the two pipes between a parent and its child."""

    incoming: IO[bytes]
    outgoing: IO[bytes]


@contextmanager
def child_process(module: str, settings: object, environment: Mapping[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a module that calls `settings_from_parent`. It is killed on leaving, if it has not ended."""
    with _attached_child(module, environment, stdout=subprocess.DEVNULL) as process:
        assert process.stdin
        process.stdin.write(json.dumps(settings).encode() + b"\n")
        process.stdin.flush()
        yield process


def settings_from_parent() -> Any:
    """Return the settings that `child_process` was given. Call it in the child, before any slow import.

    From then on the child leaves Ctrl-C to its parent, and exits when the parent has gone.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return settings


@contextmanager
def piped_child(module: str) -> Iterator[Pipes]:
    """Run a module that calls `pipes_to_parent`, and yield the pipes to it. It is killed on leaving."""
    with _attached_child(module, {}, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        yield Pipes(incoming=process.stdout, outgoing=process.stdin)


def pipes_to_parent() -> Pipes:
    """Return the pipes of a `piped_child`. Call it in the child, before any slow import.

    From then on the child leaves Ctrl-C to its parent, and prints to stderr. It must exit when its input ends.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pipes = Pipes(incoming=sys.stdin.buffer, outgoing=sys.stdout.buffer)
    sys.stdout = sys.stderr
    return pipes


def start_detached(command: Sequence[str], log: IO[bytes]) -> int:
    """Start a process that outlives this one and its Ctrl-C, with its stderr in `log`. Return its process id."""
    creation_flags = 0
    if sys.platform == "win32":  # which ignores start_new_session
        creation_flags = subprocess.CREATE_NEW_PROCESS_GROUP
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=log,
        start_new_session=True,
        creationflags=creation_flags,
    )
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    return process.pid


def python_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module in this interpreter. `-P` keeps the working folder's modules out."""
    return [sys.executable, "-P", "-m", module, *arguments]


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe_exit(code: int) -> str:
    """Return how a process ended, from its return code, as the rest of a sentence about it."""
    if code >= 0:
        return f"ended with code {code}"
    signal_name = signal.Signals(-code).name
    if signal_name == "SIGKILL":
        return "was killed, as happens when memory runs out"
    return f"ended on {signal_name}"


@contextmanager
def _attached_child(module: str, environment: Mapping[str, str], stdout: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a module that can import what this process can, and kill it on leaving."""
    python_path = os.pathsep.join(path for path in sys.path if path)
    environment = {**os.environ, **environment, "PYTHONPATH": python_path}
    with subprocess.Popen(python_command(module), stdin=subprocess.PIPE, stdout=stdout, env=environment) as process:
        assert process.stdin
        try:
            yield process
        finally:
            process.kill()
            with suppress(OSError):  # closing flushes, and the reader has gone
                process.stdin.close()


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent writes nothing more, so this returns when the pipe closes
    os._exit(1)
