"""An implementation of transformers' attention interface for sequences that are packed into one row.

The model describes each mask as a function of a query's and a key's position. That function is evaluated for positions
within a sequence, so causal, sliding, local and chunked attention all follow the model's own definition.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from fedloom.models.fast.attention import attend
from fedloom.models.fast.batch import Batch

_NAME = "fedloom_packed"
# It is finite, since a padding query may have only padding in its window, and a softmax over -inf alone is NaN.
_HIDDEN_SCORE = -1e30
_POSITION_ARGUMENTS = ("position_ids", "cache_position")  # models pass these on, and attention needs neither

_current_batch: ContextVar[Batch] = ContextVar("current_batch")


@dataclass(frozen=True)
class _PackedMask:
    """What the model hands to each layer in place of a mask."""

    batch: Batch
    is_causal: bool = False
    bias: Tensor | None = None  # (1, 1, longest, longest), for a mask that is neither causal nor empty


@contextmanager
def packed_attention(model_config: Any, batch: Batch) -> Iterator[None]:
    """Make the model with this config read its one row of input as the batch's sequences."""
    previous = model_config._attn_implementation
    token = _current_batch.set(batch)
    model_config._attn_implementation = _NAME
    try:
        yield
    finally:
        model_config._attn_implementation = previous
        _current_batch.reset(token)


def _build_mask(**arguments: Any) -> _PackedMask:
    """Evaluate the model's mask for one sequence that is as long as the batch's longest."""
    batch = _current_batch.get()
    longest = int(batch.tokens.lengths.max())
    arguments.update(
        q_length=longest,
        kv_length=longest,
        attention_mask=None,
        allow_is_causal_skip=False,
        allow_is_bidirectional_skip=False,
    )
    is_visible = sdpa_mask(**arguments)  # (1, 1, longest, longest)
    assert is_visible is not None
    if is_visible.all():
        return _PackedMask(batch)
    if torch.equal(is_visible, torch.ones_like(is_visible).tril()):
        return _PackedMask(batch, is_causal=True)
    return _PackedMask(batch, bias=torch.where(is_visible, 0.0, _HIDDEN_SCORE))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _PackedMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Return attention of shape (1, tokens, heads, width), for inputs of shape (1, heads, tokens, width)."""
    for name, argument in others.items():
        if isinstance(argument, Tensor) and name not in _POSITION_ARGUMENTS:
            raise NotImplementedError(f"its attention takes {name}")
    batch = attention_mask.batch
    _, query_heads, token_count, _ = query.shape
    attended = attend(
        _by_token(query).to(value.dtype),  # under autocast, rotary embeddings turn queries and keys into fp32
        _by_token(key).to(value.dtype),
        _by_token(value),
        batch.pack_for(query_heads),
        batch.pack_for(key.shape[1]),
        dropout,
        causal=attention_mask.is_causal,
        scale=scaling,
        bias=attention_mask.bias,
        softcap=softcap,
    )
    return attended.view(1, token_count, query_heads, -1), None


def _by_token(states: Tensor) -> Tensor:
    """Return (1, heads, tokens, width) states as (tokens, heads × width)."""
    return states.squeeze(0).transpose(0, 1).flatten(1)


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, _build_mask)
