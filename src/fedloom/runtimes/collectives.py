"""Collective operations among a simulation's workers, on torch.distributed: Gloo for CPUs, and NCCL for GPUs."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedloom.protocol import serialization

_LARGE = 2**16  # values, from which on a tensor is sent from where it lies, without a copy
_TIMEOUT = timedelta(days=30)  # a round may take any time. A worker's death closes its sockets, and is seen at once


class WorkerLost(Exception):
    """Another worker has died, or cannot be reached."""

    def __init__(self) -> None:
        super().__init__("Another worker has gone.")


class WorkerGroup:
    """All the workers. Rank 0 broadcasts and the others receive, and all must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.device = torch.device("cpu")

    def use(self, device: torch.device) -> None:
        """Send large tensors from this device, and receive them on it, from now on."""
        self.device = device
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)

    def broadcast(self, value: object) -> None:
        """Send a value from rank 0 to every other rank."""
        header, tensors = serialization.pack(value)
        large = {key: tensor for key, tensor in tensors.items() if _is_large(tensor)}
        small = {key: tensor for key, tensor in tensors.items() if key not in large}
        self._broadcast_bytes(serialization.to_bytes({key: tensor.shape for key, tensor in large.items()}))
        self._broadcast_bytes(serialization.joined(header, small))
        for tensor in large.values():
            _wait(dist.broadcast, tensor.to(self.device), 0)

    def receive(self, kinds: Iterable[type]) -> Any:
        """Return the value that rank 0 broadcasts. `kinds` are the dataclasses that it may hold, beside messages."""
        shapes = serialization.from_bytes(self._broadcast_bytes())
        data = self._broadcast_bytes()
        large = {key: torch.empty(shape, device=self.device) for key, shape in shapes.items()}
        for tensor in large.values():
            _wait(dist.broadcast, tensor, 0)
        return serialization.from_bytes(data, kinds, large)

    def gather(self, value: object, kinds: Iterable[type]) -> list[Any]:
        """Return every rank's value at rank 0, and an empty list at the others."""
        data = b"" if self.rank == 0 else serialization.to_bytes(value)
        sizes = torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = len(data)
        _wait(dist.all_reduce, sizes)
        padded = torch.zeros(int(sizes.max()), dtype=torch.uint8)
        memoryview(padded.numpy().data)[: len(data)] = data
        if self.rank != 0:
            _wait(dist.gather, padded, None, 0)
            return []
        buffers = [torch.empty_like(padded) for _ in sizes]
        _wait(dist.gather, padded, buffers, 0)
        values = [value]
        for buffer, size in zip(buffers[1:], sizes[1:], strict=True):
            values.append(serialization.from_bytes(buffer[:size].numpy().tobytes(), kinds))
        return values

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over all ranks."""
        if tensor.numel():
            _wait(dist.all_reduce, tensor)

    def _broadcast_bytes(self, data: bytes = b"") -> bytes:
        size = torch.tensor(len(data))
        _wait(dist.broadcast, size, 0)
        buffer = bytearray(data) if self.rank == 0 else bytearray(int(size))
        _wait(dist.broadcast, torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return bytes(buffer)


@contextmanager
def process_group(**rendezvous: Any) -> Iterator[None]:
    """Join the workers' process group. With no arguments, torchrun's environment variables say where it is."""
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_TIMEOUT, **rendezvous)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _is_large(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.numel() >= _LARGE


def _wait(collective: Any, *arguments: object) -> None:
    """Run a collective to its end. The wait is in Python and not in torch, so that Ctrl-C is heard."""
    done = threading.Event()
    try:
        work = collective(*arguments, async_op=True)
        work.get_future().add_done_callback(lambda _: done.set())
        done.wait()
        work.wait()
    except RuntimeError as error:
        raise WorkerLost from error
