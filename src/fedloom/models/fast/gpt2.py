"""The padding-free forward pass of GPT-2."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import dropout, dropout_p


class Gpt2:
    """The `Family` of GPT-2."""

    def __init__(self, model: Any) -> None:
        self.body = model.base_model
        self.model_config = model.config
        self.layers = list(self.body.h)

    def embed(self, batch: Batch) -> Tensor:
        """Return the sum of the word and position embeddings."""
        hidden = batch.word_embeddings(batch.tokens.ids) + self.body.wpe(batch.tensor(batch.positions))
        return dropout(hidden, dropout_p(self.body.drop))

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        """Return one layer's output. After its attention, the last layer computes only what the loss needs."""
        attention = layer.attn
        queries, keys, values = batch.linear(attention.c_attn, layer.ln_1(hidden)).chunk(3, 1)
        probability = dropout_p(attention.attn_dropout)
        scale = self._attention_scale(attention)
        attended = attend(queries, keys, values, batch.pack, batch.pack, probability, causal=True, scale=scale)
        if layer is self.layers[-1]:
            hidden = batch.at_outputs(hidden)
            attended = batch.at_outputs(attended)
        hidden = hidden + dropout(batch.linear(attention.c_proj, attended), dropout_p(attention.resid_dropout))

        mlp = layer.mlp
        intermediate = batch.linear(mlp.c_fc, layer.ln_2(hidden))
        if self.model_config.activation_function == "gelu_new":  # the stock module takes eight operations for this
            intermediate = F.gelu(intermediate, approximate="tanh")
        else:
            intermediate = mlp.act(intermediate)
        return hidden + dropout(batch.linear(mlp.c_proj, intermediate), dropout_p(mlp.dropout))

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Apply the final layer norm."""
        features: Tensor = self.body.ln_f(hidden)
        return features

    def _attention_scale(self, attention: Any) -> float:
        scale = 1.0
        if self.model_config.scale_attn_weights:
            scale = attention.head_dim**-0.5
        if self.model_config.scale_attn_by_inverse_layer_idx:
            scale /= attention.layer_idx + 1
        return scale
