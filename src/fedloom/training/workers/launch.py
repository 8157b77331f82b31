"""The first worker's side: it starts the others or finds them under torchrun, briefs them, and dismisses them."""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import Popen

import torch
import torch.distributed as dist

from fedloom import processes
from fedloom.config import Config
from fedloom.errors import FedloomError
from fedloom.models.device import find_device
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.collectives import WorkerGroup, WorkerLost, process_group
from fedloom.runtimes.distributed import DistributedRuntime, balance
from fedloom.server.accumulators import Runtime
from fedloom.simulation.clients import ClientFactory
from fedloom.simulation.simulation import RuntimeFactory, Simulation
from fedloom.training.workers.worker import WorkerInit, work


def launched_workers() -> int:
    """How many processes torchrun has started, or 0."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 0


def serve_first_worker() -> None:
    """Under torchrun, every rank but the first works for that one, and exits when its run is over."""
    if launched_workers() and int(os.environ["RANK"]):
        with process_group():
            work(int(os.environ["LOCAL_RANK"]))
        raise SystemExit


def dismiss_launched() -> None:
    """For a first worker that finds nothing to do, while the others wait for it."""
    if launched_workers() > 1:
        with process_group():
            WorkerGroup().broadcast(None)


@contextmanager
def launch_workers(config: Config) -> Iterator[tuple[Config, RuntimeFactory | None]]:
    """The configuration with each worker's threads, and what spreads the clients. With one worker nothing does."""
    if (size := launched_workers() or config.workers) == 1:
        yield config, None
        return
    _check(config)
    threads = torch.get_num_threads()
    with ExitStack() as group_stack, ExitStack() as stack:  # the children go first, so that nothing waits for them
        stack.callback(torch.set_num_threads, threads)
        children: list[Popen[bytes]] = []
        if launched_workers():
            group_stack.enter_context(process_group())
            meet: Callable[[], None] = lambda: None  # noqa: E731
        else:
            config = config.model_copy(update={"threads": config.threads or max(threads // size, 1)})
            store = str(Path(group_stack.enter_context(tempfile.TemporaryDirectory()), "store"))
            group_stack.enter_context(_on_loopback())
            settings = ({"store": store, "rank": rank, "size": size} for rank in range(1, size))
            children = [
                stack.enter_context(processes.child_process("fedloom.training.workers", each, {})) for each in settings
            ]

            def meet() -> None:
                while not all(Path(f"{store}-{rank}").exists() for rank in range(1, size)):
                    if any(each.poll() is not None for each in children):
                        raise WorkerLost
                    time.sleep(0.02)
                group_stack.enter_context(process_group(init_method=Path(store).as_uri(), rank=0, world_size=size))

        def runtime_factory(simulation: Simulation, cast: ClientFactory, config: Config, folder: RunFolder) -> Runtime:
            meet()
            return _briefed(WorkerGroup(), simulation, cast, config, folder)

        try:
            yield config, runtime_factory
            if dist.is_initialized():
                WorkerGroup().broadcast(None)
        except WorkerLost:
            raise FedloomError(_loss(children)) from None


def _briefed(
    group: WorkerGroup, simulation: Simulation, cast: ClientFactory, config: Config, folder: RunFolder
) -> Runtime:
    ranks, runner = balance(cast.training_tokens(), group.size), simulation.runner
    group.broadcast(WorkerInit.of(simulation, cast, config, folder, ranks))
    own = cast.build_runtime(
        [name for name, rank in ranks.items() if not rank], simulation.task, runner, config, folder
    )
    for rank, error in enumerate(group.gather(None, [])):
        if error:
            raise FedloomError(f"Worker {rank} could not start. {error}")
    group.use(runner.device)
    return DistributedRuntime(group, own, ranks, runner.layout)


def _check(config: Config) -> None:
    if dist.is_initialized():
        raise FedloomError("This program has a torch.distributed group already. End it first, or use one worker.")
    if launched_workers():
        return
    if config.algorithm.startswith("__main__:"):
        raise FedloomError(f"Other workers cannot load {config.algorithm}. Move it to a module of its own.")
    device = find_device(config.device)
    if device.type == "cuda" and (free := torch.cuda.device_count() - (device.index or 0)) < config.workers:
        raise FedloomError(f"--workers is {config.workers}, and each needs a GPU of its own. Give at most {free}.")


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Gloo and NCCL have no authentication, so workers of one machine listen where no other can reach them."""
    unset = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, socket.if_indextoname(1)))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _loss(children: "list[Popen[bytes]]") -> str:
    """The workers that only saw another die end with code 0."""
    remedy = "Finished rounds are safe, and `fedloom resume` goes on with any number of --workers."
    for _ in range(40 * bool(children)):
        for rank, each in enumerate(children, 1):
            if code := each.poll():
                return f"Worker {rank} {processes.describe_exit(code)}. {remedy}"
        time.sleep(0.05)
    return f"Another worker has died, or cannot be reached. {remedy}"
