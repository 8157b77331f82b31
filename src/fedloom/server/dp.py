"""The server's part in differential privacy: its account, the noised head, and client-level noise (McMahan 2018)."""

from torch import Tensor

from fedloom.algorithms.base import MeanUpdate
from fedloom.config.plan import Plan
from fedloom.errors import FedloomError
from fedloom.models.flat_params import zeros
from fedloom.privacy.dp import lda_head
from fedloom.privacy.dp.accountant import PrivacyAccountant
from fedloom.privacy.dp.noise import add_noise, poisson_sample
from fedloom.protocol.messages import SumDirections
from fedloom.server.accumulators import Sum
from fedloom.server.dp_budget import head_releases, round_release
from fedloom.server.federation import Federation


class DPServer:
    def __init__(self, federation: Federation, plan: Plan) -> None:
        assert plan.epsilon and plan.delta
        self._federation, self._plan = federation, plan
        self.account = PrivacyAccountant(federation.journal, plan.epsilon, plan.delta)
        self.release = round_release(plan, federation.clients.described.values())

    def begin(self, round: int) -> list[str]:
        """Charge a round, and return the clients that train in it."""
        self.account.charge(self.release)
        if self._plan.dp == "sample":
            return self._federation.select(self._plan, round)
        names = self._federation.clients.holding("train")
        return [name for name, is_in in zip(names, poisson_sample(len(names), self.release.rate), strict=True) if is_in]

    def noised(self, mean: MeanUpdate | None, count: int, weights: Tensor) -> MeanUpdate | None:
        """From the mean of `count` updates. The denominator is their expected number, and none at all is a 0."""
        federation, plan = self._federation, self._plan
        if plan.dp == "sample" or federation.abandoned:
            return mean
        assert plan.dp_clip
        total = mean.values.mul_(count) if mean else zeros(federation.layout.trained, weights.device)
        add_noise(total, self.release.noise * plan.dp_clip)
        return MeanUpdate(total.div_(self.release.rate * len(federation.clients.holding("train"))), 0.0, 0.0)

    def solve_head(self, weights: Tensor) -> None:
        federation, plan, names = self._federation, self._plan, self._federation.clients.holding("train")
        assert federation.layout.head
        if not self.account.affords(*(releases := head_releases(plan))):
            spent = f"An interrupted attempt spent ε = {self.account.spent:.3g}"
            raise FedloomError(f"{spent}, and too little is left to solve the head. Train again.")
        rows = sum(federation.clients.described[name].rows["train"] for name in names)
        rate, centre = min(plan.head_rows / rows, 1.0) if plan.dp == "sample" else 1.0, None
        for release in releases:
            self.account.charge(release)
            request, sums = SumDirections(0, rate, weights, release, centre), Sum()
            if not (senders := federation.total(plan, dict.fromkeys(names, request), sums)):
                raise federation.without_head()
            total, deviation = sums.finish()["values"], release.noise * lda_head.sensitivity(centre is not None)
            if plan.dp == "client":
                add_noise(total, deviation)
            else:  # each client has added its own
                deviation *= len(senders) ** 0.5
            if centre is None:
                centre = lda_head.centre_of(total)
        assert centre is not None
        for slot, solved in zip(federation.layout.head, lda_head.discriminant(total, centre, deviation), strict=True):
            slot.of(weights).copy_(solved)
