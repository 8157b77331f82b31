"""A reply as two arrays of integers that can be summed, and such a sum as a reply again."""

import math

import numpy as np
import torch

from fedloom.models.flat_params import ParamLayout, zeros
from fedloom.privacy.secagg.masks import Ring, to_fixed
from fedloom.protocol.base import HeadRequest, NotFinite, Reply, SummedRequest, tensors_of
from fedloom.protocol.messages import (
    Train,
    Update,
)

WIDE_STEP = 2.0**-26


def shapes_of(request: SummedRequest, layout: ParamLayout) -> list[tuple[int, ...]]:
    """Return the shapes of the tensors in the reply to a request for the head's sums."""
    assert layout.head and isinstance(request, HeadRequest)
    labels, features = layout.head[0].shape
    return request.reply_shapes(labels, features)


def sizes_of(request: SummedRequest, layout: ParamLayout) -> tuple[int, int]:
    """Of the two arrays that `encode` makes of its reply."""
    if isinstance(request, Train):
        return layout.trained, 5
    return 0, sum(map(math.prod, shapes_of(request, layout))) + 1


def encode(reply: Reply, layout: ParamLayout, step: float, members: int, *, truncates: bool) -> tuple[Ring, Ring]:
    """An update is weighted, and covers every trained value. The last wide number counts the values that were cut."""
    values, weight = torch.empty(0), 1.0
    if isinstance(reply, Update):
        values, weight = zeros(layout.trained, torch.device("cpu")), reply.weight
        if reply.count:
            layout.add_into(values, reply.values.cpu(), reply.token_ids)
        numbers = np.array([weight, weight * reply.shrink, reply.loss, reply.count, 0], np.float64)
    else:
        numbers = np.concatenate([*(part.double().numpy().ravel() for part in tensors_of(reply).values()), [0]])
    if not np.isfinite(numbers.sum() + float(values.sum())):
        raise NotFinite(is_update=len(values) > 0)
    narrow, cut = to_fixed(values.numpy(), weight / step, members, truncates=truncates)
    wide, cut_too = to_fixed(numbers, 1 / WIDE_STEP, members, truncates=truncates)
    wide[-1] = cut + cut_too
    return narrow, wide


def decode(request: SummedRequest, narrow: Ring, wide: Ring, layout: ParamLayout, step: float) -> tuple[Reply, int]:
    """The reply of one client that held all the rows, and how many values were cut."""
    numbers, overflows = torch.from_numpy(wide[:-1] * WIDE_STEP), int(wide[-1])
    if isinstance(request, Train):
        weight, shrink, loss, count = numbers.tolist()
        values = torch.from_numpy(narrow).float().mul_(step / (weight or 1))
        return Update(values, None, shrink / (weight or 1), weight, loss, round(count)), overflows
    shapes = shapes_of(request, layout)
    parts = numbers.split([math.prod(shape) for shape in shapes])
    tensors = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    return request.reply_type(*tensors), overflows
