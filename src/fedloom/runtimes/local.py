"""The local runtime: clients take turns on one resident model in this process."""

from collections.abc import Collection, Iterable, Mapping

from fedloom.client.client import Client
from fedloom.client.fused_fedsgd import can_fuse, fused_update
from fedloom.client.private_client import PrivateClient
from fedloom.config.faults import DroppedOut
from fedloom.privacy.channel import Refusal
from fedloom.protocol.base import NotFinite, Request
from fedloom.protocol.messages import Train
from fedloom.reasons import DropReason
from fedloom.server.accumulators import Accumulator, Failure


class LocalRuntime:
    def __init__(self, clients: Iterable[Client | PrivateClient]) -> None:
        self.clients = {client.name: client for client in clients}

    def exchange(self, requests: Mapping[str, Request], accumulator: Accumulator) -> dict[str, Failure]:
        """Add each client's reply to the accumulator, and return the clients that were dropped.

        Only a planted drop-out, a refusal or a reply that is not finite drops a client. Any other error is raised.
        """
        failures = {}
        already_trained = self._train_together(requests, accumulator)
        for name, request in requests.items():
            if name in already_trained:
                continue
            try:
                accumulator.add(name, self.clients[name].answer(request))
            except (DroppedOut, Refusal, NotFinite) as error:
                failures[name] = failure_of(error)
        return failures

    def _train_together(self, requests: Mapping[str, Request], accumulator: Accumulator) -> Collection[str]:
        """Return who has been answered for. If the sum is not finite, each goes alone, so that the culprit is named."""
        asked = {}
        for name, request in requests.items():
            if isinstance(request, Train) and request.plan.needs_only_the_sum:
                held = self.clients[name]
                if can_fuse(client := held.client if isinstance(held, PrivateClient) else held):
                    asked[name] = client, request
        if len(asked) < 2 or not (update := fused_update(list(asked.values()))):
            return ()
        try:
            accumulator.add(next(iter(asked)), update)
        except NotFinite:
            return ()
        return asked.keys()


def failure_of(error: DroppedOut | Refusal | NotFinite) -> Failure:
    """Return the code and the sentence that record why a client was dropped."""
    match error:
        case DroppedOut():
            return Failure(DropReason.NO_ANSWER, "it did not answer")
        case Refusal():
            return Failure(DropReason.REFUSED, f"a refusal, since {error}")
        case NotFinite():
            return Failure(error.code, str(error))
