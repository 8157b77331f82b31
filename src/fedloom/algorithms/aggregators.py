"""Ways to join a round's updates that need all of them at once. A researcher's own has the same form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedloom.config.plugins import Plugin
from fedloom.errors import FedloomError


@dataclass(frozen=True)
class Updates:
    """The fields are public: see docs/how-to/extending.md."""

    clients: list[str]
    weights: Tensor  # each client's share of a plain mean
    norms: Tensor
    slices: Callable[[], Iterator[Tensor]]  # all updates, as (clients, some of the values) after one another


Aggregator = Callable[[Updates], Tensor]


def trimmed(share: float, updates: Updates) -> Tensor:
    """Yin et al. 2018: of each value, the mean without the highest and the lowest `share` of the clients.

    Clients count alike, since one that is faulty could claim any size.
    """
    count = len(updates.clients)
    cut = min(int(np.ceil(share * count - 1e-9)), (count - 1) // 2)
    middles = (np.sort(part.numpy().T.copy())[:, cut : count - cut] for part in updates.slices())
    return torch.cat([torch.from_numpy(middle).mean(1) for middle in middles])


def clipped(bound: float | None, updates: Updates) -> Tensor:
    """Sun et al. 2019: the mean, once longer updates are cut to the bound, or else to the round's median norm."""
    longest = updates.norms.quantile(0.5) if bound is None else bound
    factors = updates.weights * torch.where(updates.norms > longest, longest / updates.norms, 1)
    return torch.cat([factors @ part for part in updates.slices()])


# What makes each from the number after its colon, if there is one.
AGGREGATORS: dict[str, Callable[[float | None], Aggregator]] = {
    "median": lambda _: partial(trimmed, 0.5),
    "trimmed": lambda share: partial(trimmed, share or 0.2),
    "clip": lambda bound: partial(clipped, bound),
}


def find_aggregator(spec: str) -> Aggregator | None:
    """None for the mean, which is a running sum."""
    name, _, argument = spec.partition(":")
    if name in AGGREGATORS:
        return AGGREGATORS[name](float(argument) if argument else None)
    if spec == "mean":
        return None
    plugin = Plugin("--aggregate", spec)
    aggregator = plugin.load()
    if isinstance(aggregator, type):
        aggregator = plugin.call(aggregator)
    if not callable(aggregator):
        raise FedloomError(f"{plugin} cannot be called. Make it a function of the updates.")
    return partial(plugin.call, aggregator)
