"""The gradient of each client in a packed batch, from one backward pass.

No client's whole gradient is ever held. It is computed in blocks that fit a CPU's cache, and each block is used up
before the next is computed. For a client with a hundred tokens, that takes fewer operations than a ghost norm.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.models.fast import cpu_kernels
from fedloom.models.fast.recording import LayerRecorder, Segments
from fedloom.models.tokens import Indices, Tokens

_BLOCK_VALUES = {"cpu": 2**19 + 2**17, "cuda": 2**26}


class Block(NamedTuple):
    """The same range of the flat gradient, for one or more consecutive clients."""

    clients: slice
    start: int  # in the flat gradient
    values: Tensor  # (clients, size). The caller may change them, and the next block overwrites them


class ClientGradients(LayerRecorder):
    """Keeps each layer's inputs and output gradients in a recorded pass, and computes clients' gradients from them."""

    _dtypes = (torch.float32, torch.bfloat16)

    def __init__(self, starts: Mapping[Tensor, int], tokens: Tokens, clients: Indices) -> None:
        """`starts` says where each weight that trains lies in the flat gradient, and `clients` whose each row is."""
        super().__init__(list(starts), tokens, clients)
        self._starts = starts
        self._sources: list[Callable[[Sequence[int]], Iterator[Block]]] = []  # one for each weight

    def blocks(self, clients: Sequence[int]) -> Iterator[Block]:
        """Yield all parts of these clients' gradients. A block may hold other clients' parts too."""
        for source in self._sources:
            yield from source(clients)

    def _keep_vector(self, weight: Any, inputs: Tensor | None, segments: Segments, gradient: Tensor) -> None:
        if inputs is not None:
            gradient = gradient * inputs
        by_client = segments.membership @ gradient.float()
        self._sources.append(partial(_vector_blocks, self._starts[weight], by_client))

    def _keep_matrix(
        self, weight: Any, inputs: Tensor, is_transposed: bool, segments: Segments, gradient: Tensor
    ) -> None:
        if is_transposed:
            source = partial(_matrix_blocks, self._starts[weight], inputs, gradient, segments)
        else:
            source = partial(_matrix_blocks, self._starts[weight], gradient, inputs, segments)
        self._sources.append(source)

    def _keep_table(self, weight: Any, ids: Tensor, segments: Segments, gradient: Tensor) -> None:
        self._sources.append(partial(_table_blocks, self._starts[weight], ids, gradient.float(), segments))


def _vector_blocks(start: int, by_client: Tensor, clients: Sequence[int]) -> Iterator[Block]:
    yield Block(slice(0, len(by_client)), start, by_client.clone())


def _matrix_blocks(
    start: int, left: Tensor, right: Tensor, segments: Segments, clients: Sequence[int]
) -> Iterator[Block]:
    """Yield each client's leftᵀ right, some rows at a time."""
    width = right.shape[1]
    rows_per_block = max(_BLOCK_VALUES[left.device.type] // width, 1)
    for left_part in left.split(rows_per_block, dim=1):
        block = torch.empty(left_part.shape[1], width, device=left.device)
        for client in clients:
            own = segments.slices[client]
            cpu_kernels.write_product(left_part[own], right[own], block)
            yield Block(slice(client, client + 1), start, block.view(1, -1))
        start += block.numel()


def _table_blocks(
    start: int, ids: Tensor, gradient: Tensor, segments: Segments, clients: Sequence[int]
) -> Iterator[Block]:
    """Yield each client's gradient of a table, up to the last row that any client uses."""
    block = gradient.new_empty(int(ids.max()) + 1, gradient.shape[1])
    for client in clients:
        own = segments.slices[client]
        block.zero_().index_add_(0, ids[own], gradient[own])
        yield Block(slice(client, client + 1), start, block.view(1, -1))
