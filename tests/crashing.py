"""Runs that are interrupted or killed. The killed ones are the targets of child processes."""

import os
import signal
import threading
from itertools import count

import fedloom
from fedloom.runs.writer import RunWriter


def allow_ctrl_c():
    """Let SIGINT reach a child, as its `preexec_fn`. In a shell's background job it would inherit an ignored one."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def interrupt_in_round(patch, round, once_saved=False):
    """Raise KeyboardInterrupt just before, or just after, a dense or a low-rank run saves this round."""

    def interrupting(commit):
        def commit_or_stop(self, state, *rest):
            if once_saved or state["round"] != round:
                commit(self, state, *rest)
            if state["round"] == round:
                raise KeyboardInterrupt

        return commit_or_stop

    for name in ("commit", "commit_sums"):
        patch.setattr(RunWriter, name, interrupting(getattr(RunWriter, name)))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def start_or_resume(data, out, options):
    if (out / "run.json").exists():
        fedloom.resume(out, quiet=True)
    else:
        fedloom.train(data, out=out, quiet=True, **options)


def killed_after(seconds, *run):
    timer = threading.Timer(seconds, die)
    timer.daemon = True
    timer.start()
    start_or_resume(*run)


def killed_at_sync(number, *run):
    """Die at this call of fsync. What was written but not yet synced loses its end, as it might with the power."""
    calls, sync = count(1), os.fsync

    def fsync(descriptor):
        if next(calls) == number:
            for path in run[1].rglob("*"):
                if path.is_file() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                    os.truncate(path, path.stat().st_size - 7)
            die()
        sync(descriptor)

    os.fsync = fsync
    start_or_resume(*run)
