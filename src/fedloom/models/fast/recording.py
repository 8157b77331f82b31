"""Record what each layer's gradient is made of, in a pass over a packed batch whose rows belong to several units.

A unit is a privacy unit or a client. A linear layer's gradient for one unit is Gᵀ A, where A holds the layer's inputs
at that unit's tokens and G its output gradients. `unit_gradients.py` and `client_gradients.py` build on this.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedloom.models.fast import cpu_kernels
from fedloom.models.fast.attention import bucket_by_length
from fedloom.models.tokens import Indices, Tokens, index_tensor, starts_of


class NotCovered(Exception):
    """The pass uses a weight in a way that cannot be told apart by unit."""


@dataclass(frozen=True)
class Segments:
    """Which rows of a matrix belong to which unit. Each unit's rows are consecutive."""

    counts: Indices
    device: torch.device

    @cached_property
    def units(self) -> Tensor:
        """The unit of each row."""
        return index_tensor(np.repeat(np.arange(len(self.counts)), self.counts), self.device)

    @cached_property
    def slices(self) -> list[slice]:
        """The rows of each unit."""
        starts = starts_of(self.counts).tolist()
        return [slice(start, start + count) for start, count in zip(starts, self.counts.tolist(), strict=True)]

    @cached_property
    def membership(self) -> Tensor:
        """A matrix of shape (units, rows), which is 1 where the row is the unit's."""
        return F.one_hot(self.units, len(self.counts)).t().float()

    @cached_property
    def buckets(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For units of similar size: their numbers, their rows padded to one length, and 1 where a row is their own."""
        starts = starts_of(self.counts)
        buckets = []
        for units in bucket_by_length(self.counts, self.device):
            units = units[self.counts[units] > 0]
            positions = np.arange(self.counts[units].max(initial=0))
            is_own = positions < self.counts[units, None]
            rows = index_tensor(starts[units, None] + positions * is_own, self.device)
            mask = torch.from_numpy(is_own).to(self.device, torch.float32)
            buckets.append((index_tensor(units, self.device), rows, mask))
        return buckets

    def sums(self, values: Tensor) -> Tensor:
        """Return the sum of each unit's rows. Unlike a product with `membership`, it keeps a NaN to its own unit."""
        return values.new_zeros(len(self.counts), *values.shape[1:]).index_add_(0, self.units, values)


class LayerRecorder(TorchFunctionMode, ABC):
    """Records a forward and a backward pass, in which no weight gets a gradient. See `recording`.

    It covers linear layers, layer norms, scaling by a vector, and embedding tables, each of which is used once.
    """

    _dtypes: tuple[torch.dtype, ...] = (torch.float32,)  # of the outputs that it covers

    def __init__(self, parameters: Sequence[Tensor], tokens: Tokens, units: Indices) -> None:
        """`tokens` are the batch's rows, and `units` numbers their units from 0 in rising order."""
        super().__init__()
        self._parameters = set(parameters)
        self._unused = set(parameters)
        self._segments = _segments_by_size(tokens, units, parameters[0].device)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the passes that run within. They raise `NotCovered` before any `grad` is changed."""
        with ExitStack() as hooks, self:
            for parameter in self._parameters:
                hooks.enter_context(parameter.register_hook(_refuse_gradient))
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        handler = _HANDLERS.get(func)
        if handler and any(self._trains(argument) for argument in (*args, *kwargs.values())):
            return handler(self, *args, **kwargs)
        return func(*args, **kwargs)

    # The forward pass. Each operation runs on detached weights, and asks for its output's gradient.

    def _product(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, kernel: str, is_transposed: bool) -> Tensor:
        outputs = cpu_kernels.product(inputs, weight.detach(), _detached(bias), kernel, is_transposed)
        keep_weight = partial(self._keep_matrix, weight, _as_rows(inputs.detach()), is_transposed)
        return self._watch(outputs, {weight: keep_weight, bias: partial(self._keep_vector, bias, None)})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = F.linear(input, weight.detach(), _detached(bias))
        keep_weight = partial(self._keep_matrix, weight, _as_rows(input.detach()), False)
        return self._watch(outputs, {weight: keep_weight, bias: partial(self._keep_vector, bias, None)})

    def _layer_norm(
        self, input: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        if len(normalized_shape) != 1:
            raise NotCovered
        outputs = F.layer_norm(input, normalized_shape, _detached(weight), _detached(bias), eps)
        normalized = F.layer_norm(_as_rows(input.detach()), normalized_shape, eps=eps)
        keep_weight = partial(self._keep_vector, weight, normalized)
        return self._watch(outputs, {weight: keep_weight, bias: partial(self._keep_vector, bias, None)})

    def _multiply(self, first: Tensor, second: Tensor) -> Tensor:
        weight, inputs = (first, second) if self._trains(first) else (second, first)
        if not isinstance(inputs, Tensor) or inputs.dim() < 2 or weight.shape != inputs.shape[-1:]:
            raise NotCovered
        keep_weight = partial(self._keep_vector, weight, _as_rows(inputs.detach()))
        return self._watch(weight.detach() * inputs, {weight: keep_weight})

    def _embedding(self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
        if options.get("max_norm") or options.get("scale_grad_by_freq"):
            raise NotCovered
        ids = input.flatten()

        def keep_weight(segments: Segments, gradient: Tensor) -> None:
            if padding_idx is not None:  # that row never trains
                gradient = gradient.masked_fill((ids == padding_idx)[:, None], 0)
            self._keep_table(weight, ids, segments, gradient)

        return self._watch(F.embedding(input, weight.detach()), {weight: keep_weight})

    def _trains(self, argument: object) -> bool:
        return isinstance(argument, Tensor) and argument in self._parameters

    def _watch(self, outputs: Tensor, keepers: Mapping[Tensor | None, Callable[[Segments, Tensor], None]]) -> Tensor:
        """Have each weight's keeper called with the gradient of `outputs`, if that weight trains."""
        segments = self._segments.get(len(_as_rows(outputs)))
        trained = {weight: keep for weight, keep in keepers.items() if weight is not None and self._trains(weight)}
        if segments is None or outputs.dtype not in self._dtypes or not trained.keys() <= self._unused:
            raise NotCovered
        self._unused -= trained.keys()

        def keep_all(gradient: Tensor) -> None:
            for keep in trained.values():
                keep(segments, _as_rows(gradient))

        if not outputs.requires_grad:
            outputs = outputs + outputs.new_zeros((), requires_grad=True)
        outputs.register_hook(keep_all)
        return outputs

    # The backward pass. It calls one of these for each weight that trains, with the gradient of the layer's outputs.

    @abstractmethod
    def _keep_vector(self, weight: Any, inputs: Tensor | None, segments: Segments, gradient: Tensor) -> None:
        """Take in a bias, or a vector that `inputs` were multiplied by."""

    @abstractmethod
    def _keep_matrix(
        self, weight: Any, inputs: Tensor, is_transposed: bool, segments: Segments, gradient: Tensor
    ) -> None:
        """Take in a linear layer's weight. `is_transposed` says that it is stored as (inputs, outputs)."""

    @abstractmethod
    def _keep_table(self, weight: Any, ids: Tensor, segments: Segments, gradient: Tensor) -> None:
        """Take in an embedding table, in which these ids were looked up."""


# A recorder does not hold these as bound methods, since that cycle would keep a pass's tensors until a collection.
_HANDLERS: dict[object, Callable[..., Tensor]] = {
    cpu_kernels.product: LayerRecorder._product,
    F.linear: LayerRecorder._linear,
    F.layer_norm: LayerRecorder._layer_norm,
    F.embedding: LayerRecorder._embedding,
    Tensor.mul: LayerRecorder._multiply,
}


def _segments_by_size(tokens: Tokens, units: Indices, device: torch.device) -> dict[int, Segments | None]:
    """Return what the rows of a matrix stand for, by their number. It is None where that number could mean two things.

    They are the batch's tokens, its decoder's tokens, its outputs, or its sequences.
    """
    sequence_counts = np.ones_like(tokens.lengths)
    if tokens.window:
        _, sequence_counts = tokens.by_window()
    kinds = [tokens.lengths, tokens.outputs, sequence_counts]
    if tokens.decoder_inputs is not None:
        kinds.append(tokens.decoder_inputs.lengths)

    by_size: dict[int, Segments | None] = {}
    for counts_by_row in kinds:
        counts = np.bincount(units, counts_by_row).astype(np.int64)
        size = int(counts.sum())
        earlier = by_size.setdefault(size, Segments(counts, device))
        if earlier and not np.array_equal(earlier.counts, counts):
            by_size[size] = None
    return by_size


def _as_rows(states: Tensor) -> Tensor:
    """Return states as a matrix. Raise `NotCovered` if more than one dimension could count tokens."""
    if sum(size > 1 for size in states.shape[:-1]) > 1:
        raise NotCovered
    return states.reshape(-1, states.shape[-1])


def _detached(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.detach()


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise NotCovered
