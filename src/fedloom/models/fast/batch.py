"""One micro-batch as a family sees it, and what the fast path needs from a family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fedloom.models.fast.attention import Pack, pack
from fedloom.models.fast.cpu_kernels import linear
from fedloom.models.tokens import Indices, Tokens, runs, starts_of


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    buckets: list[Indices]
    heads: int
    device: torch.device
    kernel: str
    checkpointing: bool
    look_up: Callable[[np.ndarray], Tensor]  # the word embeddings of token ids
    shared: dict[str, Any] = field(default_factory=dict)  # what a family works out once for all of its layers

    @cached_property
    def pack(self) -> Pack:
        return pack(self.tokens.lengths, self.buckets, self.heads, self.device)

    @cached_property
    def firsts(self) -> Pack:
        """For attending from each sequence's first token alone."""
        return pack(np.ones_like(self.tokens.lengths), self.buckets, self.heads, self.device)

    @cached_property
    def positions(self) -> Indices:
        return runs(np.zeros_like(self.tokens.lengths), self.tokens.lengths)

    @cached_property
    def reads(self) -> Tensor:
        """The tokens whose outputs the loss reads."""
        places = np.repeat(starts_of(self.tokens.lengths), self.tokens.outputs)
        return self.tensor(places if self.tokens.reads is None else places + self.tokens.reads)

    @cached_property
    def answers(self) -> "Batch":
        """The decoder's side."""
        assert self.tokens.answers is not None
        return replace(self, tokens=self.tokens.answers, shared={})

    def tensor(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(indices, np.int64)).to(self.device)

    def through(self, layer: Any, inputs: Tensor) -> Tensor:
        return linear(layer, inputs, self.kernel)

    def run(self, step: Callable[..., Tensor], *arguments: object) -> Tensor:
        """One layer. Under checkpointing its activations are dropped, and computed again for the backward pass."""
        if not (self.checkpointing and torch.is_grad_enabled()):
            return step(*arguments)
        outputs: Tensor = checkpoint(step, *arguments, use_reentrant=False)
        return outputs


class Family(Protocol):
    """States are (tokens, width). The stack of `layers` is an encoder's where there is a decoder too.

    Each linear layer of a stack must be called by `Batch.through`, since its gradient is not cleared for autograd.
    """

    heads: int

    @property
    def layers(self) -> Sequence[Any]: ...

    def embed(self, batch: Batch) -> Tensor: ...

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        """Unless a decoder follows, the last layer gives only the states at `batch.reads`."""

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        """From the stack's states to the features that enter the last linear layer: (outputs, features)."""
