"""The local runtime: clients take turns on one resident model in this process."""

from collections.abc import Iterable, Mapping

from fedloom.client.client import Client
from fedloom.client.guard import Guard
from fedloom.errors import FedloomError
from fedloom.faults import DroppedOut
from fedloom.messages import NotFinite, Request
from fedloom.privacy.channel import Refusal
from fedloom.server.accumulators import Accumulator, Failure


class LocalRuntime:
    def __init__(self, clients: Iterable[Client | Guard]) -> None:
        self.clients = {client.name: client for client in clients}

    def exchange(self, requests: Mapping[str, Request], accumulator: Accumulator) -> dict[str, Failure]:
        failures = {}
        for name, request in requests.items():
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


def failure_of(error: Exception) -> Failure:
    match error:
        case DroppedOut():
            return Failure("it did not answer", is_absence=True)
        case NotFinite():
            return Failure(str(error), is_overflow=True)
        case Refusal():
            return Failure(f"a refusal, since {error}")
    return Failure(f"{type(error).__name__}: {error}".splitlines()[0].rstrip(". "))
