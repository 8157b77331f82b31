"""Sketch each client's update, and compare the sketches. A sketch is the L2 norm by layer and a sample of values."""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom import seeds
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.models.optim import l2_norm_on_device

_VALUES_A_ROUND = 2**20  # over all clients, so that neither memory nor disk grows much with their number
_MIN_SAMPLE = 2**10
_MAX_SAMPLE = 2**15
SITE_SAMPLE = 2**11  # a site sends its own sample, which must be small beside its low-rank factors


@dataclass(frozen=True)
class UpdateSketch:
    """A small summary of one update."""

    layer_norms: list[float]
    sample: Tensor  # the values at the same seeded indices for every client

    @property
    def norm(self) -> float:
        return math.hypot(*self.layer_norms)


def layer_of(parameter: str) -> str:
    """Return the title of the layer that a parameter belongs to, such as "layer 3" or "embeddings"."""
    number = re.search(r"\.(\d+)\.", parameter)
    if number:
        stack = "decoder " if "decoder." in parameter else ""
        return f"{stack}layer {int(number[1]) + 1}"
    if re.search(r"embed|shared|\bw[tp]e\b", parameter):
        return "embeddings"
    return "head"


def sample_size(layout: ParamLayout, clients: int) -> int:
    """Return how many values of each update are sampled, when that many clients train in a round."""
    share = max(_VALUES_A_ROUND // clients, _MIN_SAMPLE)
    return min(share, _MAX_SAMPLE, _dense_size(layout))


def _dense_size(layout: ParamLayout) -> int:
    """Return how many values lie before the embedding table.

    Only those are sampled. Most rows of the table are untouched, and two clients' touched rows seldom meet.
    """
    return layout.table.start if layout.table else layout.trained


class UpdateSketcher:
    """Makes the sketches of a run. Weight decay is left out, since it is the same for all clients."""

    def __init__(self, layout: ParamLayout, clients: int, seed: int, max_sample: int = _MAX_SAMPLE) -> None:
        self.clients = clients
        self.sample_size = min(sample_size(layout, clients), max_sample)
        self._ranges = _layer_ranges(layout)
        self.layers = list(dict.fromkeys(layer for layer, _ in self._ranges))
        generator = seeds.generator(seed, "probe")
        indices = generator.choice(_dense_size(layout), self.sample_size, replace=False)
        self._indices = torch.from_numpy(indices).sort().values
        self._indices_by_device: dict[torch.device, Tensor] = {}
        self._range_starts = [indices.start for _, indices in self._ranges]

    @property
    def size(self) -> int:
        """How many values a sketch holds."""
        return self.sample_size + len(self.layers)

    def sketch(self, values: Tensor) -> UpdateSketch:
        """Return the sketch of an update's values."""
        range_norms = torch.stack([l2_norm_on_device(values[indices]) for _, indices in self._ranges])
        norms = dict.fromkeys(self.layers, 0.0)
        for (layer, _), norm in zip(self._ranges, range_norms.tolist(), strict=True):
            norms[layer] = math.hypot(norms[layer], norm)
        if values.device not in self._indices_by_device:
            self._indices_by_device[values.device] = self._indices.to(values.device)
        sample = values[self._indices_by_device[values.device]]
        return UpdateSketch(list(norms.values()), sample.cpu())

    def layer_at(self, index: int) -> int:
        """Return the position in `layers` of the layer that holds this value of an update."""
        layer, _ = self._ranges[bisect_right(self._range_starts, index) - 1]
        return self.layers.index(layer)

    def sampled_in(self, start: int, stop: int) -> tuple[slice, Tensor]:
        """Return the part of the sample that comes from this range of an update, and its indices in the range."""
        first, last = self._indices.numpy().searchsorted([start, stop]).tolist()
        return slice(first, last), self._indices[first:last] - start


class PartialSketches:
    """Makes the sketches of several updates, whose values come a range at a time."""

    def __init__(self, sketcher: UpdateSketcher, updates: int, device: torch.device) -> None:
        self._sketcher = sketcher
        self._samples = torch.zeros(updates, sketcher.sample_size, device=device)
        self._squared_norms = torch.zeros(len(sketcher.layers), updates, device=device)
        self._ranges: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # by their start: what `_locate` returned

    def add(self, updates: slice, start: int, values: Tensor) -> None:
        """Take in a range that lies in one layer. `values` has a row for each of these updates."""
        if start not in self._ranges:
            self._ranges[start] = self._locate(start, start + values.shape[1])
        squared_norms, samples, indices = self._ranges[start]
        if len(values) == 1:  # several times as fast as the general case
            squared_norms[updates].add_(values[0] @ values[0])
        else:
            squared_norms[updates].add_(values.square().sum(1))
        if len(indices):
            samples[updates] = values.index_select(1, indices)

    def finish(self) -> list[UpdateSketch]:
        """Return each update's sketch."""
        layer_norms = self._squared_norms.sqrt().t().tolist()
        return [UpdateSketch(norms, sample) for norms, sample in zip(layer_norms, self._samples.cpu(), strict=True)]

    def _locate(self, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return views of where a range's squared norms and sampled values go, and which of its values are sampled."""
        part, indices = self._sketcher.sampled_in(start, stop)
        squared_norms = self._squared_norms[self._sketcher.layer_at(start)]
        return squared_norms, self._samples[:, part], indices.to(self._samples.device)


def site_sketcher(layout: ParamLayout, plan: Plan) -> UpdateSketcher | None:
    """Return what a site sketches its own gradient with, or None if the plan has no diagnostics."""
    if not plan.has_diagnostics:
        return None
    return UpdateSketcher(layout, clients=1, seed=plan.seed, max_sample=SITE_SAMPLE)


def _layer_ranges(layout: ParamLayout) -> list[tuple[str, slice]]:
    """Return each unbroken range of the trained weights that lies in one layer. The last is open at its end."""
    trained = sorted((slot.start, layer_of(name)) for name, slot in layout.slots.items() if slot.start < layout.trained)
    layers: list[str] = []
    starts: list[int] = []
    for start, layer in trained:
        if not layers or layer != layers[-1]:
            layers.append(layer)
            starts.append(start)
    stops = [*starts[1:], None]
    return [(layer, slice(start, stop)) for layer, start, stop in zip(layers, starts, stops, strict=False)]


def compare_sketches(
    sketches: Mapping[str, UpdateSketch], weights: Mapping[str, float]
) -> tuple[dict[str, dict[str, float | None]], dict[str, Tensor]]:
    """Return each client's statistics for the round's record, and the tensors to store, with a row for each client."""
    samples = torch.stack([sketch.sample for sketch in sketches.values()]).double()
    client_weights = torch.tensor([float(weights[name]) for name in sketches], dtype=torch.float64)
    norms = torch.tensor([sketch.norm for sketch in sketches.values()], dtype=torch.float64)
    directions = F.normalize(samples, eps=1e-300)
    columns = {
        "norm": norms,
        "share": client_weights * norms / (client_weights @ norms),
        "cosine": _cosine_to_the_others(samples * client_weights[:, None]),
        "agreement": _cosine_to_the_others(directions),  # in which no client can outweigh the rest
    }
    stats = {}
    for row, name in enumerate(sketches):
        stats[name] = {key: _rounded(float(column[row])) for key, column in columns.items()}
    tensors = {
        "directions": (directions * samples.shape[1] ** 0.5).half(),
        "layer_norms": torch.tensor([sketch.layer_norms for sketch in sketches.values()]),
    }
    return stats, tensors


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def _cosine_to_the_others(rows: Tensor) -> Tensor:
    """Return each row's cosine similarity to the sum of the others, which is NaN where either is 0."""
    others = rows.sum(0) - rows
    cosines: Tensor = (rows * others).sum(1) / (rows.norm(dim=1) * others.norm(dim=1))
    return cosines
