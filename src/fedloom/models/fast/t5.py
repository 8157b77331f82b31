"""The padding-free forward pass of T5, Flan-T5 and mT5."""

from typing import Any

from torch import Tensor

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import dropout, dropout_p, if_training

_SCALE = 1.0  # T5 does not scale its attention scores


class T5:
    """The `Family` of T5."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers = list(model.encoder.block)

    def embed(self, batch: Batch) -> Tensor:
        """Return the encoder's word embeddings."""
        return _embed(self.model.encoder, batch)

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        """Return one encoder layer's output."""
        hidden = _self_attention(layer.layer[0], hidden, batch, causal=self.model.encoder.is_decoder)
        return _feed_forward(layer.layer[-1], hidden, batch)

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Run the decoder over the encoder's output."""
        encoder = self.model.encoder
        decoder = self.model.decoder
        encoded = dropout(encoder.final_layer_norm(hidden), dropout_p(encoder.dropout))
        hidden = _embed(decoder, batch.decoder)
        for layer in decoder.block:
            hidden = batch.run_layer(self._decoder_layer, layer, hidden, encoded, batch)
        hidden = dropout(decoder.final_layer_norm(hidden), dropout_p(decoder.dropout))
        if getattr(self.model.config, "scale_decoder_outputs", False):
            hidden = hidden * self.model.config.d_model**-0.5
        return hidden

    def _decoder_layer(self, layer: Any, hidden: Tensor, encoded: Tensor, batch: Batch) -> Tensor:
        self_attention, cross_attention, feed_forward = layer.layer
        hidden = _self_attention(self_attention, hidden, batch.decoder, causal=self.model.decoder.is_decoder)
        hidden = _cross_attention(cross_attention, hidden, encoded, batch)
        return _feed_forward(feed_forward, hidden, batch)


def _embed(stack: Any, batch: Batch) -> Tensor:
    """Return the word embeddings, and cache the first layer's relative position bias, which serves its whole stack."""
    longest = int(batch.tokens.lengths.max())
    first_attention = stack.block[0].layer[0].SelfAttention
    batch.cache["position_bias"] = first_attention.compute_bias(longest, longest).float().contiguous()
    return dropout(batch.word_embeddings(batch.tokens.ids), dropout_p(stack.dropout))


def _self_attention(sublayer: Any, hidden: Tensor, batch: Batch, *, causal: bool) -> Tensor:
    attention = sublayer.SelfAttention
    normed = sublayer.layer_norm(hidden)
    queries = batch.linear(attention.q, normed)
    keys = batch.linear(attention.k, normed)
    values = batch.linear(attention.v, normed)
    probability = if_training(attention, attention.dropout)
    bias = batch.cache["position_bias"]
    attended = attend(
        queries, keys, values, batch.pack, batch.pack, probability, causal=causal, scale=_SCALE, bias=bias
    )
    return hidden + dropout(batch.linear(attention.o, attended), dropout_p(sublayer.dropout))


def _cross_attention(sublayer: Any, hidden: Tensor, encoded: Tensor, batch: Batch) -> Tensor:
    attention = sublayer.EncDecAttention
    queries = batch.linear(attention.q, sublayer.layer_norm(hidden))
    keys = batch.linear(attention.k, encoded)
    values = batch.linear(attention.v, encoded)
    probability = if_training(attention, attention.dropout)
    attended = attend(queries, keys, values, batch.decoder.pack, batch.pack, probability, scale=_SCALE)
    return hidden + dropout(batch.linear(attention.o, attended), dropout_p(sublayer.dropout))


def _feed_forward(sublayer: Any, hidden: Tensor, batch: Batch) -> Tensor:
    mlp = sublayer.DenseReluDense
    normed = sublayer.layer_norm(hidden)
    if hasattr(mlp, "wi"):
        intermediate = mlp.act(batch.linear(mlp.wi, normed))
    else:  # gated, as in Flan-T5 and mT5
        gate = mlp.act(batch.linear(mlp.wi_0, normed))
        intermediate = gate * batch.linear(mlp.wi_1, normed)
    intermediate = dropout(intermediate, dropout_p(mlp.dropout))
    return hidden + dropout(batch.linear(mlp.wo, intermediate), dropout_p(sublayer.dropout))
