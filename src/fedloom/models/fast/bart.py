"""BART."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import dropout


class Bart:
    def __init__(self, model: Any) -> None:
        self.body = model.base_model
        self.heads, self.layers = model.config.encoder_attention_heads, list(self.body.encoder.layers)

    def embed(self, batch: Batch) -> Tensor:
        return _embed(self.body.encoder, batch)

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        change = _attention(layer.self_attn, hidden, batch, hidden, batch)
        return _feed(layer, _added(layer, layer.self_attn_layer_norm, hidden, change), batch)

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        source, hidden = hidden, _embed(self.body.decoder, batch.answers)
        for layer in self.body.decoder.layers:
            hidden = batch.run(_decode, layer, hidden, source, batch)
        return hidden


def _embed(stack: Any, batch: Batch) -> Tensor:
    table = stack.embed_positions
    places = F.embedding(batch.tensor(batch.positions + table.offset), table.weight)
    hidden = batch.look_up(batch.tokens.ids) * stack.embed_tokens.embed_scale + places
    return dropout(stack.layernorm_embedding(hidden), stack.dropout * stack.training)


def _decode(layer: Any, hidden: Tensor, source: Tensor, batch: Batch) -> Tensor:
    change = _attention(layer.self_attn, hidden, batch.answers, hidden, batch.answers, causal=True)
    hidden = _added(layer, layer.self_attn_layer_norm, hidden, change)
    change = _attention(layer.encoder_attn, hidden, batch.answers, source, batch)
    return _feed(layer, _added(layer, layer.encoder_attn_layer_norm, hidden, change), batch)


def _attention(part: Any, hidden: Tensor, asking: Batch, source: Tensor, asked: Batch, causal: bool = False) -> Tensor:
    through = asking.through
    projected = through(part.q_proj, hidden), through(part.k_proj, source), through(part.v_proj, source)
    return through(
        part.out_proj, attend(projected, asking.pack, asked.pack, part.dropout * part.training, causal=causal)
    )


def _feed(layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
    wide = dropout(layer.activation_fn(batch.through(layer.fc1, hidden)), layer.activation_dropout * layer.training)
    return _added(layer, layer.final_layer_norm, hidden, batch.through(layer.fc2, wide))


def _added(layer: Any, norm: Any, hidden: Tensor, change: Tensor) -> Tensor:
    outputs: Tensor = norm(hidden + dropout(change, layer.dropout * layer.training))
    return outputs
