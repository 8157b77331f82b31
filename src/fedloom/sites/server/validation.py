"""What a reply from another party's machine must look like, before it may touch a sum."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, get_args, get_type_hints

import torch
from pydantic import ConfigDict, TypeAdapter
from torch import Tensor

from fedloom.algorithms import compression
from fedloom.config import SPLITS
from fedloom.corpus import Form
from fedloom.models.flat_params import ParamLayout
from fedloom.privacy.secagg import encoding, masks
from fedloom.protocol import messages as m
from fedloom.protocol.base import MESSAGE_TYPES, HeadRequest, Malformed, Request, SummedRequest, tensors_of
from fedloom.tasks.base import Task
from fedloom.tasks.metrics.curves import BINS

_SLACK = 2**20  # bytes, for all but a reply's large tensors
_LETTER_ROW = 400  # bytes of a letter, at most, for each row of the largest site


@dataclass
class ReplyValidator:
    """Its fields are filled in as the run is settled."""

    task: Task | None = None
    layout: ParamLayout | None = None
    labels: int = 0
    most_rows: int = 0

    def most_bytes(self, request: Request) -> int:
        request = request.request if isinstance(request, m.Mask) else request
        if isinstance(request, m.Train):
            assert self.layout
            return _SLACK + 9 * self.layout.trained  # with control variates, or with the places of top-k
        if isinstance(request, SummedRequest):
            assert self.layout
            return _SLACK + 8 * encoding.sizes_of(request, self.layout)[1]
        if isinstance(request, m.PsiStep):
            return _SLACK + _LETTER_ROW * self.most_rows
        # A filled cell of a sparse tensor takes 8 bytes for its count, and 8 for each index.
        confusion = 24 * self.labels**2
        histograms = 16 * 2 * BINS * self.labels
        return _SLACK + confusion + histograms

    def check(self, request: Request, reply: Any, name: str) -> None:
        if type(reply) not in (request.reply_type, m.Declined):
            raise Malformed(f"it is no {request.reply_type.kind}")
        try:
            for field, checker in _checkers(reply.kind).items():
                checker.validate_python(getattr(reply, field))
            is_sound = all(self._conditions(request, reply, name))
        except (ValueError, LookupError, TypeError, RuntimeError, ArithmeticError):
            is_sound = False
        if not is_sound:
            raise Malformed(f"its {reply.kind} does not fit the request")

    def _conditions(self, request: Any, reply: Any, name: str) -> Iterator[object]:
        layout = self.layout
        yield isinstance(reply, m.MetricCounts) or not any(each.is_sparse for each in tensors_of(reply).values())
        match reply:
            case m.SiteInfo():
                yield reply.form in get_args(Form) and "" not in reply.labels
            case m.Description():
                yield reply.rows.keys() == reply.tokens.keys() == set(SPLITS) and len(reply.labels) == self.labels
                counts = [*reply.rows.values(), *reply.tokens.values(), *reply.labels, reply.examples, reply.weight]
                yield all(0 <= count < 2**48 for count in counts)
                assert self.task
                tags = len(self.task.head.labels)
                yield not reply.adjacent_tags or list(map(len, reply.adjacent_tags)) == [tags] * tags
            case m.Update():
                assert layout
                yield from _update(request, reply, layout)
            case _ if isinstance(request, HeadRequest) and not isinstance(reply, m.Declined):
                assert layout
                shapes = encoding.shapes_of(request, layout)
                yield from (
                    _is(each, shape, torch.float64) for each, shape in zip(vars(reply).values(), shapes, strict=True)
                )
            case m.Masked():
                assert layout
                narrow, wide = encoding.sizes_of(request.request, layout)
                yield _is(reply.narrow, (narrow,), torch.int32) and _is(reply.wide, (wide,), torch.int64)
            case m.MetricCounts():
                assert self.task
                yield self._has_sound_sparse_counts(reply)
                if not all(each.isfinite().all() for each in reply.counts.values() if not each.is_sparse):
                    return  # the accumulator reports it as an overflow
                yield (self.task.report if request.full else self.task.scores)(reply.counts)
            case m.KeyShares():
                yield reply.letters.keys() == set(request.members) - {name} and len(reply.public_key) == 32
            case m.Unmasking():
                yield all(len(share) == masks.SEED for share in reply.shares.values())

    def _has_sound_sparse_counts(self, metric_counts: m.MetricCounts) -> bool:
        """Return whether just the counts that should be sparse are, each with its shape and positive whole numbers."""
        shapes = {"confusion": (self.labels, self.labels), "histograms": (self.labels * 2 * BINS,)}
        for name, counts in metric_counts.counts.items():
            if counts.is_sparse != (name in shapes):
                return False
            if not counts.is_sparse:
                continue
            if not _is(counts, shapes[name], torch.int64) or counts.dense_dim():
                return False
            rows = counts.coalesce().values()
            if not ((rows > 0) & (rows < 2**48)).all():
                return False
        return True


def _update(request: m.Train, update: m.Update, layout: ParamLayout) -> Iterator[object]:
    yield update.count >= 0 and 0 <= update.weight < math.inf and bool(update.count) == bool(update.weight)
    if not update.count:
        return
    size, ids = layout.trained, update.token_ids
    if ids is not None:
        yield layout.table and _is(ids, (len(ids),), torch.int64) and _within(ids, layout.table.shape[0])
        assert layout.table
        size = layout.table.start + len(ids) * layout.table.shape[1]
    yield update.control is None or (request.control is not None and _is(update.control, (layout.trained,)))
    yield update.values.dim() == 1 and (update.places is None or _within(update.places, layout.trained))
    yield _is(compression.expand(update, layout.trained).values, (size,))


def _is(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> bool:
    return tensor.shape == shape and tensor.dtype == dtype


def _within(places: Tensor, size: int) -> bool:
    return bool(((places >= 0) & (places < size)).all())


@cache
def _checkers(kind: str) -> Mapping[str, TypeAdapter[Any]]:
    """Return a strict type check for each field of this kind of reply."""
    strict = ConfigDict(strict=True, arbitrary_types_allowed=True)
    reply_type = MESSAGE_TYPES[kind]
    hints = get_type_hints(reply_type)
    return {field.name: TypeAdapter(hints[field.name], config=strict) for field in fields(reply_type)}
