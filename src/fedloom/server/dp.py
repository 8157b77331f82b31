"""The server's part in differential privacy.

It keeps the run's account of ε, and solves the noised head. Under client-level DP (DP-FedAvg, McMahan et al. 2018) it
also samples the clients and adds the noise. Under sample-level DP each client adds its own: see client/dp_sgd.py.
"""

from torch import Tensor

from fedloom.algorithms.base import MeanUpdate
from fedloom.config.plan import Plan, Release
from fedloom.errors import FedloomError
from fedloom.models.flat_params import zeros
from fedloom.privacy.dp import lda_head
from fedloom.privacy.dp.accountant import PrivacyAccountant
from fedloom.privacy.dp.noise import add_noise, poisson_sample
from fedloom.protocol.messages import SumDirections
from fedloom.server.accumulators import Sum
from fedloom.server.dp_budget import head_releases, round_release
from fedloom.server.federation import Federation
from fedloom.server.head import unsolved_head_error


class DPServer:
    """Charges each release to the run's account before any client is asked for it."""

    def __init__(self, federation: Federation, plan: Plan) -> None:
        assert plan.epsilon and plan.delta
        self._federation = federation
        self._plan = plan
        self.account = PrivacyAccountant(federation.journal, plan.epsilon, plan.delta)
        self.release = round_release(plan, federation.clients.described.values())  # what each round spends

    def begin_round(self, round: int) -> list[str]:
        """Charge a round, and return the clients that train in it."""
        self.account.charge(self.release)
        if self._plan.dp == "sample":
            return self._federation.select(self._plan, round)
        names = self._federation.clients.holding("train")
        is_sampled = poisson_sample(len(names), self.release.rate)
        return [name for name, is_in in zip(names, is_sampled, strict=True) if is_in]

    def add_central_noise(self, mean: MeanUpdate | None, count: int, weights: Tensor) -> MeanUpdate | None:
        """Under client-level DP, return the noised mean of `count` clipped updates. Otherwise return `mean`.

        The denominator is the expected number of updates, and a round that sampled no client has a sum of 0.
        """
        federation = self._federation
        if self._plan.dp == "sample" or federation.abandoned:
            return mean
        assert self._plan.dp_clip
        if mean:
            total = mean.values.mul_(count)
        else:
            total = zeros(federation.layout.trained, weights.device)
        noise_multiplier = self.release.noise
        add_noise(total, noise_multiplier * self._plan.dp_clip)
        expected_count = self.release.rate * len(federation.clients.holding("train"))
        return MeanUpdate(total.div_(expected_count), shrink=0.0, loss=0.0)

    def solve_head(self, weights: Tensor) -> None:
        """Write a linear discriminant into the last layer. Two noised sums give the features' centre, then the rest."""
        assert self._federation.layout.head
        centre_release, main_release = head_releases(self._plan)
        if not self.account.affords(centre_release, main_release):
            spent = f"An interrupted attempt spent ε = {self.account.spent:.3g}"
            raise FedloomError(f"{spent}, and too little is left to solve the head. Train again.")
        centre_sums, _ = self._noised_sums(weights, centre_release, centre=None)
        centre = lda_head.centre_of(centre_sums)
        sums, noise_std = self._noised_sums(weights, main_release, centre)
        weight, bias = lda_head.discriminant(sums, centre, noise_std)
        solution = [weight, bias]
        if self._federation.layout.bias is None:
            solution = [lda_head.without_bias(weight, bias, centre)]
        for parameter, values in zip(self._federation.layout.head, solution, strict=True):
            parameter.of(weights).copy_(values)

    def _noised_sums(self, weights: Tensor, release: Release, centre: Tensor | None) -> tuple[Tensor, float]:
        """Return one of the head's sums over all clients, and the standard deviation of the noise in it."""
        federation = self._federation
        names = federation.clients.holding("train")
        rate = 1.0
        if self._plan.dp == "sample":
            rows = sum(federation.clients.described[name].rows["train"] for name in names)
            rate = min(self._plan.head_rows / rows, 1.0)

        self.account.charge(release)
        request = SumDirections(0, rate, weights, release, centre)
        sums = Sum()
        senders = federation.sum_replies(self._plan, dict.fromkeys(names, request), sums)
        if not senders:
            raise unsolved_head_error(federation)
        total = sums.finish()["values"]
        noise_multiplier = release.noise
        noise_std = noise_multiplier * lda_head.sensitivity(centre is not None)
        if self._plan.dp == "client":
            add_noise(total, noise_std)
            return total, noise_std
        return total, noise_std * len(senders) ** 0.5  # each client has added its own
