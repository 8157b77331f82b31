"""Llama, Qwen2 and Qwen3."""

from typing import Any

import torch
from torch import Tensor

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch


class Llama:
    def __init__(self, model: Any) -> None:
        self.body = model.base_model
        self.heads, self.layers = model.config.num_attention_heads, list(self.body.layers)

    def embed(self, batch: Batch) -> Tensor:
        return batch.look_up(batch.tokens.ids)

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        through, attention, mlp, normed = batch.through, layer.self_attn, layer.mlp, layer.input_layernorm(hidden)
        queries, keys, values = (
            through(part, normed).view(len(hidden), -1, attention.head_dim)
            for part in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            queries, keys = attention.q_norm(queries), attention.k_norm(keys)
        queries, keys = self._turned(queries, batch), self._turned(keys, batch)
        # Several heads share each key and value.
        keys, values = (part.repeat_interleave(self.heads // part.shape[1], 1).flatten(1) for part in (keys, values))
        rate = attention.attention_dropout * attention.training
        mixed = attend((queries.flatten(1), keys, values), batch.pack, batch.pack, rate, causal=True)
        if layer is self.layers[-1]:
            hidden, mixed = hidden.index_select(0, batch.reads), mixed.index_select(0, batch.reads)
        hidden = hidden + through(attention.o_proj, mixed)
        normed = layer.post_attention_layernorm(hidden)
        gated = mlp.act_fn(through(mlp.gate_proj, normed)) * through(mlp.up_proj, normed)
        return hidden + through(mlp.down_proj, gated)

    def _turned(self, states: Tensor, batch: Batch) -> Tensor:
        """Rotary positions (Su et al. 2021), on (tokens, heads, width)."""
        if "angles" not in batch.shared:
            angles = self.body.rotary_emb(states, batch.tensor(batch.positions)[None])
            batch.shared["angles"] = [part[0, :, None] for part in angles]
        (cosines, sines), (first, second) = batch.shared["angles"], states.chunk(2, -1)
        return torch.addcmul(states * cosines, torch.cat([-second, first], -1), sines)

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        features: Tensor = self.body.norm(hidden)
        return features
