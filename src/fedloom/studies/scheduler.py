"""Doing a study's jobs side by side, each in a process of its own, so that one which dies takes no other along."""

import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass

from fedloom.processes import child_process, describe_exit
from fedloom.studies.jobs import Job
from fedloom.studies.queue import JobQueue
from fedloom.studies.spec import Settings


@dataclass(frozen=True)
class _Started:
    job: Job
    process: "subprocess.Popen[bytes]"
    stack: ExitStack
    time: float


def run_jobs(agenda: JobQueue, lanes: list[Settings], on_end: Callable[[Job, Mapping[str, float]], None]) -> None:
    """Each lane is the options that place a run on this machine. `on_end` learns every job's seconds so far."""
    busy: dict[int, _Started] = {}
    spent: dict[str, float] = {}
    with ExitStack() as all_of_them:
        while True:
            waiting = [job for job in agenda.pending() if all(job.name != each.job.name for each in busy.values())]
            for lane, job in zip((lane for lane in range(len(lanes)) if lane not in busy), waiting, strict=False):
                if busy and (job.is_count or any(each.job.is_count for each in busy.values())):
                    break  # a count is timed, and so has the machine to itself
                busy[lane] = _start(agenda, job, lanes[lane], all_of_them.enter_context(ExitStack()))
            if not busy:
                return
            while not (ended := [lane for lane, each in busy.items() if each.process.poll() is not None]):
                time.sleep(0.1)
            spent |= {each.job.name: time.monotonic() - each.time for each in busy.values()}
            for each in map(busy.pop, ended):
                _settle(agenda, each)
                on_end(each.job, spent)


def _start(agenda: JobQueue, job: Job, machine: Settings, stack: ExitStack) -> _Started:
    folder, now = agenda.folder, time.monotonic()
    folder.write_record(job.name, {"error": "It did not end."})
    settings = {"study": str(folder.path), "job": asdict(job), "needs": sorted(agenda.needs[job.name])}
    settings |= {"machine": machine, "analyzing": agenda.design.analyze, "log": str(folder.log_path(job.name))}
    return _Started(job, stack.enter_context(child_process("fedloom.studies", settings, {})), stack, now)


def _settle(agenda: JobQueue, started: _Started) -> None:
    name, code = started.job.name, started.process.returncode
    started.stack.close()
    if agenda.result(started.job):
        agenda.folder.prune(name, agenda.design.keep)
    else:
        agenda.failed[name] = (
            f"Its process {describe_exit(code)}." if code else (agenda.folder.record(name) or {})["error"]
        )
