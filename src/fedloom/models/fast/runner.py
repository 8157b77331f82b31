"""The resident model on the fast path: no padding, no output that the loss does not read, frozen layers once."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from fedloom.models.device import Machine
from fedloom.models.fast.attention import bucketed
from fedloom.models.fast.batch import Batch, Family
from fedloom.models.fast.cpu_kernels import linear, overwriting
from fedloom.models.flat_params import ParamSlice, zeros
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices, Tokens, runs, starts_of
from fedloom.models.trainable import TrainableParams

_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**28}


class FastModelRunner(ModelRunner):
    is_fast = True

    def __init__(
        self, model: Any, tokenizer: Any, trainable: TrainableParams, machine: Machine, family: Family
    ) -> None:
        super().__init__(model, tokenizer, trainable, machine)
        self.family = family
        fitting = _LOGITS_AT_ONCE[self.device.type] // trainable.last.out_features
        self.logits_chunk_size = max(fitting - fitting % 64, 256)  # so that bf16 pads little or nothing
        self._frozen: WeakKeyDictionary[Tokens, tuple[Tensor, Indices]] = WeakKeyDictionary()
        self._cut: tuple[np.ndarray, Tensor] | None = None  # the token ids and the table of `used_embeddings`

    def frozen_bytes(self, tokens: Tokens) -> int:
        return int(self._states(tokens).sum()) * 4 * self.trainable.shape.width if self.trainable.frozen_layers else 0

    def logits_chunk_bytes(self, output_count: float) -> float:
        """Return the bytes of one chunk's logits, their softmax and its gradient."""
        return 3 * 4 * min(self.logits_chunk_size, output_count) * self.trainable.last.out_features

    def _states(self, tokens: Tokens) -> Indices:
        """How many states the frozen layers leave of each row."""
        if self.trainable.frozen_layers != len(self.family.layers) or tokens.answers is not None:
            return tokens.lengths
        return tokens.by_window()[1] if tokens.window else tokens.outputs

    @contextmanager
    def used_embeddings(self, tokens: Tokens, rows: Indices) -> Iterator[tuple[Tensor | None, int]]:
        """Train a copy of only those embeddings that the rows use, at the start of the table's place in `working`."""
        if (whole := self.layout.table) is None:
            yield None, self.layout.trained
            return
        used = tokens.distinct_ids(rows)
        token_ids, slot = self._tensor(used), ParamSlice(whole.start, (len(used), whole.shape[1]))
        table = torch.index_select(whole.of(self.weights), 0, token_ids, out=slot.of(self.working))
        table = table.detach().requires_grad_()
        table.grad = slot.of(self.gradient)
        self._cut = used, table
        try:
            yield token_ids, slot.stop
        finally:
            self._cut = None

    @contextmanager
    def new_gradient(self, size: int) -> Iterator[None]:
        start = 0
        for _, slot in self._matrices:
            self.gradient[start : slot.start].zero_()
            start = slot.stop
        self.gradient[start:size].zero_()
        with overwriting([weight for weight, _ in self._matrices]):
            yield

    @cached_property
    def _matrices(self) -> list[tuple[Tensor, ParamSlice]]:
        """The trained weights whose gradients `linear` alone writes: on a CPU, those of the stacks' linear layers."""
        if self.device.type != "cpu":
            return []
        stacks = [part for part in self.model.modules() if isinstance(part, nn.ModuleList)]
        own = {part.weight for stack in stacks for part in stack.modules() if isinstance(part, nn.Linear | Conv1D)}
        named = [(self.parameters[name], slot) for name, slot in self.layout.slots.items() if "lora_" not in name]
        return [(weight, slot) for weight, slot in named if weight in own and weight.requires_grad]

    def logits(self, features: Tensor) -> Tensor:
        if not self.trainable.is_generative:
            return super().logits(features)
        with self.precision():
            logits = linear(self.trainable.last, features, self.machine.kernel).float()
        return logits if (bias := getattr(self.model, "final_logits_bias", None)) is None else logits + bias

    def _rows_that_fit(self, sizes: Indices) -> int:
        return int(np.searchsorted(np.cumsum(sizes), self.micro_batch_tokens, side="right"))

    def _forward(self, tokens: Tokens, rows: Indices, sequences: Tokens) -> Tensor:
        frozen, batch = self.trainable.frozen_layers or 0, self._batch(sequences)
        with self.precision():
            if self.caches_frozen and not self.exact:
                states, counts = self._frozen_outputs(tokens)
                hidden = states[self._tensor(runs(starts_of(counts)[rows], counts[rows]))]
            else:
                hidden = self._layers(self.family.embed(batch), batch, 0, frozen)
            return self.family.finish(self._layers(hidden, batch, frozen, None), batch)

    def _batch(self, sequences: Tokens) -> Batch:
        buckets, machine = bucketed(sequences.lengths, self.device), self.machine
        return Batch(
            sequences,
            buckets,
            self.family.heads,
            self.device,
            machine.kernel,
            self.gradient_checkpointing,
            self._look_up,
        )

    def _layers(self, hidden: Tensor, batch: Batch, start: int, stop: int | None) -> Tensor:
        for layer in self.family.layers[start:stop]:
            hidden = batch.run(self.family.layer, layer, hidden, batch)
        return hidden

    @torch.no_grad()
    def _frozen_outputs(self, tokens: Tokens) -> tuple[Tensor, Indices]:
        # All rows at once: a row's rounding depends on its batch, which must not depend on where a run was resumed.
        if tokens not in self._frozen:
            states = zeros(self.frozen_bytes(tokens) // 4, self.device).view(-1, self.trainable.shape.width)
            counts = self._states(tokens)
            starts = starts_of(counts)
            for rows in self.micro_batches(tokens, np.arange(len(tokens))):
                batch = self._batch(tokens.take(rows).by_window()[0] if tokens.window else tokens.take(rows))
                hidden = self._layers(self.family.embed(batch), batch, 0, self.trainable.frozen_layers)
                states[self._tensor(runs(starts[rows], counts[rows]))] = hidden.float()
            self._frozen[tokens] = states, counts
        return self._frozen[tokens]

    def _look_up(self, ids: np.ndarray) -> Tensor:
        stock = self.model.get_input_embeddings()
        if self._cut is None:  # a sparse gradient spares a pass over the whole table
            return F.embedding(self._tensor(ids), stock.weight, stock.padding_idx, sparse=stock.weight.is_cpu).float()
        used, table = self._cut
        padding_row = next(iter(np.flatnonzero(used == stock.padding_idx).tolist()), None)
        return F.embedding(self._tensor(np.searchsorted(used, ids)), table, padding_row)
