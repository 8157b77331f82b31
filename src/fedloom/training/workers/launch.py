"""Rank 0's side of a run on several workers: start the others or find them under torchrun, set them up, stop them."""

import ipaddress
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import Popen

import psutil
import torch
import torch.distributed as dist

from fedloom import processes
from fedloom.config import Config
from fedloom.errors import FedloomError
from fedloom.models.device import find_device
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.balance import balance
from fedloom.runtimes.collectives import WorkerGroup, WorkerLost, process_group
from fedloom.runtimes.distributed import DistributedRuntime
from fedloom.server.accumulators import Runtime
from fedloom.simulation.clients import ClientFactory
from fedloom.simulation.simulation import RuntimeFactory, Simulation
from fedloom.training.workers.worker import WorkerInit, ready_path, work

_READY_POLL_SECONDS = 0.02
_EXIT_POLL_SECONDS = 0.05
_EXIT_POLLS = 40


def torchrun_size() -> int:
    """Return how many processes torchrun has started, or 0 if it did not start this one."""
    if not dist.is_torchelastic_launched():
        return 0
    return int(os.environ["WORLD_SIZE"])


def work_unless_rank_zero() -> None:
    """Under torchrun, work for rank 0 on every other rank, and exit when its run is over. Otherwise just return."""
    if torchrun_size() and int(os.environ["RANK"]) != 0:
        with process_group():
            work(int(os.environ["LOCAL_RANK"]))
        raise SystemExit


def stop_torchrun_workers() -> None:
    """Let the other ranks exit, when rank 0 finds nothing to do while they wait for it."""
    if torchrun_size() > 1:
        with process_group():
            WorkerGroup().broadcast(None)


@contextmanager
def launch_workers(config: Config) -> Iterator[tuple[Config, RuntimeFactory | None]]:
    """Yield the configuration with each worker's threads, and a factory that spreads the clients over the workers.

    With one worker there is no factory.
    """
    size = torchrun_size() or config.workers
    if size == 1:
        yield config, None
        return
    _check_can_launch(config)
    threads = torch.get_num_threads()
    # The children are stopped before the group, so that nothing waits for them.
    with ExitStack() as group_stack, ExitStack() as child_stack:
        child_stack.callback(torch.set_num_threads, threads)
        children: list[Popen[bytes]] = []
        if torchrun_size():
            group_stack.enter_context(process_group())
        else:
            config = config.model_copy(update={"threads": config.threads or max(threads // size, 1)})
            store = Path(group_stack.enter_context(tempfile.TemporaryDirectory()), "store")
            group_stack.enter_context(_on_loopback())
            for rank in range(1, size):
                settings = {"store": str(store), "rank": rank, "size": size}
                child = processes.child_process("fedloom.training.workers", settings, {})
                children.append(child_stack.enter_context(child))

        def runtime_factory(
            simulation: Simulation, client_factory: ClientFactory, config: Config, folder: RunFolder
        ) -> Runtime:
            if children:  # they have been importing torch while this process read the data
                _wait_until_ready(children, store)
                group_stack.enter_context(process_group(init_method=store.as_uri(), rank=0, world_size=size))
            return _set_up_workers(simulation, client_factory, config, folder)

        try:
            yield config, runtime_factory
            if dist.is_initialized():
                WorkerGroup().broadcast(None)
        except WorkerLost:
            raise FedloomError(_describe_lost_worker(children)) from None


def _check_can_launch(config: Config) -> None:
    if dist.is_initialized():
        raise FedloomError("This program has a torch.distributed group already. End it first, or use one worker.")
    if torchrun_size():
        return
    if config.algorithm.startswith("__main__:"):
        raise FedloomError(f"Other workers cannot load {config.algorithm}. Move it to a module of its own.")
    device = find_device(config.device)
    if device.type == "cuda":
        gpus = torch.cuda.device_count() - (device.index or 0)
        if gpus < config.workers:
            raise FedloomError(f"--workers is {config.workers}, and each needs a GPU of its own. Give at most {gpus}.")


def _wait_until_ready(children: "list[Popen[bytes]]", store: Path) -> None:
    """Wait until every child is about to join the group. Raise `WorkerLost` if one exits first."""
    ready_paths = [ready_path(str(store), rank) for rank in range(1, len(children) + 1)]
    while not all(path.exists() for path in ready_paths):
        if any(child.poll() is not None for child in children):
            raise WorkerLost
        time.sleep(_READY_POLL_SECONDS)


def _set_up_workers(
    simulation: Simulation, client_factory: ClientFactory, config: Config, folder: RunFolder
) -> Runtime:
    """Assign the clients to the ranks, have every rank build its share, and return the runtime that reaches them."""
    group = WorkerGroup()
    runner = simulation.runner
    ranks = balance(client_factory.training_tokens(), group.size)
    group.broadcast(WorkerInit.of(simulation, client_factory, config, folder, ranks))
    local_names = [name for name, rank in ranks.items() if rank == 0]
    local_runtime = client_factory.build_runtime(local_names, simulation.task, runner, config, folder)
    for rank, error in enumerate(group.gather(None, [])):
        if error:
            raise FedloomError(f"Worker {rank} could not start. {error}")
    group.use(runner.device)
    return DistributedRuntime(group, local_runtime, ranks, runner.layout)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Make the workers listen where no other machine can reach them, since Gloo and NCCL have no authentication."""
    unset = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    for name in unset:
        os.environ[name] = _loopback_interface()
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _loopback_interface() -> str:
    """Return the name of the loopback interface, which differs between systems."""
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if address.family == socket.AF_INET and ipaddress.ip_address(address.address).is_loopback:
                return str(name)
    raise FedloomError("This machine has no loopback interface for the workers to talk on. Use one worker.")


def _describe_lost_worker(children: "list[Popen[bytes]]") -> str:
    """Return which worker died, and how. The workers that only saw another die end with code 0."""
    remedy = "Finished rounds are safe, and `fedloom resume` goes on with any number of --workers."
    if children:
        for _ in range(_EXIT_POLLS):
            for rank, child in enumerate(children, 1):
                exit_code = child.poll()
                if exit_code:
                    return f"Worker {rank} {processes.describe_exit(exit_code)}. {remedy}"
            time.sleep(_EXIT_POLL_SECONDS)
    return f"Another worker has died, or cannot be reached. {remedy}"
