"""The padding-free forward pass of Llama, Qwen2 and Qwen3."""

from typing import Any

import torch
from torch import Tensor

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch
from fedloom.models.fast.cpu_kernels import if_training


class Llama:
    """The `Family` of Llama-like decoders."""

    def __init__(self, model: Any) -> None:
        self.body = model.base_model
        self.heads = model.config.num_attention_heads
        self.layers = list(self.body.layers)

    def embed(self, batch: Batch) -> Tensor:
        """Return the word embeddings. Positions enter in each layer's attention."""
        return batch.word_embeddings(batch.tokens.ids)

    def layer(self, layer: Any, hidden: Tensor, batch: Batch) -> Tensor:
        """Return one layer's output. After its attention, the last layer computes only what the loss needs."""
        attended = self._self_attention(layer.self_attn, layer.input_layernorm(hidden), batch)
        if layer is self.layers[-1]:
            hidden = batch.at_outputs(hidden)
            attended = batch.at_outputs(attended)
        hidden = hidden + batch.linear(layer.self_attn.o_proj, attended)

        mlp = layer.mlp
        normed = layer.post_attention_layernorm(hidden)
        gate = mlp.act_fn(batch.linear(mlp.gate_proj, normed))
        intermediate = gate * batch.linear(mlp.up_proj, normed)
        return hidden + batch.linear(mlp.down_proj, intermediate)

    def finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Apply the final norm."""
        features: Tensor = self.body.norm(hidden)
        return features

    def _self_attention(self, attention: Any, normed: Tensor, batch: Batch) -> Tensor:
        """Return the input of `o_proj`."""
        by_head = (len(normed), -1, attention.head_dim)
        queries = batch.linear(attention.q_proj, normed).view(by_head)
        keys = batch.linear(attention.k_proj, normed).view(by_head)
        values = batch.linear(attention.v_proj, normed).view(by_head)
        if hasattr(attention, "q_norm"):  # Qwen3
            queries = attention.q_norm(queries)
            keys = attention.k_norm(keys)
        queries = self._apply_rope(queries, batch)
        keys = self._apply_rope(keys, batch)
        keys = self._repeat_kv(keys).flatten(1)
        values = self._repeat_kv(values).flatten(1)
        probability = if_training(attention, attention.attention_dropout)
        return attend(queries.flatten(1), keys, values, batch.pack, batch.pack, probability, causal=True)

    def _apply_rope(self, states: Tensor, batch: Batch) -> Tensor:
        """Apply rotary position embeddings (Su et al. 2021) to states of shape (tokens, heads, width)."""
        if "rope" not in batch.cache:
            cos, sin = self.body.rotary_emb(states, batch.tensor(batch.positions)[None])
            batch.cache["rope"] = (cos[0, :, None], sin[0, :, None])
        cos, sin = batch.cache["rope"]
        first_half, second_half = states.chunk(2, -1)
        return torch.addcmul(states * cos, torch.cat([-second_half, first_half], -1), sin)

    def _repeat_kv(self, states: Tensor) -> Tensor:
        """Repeat each key or value for the query heads that share it, under grouped-query attention."""
        return states.repeat_interleave(self.heads // states.shape[1], 1)
