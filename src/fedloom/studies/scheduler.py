"""Run a study's jobs in parallel, each in a process of its own, so that one which dies takes no other with it."""

import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass

from fedloom.processes import child_process, describe_exit
from fedloom.studies.jobs import StudyJob
from fedloom.studies.queue import JobQueue
from fedloom.studies.spec import Settings

# It is given the job that ended, the seconds so far of every job that has started, and the finished jobs' names.
OnJobEnd = Callable[[StudyJob, Mapping[str, float], set[str]], None]

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class _RunningJob:
    job: StudyJob
    process: "subprocess.Popen[bytes]"
    cleanup: ExitStack  # closing it kills the process
    start_time: float


def run_jobs(queue: JobQueue, slots: list[Settings], on_job_end: OnJobEnd) -> None:
    """Run jobs until none is pending, one at a time in each slot. A slot gives its runs their threads and device."""
    running: dict[int, _RunningJob] = {}  # by slot index
    elapsed: dict[str, float] = {}
    finished: set[str] = set()
    with ExitStack() as cleanup:
        while True:
            _fill_slots(queue, slots, running, cleanup)
            if not running:
                return
            ended_slots = _wait_for_any(running)
            for entry in running.values():
                elapsed[entry.job.name] = time.monotonic() - entry.start_time
            for slot_index in ended_slots:
                entry = running.pop(slot_index)
                _record_outcome(queue, entry)
                if entry.job.name not in queue.failed:
                    finished.add(entry.job.name)
                on_job_end(entry.job, elapsed, finished)


def _fill_slots(queue: JobQueue, slots: list[Settings], running: dict[int, _RunningJob], cleanup: ExitStack) -> None:
    """Start pending jobs in the free slots, and add them to `running`."""
    running_names = {entry.job.name for entry in running.values()}
    waiting = [job for job in queue.pending() if job.name not in running_names]
    free_slots = [index for index in range(len(slots)) if index not in running]
    for slot_index, job in zip(free_slots, waiting, strict=False):
        is_benchmarking = any(entry.job.is_psi_benchmark for entry in running.values())
        if running and (job.is_psi_benchmark or is_benchmarking):
            return  # a benchmark is timed, and so has the machine to itself
        running[slot_index] = _start_job(queue, job, slots[slot_index], cleanup.enter_context(ExitStack()))


def _start_job(queue: JobQueue, job: StudyJob, slot: Settings, cleanup: ExitStack) -> _RunningJob:
    start_time = time.monotonic()
    queue.folder.write_record(job.name, {"error": "It did not end."})  # the worker replaces this
    arguments = {
        "study": str(queue.folder.path),
        "job": asdict(job),
        "analyses": sorted(queue.analyses[job.name]),
        "slot": slot,
        "analysis_options": queue.spec.analyze,
        "log": str(queue.folder.log_path(job.name)),
    }
    process = cleanup.enter_context(child_process("fedloom.studies", arguments, {}))
    return _RunningJob(job, process, cleanup, start_time)


def _wait_for_any(running: dict[int, _RunningJob]) -> list[int]:
    """Wait until a process has ended, and return the slots of all that have."""
    while True:
        ended_slots = [index for index, entry in running.items() if entry.process.poll() is not None]
        if ended_slots:
            return ended_slots
        time.sleep(_POLL_SECONDS)


def _record_outcome(queue: JobQueue, entry: _RunningJob) -> None:
    """Prune the run of a job that succeeded, or note why it failed."""
    name = entry.job.name
    exit_code = entry.process.returncode
    entry.cleanup.close()
    if queue.result(entry.job):
        queue.folder.prune(name, queue.spec.keep)
    elif exit_code:
        queue.failed[name] = f"Its process {describe_exit(exit_code)}."
    else:
        record = queue.folder.record(name) or {}
        queue.failed[name] = record["error"]
