"""Run simulated clients' jobs in several threads, each with its own copy of the model's modules and a share of cores.

Two jobs on a core each finish sooner than one after the other on both cores, since much of a pass is small operations
that do not divide well. Results are taken in an order that follows from the jobs' sizes, so a run can be repeated.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from fedloom.models.fast.cpu_kernels import thread_generator
from fedloom.models.runner import ModelRunner
from fedloom.protocol.base import Reply
from fedloom.runtimes.balance import balance

_MIN_BUSY_SHARE = 0.85  # of the cores' time. With less, fewer threads are faster


@dataclass(frozen=True, eq=False)
class Job:
    """The work of one client, or of several in one pass."""

    clients: Sequence[str]
    tokens: int
    run: Callable[[ModelRunner], Reply | None]  # the reply may be a view of the runner's buffers


def thread_count(jobs: Sequence[Job], runner: ModelRunner) -> int:
    """Return the most threads that these jobs keep busy."""
    cores = runner.machine.threads
    total = sum(job.tokens for job in jobs)
    if not total:
        return 1
    for count in range(min(runner.parallel_clients, len(jobs)), 1, -1):
        longest_queue = max(sum(job.tokens for job in queue) for queue in _queues(jobs, count))
        if total * (cores // count) >= _MIN_BUSY_SHARE * longest_queue * cores:
            return count
    return 1


def run_jobs(jobs: Sequence[Job], runner: ModelRunner, count: int, take: Callable[[Job, Reply | None], None]) -> None:
    """Run the jobs in `count` threads, and call `take` in this thread with each result."""
    if count == 1:
        for job in jobs:
            take(job, job.run(runner))
        return

    queues = _queues(jobs, count)
    with _threads(runner, count) as starters:
        running = [start(queue[0]) for start, queue in zip(starters, queues, strict=True)]
        for thread in _finishing_order(queues):
            queue = queues[thread]
            take(queue.popleft(), running[thread].result())
            if queue:
                running[thread] = starters[thread](queue[0])


def _queues(jobs: Sequence[Job], count: int) -> list[deque[Job]]:
    """Return each thread's jobs, largest first."""
    queues: list[deque[Job]] = [deque() for _ in range(count)]
    for job, thread in balance({job: job.tokens for job in jobs}, count).items():
        queues[thread].append(job)
    return queues


def _finishing_order(queues: Sequence[deque[Job]]) -> list[int]:
    """Return, for each job in the order in which they should end, its thread."""
    ends = []
    for thread, queue in enumerate(queues):
        tokens_done = 0
        for job in queue:
            tokens_done += job.tokens
            ends.append((tokens_done, thread))
    return [thread for _, thread in sorted(ends)]


@contextmanager
def _threads(runner: ModelRunner, count: int) -> Iterator[list[Callable[[Job], Future[Reply | None]]]]:
    """Yield a function for each thread, which starts a job in it. On leaving, a job stops after its current pass."""
    cores = torch.get_num_threads()
    cores_each = max(cores // count, 1)
    report_work = runner.on_work
    is_leaving = threading.Event()
    lock = threading.Lock()

    def on_work(tokens: int) -> None:
        if is_leaving.is_set():
            raise CancelledError
        with lock:
            report_work(tokens)

    def set_up_thread() -> None:
        torch.set_num_threads(cores_each)
        thread_generator.set(torch.Generator())

    def starter(executor: ThreadPoolExecutor, own: ModelRunner) -> Callable[[Job], Future[Reply | None]]:
        return lambda job: executor.submit(job.run, own)

    runner.on_work = on_work
    try:
        runners = [runner, *(runner.copy_for_thread() for _ in range(count - 1))]
        torch.set_num_threads(cores_each)  # this thread takes a result while the thread that made it waits
        with ExitStack() as stack:
            executors = [stack.enter_context(ThreadPoolExecutor(1, "clients", set_up_thread)) for _ in runners]
            stack.callback(is_leaving.set)
            yield [starter(executor, own) for executor, own in zip(executors, runners, strict=True)]
        runner.micro_batch_tokens = min(own.micro_batch_tokens for own in runners)  # if memory ran out in any
    finally:
        runner.on_work = report_work
        torch.set_num_threads(cores)
