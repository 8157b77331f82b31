"""The one resident model, on the reference path: the stock forward pass over padded batches."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedloom.errors import is_out_of_memory
from fedloom.models.device import Machine
from fedloom.models.flat_params import zeros
from fedloom.models.load import seeded
from fedloom.models.tokens import Indices, Tokens, runs, starts_of
from fedloom.models.trainable import TrainableParams

TRAINING_COST = 3  # a forward and a backward pass, counted in forward passes
_FEWEST_OUTPUTS = 64  # whose logits are computed together

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class ModelRunner:
    """A model whose parameters are views of a flat vector, so that changing its weights copies nothing."""

    is_fast = False  # whether this is the fast path, which also takes shortcuts in training

    def __init__(self, model: Any, tokenizer: Any, trainable: TrainableParams, machine: Machine) -> None:
        self.model, self.tokenizer, self.trainable, self.machine = model.eval(), tokenizer, trainable, machine
        self.layout, self.device = trainable.layout, machine.device
        self.on_work: Callable[[int], None] = lambda tokens: None  # told the cost of each pass, for a progress bar
        self.exact = False  # run in fp32, unless the frozen weights are stored in bf16
        self.micro_batch_tokens, self.gradient_checkpointing = (
            2048,
            False,
        )  # `memory.fit` sets the size of a pass, and checkpointing
        self.logits_chunk_size = 2**62  # whose logits are computed together
        self.caches_frozen = False  # whether the frozen layers' outputs are kept; see `decide_frozen_cache`
        self.parameters = {name: model.get_parameter(name) for name in self.layout.slots}
        self.weights = self.layout.flatten(self.parameters, torch.device("cpu")).to(self.device)
        self._point_at(self.weights)
        self._buffers: dict[tuple[str, int], Tensor] = {}
        # Frozen tensors may be mapped from the model's file, at whatever alignment they have there.
        for tensor in [*model.parameters(), *model.buffers()]:
            if not any(tensor is parameter for parameter in self.parameters.values()):
                tensor.data = tensor.data.to(self.device, copy=True)
        self.bf16_weights = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())

    def options(self) -> dict[str, object]:
        """The options that pin what was chosen for this machine."""
        passes = {
            "micro_batch": self.micro_batch_tokens,
            "checkpointing": "on" if self.gradient_checkpointing else "off",
        }
        return self.machine.options() | passes

    def bind(self, weights: Tensor) -> None:
        """Compute with these weights from now on."""
        if weights is not self.weights:
            self.weights = weights.to(self.device)
            self._point_at(self.weights)

    def _point_at(self, weights: Tensor) -> None:
        for name, view in self.layout.named(weights).items():
            self.parameters[name].data = view

    @cached_property
    def gradient(self) -> Tensor:
        """Where backward passes add up, in the layout's order."""
        flat = zeros(self.layout.trained, self.device)
        for name, parameter in self.parameters.items():
            if parameter.requires_grad:
                parameter.grad = self.layout.slots[name].of(flat)
        return flat

    @contextmanager
    def new_gradient(self, size: int) -> Iterator[None]:
        """Afterwards the first `size` values of `gradient` are the sum of the backward passes made within."""
        self.gradient[:size].zero_()
        yield

    @cached_property
    def working(self) -> Tensor:
        """Room for the weights that one client changes."""
        return zeros(self.layout.size, self.device)

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """Room for one client's optimiser state."""
        return zeros(self.layout.trained, self.device), zeros(self.layout.trained, self.device)

    def buffer(self, name: str, size: int | None = None) -> Tensor:
        """Return a vector that every client reuses, by default as long as the weights that train.

        A new one for each client would fragment the heap.
        """
        size = self.layout.trained if size is None else size
        if (name, size) not in self._buffers:
            self._buffers[name, size] = zeros(size, self.device)
        return self._buffers[name, size]

    @contextmanager
    def training(self, seed: int) -> Iterator[None]:
        """Turn dropout on, drawing from this seed."""
        try:
            for module in self.trainable.dropping:
                module.training = True
            with seeded(self.device, seed):
                yield
        finally:
            self.model.eval()

    @contextmanager
    def used_embeddings(self, tokens: Tokens, rows: Indices) -> Iterator[tuple[Tensor | None, int]]:
        """Yield the ids of the embeddings that train on these rows (None for all), and the gradient's length."""
        yield None, self.layout.trained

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
            gc.collect()
            torch.cuda.empty_cache()
            self.micro_batch_tokens //= 2
            self.logits_chunk_size = max(self.logits_chunk_size // 2, _FEWEST_OUTPUTS)
            logger.warning("Memory ran out. Trying again with --micro-batch %d.", self.micro_batch_tokens)

    def micro_batches(self, tokens: Tokens, rows: Indices) -> Iterator[Indices]:
        """The rows, longest first, in runs that fit the budget of tokens."""
        rows = rows[np.argsort(-tokens.sizes[rows], kind="stable")]
        while len(rows):
            count = max(1, self._rows_that_fit(tokens.sizes[rows[: self.micro_batch_tokens]]))
            yield rows[:count]
            rows = rows[count:]

    def _rows_that_fit(self, sizes: Indices) -> int:
        return self.micro_batch_tokens // int(sizes[0])

    def features(self, tokens: Tokens, rows: Indices) -> Tensor:
        """What `logits` takes, for each output of one micro-batch. Under a new head, it enters the last layer."""
        if tokens.window:
            windows, counts = tokens.take(rows).by_window()
            features = self._forward(tokens, rows, windows).float()
            features = torch.stack([part.mean(0) for part in features.split(counts.tolist())])
        else:
            features = self._forward(tokens, rows, tokens.take(rows)).float()
        self.on_work(int(tokens.sizes[rows].sum()) * (TRAINING_COST if torch.is_grad_enabled() else 1))
        return features

    def logits(self, features: Tensor) -> Tensor:
        logits: Tensor = features if self.trainable.is_generative else self.trainable.last(features)
        return logits

    def infer(
        self,
        tokens: Tokens,
        rows: Indices,
        then: Callable[[Tensor, Indices], Tensor] = lambda features, places: features,
        *,
        exact: bool = False,
    ) -> Tensor:
        """The features of any number of rows' outputs, in the order given.

        `then` makes something smaller of them, a few at a time. It is also told their places among all outputs.
        It may be called again for the same outputs, if memory runs out.
        """
        return self.within_memory(lambda: self._infer(tokens, rows, then, exact))

    @torch.no_grad()
    def _infer(self, tokens: Tokens, rows: Indices, then: Callable[[Tensor, Indices], Tensor], exact: bool) -> Tensor:
        order = np.argsort(-tokens.sizes[rows], kind="stable")
        counts = tokens.outputs[rows]
        goals, done = runs(starts_of(counts)[order], counts[order]), 0
        found = None if len(rows) else torch.empty(0, self.trainable.last.in_features, device=self.device)
        with self.exactly(exact):
            for features, places in self.feature_batches(tokens, rows[order]):
                made = then(features, places)
                found = made.new_empty(len(goals), *made.shape[1:]) if found is None else found
                found[self._tensor(goals[done : done + len(made)])] = made
                done += len(made)
        assert found is not None
        return found

    def feature_batches(self, tokens: Tokens, rows: Indices) -> Iterator[tuple[Tensor, Indices]]:
        """Yield the features of these rows' outputs, a few at a time, with their places among all outputs."""
        remaining = rows[np.argsort(-tokens.sizes[rows], kind="stable")]

        def next_batch() -> tuple[Indices, Tensor]:
            batch = next(self.micro_batches(tokens, remaining[: self.micro_batch_tokens]))
            return batch, self.features(tokens, batch)

        while len(remaining):
            batch, features = self.within_memory(next_batch)
            remaining = remaining[len(batch) :]
            places = tokens.output_places(batch)
            for start in range(0, len(places), self.logits_chunk_size):
                chunk = slice(start, start + self.logits_chunk_size)
                yield features[chunk], places[chunk]

    @contextmanager
    def exactly(self, exact: bool = True) -> Iterator[None]:
        """Compute as the exported model does."""
        self.exact = exact
        try:
            yield
        finally:
            self.exact = False

    def padded(self, tokens: Tokens, *, at_left: bool = False) -> dict[str, Tensor]:
        """The stock model's inputs."""
        real = np.arange(tokens.lengths.max()) < tokens.lengths[:, None]
        real = real[:, ::-1] if at_left else real
        ids, types = np.full(real.shape, self.tokenizer.pad_token_id or 0), np.zeros(real.shape, np.int64)
        ids[real], types[real] = tokens.ids, tokens.types
        inputs = {"input_ids": ids, "attention_mask": real} | ({"token_type_ids": types} if types.any() else {})
        return {name: self._tensor(values) for name, values in inputs.items()}

    def _forward(self, tokens: Tokens, rows: Indices, sequences: Tokens) -> Tensor:
        """`sequences` are those rows of `tokens`, with each window apart."""
        # XLNet is the one encoder whose head reads the last position.
        inputs = self.padded(sequences, at_left=self.model.config.model_type == "xlnet" and sequences.reads is None)
        if sequences.answers is not None:
            inputs["decoder_input_ids"], sequences = self.padded(sequences.answers)["input_ids"], sequences.answers
        with self.precision():
            if self.trainable.is_generative:  # a stock model may do more to its logits than multiply
                found: Tensor = self.model(**inputs, use_cache=False).logits
            else:
                seen: list[Tensor] = []
                with self.trainable.last.register_forward_pre_hook(lambda _, entering: seen.append(entering[0])):
                    self.model(**inputs)
                found = seen[0]
        if sequences.reads is None:
            return found
        owners = np.repeat(np.arange(len(sequences)), sequences.outputs)
        return found.flatten(0, 1).index_select(0, self._tensor(owners * found.shape[1] + sequences.reads))

    def precision(self) -> AbstractContextManager[object]:
        is_rough = self.bf16_weights or (self.machine.precision == "bf16" and not self.exact)
        return torch.autocast(self.device.type, torch.bfloat16, is_rough)

    def _tensor(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(indices, np.int64)).to(self.device)
