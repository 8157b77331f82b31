"""The padding-free forward pass of BART."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import dropout, if_training


class Bart:
    """The `Family` of BART."""

    def __init__(self, model: Any) -> None:
        self.body = model.base_model
        self.layers = list(self.body.encoder.layers)

    def embed(self, batch: Batch) -> Tensor:
        """Return the normalised sum of the encoder's word and position embeddings."""
        return _embed(self.body.encoder, batch)

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        """Return one encoder layer's output."""
        attended = _attention(layer.self_attn, hidden, batch, hidden, batch)
        hidden = _add_and_norm(layer, layer.self_attn_layer_norm, hidden, attended)
        return _feed_forward(layer, hidden, batch)

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Run the decoder over the encoder's output."""
        encoded = hidden
        hidden = _embed(self.body.decoder, batch.decoder)
        for layer in self.body.decoder.layers:
            hidden = batch.run_layer(_decoder_layer, layer, hidden, encoded, batch)
        return hidden


def _embed(stack: Any, batch: Batch) -> Tensor:
    table = stack.embed_positions
    position_embeddings = F.embedding(batch.tensor(batch.positions + table.offset), table.weight)
    word_embeddings = batch.word_embeddings(batch.tokens.ids) * stack.embed_tokens.embed_scale
    hidden = stack.layernorm_embedding(word_embeddings + position_embeddings)
    return dropout(hidden, if_training(stack, stack.dropout))


def _decoder_layer(layer: Any, hidden: Tensor, encoded: Tensor, batch: Batch) -> Tensor:
    attended = _attention(layer.self_attn, hidden, batch.decoder, hidden, batch.decoder, causal=True)
    hidden = _add_and_norm(layer, layer.self_attn_layer_norm, hidden, attended)
    attended = _attention(layer.encoder_attn, hidden, batch.decoder, encoded, batch)
    hidden = _add_and_norm(layer, layer.encoder_attn_layer_norm, hidden, attended)
    return _feed_forward(layer, hidden, batch)


def _attention(
    attention: Any, q_states: Tensor, q_batch: Batch, kv_states: Tensor, kv_batch: Batch, *, causal: bool = False
) -> Tensor:
    queries = q_batch.linear(attention.q_proj, q_states)
    keys = kv_batch.linear(attention.k_proj, kv_states)
    values = kv_batch.linear(attention.v_proj, kv_states)
    probability = if_training(attention, attention.dropout)
    attended = attend(queries, keys, values, q_batch.pack, kv_batch.pack, probability, causal=causal)
    return q_batch.linear(attention.out_proj, attended)


def _feed_forward(layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
    intermediate = layer.activation_fn(batch.linear(layer.fc1, hidden))
    intermediate = dropout(intermediate, if_training(layer, layer.activation_dropout))
    return _add_and_norm(layer, layer.final_layer_norm, hidden, batch.linear(layer.fc2, intermediate))


def _add_and_norm(layer: Any, norm: Any, residual: Tensor, sublayer_output: Tensor) -> Tensor:
    outputs: Tensor = norm(residual + dropout(sublayer_output, if_training(layer, layer.dropout)))
    return outputs
