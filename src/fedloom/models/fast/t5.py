"""T5, Flan-T5 and mT5."""

from typing import Any

from torch import Tensor

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import dropout, rate_of


class T5:
    def __init__(self, model: Any) -> None:
        self.model, self.heads, self.layers = model, model.config.num_heads, list(model.encoder.block)

    def embed(self, batch: Batch) -> Tensor:
        return _embed(self.model.encoder, batch)

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        return _feed(layer.layer[-1], _attend_within(self.model.encoder, layer.layer[0], hidden, batch), batch)

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        encoder, decoder, settings = self.model.encoder, self.model.decoder, self.model.config
        source = dropout(encoder.final_layer_norm(hidden), rate_of(encoder.dropout))
        hidden = _embed(decoder, batch.answers)
        for layer in decoder.block:
            hidden = batch.run(self._decode, layer, hidden, source, batch)
        hidden = dropout(decoder.final_layer_norm(hidden), rate_of(decoder.dropout))
        return hidden * settings.d_model**-0.5 if getattr(settings, "scale_decoder_outputs", False) else hidden

    def _decode(self, layer: Any, hidden: Tensor, source: Tensor, batch: Batch) -> Tensor:
        (within, across, feed), through = layer.layer, batch.through
        hidden, attention = _attend_within(self.model.decoder, within, hidden, batch.answers), across.EncDecAttention
        queries = through(attention.q, across.layer_norm(hidden))
        projected = queries, through(attention.k, source), through(attention.v, source)
        mixed = attend(projected, batch.answers.pack, batch.pack, attention.dropout * attention.training, scale=1.0)
        return _feed(feed, hidden + dropout(through(attention.o, mixed), rate_of(across.dropout)), batch)


def _embed(stack: Any, batch: Batch) -> Tensor:
    """The first layer's bias by relative position serves every layer of its stack."""
    longest = int(batch.tokens.lengths.max())
    batch.shared["bias"] = stack.block[0].layer[0].SelfAttention.compute_bias(longest, longest).float().contiguous()
    return dropout(batch.look_up(batch.tokens.ids), rate_of(stack.dropout))


def _attend_within(stack: Any, part: Any, hidden: Tensor, batch: Batch) -> Tensor:
    through, attention, normed = batch.through, part.SelfAttention, part.layer_norm(hidden)
    projected = through(attention.q, normed), through(attention.k, normed), through(attention.v, normed)
    rate, bias = attention.dropout * attention.training, batch.shared["bias"]
    mixed = attend(projected, batch.pack, batch.pack, rate, causal=stack.is_decoder, scale=1.0, bias=bias)
    return hidden + dropout(through(attention.o, mixed), rate_of(part.dropout))


def _feed(part: Any, hidden: Tensor, batch: Batch) -> Tensor:
    through, mlp, normed = batch.through, part.DenseReluDense, part.layer_norm(hidden)
    if hasattr(mlp, "wi"):
        wide = mlp.act(through(mlp.wi, normed))
    else:
        wide = mlp.act(through(mlp.wi_0, normed)) * through(mlp.wi_1, normed)
    return hidden + dropout(through(mlp.wo, dropout(wide, rate_of(mlp.dropout))), rate_of(part.dropout))
