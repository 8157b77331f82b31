"""Byzantine-robust aggregators, which need all of a round's updates at once. A plug-in has the same form."""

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
    """What an aggregator is given. The fields are public: see docs/how-to/extending.md."""

    clients: list[str]
    weights: Tensor  # each client's share of a plain mean
    norms: Tensor
    slices: Callable[[], Iterator[Tensor]]  # all updates, as (clients, some of the values) after one another


Aggregator = Callable[[Updates], Tensor]


def trimmed(share: float, updates: Updates) -> Tensor:
    """Return the coordinate-wise trimmed mean (Yin et al. 2018), without the highest and the lowest `share` of clients.

    Clients count equally, since a faulty one could claim any size.
    """
    clients = len(updates.clients)
    trim = min(int(np.ceil(share * clients - 1e-9)), (clients - 1) // 2)
    means = []
    for values in updates.slices():
        by_coordinate = np.sort(values.numpy().T.copy())
        means.append(torch.from_numpy(by_coordinate[:, trim : clients - trim]).mean(1))
    return torch.cat(means)


def clipped(max_norm: float | None, updates: Updates) -> Tensor:
    """Return the mean after norm clipping (Sun et al. 2019): to `max_norm`, or else to the round's median L2 norm."""
    bound = updates.norms.quantile(0.5) if max_norm is None else max_norm
    factors = updates.weights * torch.where(updates.norms > bound, bound / updates.norms, 1)
    return torch.cat([factors @ values for values in updates.slices()])


# Each entry makes an aggregator from the number after its colon, if there is one.
AGGREGATORS: dict[str, Callable[[float | None], Aggregator]] = {
    "median": lambda _: partial(trimmed, 0.5),
    "trimmed": lambda share: partial(trimmed, share or 0.2),
    "clip": lambda bound: partial(clipped, bound),
}


def find_aggregator(spec: str) -> Aggregator | None:
    """Return the aggregator that --aggregate names, or None for the mean, which is a running sum."""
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
