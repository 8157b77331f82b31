"""One padding-free micro-batch, and what the fast path needs from a family of architectures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fedloom.models.fast import cpu_kernels
from fedloom.models.fast.attention import Pack, build_pack
from fedloom.models.tokens import Indices, Tokens, concat_ranges, index_tensor


@dataclass(frozen=True)
class Batch:
    """A micro-batch's tokens, with the indices and operations that a family's forward pass needs."""

    tokens: Tokens
    buckets: list[Indices]  # the sequences that attention pads together
    heads: int
    device: torch.device
    kernel: str
    gradient_checkpointing: bool
    word_embeddings: Callable[[np.ndarray], Tensor]  # of token ids
    cache: dict[str, Any] = field(default_factory=dict)  # what a family computes once for all of its layers

    @cached_property
    def pack(self) -> Pack:
        """Return the `Pack` of all tokens."""
        return build_pack(self.tokens.lengths, self.buckets, self.heads, self.device)

    @cached_property
    def first_token_pack(self) -> Pack:
        """Return the `Pack` for queries from each sequence's first token alone."""
        return build_pack(np.ones_like(self.tokens.lengths), self.buckets, self.heads, self.device)

    @cached_property
    def positions(self) -> Indices:
        """Return each token's position in its sequence."""
        return concat_ranges(np.zeros_like(self.tokens.lengths), self.tokens.lengths)

    @cached_property
    def output_tokens(self) -> Tensor:
        """Return the indices of the tokens whose outputs the loss needs. By default that is each sequence's first."""
        indices = np.repeat(self.tokens.starts, self.tokens.outputs)
        if self.tokens.output_positions is not None:
            indices = indices + self.tokens.output_positions
        return self.tensor(indices)

    @cached_property
    def decoder(self) -> "Batch":
        """Return the batch of the decoder's inputs, in the same buckets."""
        assert self.tokens.decoder_inputs is not None
        return replace(self, tokens=self.tokens.decoder_inputs, cache={})

    def tensor(self, indices: np.ndarray) -> Tensor:
        """Return an array of integers as a tensor on the batch's device."""
        return index_tensor(indices, self.device)

    def at_outputs(self, states: Tensor) -> Tensor:
        """Return only the states of `output_tokens`."""
        return states.index_select(0, self.output_tokens)

    def linear(self, layer: Any, inputs: Tensor) -> Tensor:
        """Return `layer(inputs)` for a linear layer, by the chosen kernel."""
        return cpu_kernels.linear(layer, inputs, self.kernel)

    def run_layer(self, forward: Callable[..., Tensor], *arguments: object) -> Tensor:
        """Return `forward(*arguments)`. Under gradient checkpointing, the backward pass computes it again."""
        if not (self.gradient_checkpointing and torch.is_grad_enabled()):
            return forward(*arguments)
        outputs: Tensor = checkpoint(forward, *arguments, use_reentrant=False)
        return outputs


class Family(Protocol):
    """The padding-free forward pass of related architectures, on their stock modules. States are (tokens, width).

    Each linear layer of a stack must be called by `Batch.linear`, since its gradient is not cleared for autograd.
    """

    heads: int

    @property
    def layers(self) -> Sequence[Any]:
        """Return the stack of transformer layers: the encoder's, where there is a decoder too."""

    def embed(self, batch: Batch) -> Tensor:
        """Return the first layer's input."""

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        """Return one layer's output. Unless a decoder follows, the last gives only that of `batch.output_tokens`."""

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Turn the stack's output into the input of the last linear layer: (outputs, features)."""
