"""The local runtime: clients share one model in this process."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from fedloom.client.client import Client
from fedloom.client.masking_client import MaskingClient
from fedloom.client.private_client import PrivateClient
from fedloom.client.shared_pass import can_tell_clients_apart
from fedloom.config.faults import DroppedOut
from fedloom.config.fields import is_plugin
from fedloom.config.plan import Plan
from fedloom.privacy.channel import AnsweredBefore, Refusal
from fedloom.protocol.base import NotFinite, Reply, Request
from fedloom.protocol.messages import Train
from fedloom.reasons import DropReason
from fedloom.runtimes.threads import Job, run_jobs, thread_count
from fedloom.runtimes.training_jobs import training_jobs
from fedloom.server.accumulators import Accumulator, Failure, Metered
from fedloom.server.updates import RunningMean


class LocalRuntime:
    """Calls each client directly."""

    def __init__(self, clients: Iterable[Client | PrivateClient | MaskingClient]) -> None:
        self.clients = {client.name: client for client in clients}
        self._tells_clients_apart: bool | None = None  # whether the model allows that in a shared pass, once tried

    def exchange(self, requests: Mapping[str, Request], accumulator: Accumulator) -> dict[str, Failure]:
        """Add each client's reply to the accumulator, and return the clients that were dropped.

        Only a planted drop-out, a refusal or a reply that is not finite drops a client. Any other error is raised.
        """
        failures = {}
        already_trained = self._train_in_jobs(requests, accumulator)
        for name, request in requests.items():
            if name in already_trained:
                continue
            try:
                accumulator.add(name, self.clients[name].answer(request))
            except (DroppedOut, Refusal, NotFinite) as error:
                failures[name] = failure_of(error)
        return failures

    def _train_in_jobs(self, requests: Mapping[str, Request], accumulator: Accumulator) -> Collection[str]:
        """Train those clients that gain from a shared pass or from threads, and return whose updates were added.

        If a job's update is not finite, it is not added. Its clients then train in turn, so the faulty one is named.
        """
        clients = {}
        training = {}
        for name, request in requests.items():
            client = self._plain_client(name, request)
            if client and isinstance(request, Train):
                clients[name] = client
                training[name] = request
        if len(clients) < 2:
            return ()

        mean = accumulator.inner if isinstance(accumulator, Metered) else accumulator
        sketcher = mean.sketcher if isinstance(mean, RunningMean) else None
        first = next(iter(clients))
        may_share = isinstance(mean, RunningMean) and self._may_share(clients[first], training[first].plan)
        runner = clients[first].runner
        jobs = training_jobs(training, clients, sketcher, may_share=may_share)
        if thread_count(jobs, runner) == 1:
            jobs = [job for job in jobs if len(job.clients) > 1]
        added: set[str] = set()

        def add(job: Job, reply: Reply | None) -> None:
            if reply is not None:
                with suppress(NotFinite):
                    accumulator.add(job.clients[0], reply)
                    added.update(job.clients)

        run_jobs(jobs, runner, add)
        return added

    def _plain_client(self, name: str, request: Request) -> Client | None:
        """Return the client if it is asked to train with nothing that needs its own turn on the runner.

        Planted faults, privacy protocols, a user's plug-in and the cache of frozen layers all do.
        """
        if type(request) is not Train or request.plan.dp != "none" or is_plugin(request.plan.algorithm):
            return None
        client = self.clients[name]
        if isinstance(client, PrivateClient):
            client = client.client
        if type(client) is not Client or not client.runner.is_fast or client.runner.caches_frozen:
            return None
        return client

    def _may_share(self, client: Client, plan: Plan) -> bool:
        if not plan.shares_passes:
            return False
        if plan.needs_only_the_sum:
            return True
        if self._tells_clients_apart is None:
            self._tells_clients_apart = can_tell_clients_apart(client)
        return self._tells_clients_apart


def failure_of(error: DroppedOut | Refusal | NotFinite) -> Failure:
    """Return the code and the sentence that record why a client was dropped."""
    match error:
        case DroppedOut():
            return Failure(DropReason.NO_ANSWER, "it did not answer")
        case AnsweredBefore():
            return Failure(DropReason.ANSWERED_BEFORE, f"a refusal, since {error}")
        case Refusal():
            return Failure(DropReason.REFUSED, f"a refusal, since {error}")
        case NotFinite():
            return Failure(error.code, str(error))
