"""The generic padding-free forward pass: the stock model's own, over sequences that are packed into one row.

The body runs once, with `packed_attention`. Its states are reduced to one for each output. The stock model is then
called with those in place of its body's, so the head, with any scaling or soft cap of the logits, is the stock one too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedloom.models.fast import cpu_kernels
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.packed_attention import packed_attention
from fedloom.models.fast.patching import Forwards, replaced_forwards
from fedloom.models.pooling import mean_features, stock_pooling
from fedloom.models.tokens import Indices
from fedloom.models.trainable import TrainableParams, layer_stack


class _WordLookup(TorchFunctionMode):
    """Sends the look-up in a word embedding module to the batch, which may hold only some rows of the table.

    Whatever else the module does, such as Gemma's scaling, stays.
    """

    def __init__(self, batch: Batch, input_ids: Tensor) -> None:
        super().__init__()
        self._batch = batch
        self._input_ids = input_ids

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is not F.embedding:
            return func(*args, **kwargs or {})
        if args[0].data_ptr() != self._input_ids.data_ptr():
            raise NotImplementedError("it looks up more than its tokens in the word embeddings")
        return self._batch.word_embeddings(self._batch.tokens.ids).unsqueeze(0)


class GenericForward:
    """The `PackedForward` of any encoder or decoder whose tokens meet only in transformers' attention interface."""

    def __init__(self, model: Any, trainable: TrainableParams, kernel: str) -> None:
        self._model = model
        self._body = model.base_model
        self._trainable = trainable
        self._layers = layer_stack(model, self._body)
        self._frozen_count = trainable.frozen_layers or 0
        self._body_kernels = cpu_kernels.forwards_within(self._body, kernel)
        self._output_kernels = cpu_kernels.forwards_within(trainable.last, kernel)
        self._body_output_class: Any = None  # known once the body has run

    def frozen_states(self, batch: Batch) -> Tensor:
        """Return the frozen layers' output. If all layers are frozen, that is one state for each output."""
        if self._frozen_count == len(self._layers):
            return self._output_states(self._run_body(batch, {}), batch)
        layer_inputs = []

        def keep_input(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            layer_inputs.append(hidden_states)
            return hidden_states

        self._run_body(batch, dict.fromkeys(self._layers[self._frozen_count :], keep_input))
        return layer_inputs[0].squeeze(0)

    def features(self, batch: Batch, frozen_states: Tensor | None) -> Tensor:
        """Return the input of a classifier's last layer, or of a generative model's head: (outputs, features)."""
        if frozen_states is None:
            states = self._output_states(self._run_body(batch, {}), batch)
        elif self._frozen_count < len(self._layers):
            frozen_output = frozen_states.unsqueeze(0)
            skipped = dict.fromkeys(self._layers[: self._frozen_count], lambda *args, **kwargs: frozen_output)
            states = self._output_states(self._run_body(batch, skipped), batch)
        else:
            states = frozen_states
        if self._trainable.is_generative or self._trainable.pools_mean:
            return states
        return self._last_layer_input(states)

    def logits(self, features: Tensor) -> Tensor:
        """Return a generative model's logits."""
        with replaced_forwards(self._output_kernels):
            return self._run_head(features).squeeze(1)

    def _run_body(self, batch: Batch, skipped_layers: Forwards) -> Tensor:
        """Return the body's last states, (tokens, width). `skipped_layers` says what runs in place of some layers."""
        input_ids = batch.tensor(batch.tokens.ids).unsqueeze(0)
        inputs = {
            "input_ids": input_ids,
            "position_ids": batch.tensor(self._positions(batch)).unsqueeze(0),
            # Without a mask, transformers would add its own rule for packed rows to each mask's function.
            "attention_mask": torch.ones_like(input_ids),
        }
        if batch.tokens.types.any():
            inputs["token_type_ids"] = batch.tensor(batch.tokens.types).unsqueeze(0)

        embeddings = self._model.get_input_embeddings()
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        forwards[embeddings] = partial(_call_within, _WordLookup(batch, input_ids), embeddings.forward)
        if batch.gradient_checkpointing:
            for layer in self._layers:
                forwards[layer] = partial(self._run_checkpointed, batch, layer.forward)
        forwards.update(skipped_layers)
        with self._packed(batch), replaced_forwards(forwards):
            output = self._body(**inputs, use_cache=False, return_dict=True)
        self._body_output_class = type(output)
        states: Tensor = output.last_hidden_state.squeeze(0)
        return states

    @contextmanager
    def _packed(self, batch: Batch) -> Iterator[None]:
        with packed_attention(self._model.config, batch), replaced_forwards(self._body_kernels):
            yield

    def _run_checkpointed(self, batch: Batch, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        def run(*args: Any) -> Tensor:
            with self._packed(batch):  # the backward pass calls this again, after `_run_body` has returned
                return forward(*args, **kwargs)

        return batch.run_layer(run, *args)

    def _positions(self, batch: Batch) -> Indices:
        if hasattr(getattr(self._body, "embeddings", None), "create_position_ids_from_input_ids"):
            return batch.positions_after_padding(self._model.config.pad_token_id)
        return batch.positions

    def _output_states(self, states: Tensor, batch: Batch) -> Tensor:
        """Return what the head reads of the body's states: one for each output."""
        tokens = batch.tokens
        if tokens.output_positions is not None:
            return batch.at_outputs(states)
        if self._trainable.pools_mean:
            return mean_features(states, tokens.lengths)
        if self._trainable.reads_last_token:
            last_tokens = tokens.starts + tokens.last_positions(self._model.config.pad_token_id)
            return states.index_select(0, batch.tensor(last_tokens))
        if stock_pooling(self._model.config) == "mean":
            return torch.segment_reduce(states.float(), "mean", lengths=batch.tensor(tokens.lengths))
        return batch.at_outputs(states)

    def _last_layer_input(self, states: Tensor) -> Tensor:
        """Run a classifier's head up to its last layer, in fp32, since a closed-form head magnifies rounding."""
        inputs: list[Tensor] = []
        hook = self._trainable.last.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        with hook, torch.autocast(states.device.type, enabled=False):
            self._run_head(states.float())
        return inputs[0].flatten(1)

    def _run_head(self, states: Tensor) -> Tensor:
        """Return the stock model's logits, had its body given each of these states for a text of one token."""
        fields = {"last_hidden_state": states.unsqueeze(1)}
        pooler = getattr(self._body, "pooler", None)
        if pooler is not None:
            fields["pooler_output"] = pooler(states.unsqueeze(1))
        body_output = self._body_output_class(**fields)
        input_ids = torch.zeros(len(states), 1, dtype=torch.int64, device=states.device)
        with replaced_forwards({self._body: lambda *args, **kwargs: body_output}):
            logits: Tensor = self._model(input_ids=input_ids, return_dict=True).logits
        return logits


def _call_within(mode: TorchFunctionMode, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with mode:
        return function(*args, **kwargs)
