"""BERT, DistilBERT and RoBERTa, under a head for sequences or for tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import dropout, rate_of


@dataclass(frozen=True)
class Block:
    """The stock modules of one layer. A dropout that a family lacks is None."""

    query: Any
    key: Any
    value: Any
    attention_dropout: Any
    mix: Any
    mix_dropout: Any
    mix_norm: Any
    widen: Any
    activation: Any
    narrow: Any
    narrow_dropout: Any
    narrow_norm: Any


def _bert_block(layer: Any) -> Block:
    return Block(
        query=layer.attention.self.query,
        key=layer.attention.self.key,
        value=layer.attention.self.value,
        attention_dropout=layer.attention.self.dropout,
        mix=layer.attention.output.dense,
        mix_dropout=layer.attention.output.dropout,
        mix_norm=layer.attention.output.LayerNorm,
        widen=layer.intermediate.dense,
        activation=layer.intermediate.intermediate_act_fn,
        narrow=layer.output.dense,
        narrow_dropout=layer.output.dropout,
        narrow_norm=layer.output.LayerNorm,
    )


def _distilbert_block(layer: Any) -> Block:
    return Block(
        query=layer.attention.q_lin,
        key=layer.attention.k_lin,
        value=layer.attention.v_lin,
        attention_dropout=layer.attention.dropout,
        mix=layer.attention.out_lin,
        mix_dropout=None,
        mix_norm=layer.sa_layer_norm,
        widen=layer.ffn.lin1,
        activation=layer.ffn.activation,
        narrow=layer.ffn.lin2,
        narrow_dropout=layer.ffn.dropout,
        narrow_norm=layer.output_layer_norm,
    )


class Bert:
    def __init__(self, model: Any, counts_from_padding: bool = False) -> None:
        self.model, self.heads, body = model, model.config.num_attention_heads, model.base_model
        self.counts_from_padding = counts_from_padding  # positions start after the padding token's id, and skip it
        self.is_distilled = model.config.model_type == "distilbert"
        self.layers: Sequence[Block] = list(
            map(_distilbert_block, body.transformer.layer)
            if self.is_distilled
            else map(_bert_block, body.encoder.layer)
        )

    def embed(self, batch: Batch) -> Tensor:
        embeddings, tokens, positions = self.model.base_model.embeddings, batch.tokens, batch.positions
        if self.counts_from_padding:
            padding = embeddings.word_embeddings.padding_idx
            counted = tokens.ids != padding
            running = np.cumsum(counted)
            positions = (running - np.repeat((running - counted)[tokens.starts], tokens.lengths)) * counted + padding
        hidden = batch.look_up(tokens.ids) + embeddings.position_embeddings(batch.tensor(positions))
        if not self.is_distilled:
            hidden = hidden + embeddings.token_type_embeddings(batch.tensor(tokens.types))
        return dropout(embeddings.LayerNorm(hidden), rate_of(embeddings.dropout))

    def layer(self, layer: Block, hidden: Tensor, batch: Batch) -> Tensor:
        through, asking, is_last = batch.through, batch.pack, layer is self.layers[-1]
        keys, values = through(layer.key, hidden), through(layer.value, hidden)
        if is_last and batch.tokens.reads is None:
            hidden, asking = hidden[batch.reads], batch.firsts
        projected = through(layer.query, hidden), keys, values
        mixed = attend(projected, asking, batch.pack, rate_of(layer.attention_dropout))
        if is_last and batch.tokens.reads is not None:
            hidden, mixed = hidden.index_select(0, batch.reads), mixed.index_select(0, batch.reads)
        hidden = layer.mix_norm(hidden + dropout(through(layer.mix, mixed), rate_of(layer.mix_dropout)))
        change = through(layer.narrow, layer.activation(through(layer.widen, hidden)))
        outputs: Tensor = layer.narrow_norm(hidden + dropout(change, rate_of(layer.narrow_dropout)))
        return outputs

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        model, hidden = self.model, hidden.float()
        with torch.autocast(batch.device.type, enabled=False):  # a solved head magnifies rounding
            if batch.tokens.reads is not None:
                features = model.dropout(hidden)
            elif self.is_distilled:
                features = model.dropout(model.pre_classifier(hidden).relu())
            elif self.counts_from_padding:
                head = model.classifier
                features = head.dropout(head.dense(head.dropout(hidden)).tanh())
            else:
                features = model.dropout(model.base_model.pooler(hidden[:, None]))
        return torch.as_tensor(features)
