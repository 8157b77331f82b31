"""A reply as two arrays of integers that can be summed, and such a sum as a reply again."""

import math

import numpy as np
import torch

from fedloom.models.flat_params import ParamLayout, zeros
from fedloom.privacy.secagg.masks import Ring, to_fixed
from fedloom.protocol.messages import (
    DirectionSums,
    FeatureSums,
    NotFinite,
    ScaleLosses,
    SumDirections,
    SumFeatures,
    Summable,
    Summand,
    Train,
    TryScales,
    Update,
    tensors_of,
)

WIDE_STEP = 2.0**-26


def topic_of(request: Summable) -> str:
    """A client helps to unmask one sum for each topic."""
    is_first_of_two = isinstance(request, SumDirections) and request.centre is None
    return f"round {request.round}: {'centre' if is_first_of_two else request.kind}"


def shapes_of(request: Summable, layout: ParamLayout) -> list[tuple[int, ...]]:
    """Of the tensors in the reply to a request for the head's sums."""
    assert layout.head and not isinstance(request, Train)
    outputs, features = layout.head[0].shape
    match request:
        case SumFeatures():
            return [((features + 1) * (features + 2) // 2,), (features + 1, outputs), ()]
        case TryScales():
            return [(len(request.scales),)]
        case SumDirections():
            return [(features + 2 if request.centre is None else 1 + outputs * (features + 1) + features**2,)]


def sizes_of(request: Summable, layout: ParamLayout) -> tuple[int, int]:
    """Of the two arrays that `encode` makes of its reply."""
    if isinstance(request, Train):
        return layout.trained, 5
    return 0, sum(map(math.prod, shapes_of(request, layout))) + 1


def encode(reply: Summand, layout: ParamLayout, step: float, members: int, *, truncates: bool) -> tuple[Ring, Ring]:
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


def decode(request: Summable, narrow: Ring, wide: Ring, layout: ParamLayout, step: float) -> tuple[Summand, int]:
    """The reply of one client that held all the rows, and how many values were cut."""
    numbers, overflows = torch.from_numpy(wide[:-1] * WIDE_STEP), int(wide[-1])
    match request:
        case Train():
            weight, shrink, loss, count = numbers.tolist()
            values = torch.from_numpy(narrow).float().mul_(step / (weight or 1))
            return Update(values, None, shrink / (weight or 1), weight, loss, round(count)), overflows
        case SumFeatures():
            shapes = shapes_of(request, layout)
            parts = numbers.split(list(map(math.prod, shapes)))
            return FeatureSums(*(part.view(shape) for part, shape in zip(parts, shapes, strict=True))), overflows
        case TryScales():
            return ScaleLosses(numbers), overflows
        case SumDirections():
            return DirectionSums(numbers), overflows
