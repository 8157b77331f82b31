"""Ditto (Li et al. 2021): FedAvg, while each client also trains a personal model that is pulled towards the global one.

In each of its rounds, a client takes its local steps twice. Its personal model v descends the loss plus
(μ / 2) ‖v − w‖², where w is the global model that it was sent; the paper calls μ λ. Then w is trained as in FedAvg.
Only the change to w is sent.
"""

from torch import Tensor

from fedloom import seeds
from fedloom.algorithms.base import ClientRound
from fedloom.algorithms.fedavg import FedAvg
from fedloom.algorithms.local_training import Change


class Ditto(FedAvg):
    def client_update(self, client: ClientRound) -> Change:
        self._train_personal_model(client)
        return super().client_update(client)

    def _train_personal_model(self, client: ClientRound) -> None:
        assert client.state is not None
        runner = client.trainer.runner
        trained = runner.layout.trained
        global_weights = runner.weights
        personal_weights = client.state
        if not personal_weights.any():  # the client's first steps
            personal_weights.copy_(global_weights)

        def pull_towards_global(gradient: Tensor, weights: Tensor, start: Tensor) -> None:
            gradient.add_(weights - global_weights[:trained], alpha=self.plan.mu or 0.0)

        runner.bind(personal_weights)
        # These steps draw their own dropout, so that the global model is the one that FedAvg would give.
        with runner.seeded(seeds.derive(self.plan.seed, "ditto dropout", client.round, client.name)):
            change = self.local_steps(client, pull_towards_global)
        personal_weights[:trained].mul_(1 + change.shrink).add_(change.values)
        runner.bind(global_weights)
