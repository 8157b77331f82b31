"""What the server notes of each update: its norm by layer, and its direction, from a fixed sample of its values."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedloom import seeds
from fedloom.models.flat_params import ParamLayout
from fedloom.models.optim import l2_norm

_VALUES_A_ROUND = 2**20  # over all clients, so that neither memory nor disk grows much with their number
_SAMPLE_SIZES = 2**10, 2**15


@dataclass(frozen=True)
class UpdateSketch:
    layer_norms: list[float]
    sample: Tensor

    @property
    def norm(self) -> float:
        return math.hypot(*self.layer_norms)


def layer_of(parameter: str) -> str:
    if numbered := re.search(r"\.(\d+)\.", parameter):
        return f"{'decoder ' * ('decoder.' in parameter)}layer {int(numbered[1]) + 1}"
    return "embeddings" if re.search(r"embed|shared|\bw[tp]e\b", parameter) else "head"


def sample_size(layout: ParamLayout, clients: int) -> int:
    """Return how many of an update's values are sampled, when this many clients train in a round."""
    fewest, most = _SAMPLE_SIZES
    return min(max(_VALUES_A_ROUND // clients, fewest), most, _dense(layout))


def _dense(layout: ParamLayout) -> int:
    """Return how many values lie before the embedding table, of which two clients seldom touch the same rows."""
    return layout.table.start if layout.table else layout.trained


class UpdateSketcher:
    """Weight decay is left out, since it is the same for all and says nothing of a client."""

    def __init__(self, layout: ParamLayout, clients: int, seed: int) -> None:
        self.clients = clients
        trained = sorted(
            (slot.start, layer_of(name)) for name, slot in layout.slots.items() if slot.start < layout.trained
        )
        self.layers = list(dict.fromkeys(layer for _, layer in trained))
        firsts = [entry for entry, before in zip(trained, [(0, ""), *trained], strict=False) if entry[1] != before[1]]
        stops: list[int | None] = [start for start, _ in firsts[1:]]
        self._stretches = [(layer, start, stop) for (start, layer), stop in zip(firsts, [*stops, None], strict=False)]
        places = seeds.generator(seed, "probe").choice(_dense(layout), sample_size(layout, clients), replace=False)
        self._places = torch.from_numpy(places).sort().values

    def read(self, values: Tensor) -> UpdateSketch:
        norms = dict.fromkeys(self.layers, 0.0)
        for layer, start, stop in self._stretches:
            norms[layer] = math.hypot(norms[layer], l2_norm(values[start:stop]))
        return UpdateSketch(list(norms.values()), values[self._places.to(values.device)].cpu())


def compare_sketches(
    readings: Mapping[str, UpdateSketch], weights: Mapping[str, float]
) -> tuple[dict[str, dict[str, float | None]], dict[str, Tensor]]:
    """Each client's figures for the round's record, and the tensors to keep beside it, with a row for each client."""
    samples = torch.stack([each.sample for each in readings.values()]).double()
    weight = torch.tensor([float(weights[name]) for name in readings], dtype=torch.float64)
    norms = torch.tensor([each.norm for each in readings.values()], dtype=torch.float64)
    directions = F.normalize(samples, eps=1e-300)
    columns = {
        "norm": norms,
        "share": weight * norms / (weight @ norms),
        "cosine": _to_the_others(samples * weight[:, None]),
        "agreement": _to_the_others(directions),  # in which no client can outweigh the rest
    }
    figures = {
        name: {
            key: float(f"{value:.5g}") if math.isfinite(value := float(column[at])) else None
            for key, column in columns.items()
        }
        for at, name in enumerate(readings)
    }
    layer_norms = torch.tensor([each.layer_norms for each in readings.values()])
    return figures, {"directions": (directions * samples.shape[1] ** 0.5).half(), "layer_norms": layer_norms}


def _to_the_others(rows: Tensor) -> Tensor:
    """Each row's cosine to the sum of the others; NaN where either is 0."""
    others = rows.sum(0) - rows
    cosines: Tensor = (rows * others).sum(1) / (rows.norm(dim=1) * others.norm(dim=1))
    return cosines
