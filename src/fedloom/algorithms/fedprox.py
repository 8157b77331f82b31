"""FedProx (Li et al. 2020): FedAvg with (μ / 2) ‖w − w₀‖² in the loss, which keeps a client near the global w₀."""

from torch import Tensor

from fedloom.algorithms.base import ClientRound
from fedloom.algorithms.fedavg import FedAvg
from fedloom.algorithms.local_training import Change


class FedProx(FedAvg):
    def client_update(self, client: ClientRound) -> Change:
        def add_proximal_term(gradient: Tensor, weights: Tensor, start: Tensor) -> None:
            gradient.add_(weights - start, alpha=self.plan.mu or 0.0)

        return self.local_steps(client, add_proximal_term)
