"""A simulated client whose updates are scaled or reversed, or that drops out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fedloom import seeds
from fedloom.client.client import Client
from fedloom.config.faults import DroppedOut, Fault
from fedloom.models.tokens import Indices
from fedloom.protocol.messages import Train, Update


@dataclass
class FaultyClient(Client):
    faults: Sequence[Fault] = ()

    def _train(self, request: Train) -> Update:
        phase = seeds.generator(request.plan.seed, "fault", "drop", self.name).random()
        for share in (fault.amount for fault in self.faults if fault.kind == "drop"):
            # Evenly spread, so that a run of few rounds has its share of them too.
            if math.floor(share * request.round + phase) > math.floor(share * (request.round - 1) + phase):
                raise DroppedOut
        return super()._train(request)

    def _update(self, request: Train, batches: list[Indices], state: dict[str, Tensor]) -> Update:
        update, signs = super()._update(request, batches, state), {"scale": 1, "reverse": -1}
        factor = math.prod(signs[fault.kind] * fault.amount for fault in self.faults if fault.kind in signs)
        return replace(update, values=update.values.mul_(factor), shrink=update.shrink * factor)
