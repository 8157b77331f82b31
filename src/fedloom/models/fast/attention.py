"""Attention over padding-free batches, in which each sequence attends only to itself or to its own source.

Only here are sequences padded, in buckets of similar length, and only to the longest of their bucket.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.models.fast.cpu_kernels import dropout
from fedloom.models.tokens import Indices, longest_first, starts_of

# A bucket takes sequences down to this share of its longest. A GPU would rather launch few kernels than skip padding.
_MIN_LENGTH_SHARE = {"cpu": 0.7, "cuda": 0.25}
_LENGTH_SLACK = 4  # tokens, so that very short sequences share a bucket
_MIN_BF16_LENGTH = 64  # from which bf16 on a CPU repays compiling the kernels that each bucket's shape needs


@dataclass(frozen=True)
class Pack:
    """Maps between (tokens, heads × width) and padded buckets of shape (sequences, heads, longest, width)."""

    heads: int
    masks: list[Tensor]  # for each bucket (sequences, 1, 1, longest): 0 at a token and -inf at padding
    pad_indices: Tensor  # for each padded position, the (token, head) that fills it
    unpad_indices: Tensor  # for each (token, head), its padded position

    def to_buckets(self, states: Tensor) -> list[Tensor]:
        """Return (tokens, heads × width) states as padded buckets."""
        width = states.shape[1] // self.heads
        sizes = [mask.numel() * self.heads for mask in self.masks]
        flat_buckets = _pad(states.reshape(-1, width), self).split(sizes)
        return [
            bucket.view(len(mask), self.heads, -1, width) for bucket, mask in zip(flat_buckets, self.masks, strict=True)
        ]

    def from_buckets(self, buckets: list[Tensor]) -> Tensor:
        """Return padded buckets as (tokens, heads × width) states."""
        width = buckets[0].shape[-1]
        padded = torch.cat([bucket.reshape(-1, width) for bucket in buckets])
        return _unpad(padded, self).view(-1, self.heads * width)


def bucket_by_length(lengths: Indices, device: torch.device) -> list[Indices]:
    """Return the sequences' indices, longest first, in groups of similar length."""
    order = longest_first(lengths)
    bucket_starts = [0]
    for index, sequence in enumerate(order):
        longest_in_bucket = lengths[order[bucket_starts[-1]]]
        if lengths[sequence] + _LENGTH_SLACK < _MIN_LENGTH_SHARE[device.type] * longest_in_bucket:
            bucket_starts.append(index)
    return np.split(order, bucket_starts[1:])


def build_pack(lengths: Indices, buckets: list[Indices], heads: int, device: torch.device) -> Pack:
    """Return the `Pack` for sequences of these lengths, in these buckets."""
    starts = starts_of(lengths)
    masks = []
    sources = []
    token_flags = []
    for bucket in buckets:
        positions = np.arange(lengths[bucket].max())
        is_token = (positions < lengths[bucket, None])[:, None]  # (sequences, 1, longest)
        token_indices = starts[bucket, None, None] + positions * is_token  # padding repeats the first token
        sources.append((token_indices * heads + np.arange(heads)[:, None]).ravel())
        token_flags.append(is_token.repeat(heads, 1).ravel())
        mask = np.where(is_token, 0, -np.inf).astype(np.float32)[:, None]
        masks.append(torch.from_numpy(mask).to(device))

    pad_indices = np.concatenate(sources)
    token_positions = np.flatnonzero(np.concatenate(token_flags))
    unpad_indices = np.empty_like(token_positions)
    unpad_indices[pad_indices[token_positions]] = token_positions
    return Pack(heads, masks, torch.from_numpy(pad_indices).to(device), torch.from_numpy(unpad_indices).to(device))


class _Pad(torch.autograd.Function):
    """Pads by a gather. Padding gets no gradient, so the way back is a gather too, and not autograd's slow scatter."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, pack: Pack) -> Tensor:
        ctx.pack = pack
        return states.index_select(0, pack.pad_indices)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        (grad_output,) = grad_outputs
        return grad_output.index_select(0, ctx.pack.unpad_indices), None


class _Unpad(torch.autograd.Function):
    """Drops the padding. No index repeats, so the way back is a copy and not a sum."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, pack: Pack) -> Tensor:
        ctx.pack = pack
        ctx.shape = padded.shape
        return padded.index_select(0, pack.unpad_indices)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        (grad_output,) = grad_outputs
        return grad_output.new_zeros(ctx.shape).index_copy_(0, ctx.pack.unpad_indices, grad_output), None


_pad: Callable[[Tensor, Pack], Tensor] = _Pad.apply
_unpad: Callable[[Tensor, Pack], Tensor] = _Unpad.apply


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    q_pack: Pack,
    kv_pack: Pack,
    dropout_p: float,
    *,
    causal: bool = False,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Return scaled dot-product attention. The queries, keys, values and result are each (tokens, heads × width).

    The two packs must share their buckets. With fewer heads in `kv_pack`, it is grouped-query attention. `softcap`
    bounds the scores by a tanh, and `bias` is then added to them: (1, heads or 1, longest, longest).
    """
    if scale is None:
        width = keys.shape[1] // kv_pack.heads
        scale = width**-0.5
    buckets = zip(
        q_pack.to_buckets(queries), kv_pack.to_buckets(keys), kv_pack.to_buckets(values), kv_pack.masks, strict=True
    )
    attended = [
        _attend_bucket(query, key, value, mask, dropout_p, causal, scale, bias, softcap)
        for query, key, value, mask in buckets
    ]
    return q_pack.from_buckets(attended)


def _attend_bucket(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    dropout_p: float,
    causal: bool,
    scale: float,
    bias: Tensor | None,
    softcap: float | None,
) -> Tensor:
    can_fuse = not softcap and not (dropout_p and query.is_cpu)  # the fused CPU kernel has no dropout
    group_size = query.shape[1] // key.shape[1]
    if causal and can_fuse and bias is None:
        return F.scaled_dot_product_attention(
            query, key, value, None, dropout_p, is_causal=True, scale=scale, enable_gqa=group_size > 1
        )
    if group_size > 1:  # on a GPU, no fused kernel takes both a mask and grouped heads
        key = key.repeat_interleave(group_size, 1)
        value = value.repeat_interleave(group_size, 1)
    length = key.shape[2]
    if causal:  # padding lies after every token, and so is hidden too
        mask = mask.new_full((1, 1, length, length), -torch.inf).triu(1)
    if bias is not None:
        mask = mask + bias[..., :length, :length]
    if can_fuse:
        return F.scaled_dot_product_attention(query, key, value, mask.to(query.dtype), dropout_p, scale=scale)
    return _attend_unfused(query * scale, key, value, mask, dropout_p, softcap)


def _attend_unfused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_p: float, softcap: float | None
) -> Tensor:
    dtype = value.dtype
    if query.is_cpu and key.shape[2] < _MIN_BF16_LENGTH:
        dtype = torch.float32
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(dtype) @ key.to(dtype).mT
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        weights = dropout(scores.add_(mask.to(dtype)).softmax(-1), dropout_p)
        return (weights @ value.to(dtype)).to(value.dtype)
