"""Hand-written padding-free forward passes, for the architectures where they beat the generic one."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import linear
from fedloom.models.trainable import TrainableParams


class Family(Protocol):
    """The forward pass of related architectures, on their stock modules. States are (tokens, width)."""

    @property
    def layers(self) -> Sequence[Any]:
        """Return the stack of transformer layers: the encoder's, where there is a decoder too."""

    def embed(self, batch: Batch) -> Tensor:
        """Return the first layer's input."""

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        """Return one layer's output. Unless a decoder follows, the last gives one state for each output."""

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Turn the stack's output into the input of the last linear layer: (outputs, features)."""


class FamilyForward:
    """The `PackedForward` of a model that has a `Family`."""

    def __init__(self, family: Family, model: Any, trainable: TrainableParams, kernel: str) -> None:
        self.family = family
        self._model = model
        self._last = trainable.last
        self._kernel = kernel
        self._frozen_count = trainable.frozen_layers or 0

    def frozen_states(self, batch: Batch) -> Tensor:
        """Return the output of the embeddings and of any frozen layers above them."""
        return self._run_layers(self.family.layers[: self._frozen_count], self.family.embed(batch), batch)

    def features(self, batch: Batch, frozen_states: Tensor | None) -> Tensor:
        """Return the input of the last linear layer: (outputs, features)."""
        if frozen_states is None:
            frozen_states = self.frozen_states(batch)
        hidden = self._run_layers(self.family.layers[self._frozen_count :], frozen_states, batch)
        return self.family.finish(hidden, batch)

    def logits(self, features: Tensor) -> Tensor:
        """Return a generative model's logits."""
        logits = linear(self._last, features, self._kernel).float()
        bias: Tensor | None = getattr(self._model, "final_logits_bias", None)  # BART's
        if bias is None:
            return logits
        return logits + bias

    def _run_layers(self, layers: Sequence[Any], hidden: Tensor, batch: Batch) -> Tensor:
        for layer in layers:
            hidden = batch.run_layer(self.family.layer, layer, hidden, batch)
        return hidden
