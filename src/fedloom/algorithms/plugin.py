"""A researcher's own algorithm: FedAvg with a `loss` hook, a `gradient` hook or both. See docs/how-to/extending.md."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fedloom.algorithms.base import ClientRound
from fedloom.algorithms.fedavg import FedAvg
from fedloom.algorithms.local_training import Change
from fedloom.algorithms.losses import Loss
from fedloom.config.plugins import Plugin
from fedloom.errors import FedloomError, PluginError


class PluginAlgorithm(FedAvg):
    def client_update(self, client: ClientRound) -> Change:
        plugin = Plugin("--algorithm", self.plan.algorithm)
        hooks = plugin.call(plugin.load())
        if hasattr(hooks, "loss"):
            loss = partial(_checked_loss, plugin, hooks, client.trainer.loss)
            client = replace(client, trainer=replace(client.trainer, loss=loss))
        # All the steps count as the plug-in's, since a fault in its loss may show only in the backward pass.
        change: Change = plugin.call(self.local_steps, client, getattr(hooks, "gradient", None))
        return change


def check_plugin(spec: str) -> None:
    """Refuse a plug-in that cannot be loaded, or that has neither hook."""
    plugin = Plugin("--algorithm", spec)
    hooks_class = plugin.load()
    has_hook = hasattr(hooks_class, "loss") or hasattr(hooks_class, "gradient")
    if not isinstance(hooks_class, type) or not has_hook:
        raise FedloomError(f"{plugin} changes nothing. Make it a class with `loss` or `gradient`.")


def _checked_loss(plugin: Plugin, hooks: Any, usual: Loss, logits: Tensor, targets: Tensor) -> Tensor:
    loss = hooks.loss(logits, targets, usual)
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise PluginError(
            f"The `loss` of {plugin} must return a tensor of one value that is computed from the logits. "
            "Sum the loss over the outputs, and do not detach it."
        )
    return loss.reshape(())
