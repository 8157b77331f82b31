"""Encode a reply as two arrays of fixed-point integers that can be summed, and decode such a sum as a reply.

The narrow array has 32 bits for each value of an update. The wide one has 64 for each other number.
"""

import math

import numpy as np
import torch

from fedloom.models.flat_params import ParamLayout, zeros
from fedloom.privacy.secagg.masks import Ring, to_fixed
from fedloom.protocol.base import HeadRequest, NotFinite, Reply, SummedRequest, tensors_of
from fedloom.protocol.messages import Train, Update

WIDE_STEP = 2.0**-26  # the wide array's quantisation step
_UPDATE_SCALARS = 5  # an update's weight, decay, loss and count, and the number of clipped values


def shapes_of(request: SummedRequest, layout: ParamLayout) -> list[tuple[int, ...]]:
    """Return the shapes of the tensors in the reply to a request for the head's sums."""
    assert layout.head and isinstance(request, HeadRequest)
    labels, features = layout.head[0].shape
    return request.reply_shapes(labels, features)


def sizes_of(request: SummedRequest, layout: ParamLayout) -> tuple[int, int]:
    """Return the lengths of the two arrays that `encode` makes of this request's reply."""
    if isinstance(request, Train):
        return layout.trained, _UPDATE_SCALARS
    return 0, sum(map(math.prod, shapes_of(request, layout))) + 1


def encode(reply: Reply, layout: ParamLayout, step: float, members: int, *, truncates: bool) -> tuple[Ring, Ring]:
    """Return a reply as its narrow and wide arrays.

    An update is weighted, and covers every trained value. The last wide number counts the values that were clipped.
    """
    values = torch.empty(0)
    weight = 1.0
    if isinstance(reply, Update):
        values = zeros(layout.trained, torch.device("cpu"))
        weight = reply.weight
        if reply.count:
            layout.add_into(values, reply.values.cpu(), reply.token_ids)
        numbers = np.array([weight, weight * reply.shrink, reply.loss, reply.count, 0], np.float64)
    else:
        parts = [part.double().numpy().ravel() for part in tensors_of(reply).values()]
        numbers = np.concatenate([*parts, [0]])
    if not np.isfinite(numbers.sum() + float(values.sum())):
        raise NotFinite(is_update=len(values) > 0)
    narrow, narrow_overflows = to_fixed(values.numpy(), weight / step, members, truncates=truncates)
    wide, wide_overflows = to_fixed(numbers, 1 / WIDE_STEP, members, truncates=truncates)
    wide[-1] = narrow_overflows + wide_overflows
    return narrow, wide


def decode(request: SummedRequest, narrow: Ring, wide: Ring, layout: ParamLayout, step: float) -> tuple[Reply, int]:
    """Return a sum as the reply of one client that held all the rows, and how many values were clipped."""
    numbers = torch.from_numpy(wide[:-1] * WIDE_STEP)
    overflows = int(wide[-1])
    if isinstance(request, Train):
        weight, weighted_decay, loss, count = numbers.tolist()
        divisor = weight or 1
        values = torch.from_numpy(narrow).float().mul_(step / divisor)
        return Update(values, None, weighted_decay / divisor, weight, loss, round(count)), overflows
    shapes = shapes_of(request, layout)
    parts = numbers.split([math.prod(shape) for shape in shapes])
    tensors = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    return request.reply_type(*tensors), overflows
