"""Attention over padding-free batches, in which each sequence attends only to itself or to its own source.

In bf16 on a GPU, FlashAttention's variable-length kernel (Dao 2023) takes the packed tokens as they are. Otherwise
sequences are padded here alone, in buckets of similar length, and only to the longest of their bucket.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.models.fast.cpu_kernels import dropout
from fedloom.models.tokens import Indices, index_tensor, longest_first, starts_of

# A bucket takes sequences down to this share of its longest. A GPU would rather launch few kernels than skip padding.
_MIN_LENGTH_SHARE = {"cpu": 0.7, "cuda": 0.25}
_LENGTH_SLACK = 4  # tokens, so that very short sequences share a bucket
_MIN_BF16_LENGTH = 64  # from which bf16 on a CPU repays compiling the kernels that each bucket's shape needs
# Below these lengths, the fused CPU kernel is slower than plain products: without a backward pass, and with one.
_MIN_FUSED_LENGTH = 48
_MIN_FUSED_TRAINING_LENGTH = 128

# What FlashAttention needs.
_FLASH_CAPABILITY = (8, 0)
_FLASH_WIDTHS = range(8, 129, 8)  # of a head


@dataclass(frozen=True)
class Pack:
    """The sequences of a padding-free batch, for states with a given number of heads."""

    lengths: Indices
    buckets: list[Indices]  # the sequences that are padded together
    heads: int
    device: torch.device

    @cached_property
    def offsets(self) -> Tensor:
        """Return the index of each sequence's first token, and then the number of tokens."""
        offsets = np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int32)
        return torch.from_numpy(offsets).to(self.device, non_blocking=True)

    @cached_property
    def padding(self) -> "_Padding":
        """Return the map between these sequences and their padded buckets."""
        return _build_padding(self.lengths, self.buckets, self.heads, self.device)


@dataclass(frozen=True)
class _Padding:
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


def _build_padding(lengths: Indices, buckets: list[Indices], heads: int, device: torch.device) -> _Padding:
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
        masks.append(torch.from_numpy(mask).to(device, non_blocking=True))

    pad_indices = np.concatenate(sources)
    token_positions = np.flatnonzero(np.concatenate(token_flags))
    unpad_indices = np.empty_like(token_positions)
    unpad_indices[pad_indices[token_positions]] = token_positions
    return _Padding(heads, masks, index_tensor(pad_indices, device), index_tensor(unpad_indices, device))


class _Pad(torch.autograd.Function):
    """Pads by a gather. Padding gets no gradient, so the way back is a gather too, and not autograd's slow scatter."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, padding: _Padding) -> Tensor:
        ctx.padding = padding
        return states.index_select(0, padding.pad_indices)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        (grad_output,) = grad_outputs
        return grad_output.index_select(0, ctx.padding.unpad_indices), None


class _Unpad(torch.autograd.Function):
    """Drops the padding. No index repeats, so the way back is a copy and not a sum."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, padding: _Padding) -> Tensor:
        ctx.padding = padding
        ctx.shape = padded.shape
        return padded.index_select(0, padding.unpad_indices)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        (grad_output,) = grad_outputs
        return grad_output.new_zeros(ctx.shape).index_copy_(0, ctx.padding.unpad_indices, grad_output), None


_pad: Callable[[Tensor, _Padding], Tensor] = _Pad.apply
_unpad: Callable[[Tensor, _Padding], Tensor] = _Unpad.apply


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
    width = keys.shape[1] // kv_pack.heads
    if scale is None:
        scale = width**-0.5
    if bias is None and not softcap and _has_flash_kernel(values, width):
        return _attend_without_padding(queries, keys, values, q_pack, kv_pack, dropout_p, causal, scale)
    q_padding = q_pack.padding
    kv_padding = kv_pack.padding
    buckets = zip(
        q_padding.to_buckets(queries),
        kv_padding.to_buckets(keys),
        kv_padding.to_buckets(values),
        kv_padding.masks,
        strict=True,
    )
    attended = [
        _attend_bucket(query, key, value, mask, dropout_p, causal, scale, bias, softcap)
        for query, key, value, mask in buckets
    ]
    return q_padding.from_buckets(attended)


def _has_flash_kernel(values: Tensor, width: int) -> bool:
    if not values.is_cuda or values.dtype != torch.bfloat16 or width not in _FLASH_WIDTHS:
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(values.device) >= _FLASH_CAPABILITY


def _attend_without_padding(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    q_pack: Pack,
    kv_pack: Pack,
    dropout_p: float,
    causal: bool,
    scale: float,
) -> Tensor:
    # `torch.nn.attention.varlen` wraps this operator, but has no dropout.
    attended: Tensor = torch.ops.aten._flash_attention_forward(
        queries.unflatten(1, (q_pack.heads, -1)),
        keys.unflatten(1, (kv_pack.heads, -1)),
        values.unflatten(1, (kv_pack.heads, -1)),
        q_pack.offsets,
        kv_pack.offsets,
        int(q_pack.lengths.max()),
        int(kv_pack.lengths.max()),
        dropout_p,
        causal,
        return_debug_mask=False,
        scale=scale,
    )[0]
    return attended.flatten(1)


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
    can_fuse = not softcap
    if query.is_cpu:
        min_length = _MIN_FUSED_TRAINING_LENGTH if query.requires_grad else _MIN_FUSED_LENGTH
        can_fuse = can_fuse and not dropout_p and key.shape[2] >= min_length  # the fused CPU kernel has no dropout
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
