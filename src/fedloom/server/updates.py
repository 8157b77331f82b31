"""A round's updates, joined into one: as a running mean, or by an aggregator that reads them back from disk."""

import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.aggregators import Aggregator, Updates
from fedloom.algorithms.base import MeanUpdate
from fedloom.algorithms.compression import expand
from fedloom.errors import PluginError
from fedloom.models.flat_params import ParamLayout
from fedloom.models.optim import l2_norm
from fedloom.protocol.base import NotFinite, Reply
from fedloom.protocol.messages import Update
from fedloom.runs.files import wrap_io_errors
from fedloom.server.diagnostics import UpdateSketch, UpdateSketcher, compare_sketches

_SLICE = 2**21  # floats, over all clients


@dataclass(frozen=True)
class Contribution:
    loss: float
    count: int
    weight: float
    shrink: float
    reading: UpdateSketch | None


class RunningMean:
    def __init__(self, layout: ParamLayout, room: Tensor, sketcher: UpdateSketcher | None = None) -> None:
        self._layout, self._total, self.sketcher = layout, room.zero_(), sketcher
        self._control: Tensor | None = None
        self.records: dict[str, Contribution] = {}

    def add(self, client: str, reply: Reply) -> None:
        assert isinstance(reply, Update)
        if not reply.count:
            return
        values = expand(reply, self._layout.trained).values.to(self._total.device)
        reading = self.sketcher.read(values) if self.sketcher else None
        # One NaN or infinity spoils a sum, which is several times cheaper than testing each value.
        sums = [reading.norm if reading else values.sum(), 0 if reply.control is None else reply.control.sum()]
        if not math.isfinite(sum(map(float, sums)) + reply.loss + reply.shrink + reply.weight):
            raise NotFinite(is_update=True)
        self._fold(client, values, reply)
        self._add_control(reply.control)
        self.records[client] = Contribution(reply.loss, reply.count, reply.weight, reply.shrink, reading)

    def merge(self, other: Self) -> None:
        self._total.add_(other._total)
        self._add_control(other._control)
        self.records |= other.records

    def sums(self, has_control: bool) -> list[Tensor]:
        """What workers add up among themselves, in place."""
        if has_control and self._control is None:
            self._control = torch.zeros_like(self._total)
        return [self._total] if self._control is None else [self._total, self._control]

    def finish(self) -> MeanUpdate | None:
        """None when no client trained."""
        if not (records := self.records.values()):
            return None
        loss = math.fsum(each.loss for each in records) / sum(each.count for each in records)
        return MeanUpdate(*self._joined(), loss, self._control)

    def figures(self) -> tuple[dict[str, dict[str, Any]], dict[str, Tensor]]:
        """What is recorded of each client, in order of name, and the probe's tensors in that order."""
        records = dict(sorted(self.records.items()))
        readings = {name: each.reading for name, each in records.items() if each.reading}
        found, samples = (
            compare_sketches(readings, {name: records[name].weight for name in readings}) if readings else ({}, {})
        )
        return {
            name: {"count": each.count, "train_loss": each.loss / each.count} | found.get(name, {})
            for name, each in records.items()
        }, samples

    def _fold(self, client: str, values: Tensor, reply: Update) -> None:
        self._layout.add_into(self._total, values, reply.token_ids, reply.weight)

    def _joined(self) -> tuple[Tensor, float]:
        weight = math.fsum(each.weight for each in self.records.values())
        return self._total.div_(weight), math.fsum(each.weight * each.shrink for each in self.records.values()) / weight

    def _add_control(self, control: Tensor | None) -> None:
        if control is not None:
            self._control = torch.zeros_like(self._total) if self._control is None else self._control
            self._control.add_(control.to(self._total.device))


class StoredUpdates(RunningMean):
    """Each update is written out whole, weight decay included, to a file that has no name and so outlives nothing."""

    def __init__(
        self,
        layout: ParamLayout,
        room: Tensor,
        sketcher: UpdateSketcher | None,
        aggregator: Aggregator,
        weights: Tensor,
        folder: Path,
    ) -> None:
        super().__init__(layout, room, sketcher)
        self._aggregator, self._weights, self._folder = aggregator, weights[: layout.trained], folder
        with wrap_io_errors(folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as this object
        self._stored: dict[str, tuple[IO[bytes], int, float]] = {}  # a file, a place in it, and the update's norm

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._stored |= other._stored

    def finish(self) -> MeanUpdate | None:
        with self._file:
            return super().finish()

    def _fold(self, client: str, values: Tensor, reply: Update) -> None:
        whole = torch.mul(self._weights, reply.shrink, out=self._total)
        self._layout.add_into(whole, values, reply.token_ids)
        self._stored[client] = self._file, self._file.tell(), l2_norm(whole)
        with wrap_io_errors(self._folder, ", and resume"):
            self._file.write(whole.cpu().numpy().data)
            self._file.flush()

    def _joined(self) -> tuple[Tensor, float]:
        names = sorted(self._stored)  # so that the order of arrival changes nothing
        weights = torch.tensor([float(self.records[name].weight) for name in names])
        norms = torch.tensor([self._stored[name][2] for name in names])
        joined = self._aggregator(Updates(names, weights / weights.sum(), norms, lambda: self._slices(names)))
        if not isinstance(joined, Tensor) or joined.shape != self._total.shape:
            raise PluginError(
                f"--aggregate gave {tuple(joined.shape) if isinstance(joined, Tensor) else type(joined).__name__}, "
                f"and not a tensor of {len(self._total):,} values. Join the results of all its slices with torch.cat."
            )
        return self._total.copy_(joined), 0.0

    def _slices(self, names: list[str]) -> Iterator[Tensor]:
        size, width = len(self._total), max(_SLICE // len(names), 1)
        for start in range(0, size, width):
            # NumPy's, since the heap cannot reuse torch's aligned blocks once a slice's small result lies between them.
            part = np.empty((len(names), min(width, size - start)), np.float32)
            for row, name in zip(part, names, strict=True):
                file, offset, _ = self._stored[name]
                os.preadv(file.fileno(), [row.data], offset + start * row.itemsize)
            yield torch.from_numpy(part)
