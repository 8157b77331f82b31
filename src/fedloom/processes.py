"""Child processes that never outlive their parent."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def child_process(module: str, settings: object, environment: Mapping[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a module that finds what this process finds. It is killed on leaving, if it has not ended."""
    environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", module]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=environment) as process:
        try:
            assert process.stdin
            process.stdin.write(json.dumps(settings).encode() + b"\n")
            process.stdin.flush()
            yield process
        finally:
            process.kill()


def settings_from_parent() -> Any:
    """In such a child, before any slow import. It leaves Ctrl-C to the parent, and ends when that has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    settings = json.loads(sys.stdin.readline())

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return settings


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_exit(code: int) -> str:
    """How a process ended, from its return code."""
    if code == -signal.SIGKILL:
        return "was killed, as happens when memory runs out"
    return f"ended on {signal.Signals(-code).name}" if code < 0 else f"ended with code {code}"
