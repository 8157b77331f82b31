"""The fast path's runner: padding-free batches, no output that the loss does not need, and frozen layers run once."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.models.device import Machine
from fedloom.models.fast.attention import bucket_by_length
from fedloom.models.fast.batch import Batch, PackedForward
from fedloom.models.fast.cpu_kernels import overwriting, thread_generator
from fedloom.models.fast.family import FamilyForward
from fedloom.models.flat_params import ParamSlice, zeros
from fedloom.models.runner import ModelRunner
from fedloom.models.tokens import Indices, Tokens, concat_ranges, starts_of
from fedloom.models.trainable import TrainableParams, is_linear, module_lists

_FLOAT_BYTES = 4
_LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}
_CHUNK_SIZE_STEP = 64  # outputs; so that bf16 pads little or nothing
_MIN_CHUNK_SIZE = 256
_LOGITS_COPIES = 3  # the logits, their softmax and its gradient


class _SubTable(NamedTuple):
    """The word embeddings of only some tokens."""

    token_ids: np.ndarray  # sorted
    weight: Tensor


class _FrozenOutputs(NamedTuple):
    """The last frozen layer's output for every row of a `Tokens`."""

    states: Tensor  # (states, width)
    starts: Indices  # of each row's states
    counts: Indices  # of each row's states

    def indices(self, rows: Indices) -> Indices:
        """Return the indices of these rows' states."""
        return concat_ranges(self.starts[rows], self.counts[rows])


class FastModelRunner(ModelRunner):
    """Runs a model through a padding-free forward pass. The results are the reference path's."""

    is_fast = True
    forward: PackedForward  # `choose_runner` tries each kind here, and leaves one that matches the stock model

    def __init__(self, model: Any, tokenizer: Any, trainable: TrainableParams, machine: Machine) -> None:
        super().__init__(model, tokenizer, trainable, machine)
        outputs_that_fit = _LOGITS_PER_CHUNK[self.device.type] // trainable.last.out_features
        self.logits_chunk_size = max(outputs_that_fit - outputs_that_fit % _CHUNK_SIZE_STEP, _MIN_CHUNK_SIZE)
        self._frozen_cache: WeakKeyDictionary[Tokens, _FrozenOutputs] = WeakKeyDictionary()
        self._sub_table: _SubTable | None = None  # set within `used_embeddings`

    def set_gradient_checkpointing(self, wanted: bool) -> None:
        """Recompute activations in the backward pass, if that is wanted. Every forward pass can."""
        self.gradient_checkpointing = wanted

    @property
    def can_run_in_threads(self) -> bool:
        """Whether `copy_for_thread` gives runners that can train at the same time.

        A stock forward pass, and gradient checkpointing, use torch's global generator, which threads cannot share.
        """
        is_hand_written = isinstance(self.forward, FamilyForward)
        return self.device.type == "cpu" and is_hand_written and not self.gradient_checkpointing

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the generator that dropout draws from in this thread, and restore its state afterwards."""
        if thread_generator.get() is None:
            with super().seeded(seed):
                yield
            return
        token = thread_generator.set(torch.Generator().manual_seed(seed))
        try:
            yield
        finally:
            thread_generator.reset(token)

    def trained_parameters(self) -> dict[Tensor, int]:
        """Return the weights that take gradients, and where each one's gradient starts in `gradient`."""
        starts = super().trained_parameters()
        if self._sub_table and self.layout.table:
            starts[self._sub_table.weight] = self.layout.table.start
        return starts

    def frozen_bytes(self, tokens: Tokens) -> int:
        """Return the bytes that caching the frozen layers' outputs would take, or 0 if no layer is frozen."""
        if not self.trainable.frozen_layers:
            return 0
        return int(self._frozen_state_counts(tokens).sum()) * _FLOAT_BYTES * self.trainable.shape.width

    def logits_chunk_bytes(self, output_count: float) -> float:
        """Return the bytes of one chunk's logits, their softmax and its gradient."""
        chunk_size = min(self.logits_chunk_size, output_count)
        return _LOGITS_COPIES * _FLOAT_BYTES * chunk_size * self.trainable.last.out_features

    @contextmanager
    def used_embeddings(self, tokens: Tokens, rows: Indices) -> Iterator[tuple[Tensor | None, int]]:
        """Train a copy of only those embeddings that the rows use, and yield their ids and the gradient's length.

        The copy lies in `working`, where the whole table would start.
        """
        table = self.layout.table
        if table is None:
            yield None, self.layout.trained
            return
        used_ids = tokens.distinct_ids(rows)
        token_ids = self._tensor(used_ids)
        slot = ParamSlice(table.start, (len(used_ids), table.shape[1]))
        weight = torch.index_select(table.of(self.weights), 0, token_ids, out=slot.of(self.working))
        weight = weight.detach().requires_grad_()
        weight.grad = slot.of(self.gradient)
        self._sub_table = _SubTable(used_ids, weight)
        try:
            yield token_ids, slot.stop
        finally:
            self._sub_table = None

    @contextmanager
    def new_gradient(self, size: int) -> Iterator[None]:
        """Start a new gradient, but clear only the parts that the first backward pass will not overwrite."""
        start = 0
        for _, slot in self._overwritten_weights:
            self.gradient[start : slot.start].zero_()
            start = slot.stop
        self.gradient[start:size].zero_()
        with overwriting([weight for weight, _ in self._overwritten_weights]):
            yield

    @cached_property
    def _overwritten_weights(self) -> list[tuple[Tensor, ParamSlice]]:
        """Return the trained weights whose gradients need no clearing: on a CPU, the stacks' linear layers'."""
        if self.device.type != "cpu":
            return []
        stacks = module_lists(self.model)
        linear_weights = {module.weight for stack in stacks for module in stack.modules() if is_linear(module)}
        overwritten = []
        for name, slot in self.layout.slots.items():
            weight = self.parameters[name]
            if weight in linear_weights and weight.requires_grad and "lora_" not in name:
                overwritten.append((weight, slot))
        return overwritten

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits of these features."""
        if not self.trainable.is_generative:
            return super().logits(features)
        with self.autocast():
            return self.forward.logits(features).float()

    def _rows_that_fit(self, sizes: Indices) -> int:
        return int(np.searchsorted(np.cumsum(sizes), self.micro_batch_tokens, side="right"))

    def _forward(self, tokens: Tokens, rows: Indices, sequences: Tokens) -> Tensor:
        batch = self._batch(sequences)
        with self.autocast():
            frozen_states = None
            if self.caches_frozen and not self.exact:
                cached = self._frozen_outputs(tokens)
                frozen_states = cached.states[self._tensor(cached.indices(rows))]
            elif self.trainable.frozen_layers:
                frozen_states = self.forward.frozen_states(batch)
            return self.forward.features(batch, frozen_states)

    def _batch(self, sequences: Tokens) -> Batch:
        return Batch(
            tokens=sequences,
            buckets=bucket_by_length(sequences.lengths, self.device),
            heads=self.model.config.num_attention_heads,
            device=self.device,
            kernel=self.machine.kernel,
            gradient_checkpointing=self.gradient_checkpointing,
            word_embeddings=self._word_embeddings,
        )

    def _word_embeddings(self, ids: np.ndarray) -> Tensor:
        stock = self.model.get_input_embeddings()
        if self._sub_table is None:  # a sparse gradient spares a pass over the whole table
            return F.embedding(self._tensor(ids), stock.weight, stock.padding_idx, sparse=stock.weight.is_cpu).float()
        used_ids, weight = self._sub_table
        padding_rows = np.flatnonzero(used_ids == stock.padding_idx)
        padding_idx = int(padding_rows[0]) if len(padding_rows) else None
        return F.embedding(self._tensor(np.searchsorted(used_ids, ids)), weight, padding_idx)

    def _frozen_state_counts(self, tokens: Tokens) -> Indices:
        """Return how many states the frozen layers leave of each row. A model's last layer gives only its outputs."""
        is_last_layer_frozen = self.trainable.frozen_layers == self.trainable.shape.depth
        if not is_last_layer_frozen or tokens.decoder_inputs is not None:
            return tokens.lengths
        if tokens.window:
            _, window_counts = tokens.by_window()
            return window_counts
        return tokens.outputs

    @torch.no_grad()
    def _frozen_outputs(self, tokens: Tokens) -> _FrozenOutputs:
        """Return the frozen layers' outputs, from the cache after the first call.

        That call runs all rows, since a row's rounding depends on its batch, which must not depend on where a run was
        resumed.
        """
        if tokens in self._frozen_cache:
            return self._frozen_cache[tokens]
        flat = zeros(self.frozen_bytes(tokens) // _FLOAT_BYTES, self.device)
        counts = self._frozen_state_counts(tokens)
        outputs = _FrozenOutputs(flat.view(-1, self.trainable.shape.width), starts_of(counts), counts)
        for rows in self.micro_batches(tokens, np.arange(len(tokens))):
            sequences = tokens.take(rows)
            if tokens.window:
                sequences, _ = sequences.by_window()
            hidden = self.forward.frozen_states(self._batch(sequences))
            outputs.states[self._tensor(outputs.indices(rows))] = hidden.float()
        self._frozen_cache[tokens] = outputs
        return outputs
