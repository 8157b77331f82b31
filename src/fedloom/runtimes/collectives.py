"""The workers of a simulation, as torch.distributed joins them: Gloo on CPUs, and NCCL for what lies on GPUs."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedloom.protocol import serialization

_LARGE = 2**16  # values of a tensor that is sent as it lies, without a copy
_PATIENCE = timedelta(days=30)  # a round may take any time. A worker's death closes its sockets, and is seen at once


class WorkerLost(Exception):
    def __init__(self) -> None:
        super().__init__("Another worker has gone.")


class WorkerGroup:
    """Rank 0 tells, and the others listen. All must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), torch.device("cpu")

    def use(self, device: torch.device) -> None:
        """From now on, large tensors are sent from this device, and arrive on it."""
        self.device = device
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)

    def broadcast(self, value: object) -> None:
        header, tensors = serialization.pack(value)
        large = {key: each for key, each in tensors.items() if each.dtype == torch.float32 and each.numel() >= _LARGE}
        self._broadcast_bytes(serialization.to_bytes({key: each.shape for key, each in large.items()}))
        self._broadcast_bytes(
            serialization.joined(header, {key: each for key, each in tensors.items() if key not in large})
        )
        for each in large.values():
            _wait(dist.broadcast, each.to(self.device), 0)

    def receive(self, kinds: Iterable[type]) -> Any:
        shapes, data = serialization.from_bytes(self._broadcast_bytes()), self._broadcast_bytes()
        large = {key: torch.empty(shape, device=self.device) for key, shape in shapes.items()}
        for each in large.values():
            _wait(dist.broadcast, each, 0)
        return serialization.from_bytes(data, kinds, large)

    def gather(self, value: object, kinds: Iterable[type]) -> list[Any]:
        """Rank 0 gets each worker's value, its own as it is. The others get nothing."""
        data, sizes = serialization.to_bytes(value) if self.rank else b"", torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = len(data)
        _wait(dist.all_reduce, sizes)
        own = torch.zeros(int(sizes.max()), dtype=torch.uint8)
        memoryview(own.numpy().data)[: len(data)] = data
        _wait(dist.gather, own, rooms := None if self.rank else [torch.empty_like(own) for _ in sizes], 0)
        if rooms is None:
            return []
        others = (room[:size].numpy().tobytes() for room, size in zip(rooms[1:], sizes[1:], strict=True))
        return [value, *(serialization.from_bytes(each, kinds) for each in others)]

    def all_reduce(self, tensor: Tensor) -> None:
        if tensor.numel():
            _wait(dist.all_reduce, tensor)

    def _broadcast_bytes(self, data: bytes = b"") -> bytes:
        _wait(dist.broadcast, size := torch.tensor(len(data)), 0)
        room = bytearray(int(size) if self.rank else data)
        _wait(dist.broadcast, torch.frombuffer(room, dtype=torch.uint8), 0)
        return bytes(room)


@contextmanager
def process_group(**rendezvous: Any) -> Iterator[None]:
    """With no arguments, as torchrun's variables say."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=_PATIENCE, **rendezvous)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _wait(collective: Any, *arguments: object) -> None:
    """Wait in Python and not in torch, so that Ctrl-C is heard."""
    done = threading.Event()
    try:
        work = collective(*arguments, async_op=True)
        work.get_future().add_done_callback(lambda _: done.set())
        done.wait()
        work.wait()
    except RuntimeError as error:
        raise WorkerLost from error
