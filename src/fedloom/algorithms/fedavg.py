"""FedAvg (McMahan et al. 2017): each client takes local steps, and the server adds their mean change."""

from torch import Tensor

from fedloom.algorithms import fedopt
from fedloom.algorithms.base import Algorithm, ClientRound, ServerRound
from fedloom.algorithms.local_training import Change, GradientHook
from fedloom.models.optim import lr_at, optimizer_for


class FedAvg(Algorithm):
    """With --server-optimizer, the server steps on the mean change in place of adding it (FedOpt)."""

    def client_update(self, client: ClientRound) -> Change:
        return self.local_steps(client)

    def local_steps(self, client: ClientRound, gradient_hook: GradientHook | None = None) -> Change:
        """Take one step on each batch, from the weights that the runner is bound to, and return the change."""
        learning_rates = self._learning_rates(client.round, len(client.batches))
        return client.trainer.steps(client.batches, learning_rates, optimizer_for(self.plan), gradient_hook)

    def update_from_gradient(self, gradient: Tensor, round: int) -> float:
        (lr,) = self._learning_rates(round, steps=1)
        return optimizer_for(self.plan).first_step(gradient, lr)

    def _learning_rates(self, round: int, steps: int) -> list[float]:
        learning_rates = []
        for step in range(steps):
            progress = (round - 1 + (step + 0.5) / steps) / self.plan.rounds
            learning_rates.append(lr_at(self.plan.lr, self.plan.schedule, progress))
        return learning_rates

    def initial_server_state(self, weights: Tensor) -> dict[str, Tensor]:
        if self.plan.server_optimizer:
            return fedopt.initial_state(self.plan, weights)
        return {}

    def server_update(self, server: ServerRound) -> None:
        change = server.mean.values.add_(server.weights, alpha=server.mean.shrink)
        if self.plan.server_optimizer:
            fedopt.step(self.plan, server.weights, change, server.state, server.round)
        else:
            server.weights.add_(change)
