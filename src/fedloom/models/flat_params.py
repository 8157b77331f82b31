"""Where each parameter lies in the one flat vector that rounds exchange."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_ALIGN = 16  # floats in a cache line


@dataclass(frozen=True)
class ParamSlice:
    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.stop].view(self.shape)


@dataclass(frozen=True)
class ParamLayout:
    """The order is: trained parameters, with the embedding table last among them, then a solved head.

    So the weights that a client trains are a prefix of the vector even when it cuts the table down to its own tokens.
    Frozen parameters and buffers have no place here, and so are never sent or averaged.
    """

    slots: dict[str, ParamSlice]
    trained: int  # the length of the prefix that takes gradients
    size: int
    table: ParamSlice | None  # the word embeddings, if they train
    head: tuple[ParamSlice, ParamSlice] | None  # the last layer's weight and bias, if they are solved
    bias: ParamSlice | None = None  # a new head's last bias, which thresholds move

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: slot.of(flat) for name, slot in self.slots.items()}

    def add_into(self, total: Tensor, values: Tensor, token_ids: Tensor | None, factor: float = 1.0) -> Tensor:
        """Add trained values, whose table may be cut down to `token_ids`, to a vector in which it is whole."""
        if self.table is None or token_ids is None:
            return total.add_(values, alpha=factor)
        start, width = self.table.start, self.table.shape[1]
        total[:start].add_(values[:start], alpha=factor)
        self.table.of(total).index_add_(0, token_ids.to(total.device), values[start:].view(-1, width), alpha=factor)
        return total

    def flatten(self, named: Mapping[str, Tensor], device: torch.device) -> Tensor:
        flat = zeros(self.size, device)
        for name, slot in self.slots.items():
            slot.of(flat).copy_(named[name].detach())
        return flat


def arrange(shapes: Mapping[str, tuple[int, ...]], table: str | None, head: tuple[str, str] | None) -> ParamLayout:
    solved = head or ()
    slots, stop, trained = {}, 0, 0
    for name in sorted(shapes, key=lambda name: (name in solved, name == table)):
        slots[name] = ParamSlice(-(-stop // _ALIGN) * _ALIGN, shapes[name])
        stop = slots[name].stop
        if name not in solved:
            trained = stop
    return ParamLayout(slots, trained, stop, slots[table] if table else None, head and (slots[head[0]], slots[head[1]]))


def zeros(size: int, device: torch.device) -> Tensor:
    """A flat buffer. On a CPU it comes from NumPy, which asks for huge pages and takes no memory until written."""
    if device.type != "cpu":
        return torch.zeros(size, device=device)
    spare = np.zeros(size + _ALIGN, np.float32)
    skip = -spare.ctypes.data // spare.itemsize % _ALIGN  # a BLAS library rounds differently at another alignment
    return torch.from_numpy(spare[skip : skip + size])
