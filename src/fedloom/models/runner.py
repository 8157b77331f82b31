"""Run the model that all of a process's clients share, on the reference path."""

import copy
import gc
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedloom.errors import is_out_of_memory
from fedloom.models.device import Machine
from fedloom.models.flat_params import zeros
from fedloom.models.load import seeded
from fedloom.models.padding import padded_forward, padded_inputs
from fedloom.models.tokens import Indices, Tokens, concat_ranges, index_tensor, longest_first, starts_of
from fedloom.models.trainable import TrainableParams

TRAINING_COST = 3  # a forward and a backward pass, counted in forward passes
_DEFAULT_MICRO_BATCH_TOKENS = 2048
_MIN_LOGITS_CHUNK_SIZE = 64
_UNLIMITED = 2**62

Result = TypeVar("Result")
# It is given some outputs' features and their indices among all outputs, and returns a row for each.
Reducer = Callable[[Tensor, Indices], Tensor]

logger = logging.getLogger(__name__)


class ModelRunner:
    """Runs a model whose parameters are views of a flat vector, so that changing its weights copies nothing."""

    is_fast = False  # whether this is the fast path, which also takes shortcuts in training

    def __init__(self, model: Any, tokenizer: Any, trainable: TrainableParams, machine: Machine) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.trainable = trainable
        self.machine = machine
        self.layout = trainable.layout
        self.device = machine.device
        self.on_work: Callable[[int], None] = lambda tokens: None  # told the cost of each pass, for a progress bar
        self.path_note: str | None = None  # which path this is and why, where the run should say so
        self.exact = False  # compute in fp32, unless the frozen weights are stored in bf16
        self.micro_batch_tokens = _DEFAULT_MICRO_BATCH_TOKENS  # `memory.fit_to_memory` sets this and the next two
        self.gradient_checkpointing = False
        self.parallel_clients = 1  # the most simulated clients that may train at once, each in a thread
        self.logits_chunk_size = _UNLIMITED  # outputs whose logits are computed together
        self.caches_frozen = False  # whether the frozen layers' outputs are kept; see `decide_frozen_cache`
        self._buffers: dict[tuple[str, int], Tensor] = {}

        self.parameters = {name: model.get_parameter(name) for name in self.layout.slots}
        self.weights = self.layout.flatten(self.parameters, torch.device("cpu")).to(self.device)
        self._point_parameters_at_weights()
        # Frozen tensors may be mapped from the model's file, at whatever alignment they have there.
        in_flat_vector = set(self.parameters.values())
        for tensor in [*model.parameters(), *model.buffers()]:
            if tensor not in in_flat_vector:
                tensor.data = tensor.data.to(self.device, copy=True)
        self.bf16_weights = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())

    def options(self) -> dict[str, object]:
        """Return the options that pin what was chosen for this machine."""
        checkpointing = "on" if self.gradient_checkpointing else "off"
        return self.machine.options() | {"micro_batch": self.micro_batch_tokens, "checkpointing": checkpointing}

    def bind(self, weights: Tensor) -> None:
        """Compute with these weights from now on."""
        if weights is not self.weights:
            self.weights = weights.to(self.device)
            self._point_parameters_at_weights()

    def _point_parameters_at_weights(self) -> None:
        for name, view in self.layout.named(self.weights).items():
            self.parameters[name].data = view

    @cached_property
    def gradient(self) -> Tensor:
        """Return the flat buffer for gradient accumulation. Each parameter's `grad` is a view of it."""
        flat = zeros(self.layout.trained, self.device)
        for name, parameter in self.parameters.items():
            if parameter.requires_grad:
                parameter.grad = self.layout.slots[name].of(flat)
        return flat

    def trained_parameters(self) -> dict[Tensor, int]:
        """Return the weights that take gradients, and where each one's gradient starts in `gradient`."""
        slots = self.layout.slots
        return {weight: slots[name].start for name, weight in self.parameters.items() if weight.requires_grad}

    @cached_property
    def working(self) -> Tensor:
        """Return the buffer for the weights that one client changes."""
        return zeros(self.layout.size, self.device)

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the buffers for one client's optimiser state."""
        return zeros(self.layout.trained, self.device), zeros(self.layout.trained, self.device)

    def buffer(self, name: str, size: int | None = None) -> Tensor:
        """Return a vector that every client reuses, by default as long as the weights that train.

        A new one for each client would fragment the heap.
        """
        if size is None:
            size = self.layout.trained
        if (name, size) not in self._buffers:
            self._buffers[name, size] = zeros(size, self.device)
        return self._buffers[name, size]

    @contextmanager
    def new_gradient(self, size: int) -> Iterator[None]:
        """Make the first `size` values of `gradient` the sum of the backward passes that run within."""
        self.gradient[:size].zero_()
        yield

    @contextmanager
    def training(self, seed: int) -> Iterator[None]:
        """Turn dropout on, with masks drawn from this seed."""
        try:
            for module in self.trainable.train_mode_modules:
                module.training = True
            with self.seeded(seed):
                yield
        finally:
            self.model.eval()

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the generator that dropout draws from, and restore its state afterwards."""
        with seeded(self.device, seed):
            yield

    @property
    def can_run_in_threads(self) -> bool:
        """Whether `copy_for_thread` gives runners that can train at the same time."""
        return False

    def copy_for_thread(self) -> Self:
        """Return a runner with its own modules and buffers, which shares this one's weights."""
        shared: dict[int, object] = {id(tensor): tensor for tensor in self.model.buffers()}
        for parameter in self.model.parameters():
            shared[id(parameter)] = torch.nn.Parameter(parameter.data, parameter.requires_grad)
        for kept in (self.weights, self.tokenizer, self.on_work, self.layout):
            shared[id(kept)] = kept
        without_buffers = copy.copy(self)
        without_buffers._buffers = {}
        for name in ("gradient", "working", "moments"):
            vars(without_buffers).pop(name, None)
        return copy.deepcopy(without_buffers, shared)

    @contextmanager
    def exactly(self, exact: bool = True) -> Iterator[None]:
        """Compute as the exported model does: with no autocast that its weights do not need, and no cache."""
        self.exact = exact
        try:
            yield
        finally:
            self.exact = False

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context that computes in bf16 if the weights or the chosen precision call for it."""
        use_autocast = self.bf16_weights or (self.machine.precision == "bf16" and not self.exact)
        return torch.autocast(self.device.type, torch.bfloat16, enabled=use_autocast)

    @contextmanager
    def used_embeddings(self, tokens: Tokens, rows: Indices) -> Iterator[tuple[Tensor | None, int]]:
        """Yield the ids of the embeddings that train on these rows (None for all), and the gradient's length."""
        yield None, self.layout.trained

    def set_gradient_checkpointing(self, wanted: bool) -> None:
        """Recompute activations in the backward pass, if that is wanted and the model can."""
        self.gradient_checkpointing = wanted and self.model.supports_gradient_checkpointing
        if self.gradient_checkpointing:
            # All of transformers 5 has this name, but later versions warn that version 6 will not.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self.model.gradient_checkpointing_enable()

    def frozen_bytes(self, tokens: Tokens) -> int:
        """Return the bytes that caching the frozen layers' outputs would take, or 0 if this runner cannot."""
        return 0

    def frozen_cache_bytes(self, token_sets: Iterable[Tokens], cache_mb: float) -> int:
        """Return the bytes of the frozen layers' outputs for all these sets, or 0 if they pass `cache_mb`."""
        needed = sum(self.frozen_bytes(tokens) for tokens in token_sets)
        if needed > cache_mb * 1e6:
            return 0
        return needed

    def decide_frozen_cache(self, token_sets: Iterable[Tokens], cache_mb: float) -> None:
        """Cache the frozen layers' outputs from now on if there are any, and those of these sets fit `cache_mb`."""
        self.caches_frozen = self.frozen_cache_bytes(token_sets, cache_mb) > 0

    def logits_chunk_bytes(self, output_count: float) -> float:
        """Return the bytes that logits take beyond `memory.token_bytes`, in a pass with this many outputs."""
        return 0

    def within_memory(self, work: Callable[[], Result]) -> Result:
        """Return `work()`. Each time that memory runs out, halve the micro-batches and start it again.

        The smaller size stays. The error is raised once a micro-batch can be no smaller, which is one row.
        """
        while True:
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or self.micro_batch_tokens == 1:
                    raise
            # The error's traceback held the failed pass's tensors until here.
            self.halve_micro_batches()

    def halve_micro_batches(self) -> None:
        """Free what a pass that ran out of memory has left, and make later passes half as large."""
        gc.collect()
        torch.cuda.empty_cache()
        self.micro_batch_tokens //= 2
        self.logits_chunk_size = max(self.logits_chunk_size // 2, _MIN_LOGITS_CHUNK_SIZE)
        logger.warning("Memory ran out. Trying again with --micro-batch %d.", self.micro_batch_tokens)

    def micro_batches(self, tokens: Tokens, rows: Indices) -> Iterator[Indices]:
        """Yield the rows, longest first, in batches of at most `micro_batch_tokens` tokens or else of one row."""
        remaining = rows[longest_first(tokens.sizes[rows])]
        while len(remaining):
            candidates = remaining[: self.micro_batch_tokens]  # a row has at least one token
            count = max(1, self._rows_that_fit(tokens.sizes[candidates]))
            yield remaining[:count]
            remaining = remaining[count:]

    def _rows_that_fit(self, sizes: Indices) -> int:
        """Return how many rows of these falling sizes make a micro-batch. Each is padded to the first one's size."""
        return self.micro_batch_tokens // int(sizes[0])

    def features(self, tokens: Tokens, rows: Indices) -> Tensor:
        """Run one micro-batch, and return what `logits` takes: a row for each output.

        For a classifier or a tagger, that is the input of the last layer.
        """
        if tokens.window:
            windows, window_counts = tokens.take(rows).by_window()
            window_features = self._forward(tokens, rows, windows).float()
            features = self._mean_of_windows(window_features, windows.lengths, window_counts)
        else:
            features = self._forward(tokens, rows, tokens.take(rows)).float()
        passes = TRAINING_COST if torch.is_grad_enabled() else 1
        self.on_work(int(tokens.sizes[rows].sum()) * passes)
        return features

    def _mean_of_windows(self, features: Tensor, lengths: Indices, window_counts: Indices) -> Tensor:
        """Return the mean of each row's windows. Under mean pooling, each counts by its number of tokens."""
        if self.trainable.pools_mean:
            row_lengths = np.add.reduceat(lengths, starts_of(window_counts))
            weights = lengths / np.repeat(row_lengths / window_counts, window_counts)
            features = features * torch.from_numpy(weights).to(features)[:, None]
        return torch.stack([group.mean(0) for group in features.split(window_counts.tolist())])

    def _forward(self, tokens: Tokens, rows: Indices, sequences: Tokens) -> Tensor:
        """Return the features of `sequences`, which are those rows of `tokens` with a row for each window."""
        with self.autocast():
            return padded_forward(self.model, self.trainable, sequences, self.pad_id, self.device)

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits of these features. On this path, a generative model's features are its logits already."""
        if self.trainable.is_generative:
            return features
        logits: Tensor = self.trainable.last(features)
        return logits

    def feature_batches(self, tokens: Tokens, rows: Indices) -> Iterator[tuple[Tensor, Indices]]:
        """Yield the features of these rows' outputs, in chunks, with their indices among all outputs."""
        remaining = rows[longest_first(tokens.sizes[rows])]

        def run_next_batch() -> tuple[Indices, Tensor]:
            batch = next(self.micro_batches(tokens, remaining[: self.micro_batch_tokens]))
            return batch, self.features(tokens, batch)

        while len(remaining):
            batch, features = self.within_memory(run_next_batch)
            remaining = remaining[len(batch) :]
            indices = tokens.output_indices(batch)
            for start in range(0, len(indices), self.logits_chunk_size):
                chunk = slice(start, start + self.logits_chunk_size)
                yield features[chunk], indices[chunk]

    def infer(self, tokens: Tokens, rows: Indices, reduce: Reducer | None = None, *, exact: bool = False) -> Tensor:
        """Return the features of any number of rows' outputs, in the order given, with no gradient.

        `reduce` turns each chunk of features into something smaller, which is returned instead. If memory runs out, it
        may be called again for the same outputs.
        """
        return self.within_memory(lambda: self._infer(tokens, rows, reduce, exact))

    @torch.no_grad()
    def _infer(self, tokens: Tokens, rows: Indices, reduce: Reducer | None, exact: bool) -> Tensor:
        order = longest_first(tokens.sizes[rows])
        output_counts = tokens.outputs[rows]
        destinations = concat_ranges(starts_of(output_counts)[order], output_counts[order])
        result = None
        done = 0
        with self.exactly(exact):
            for features, indices in self.feature_batches(tokens, rows[order]):
                values = reduce(features, indices) if reduce else features
                if result is None:
                    result = values.new_empty(len(destinations), *values.shape[1:])
                result[self._tensor(destinations[done : done + len(values)])] = values
                done += len(values)
        if result is None:
            return torch.empty(0, self.trainable.last.in_features, device=self.device)
        return result

    def padded(self, tokens: Tokens, *, pad_left: bool = False) -> dict[str, Tensor]:
        """Return the stock model's inputs for these rows."""
        return padded_inputs(tokens, self.pad_id, self.device, pad_left=pad_left)

    @property
    def pad_id(self) -> int:
        """Return the token id that pads a batch."""
        return self.tokenizer.pad_token_id or 0

    def _tensor(self, indices: np.ndarray) -> Tensor:
        return index_tensor(indices, self.device)
