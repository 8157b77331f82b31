"""Fewer bytes in an update. A client shrinks it, and the server expands it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedloom.protocol.messages import Update

_BLOCK = 256  # values that share a scale, so that one large value costs only its neighbours their digits
_USUAL_SHARE = 0.01


def quantise(update: Update, kind: str) -> Update:
    """To fp16 or int8. Updates are far below fp16's normal range, so both are scaled."""
    blocks = _blocks(update.values)
    dtype, most = (torch.int8, 127) if kind == "int8" else (torch.float16, 2**14)
    scales = blocks.abs().amax(1, keepdim=True) / most
    blocks.div_(scales.clamp(min=torch.finfo(scales.dtype).tiny))
    values = (blocks.round_() if kind == "int8" else blocks).to(dtype).flatten()[: len(update.values)]
    return replace(update, values=values, scales=scales)


def keep_largest(update: Update, owed: Tensor, spec: str) -> Update:
    """Top-k with error feedback (Stich et al. 2018). `owed` is the whole update plus all that was held back before.

    What is sent, in fp16, is taken out of it.
    """
    count = max(round(float(spec.partition(":")[2] or _USUAL_SHARE) * len(owed)), 1)
    sizes = owed.abs().nan_to_num_(torch.inf, torch.inf)  # so that a fault reaches the server, and is seen there
    if sizes.is_cpu:  # NumPy selects ten times as fast
        least = max(float(np.partition(sizes.numpy(), -count)[-count]), torch.finfo(sizes.dtype).tiny)
        above, level = (sizes > least).nonzero()[:, 0], (sizes == least).nonzero()[:, 0]
        places = torch.cat([above, level[: count - len(above)]])
    else:
        places = sizes.topk(count, sorted=False).indices
    sent = quantise(replace(update, values=owed[places], token_ids=None), "fp16")
    owed[places] -= expand(sent, count).values
    return replace(sent, places=places.int() if len(owed) < 2**31 else places)


def expand(update: Update, size: int) -> Update:
    """With plain fp32 values, as near as they were sent. `size` is the length of the whole vector."""
    if update.scales is None:
        return update
    values = _blocks(update.values).mul_(update.scales).flatten()[: len(update.values)]
    if update.places is not None:
        values = values.new_zeros(size).index_put_((update.places,), values)
    return replace(update, values=values, scales=None, places=None)


def _blocks(values: Tensor) -> Tensor:
    """A copy in fp32, filled out with zeros."""
    blocks = values.new_zeros(-(-len(values) // _BLOCK), _BLOCK, dtype=torch.float32)
    blocks.view(-1)[: len(values)] = values
    return blocks
