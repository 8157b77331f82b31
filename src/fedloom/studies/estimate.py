"""Estimate how long a study will take, and choose how many of its jobs run at once."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean

import torch

from fedloom import resources
from fedloom.processes import usable_cores
from fedloom.studies.jobs import StudyJob
from fedloom.studies.queue import JobQueue
from fedloom.studies.run_cost import STARTUP_SECONDS, RunEstimator, model_key
from fedloom.studies.spec import Settings

_PSI_ROWS_PER_SECOND = 1.2e5  # for one pair of parties, on one core
_PSI_SECONDS_PER_PAIR = 0.1


@dataclass(frozen=True)
class Estimate:
    """The expected time of each pending job, and the slots that the jobs run in."""

    slots: list[Settings]  # for each job that can run at once, its threads and device
    job_seconds: dict[str, float]  # by job name, in one slot
    exclusive_jobs: frozenset[str]  # the PSI benchmarks, which have the machine to themselves

    @property
    def total_seconds(self) -> float:
        """Return the expected wall-clock time of all pending jobs."""
        return self._makespan(self.job_seconds)

    def seconds_left(self, elapsed: Mapping[str, float], finished: Collection[str], pending: Collection[str]) -> float:
        """Return the time that the pending jobs still need, at the pace of the finished ones, or 0 if there is none."""
        timed = [name for name in finished if name in self.job_seconds]
        if not timed:
            return 0.0
        slowdown = sum(elapsed[name] for name in timed) / sum(self.job_seconds[name] for name in timed)
        mean_seconds = fmean(self.job_seconds.values())  # for the runs of a search's winner, which were not foreseen
        remaining = {}
        for name in pending:
            expected = slowdown * self.job_seconds.get(name, mean_seconds)
            remaining[name] = max(expected - elapsed.get(name, 0), 0)
        return self._makespan(remaining)

    def _makespan(self, job_seconds: Mapping[str, float]) -> float:
        run_seconds = [seconds for name, seconds in job_seconds.items() if name not in self.exclusive_jobs]
        parallel_seconds = max([sum(run_seconds) / len(self.slots), *run_seconds])
        return parallel_seconds + sum(job_seconds.get(name, 0) for name in self.exclusive_jobs)


def estimate_study(queue: JobQueue, requested_slots: int | None) -> Estimate:
    """Estimate the pending jobs, and raise if any run would be refused. `requested_slots` is --jobs."""
    pending = queue.pending(provisional=True)
    runs = [job for job in pending if not job.is_psi_benchmark]
    cores = usable_cores()
    gpus = 0
    if all(_device(job) in ("auto", "cuda") for job in runs):
        gpus = torch.cuda.device_count()
    needs_whole_machine = any(map(_needs_whole_machine, runs))

    if requested_slots:
        slot_count = requested_slots
    elif needs_whole_machine:
        slot_count = 1
    elif gpus:
        slot_count = gpus
    else:
        slot_count = cores // max((job.options.get("threads", 1) for job in runs), default=1)
    slot_count = max(min(slot_count, len(runs)), 1)

    estimator = RunEstimator(queue, threads=max(cores // slot_count, 1))
    torch_threads = torch.get_num_threads()
    try:
        run_seconds = {job.name: estimator.seconds(job) for job in sorted(runs, key=model_key)}
    finally:
        torch.set_num_threads(torch_threads)
    if not requested_slots and not gpus:
        runs_that_fit = int(resources.available_memory() // estimator.peak_memory)
        slot_count = max(min(slot_count, runs_that_fit), 1)

    slots = []
    for index in range(slot_count):
        slot: Settings = {"threads": max(cores // slot_count, 1)}
        if gpus and not needs_whole_machine:
            slot["device"] = f"cuda:{index % gpus}"
        slots.append(slot)
    psi_seconds = {job.name: _psi_seconds(cores, **job.options) for job in pending if job.is_psi_benchmark}
    return Estimate(slots, run_seconds | psi_seconds, frozenset(psi_seconds))


def _device(job: StudyJob) -> str:
    return str(job.options.get("device", "auto"))


def _needs_whole_machine(job: StudyJob) -> bool:
    """Return whether a run names its own GPU, or has several workers."""
    return ":" in _device(job) or job.options.get("workers", 1) > 1


def _psi_seconds(cores: int, parties: int, rows: int) -> float:
    pair_seconds = _PSI_SECONDS_PER_PAIR + 2 * rows / _PSI_ROWS_PER_SECOND
    return STARTUP_SECONDS + math.comb(parties, 2) * pair_seconds / min(cores, parties)
