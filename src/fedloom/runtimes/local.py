"""The local runtime: clients take turns on one resident model in this process."""

from collections.abc import Collection, Iterable, Mapping

from fedloom.client.client import Client
from fedloom.client.guard import Guard
from fedloom.client.together import can_join, joint_update
from fedloom.errors import FedloomError
from fedloom.faults import DroppedOut
from fedloom.messages import NotFinite, Request, Train
from fedloom.privacy.channel import Refusal
from fedloom.server.accumulators import Accumulator, Failure


class LocalRuntime:
    def __init__(self, clients: Iterable[Client | Guard]) -> None:
        self.clients = {client.name: client for client in clients}

    def exchange(self, requests: Mapping[str, Request], accumulator: Accumulator) -> dict[str, Failure]:
        failures, joined = {}, self._train_together(requests, accumulator)
        for name, request in requests.items():
            if name in joined:
                continue
            try:
                reply = self.clients[name].answer(request)
            except FedloomError:  # such as a full disk, which all clients here share
                raise
            except Exception as error:  # whatever went wrong at one client, the others go on
                failures[name] = failure_of(error)
                continue
            try:
                accumulator.add(name, reply)
            except NotFinite as error:
                failures[name] = failure_of(error)
        return failures

    def _train_together(self, requests: Mapping[str, Request], accumulator: Accumulator) -> Collection[str]:
        """Return who has been answered for. If the sum is not finite, each goes alone, so that the culprit is named."""
        asked = {}
        for name, request in requests.items():
            if isinstance(request, Train) and request.plan.needs_only_the_sum:
                held = self.clients[name]
                if can_join(client := held.client if isinstance(held, Guard) else held):
                    asked[name] = client, request
        if len(asked) < 2 or not (update := joint_update(list(asked.values()))):
            return ()
        try:
            accumulator.add(next(iter(asked)), update)
        except NotFinite:
            return ()
        return asked.keys()


def failure_of(error: Exception) -> Failure:
    match error:
        case DroppedOut():
            return Failure("it did not answer", is_absence=True)
        case NotFinite():
            return Failure(str(error), is_overflow=True)
        case Refusal():
            return Failure(f"a refusal, since {error}")
    return Failure(f"{type(error).__name__}: {error}".splitlines()[0].rstrip(". "))
