"""Attention over sequences that lie end to end, each attending only to itself or to its own source.

Only here are sequences padded, and only to the longest of those of about their own length.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom.models.fast.cpu_kernels import dropout
from fedloom.models.tokens import Indices, starts_of

# A bucket takes sequences down to this share of its longest. A GPU would rather launch few kernels than skip padding.
_SHORTEST = {"cpu": 0.7, "cuda": 0.25}
_WORTH_COMPILING = 64  # the length from which bf16 on a CPU repays the kernels that each bucket's shape needs


@dataclass(frozen=True)
class Pack:
    """Moves between (tokens, heads × width) and buckets of shape (sequences, heads, longest, width)."""

    heads: int
    masks: list[Tensor]  # for each bucket (sequences, 1, 1, longest): 0 at a token and -inf at padding
    spread: Tensor  # for each padded place, the (token, head) that fills it
    collect: Tensor  # for each (token, head), its padded place

    def buckets(self, rows: Tensor) -> list[Tensor]:
        sizes = [mask.numel() * self.heads for mask in self.masks]
        width = rows.shape[1] // self.heads
        parts = _spread(rows.reshape(-1, width), self).split(sizes)
        return [part.view(len(mask), self.heads, -1, width) for part, mask in zip(parts, self.masks, strict=True)]


def bucketed(lengths: Indices, device: torch.device) -> list[Indices]:
    """The sequences' numbers, in groups of like length."""
    order, cuts = np.argsort(-lengths, kind="stable"), [0]
    for index, sequence in enumerate(order):
        if lengths[sequence] + 4 < _SHORTEST[device.type] * lengths[order[cuts[-1]]]:
            cuts.append(index)
    return np.split(order, cuts[1:])


def pack(lengths: Indices, buckets: list[Indices], heads: int, device: torch.device) -> Pack:
    starts, masks, spreads, reals = starts_of(lengths), [], [], []
    for bucket in buckets:
        steps = np.arange(lengths[bucket].max())
        real = (steps < lengths[bucket, None])[:, None]  # (sequences, 1, longest)
        tokens = starts[bucket, None, None] + steps * real  # padding repeats the first token
        spreads.append((tokens * heads + np.arange(heads)[:, None]).ravel())
        reals.append(real.repeat(heads, 1).ravel())
        masks.append(torch.from_numpy(np.where(real, 0, -np.inf).astype(np.float32)[:, None]).to(device))
    spread, places = np.concatenate(spreads), np.flatnonzero(np.concatenate(reals))
    collect = np.empty_like(places)
    collect[spread[places]] = places
    return Pack(heads, masks, torch.from_numpy(spread).to(device), torch.from_numpy(collect).to(device))


class _Spread(torch.autograd.Function):
    """Padding gets no gradient, so the way back is a plain gather and not autograd's slow scatter."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Pack) -> Tensor:
        ctx.packed = packed
        return rows.index_select(0, packed.spread)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0].index_select(0, ctx.packed.collect), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Pack) -> Tensor:
        ctx.packed, ctx.shape = packed, rows.shape
        return rows.index_select(0, packed.collect)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0].new_zeros(ctx.shape).index_copy_(0, ctx.packed.collect, gradients[0]), None


_spread: Callable[[Tensor, Pack], Tensor] = _Spread.apply
_collect: Callable[[Tensor, Pack], Tensor] = _Collect.apply


def attend(
    projected: tuple[Tensor, Tensor, Tensor],
    asking: Pack,
    asked: Pack,
    rate: float,
    *,
    causal: bool = False,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`projected` is the queries, keys and values, each (tokens, heads × width). The two packs share their buckets.

    `bias` is added to the scores: (1, heads, longest, longest).
    """
    queries, keys, values = projected
    width = keys.shape[1] // asked.heads
    scale, mixed = width**-0.5 if scale is None else scale, []
    parts = zip(asking.buckets(queries), asked.buckets(keys), asked.buckets(values), asked.masks, strict=True)
    for query, key, value, mask in parts:
        length = key.shape[2]
        is_fused = not (rate and query.is_cpu)  # the fused CPU kernel has no dropout
        if causal and is_fused and bias is None:
            mixed.append(F.scaled_dot_product_attention(query, key, value, None, rate, is_causal=True, scale=scale))
            continue
        if causal:  # padding lies after every token, and so is hidden too
            mask = mask.new_full((1, 1, length, length), -torch.inf).triu(1)
        if bias is not None:
            mask = mask + bias[..., :length, :length]
        if is_fused:
            mixed.append(F.scaled_dot_product_attention(query, key, value, mask.to(query.dtype), rate, scale=scale))
        else:
            mixed.append(_attend_with_dropout(query * scale, key, value, mask, rate))
    return _collect(torch.cat([part.reshape(-1, width) for part in mixed]), asking).view(-1, asking.heads * width)


def _attend_with_dropout(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rate: float) -> Tensor:
    dtype = value.dtype if key.shape[2] >= _WORTH_COMPILING else torch.float32
    with torch.autocast("cpu", enabled=False):
        scores = (query.to(dtype) @ key.to(dtype).mT).add_(mask.to(dtype))
        return (dropout(scores.softmax(-1), rate) @ value.to(dtype)).to(value.dtype)
