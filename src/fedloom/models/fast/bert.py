"""The padding-free forward pass of BERT, DistilBERT and RoBERTa, under a head for sequences or for tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import dropout, dropout_p, stock_dropout
from fedloom.models.pooling import mean_features, pools_mean


@dataclass(frozen=True)
class Block:
    """The stock modules of one layer, under common names. A dropout that an architecture lacks is None."""

    q_proj: Any
    k_proj: Any
    v_proj: Any
    attention_dropout: Any
    o_proj: Any
    o_dropout: Any
    attention_norm: Any
    up_proj: Any
    activation: Any
    down_proj: Any
    mlp_dropout: Any
    mlp_norm: Any


def _bert_block(layer: Any) -> Block:
    return Block(
        q_proj=layer.attention.self.query,
        k_proj=layer.attention.self.key,
        v_proj=layer.attention.self.value,
        attention_dropout=layer.attention.self.dropout,
        o_proj=layer.attention.output.dense,
        o_dropout=layer.attention.output.dropout,
        attention_norm=layer.attention.output.LayerNorm,
        up_proj=layer.intermediate.dense,
        activation=layer.intermediate.intermediate_act_fn,
        down_proj=layer.output.dense,
        mlp_dropout=layer.output.dropout,
        mlp_norm=layer.output.LayerNorm,
    )


def _distilbert_block(layer: Any) -> Block:
    return Block(
        q_proj=layer.attention.q_lin,
        k_proj=layer.attention.k_lin,
        v_proj=layer.attention.v_lin,
        attention_dropout=layer.attention.dropout,
        o_proj=layer.attention.out_lin,
        o_dropout=None,
        attention_norm=layer.sa_layer_norm,
        up_proj=layer.ffn.lin1,
        activation=layer.ffn.activation,
        down_proj=layer.ffn.lin2,
        mlp_dropout=layer.ffn.dropout,
        mlp_norm=layer.output_layer_norm,
    )


class Bert:
    """The `Family` of BERT-like encoders."""

    def __init__(self, model: Any, is_roberta: bool = False) -> None:
        self.model = model
        self.is_roberta = is_roberta
        self.is_distilbert = model.config.model_type == "distilbert"
        self.pools_mean = pools_mean(model)
        self.layers: Sequence[Block]
        if self.is_distilbert:
            self.layers = [_distilbert_block(layer) for layer in model.base_model.transformer.layer]
        else:
            self.layers = [_bert_block(layer) for layer in model.base_model.encoder.layer]

    def embed(self, batch: Batch) -> Tensor:
        """Return the normalised sum of the word, position and segment embeddings."""
        embeddings = self.model.base_model.embeddings
        positions = batch.positions
        if self.is_roberta:
            positions = batch.positions_after_padding(embeddings.word_embeddings.padding_idx)
        hidden = batch.word_embeddings(batch.tokens.ids) + embeddings.position_embeddings(batch.tensor(positions))
        if not self.is_distilbert:
            hidden = hidden + embeddings.token_type_embeddings(batch.tensor(batch.tokens.types))
        return dropout(embeddings.LayerNorm(hidden), dropout_p(embeddings.dropout))

    def layer(self, layer: Block, hidden: Tensor, batch: Batch) -> Tensor:
        """Return one layer's output. The last layer computes only what the head reads."""
        is_last = layer is self.layers[-1]
        is_tagging = batch.tokens.output_positions is not None

        keys = batch.linear(layer.k_proj, hidden)
        values = batch.linear(layer.v_proj, hidden)
        q_pack = batch.pack
        if is_last and not is_tagging and not self.pools_mean:  # only each sequence's first token needs a query
            hidden = hidden[batch.output_tokens]
            q_pack = batch.first_token_pack
        queries = batch.linear(layer.q_proj, hidden)
        attended = attend(queries, keys, values, q_pack, batch.pack, dropout_p(layer.attention_dropout))
        if is_last and is_tagging:
            hidden = batch.at_outputs(hidden)
            attended = batch.at_outputs(attended)
        attention_output = dropout(batch.linear(layer.o_proj, attended), dropout_p(layer.o_dropout))
        hidden = layer.attention_norm(hidden + attention_output)

        intermediate = layer.activation(batch.linear(layer.up_proj, hidden))
        mlp_output = dropout(batch.linear(layer.down_proj, intermediate), dropout_p(layer.mlp_dropout))
        outputs: Tensor = layer.mlp_norm(hidden + mlp_output)
        if is_last and self.pools_mean:
            return mean_features(outputs, batch.tokens.lengths)
        return outputs

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Run the stock head up to its last layer. That is in fp32, since a closed-form head magnifies rounding."""
        model = self.model
        hidden = hidden.float()
        if self.pools_mean:
            return hidden
        with torch.autocast(batch.device.type, enabled=False):
            if batch.tokens.output_positions is not None:
                features = stock_dropout(model.dropout, hidden)
            elif self.is_distilbert:
                features = stock_dropout(model.dropout, model.pre_classifier(hidden).relu())
            elif self.is_roberta:
                head = model.classifier
                pooled = head.dense(stock_dropout(head.dropout, hidden)).tanh()
                features = stock_dropout(head.dropout, pooled)
            else:
                features = stock_dropout(model.dropout, model.base_model.pooler(hidden[:, None]))
        return torch.as_tensor(features)
