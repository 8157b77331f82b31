"""Aggregate a round's updates: as a running mean, or by an aggregator that reads them all back from disk."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.aggregators import Aggregator, Updates
from fedloom.algorithms.base import MeanUpdate
from fedloom.algorithms.clipping import clip_factor, norm_histogram
from fedloom.algorithms.compression import decompress
from fedloom.algorithms.diagnostics import UpdateSketch, UpdateSketcher, compare_sketches
from fedloom.errors import PluginError
from fedloom.models.flat_params import ParamLayout
from fedloom.models.optim import l2_norm
from fedloom.protocol.base import NotFinite, Reply, Request
from fedloom.protocol.messages import JointPart, JointUpdate, Train, Update
from fedloom.runs.files import wrap_io_errors

_SLICE = 2**21  # values that an aggregator is given at once, over all clients


@dataclass(frozen=True)
class Contribution:
    """What is kept of one client's update, once its values are in the sum."""

    loss: float
    count: int
    weight: float
    shrink: float
    sketch: UpdateSketch | None


class Contributions:
    """What is recorded of the clients that have trained in a round."""

    def __init__(self) -> None:
        self.records: dict[str, Contribution] = {}

    @property
    def total_weight(self) -> float:
        return math.fsum(record.weight for record in self.records.values())

    @property
    def mean_loss(self) -> float | None:
        """The training loss for each row, word or token, or None if no client trained."""
        if not self.records:
            return None
        loss = math.fsum(record.loss for record in self.records.values())
        return loss / sum(record.count for record in self.records.values())

    def norms(self) -> Tensor:
        """Return the histogram of the updates' norms."""
        return norm_histogram(record.sketch.norm for record in self.records.values() if record.sketch)

    def diagnostics(self) -> tuple[dict[str, dict[str, Any]], dict[str, Tensor]]:
        """Return what is recorded of each client, in order of name, and the sketches' tensors in that order."""
        records = dict(sorted(self.records.items()))
        stats: dict[str, dict[str, Any]] = {
            name: {"count": record.count, "train_loss": record.loss / record.count} for name, record in records.items()
        }
        sketches = {name: record.sketch for name, record in records.items() if record.sketch}
        if not sketches:
            return stats, {}
        comparisons, tensors = compare_sketches(sketches, {name: records[name].weight for name in sketches})
        for name, comparison in comparisons.items():
            stats[name] |= comparison
        return stats, tensors


class RunningMean(Contributions):
    """The weighted mean of the updates. It holds one sum, however many clients there are."""

    def __init__(
        self, layout: ParamLayout, buffer: Tensor, sketcher: UpdateSketcher | None = None, clip: float | None = None
    ) -> None:
        """`buffer` is overwritten with the sum. The sketches give the norms by which updates are clipped to `clip`."""
        super().__init__()
        self._clip = clip
        self._layout = layout
        self._sum = buffer.zero_()
        self._control_sum: Tensor | None = None
        self.sketcher = sketcher

    def add(self, client: str, reply: Reply) -> None:
        assert isinstance(reply, Update)
        if isinstance(reply, JointUpdate) and reply.parts:
            self._add_joint(reply, reply.parts)
            return
        if not reply.count:
            return
        values = decompress(reply, self._layout.trained).values.to(self._sum.device)
        sketch = self.sketcher.sketch(values) if self.sketcher else None
        if not _is_finite(reply, values, sketch):
            raise NotFinite(is_update=True)
        factor = clip_factor(sketch.norm, self._clip) if sketch else 1.0
        self._add_values(client, values, replace(reply, weight=reply.weight * factor))
        self._add_control(reply.control)
        self.records[client] = Contribution(reply.loss, reply.count, reply.weight, reply.shrink, sketch)

    def _add_joint(self, update: JointUpdate, parts: Mapping[str, JointPart]) -> None:
        self._layout.add_into(self._sum, update.values, update.token_ids, update.weight)
        for client, part in parts.items():
            sketch = UpdateSketch(part.layer_norms, part.sample) if self.sketcher else None
            self.records[client] = Contribution(part.loss, part.count, part.weight, update.shrink, sketch)

    def partial_sums(self, request: Request, layout: ParamLayout) -> list[Tensor]:
        """Return the tensors that workers all-reduce in place."""
        assert isinstance(request, Train)
        if request.control is None:
            return [self._sum]
        if self._control_sum is None:
            self._control_sum = torch.zeros_like(self._sum)
        return [self._sum, self._control_sum]

    def merge(self, other: Self) -> None:
        """Add the updates that another accumulator holds."""
        self._sum.add_(other._sum)
        self._add_control(other._control_sum)
        self.records |= other.records

    def finish(self) -> MeanUpdate | None:
        """Return the aggregated update, or None if no client trained."""
        loss = self.mean_loss
        if loss is None:
            return None
        values, shrink = self._aggregate()
        return MeanUpdate(values, shrink, loss, self._control_sum)

    def _add_values(self, client: str, values: Tensor, update: Update) -> None:
        self._layout.add_into(self._sum, values, update.token_ids, update.weight)

    def _aggregate(self) -> tuple[Tensor, float]:
        """Return the aggregated update's `values` and `shrink`."""
        total_weight = self.total_weight
        shrink = math.fsum(record.weight * record.shrink for record in self.records.values()) / total_weight
        return self._sum.div_(total_weight), shrink

    def _add_control(self, control: Tensor | None) -> None:
        if control is None:
            return
        if self._control_sum is None:
            self._control_sum = torch.zeros_like(self._sum)
        self._control_sum.add_(control.to(self._sum.device))


def _is_finite(update: Update, values: Tensor, sketch: UpdateSketch | None) -> bool:
    """Test the sum of all the update's numbers, which one NaN or infinity spoils. That is faster than testing each."""
    total = sketch.norm if sketch else float(values.sum())
    if update.control is not None:
        total += float(update.control.sum())
    return math.isfinite(total + update.loss + update.shrink + update.weight)


class StoredUpdates(RunningMean):
    """Keeps every update for an aggregator, with weight decay written out, in a temporary file that has no name."""

    def __init__(
        self,
        layout: ParamLayout,
        buffer: Tensor,
        sketcher: UpdateSketcher | None,
        aggregator: Aggregator,
        weights: Tensor,
        folder: Path,
    ) -> None:
        super().__init__(layout, buffer, sketcher)
        self._aggregator = aggregator
        self._weights = weights[: layout.trained]
        self._folder = folder
        with wrap_io_errors(folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - `finish` closes it
        self._offsets: dict[str, int] = {}  # where each client's update begins in the file
        self._norms: dict[str, float] = {}

    def finish(self) -> MeanUpdate | None:
        with self._file:
            return super().finish()

    def _add_values(self, client: str, values: Tensor, update: Update) -> None:
        dense = torch.mul(self._weights, update.shrink, out=self._sum)
        self._layout.add_into(dense, values, update.token_ids)
        self._offsets[client] = self._file.tell()
        self._norms[client] = l2_norm(dense)
        with wrap_io_errors(self._folder, ", and resume"):
            self._file.write(dense.cpu().numpy().data)
            self._file.flush()

    def _aggregate(self) -> tuple[Tensor, float]:
        names = sorted(self._offsets)  # so that the order of arrival changes nothing
        weights = torch.tensor([float(self.records[name].weight) for name in names])
        norms = torch.tensor([self._norms[name] for name in names])
        result = self._aggregator(Updates(names, weights / weights.sum(), norms, lambda: self._slices(names)))
        if not isinstance(result, Tensor) or result.shape != self._sum.shape:
            given = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise PluginError(
                f"--aggregate gave {given}, and not a tensor of {len(self._sum):,} values. "
                "Join the results of all its slices with torch.cat."
            )
        return self._sum.copy_(result), 0.0

    def _slices(self, names: list[str]) -> Iterator[Tensor]:
        """Yield all the updates, as tensors of shape (clients, some of the values)."""
        size = len(self._sum)
        width = max(_SLICE // len(names), 1)
        for start in range(0, size, width):
            # NumPy's, since the heap cannot reuse torch's aligned blocks once a slice's small result lies between them.
            rows = np.empty((len(names), min(width, size - start)), np.float32)
            for row, name in zip(rows, names, strict=True):
                self._file.seek(self._offsets[name] + start * row.itemsize)
                self._file.readinto(row.data)
            yield torch.from_numpy(rows)
