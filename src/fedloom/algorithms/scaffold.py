"""SCAFFOLD (Karimireddy et al. 2020): control variates correct each local step for the client's drift.

A client's control variate cᵢ estimates its own gradient, and the server's, c, that of the whole federation. Each step
uses g − cᵢ + c. The paper recovers the new cᵢ from the change in the weights, which holds only for plain SGD. There
it equals the mean of the raw gradients, and that is what is kept here, under any optimiser.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedloom.algorithms.base import CONTROL, ClientRound, ServerRound
from fedloom.algorithms.fedavg import FedAvg
from fedloom.algorithms.local_training import Change
from fedloom.models.flat_params import zeros


class Scaffold(FedAvg):
    def client_update(self, client: ClientRound) -> Change:
        assert client.state is not None and client.control is not None
        runner = client.trainer.runner
        own_control = client.state
        correction = torch.sub(client.control.to(runner.device), own_control, out=runner.buffer("correction"))
        gradient_sum = runner.buffer("gradient sum").zero_()

        def correct(gradient: Tensor, weights: Tensor, start: Tensor) -> None:
            gradient_sum.add_(gradient)
            gradient.add_(correction)

        change = self.local_steps(client, correct)
        new_control = gradient_sum.div_(len(client.batches))
        control_change = torch.sub(own_control, new_control, out=correction).mul_(-client.size)
        own_control.copy_(new_control)
        return replace(change, control=control_change)

    def initial_server_state(self, weights: Tensor) -> dict[str, Tensor]:
        return super().initial_server_state(weights) | {CONTROL: zeros(len(weights), weights.device)}

    def server_update(self, server: ServerRound) -> None:
        super().server_update(server)
        if server.mean.control is not None:
            server.state[CONTROL].add_(server.mean.control, alpha=1 / server.total_size)
