"""GPT-2."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import dropout, rate_of


class Gpt2:
    def __init__(self, model: Any) -> None:
        self.body, self.settings = model.base_model, model.config
        self.heads, self.layers = model.config.num_attention_heads, list(self.body.h)

    def embed(self, batch: Batch) -> Tensor:
        hidden = batch.look_up(batch.tokens.ids) + self.body.wpe(batch.tensor(batch.positions))
        return dropout(hidden, rate_of(self.body.drop))

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        through, attention, mlp, settings = batch.through, layer.attn, layer.mlp, self.settings
        scale = attention.head_dim**-0.5 if settings.scale_attn_weights else 1.0
        scale /= attention.layer_idx + 1 if settings.scale_attn_by_inverse_layer_idx else 1
        queries, keys, values = through(attention.c_attn, layer.ln_1(hidden)).chunk(3, 1)
        rate = rate_of(attention.attn_dropout)
        mixed = attend((queries, keys, values), batch.pack, batch.pack, rate, causal=True, scale=scale)
        if layer is self.layers[-1]:
            hidden, mixed = hidden.index_select(0, batch.reads), mixed.index_select(0, batch.reads)
        hidden = hidden + dropout(through(attention.c_proj, mixed), rate_of(attention.resid_dropout))
        wide = through(mlp.c_fc, layer.ln_2(hidden))
        # The stock module writes this function out in eight operations.
        wide = F.gelu(wide, approximate="tanh") if settings.activation_function == "gelu_new" else mlp.act(wide)
        return hidden + dropout(through(mlp.c_proj, wide), rate_of(mlp.dropout))

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        features: Tensor = self.body.ln_f(hidden)
        return features
