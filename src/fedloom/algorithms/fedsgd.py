"""FedSGD (McMahan et al. 2017): each client sends one gradient, and the server takes one step on their mean.

That is pooled training with a large batch, so in expectation the result does not depend on the partition.
"""

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.base import Algorithm, ClientRound, ServerRound
from fedloom.algorithms.local_training import Change
from fedloom.models.flat_params import zeros
from fedloom.models.optim import l2_norm, lr_at, optimizer_for

_MAX_GRADIENT_NORM = 1.0


class FedSGD(Algorithm):
    def client_update(self, client: ClientRound) -> Change:
        return client.trainer.gradient(np.concatenate(client.batches))

    def update_from_gradient(self, gradient: Tensor, round: int) -> float:
        return 0.0

    def initial_server_state(self, weights: Tensor) -> dict[str, Tensor]:
        state = {name: zeros(len(weights), weights.device) for name in self._moment_names()}
        state["steps"] = torch.tensor(0)
        return state

    def server_update(self, server: ServerRound) -> None:
        gradient = server.mean.values
        norm = l2_norm(gradient)
        if norm > _MAX_GRADIENT_NORM:
            gradient.mul_(_MAX_GRADIENT_NORM / norm)
        lr = lr_at(self.plan.lr, self.plan.schedule, (server.round - 0.5) / self.plan.rounds)
        moments = [server.state[name] for name in self._moment_names()]
        optimizer_for(self.plan).step(server.weights, gradient, moments, int(server.state["steps"]), lr)
        server.state["steps"] += 1

    def _moment_names(self) -> tuple[str, ...]:
        return ("first", "second")[: optimizer_for(self.plan).moments]
