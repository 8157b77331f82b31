"""Changes to a client's loss or step. A method has either of two hooks, or both; docs/extending.md describes them.

loss(logits, targets, usual) -> the loss, summed over the outputs
gradient(gradient, weights, start) changes the flat gradient in place, before each step
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from fedloom.config.plugins import Plugin
from fedloom.errors import PluginError

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class FedProx:
    """Li et al. 2020: the loss gains (μ / 2) ‖w − w₀‖², which keeps a client near the model that it was sent."""

    mu: float

    def gradient(self, gradient: Tensor, weights: Tensor, start: Tensor) -> None:
        gradient.add_(weights - start, alpha=self.mu)


class Scaffold:
    """Karimireddy et al. 2020: each step swaps the client's usual gradient cᵢ for the federation's, c.

    The paper recovers the new cᵢ from the change in the weights, which holds only for plain SGD. There it equals
    the mean of the raw gradients, and that is what is kept here, under any optimiser.
    """

    def __init__(self, shared: Tensor, own: Tensor, drift: Tensor, total: Tensor) -> None:
        """The last two are room to work in."""
        self._drift, self._total, self._steps = torch.sub(shared, own, out=drift), total.zero_(), 0

    def gradient(self, gradient: Tensor, weights: Tensor, start: Tensor) -> None:
        self._total.add_(gradient)
        self._steps += 1
        gradient.add_(self._drift)

    def control(self) -> Tensor:
        return self._total.div_(self._steps)


def from_plugin(plugin: Plugin) -> SimpleNamespace:
    """Make a researcher's own method, and return its hooks. An error in either is reported as the plug-in's."""
    method = plugin.call(plugin.load())

    def checked_loss(logits: Tensor, targets: Tensor, usual: Loss) -> Tensor:
        loss = plugin.call(method.loss, logits, targets, usual)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise PluginError(
                f"The `loss` of {plugin} must return a tensor of one value that is computed from the logits. "
                "Sum the loss over the outputs, and do not detach it."
            )
        return loss.reshape(())

    hooks = SimpleNamespace()
    if hasattr(method, "loss"):
        hooks.loss = checked_loss
    if hasattr(method, "gradient"):
        hooks.gradient = partial(plugin.call, method.gradient)
    return hooks


def wrapped(usual: Loss, hook: Callable[[Tensor, Tensor, Loss], Tensor]) -> Loss:
    return lambda logits, targets: hook(logits, targets, usual)


def weighted(loss: Loss, logits: Tensor, targets: Tensor, weights: np.ndarray) -> Tensor:
    """The sum of each output's loss times its weight. Neighbours of one weight go through `loss` together."""
    starts = np.flatnonzero(np.diff(weights, prepend=np.nan))
    if len(starts) < 2:  # splitting would copy the logits' gradient
        return loss(logits, targets) * float(weights.max(initial=0))
    sizes = np.diff(starts, append=len(weights)).tolist()
    stretches = zip(logits.split(sizes), targets.split(sizes), weights[starts].tolist(), strict=True)
    return torch.stack([loss(own, wanted) * weight for own, wanted, weight in stretches]).sum()


def adjusted(loss: Loss, own: Sequence[int], shares: Sequence[float], power: float) -> Loss:
    """Logit adjustment (Menon et al. 2021), by how much commoner each label is here than in the whole federation.

    The shift explains the client's label mix, so the model need not learn it. One row of the overall mix is added
    to the counts, so that a label which the client lacks has a finite shift.
    """
    overall = torch.tensor(shares).clamp(min=1e-12)
    shift = power * ((torch.tensor(own) + overall) / (sum(own) + 1) / overall).log()
    return lambda logits, targets: loss(logits + shift.to(logits.device), targets)
