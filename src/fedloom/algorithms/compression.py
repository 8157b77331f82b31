"""Compress an update by quantisation or by top-k sparsification, and decompress it at the server."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedloom.protocol.messages import Update

_BLOCK = 256  # values that share a scale, so that one large value costs only its neighbours their precision
_DEFAULT_TOP_K_SHARE = 0.01
_FORMATS = {"int8": (torch.int8, 127), "fp16": (torch.float16, 2**14)}  # the type, and a block's largest value in it


def bytes_per_value(spec: str) -> float:
    """Return the bytes that an upload takes for each value of the whole update, under this --compress."""
    scale_bytes = torch.float32.itemsize / _BLOCK
    if spec in _FORMATS:
        dtype, _ = _FORMATS[spec]
        return dtype.itemsize + scale_bytes
    if spec.startswith("topk"):
        return _top_k_share(spec) * (torch.float16.itemsize + scale_bytes + torch.int32.itemsize)
    return torch.float32.itemsize


def quantise(update: Update, kind: str) -> Update:
    """Return the update in fp16 or int8. Updates lie far below fp16's normal range, so both are scaled by block."""
    dtype, largest = _FORMATS[kind]
    blocks = _blocks(update.values)
    scales = blocks.abs().amax(1, keepdim=True) / largest
    blocks.div_(scales.clamp(min=torch.finfo(scales.dtype).tiny))
    if kind == "int8":
        blocks.round_()
    values = blocks.to(dtype).flatten()[: len(update.values)]
    return replace(update, values=values, scales=scales)


def keep_largest(update: Update, residual: Tensor, spec: str) -> Update:
    """Return the largest values of the residual in fp16, and subtract them from it.

    This is top-k with error feedback (Stich et al. 2018). `residual` holds this update and all that is still unsent.
    """
    count = max(round(_top_k_share(spec) * len(residual)), 1)
    indices = _top_k_indices(residual, count)
    sent = quantise(replace(update, values=residual[indices], token_ids=None), "fp16")
    residual[indices] -= decompress(sent, count).values
    if len(residual) < 2**31:
        indices = indices.int()
    return replace(sent, places=indices)


def decompress(update: Update, size: int) -> Update:
    """Return a compressed update with plain fp32 values. `size` is the length of the whole vector."""
    if update.scales is None:
        return update
    values = _blocks(update.values).mul_(update.scales).flatten()[: len(update.values)]
    if update.places is not None:
        values = values.new_zeros(size).index_put_((update.places,), values)
    return replace(update, values=values, scales=None, places=None)


def _top_k_share(spec: str) -> float:
    return float(spec.partition(":")[2] or _DEFAULT_TOP_K_SHARE)


def _top_k_indices(values: Tensor, count: int) -> Tensor:
    # A NaN counts as the largest, so that a fault reaches the server and is seen there.
    magnitudes = values.abs().nan_to_num_(torch.inf, torch.inf)
    if not magnitudes.is_cpu:
        return magnitudes.topk(count, sorted=False).indices
    # NumPy selects ten times as fast.
    threshold = max(float(np.partition(magnitudes.numpy(), -count)[-count]), torch.finfo(magnitudes.dtype).tiny)
    above = (magnitudes > threshold).nonzero()[:, 0]
    tied = (magnitudes == threshold).nonzero()[:, 0]
    return torch.cat([above, tied[: count - len(above)]])


def _blocks(values: Tensor) -> Tensor:
    """Return an fp32 copy of shape (blocks, `_BLOCK`), padded with zeros."""
    blocks = values.new_zeros(math.ceil(len(values) / _BLOCK), _BLOCK, dtype=torch.float32)
    blocks.view(-1)[: len(values)] = values
    return blocks
