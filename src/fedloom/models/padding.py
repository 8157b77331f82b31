"""A stock model's forward pass over a padded batch, which is the reference path."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.models.pooling import mean_features
from fedloom.models.tokens import Tokens, index_tensor
from fedloom.models.trainable import TrainableParams


def padded_inputs(tokens: Tokens, pad_id: int, device: torch.device, *, pad_left: bool = False) -> dict[str, Tensor]:
    """Return a stock model's inputs, each of shape (rows, longest)."""
    is_token = np.arange(tokens.lengths.max()) < tokens.lengths[:, None]
    if pad_left:
        is_token = is_token[:, ::-1]
    ids = np.full(is_token.shape, pad_id)
    ids[is_token] = tokens.ids
    types = np.zeros(is_token.shape, np.int64)
    types[is_token] = tokens.types
    inputs = {"input_ids": ids, "attention_mask": is_token}
    if types.any():
        inputs["token_type_ids"] = types
    return {name: index_tensor(values, device) for name, values in inputs.items()}


def padded_forward(
    model: Any, trainable: TrainableParams, sequences: Tokens, pad_id: int, device: torch.device
) -> Tensor:
    """Return a row for each output: a generative model's logits, or what enters a classifier's last layer."""
    # XLNet is the one encoder whose head reads the last position.
    pad_left = model.config.model_type == "xlnet" and sequences.output_positions is None
    inputs = padded_inputs(sequences, pad_id, device, pad_left=pad_left)
    output_side = sequences
    if sequences.decoder_inputs is not None:
        output_side = sequences.decoder_inputs
        inputs["decoder_input_ids"] = padded_inputs(output_side, pad_id, device)["input_ids"]

    features: Tensor
    if trainable.is_generative:  # a stock model may do more to its logits than multiply
        features = model(**inputs, use_cache=False).logits
    elif trainable.pools_mean:
        states = model.base_model(**inputs).last_hidden_state
        features = mean_features(states[inputs["attention_mask"].bool()], sequences.lengths)
    else:
        last_layer_inputs: list[Tensor] = []
        with trainable.last.register_forward_pre_hook(lambda _, args: last_layer_inputs.append(args[0])):
            model(**inputs)
        features = last_layer_inputs[0]

    output_positions: np.ndarray | None = output_side.output_positions
    if output_positions is None and features.dim() == 3:  # a decoder has scored every token
        output_positions = sequences.last_positions(pad_id)
    if output_positions is None:
        return features
    output_rows = np.repeat(np.arange(len(output_side)), output_side.outputs)
    flat_indices = output_rows * features.shape[1] + output_positions
    return features.flatten(0, 1).index_select(0, index_tensor(flat_indices, device))
