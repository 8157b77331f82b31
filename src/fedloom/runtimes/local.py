"""The local runtime: clients share one model in this process."""

from collections.abc import Iterable, Mapping

from fedloom.client.client import Client
from fedloom.client.masking_client import MaskingClient
from fedloom.client.private_client import PrivateClient
from fedloom.client.shared_pass import has_per_client_gradients
from fedloom.config.faults import DroppedOut
from fedloom.config.fields import is_plugin
from fedloom.config.plan import Plan
from fedloom.privacy.channel import AnsweredBefore, Refusal
from fedloom.protocol.base import NotFinite, Reply, Request
from fedloom.protocol.messages import Train
from fedloom.reasons import DropReason
from fedloom.runtimes.jobs import scoring_job, training_jobs
from fedloom.runtimes.threads import Job, run_jobs, thread_count
from fedloom.server.accumulators import Accumulator, Failure, Metered
from fedloom.server.updates import RunningMean

_REPLIES_HELD = 32  # that threads compute before they are added, in the order of the requests


class LocalRuntime:
    """Calls each client directly."""

    def __init__(self, clients: Iterable[Client | PrivateClient | MaskingClient]) -> None:
        self.clients = {client.name: client for client in clients}
        self._has_per_client_gradients: bool | None = None  # in a shared pass; None until it is tried

    def exchange(self, requests: Mapping[str, Request], accumulator: Accumulator) -> dict[str, Failure]:
        """Add each client's reply to the accumulator, and return the clients that were dropped.

        Only a planted drop-out, a refusal or a reply that is not finite drops a client. Any other error is raised.
        """
        already_trained, failures = self._train_in_jobs(requests, accumulator)
        names = [name for name in requests if name not in already_trained and name not in failures]
        for start in range(0, len(names), _REPLIES_HELD):
            batch = {name: requests[name] for name in names[start : start + _REPLIES_HELD]}
            replies = self._score_in_threads(batch)
            for name, request in batch.items():
                try:
                    reply = replies.get(name)
                    if reply is None:
                        reply = self.clients[name].answer(request)
                    accumulator.add(name, reply)
                except (DroppedOut, Refusal, NotFinite) as error:
                    failures[name] = failure_of(error)
        return {name: failures[name] for name in requests if name in failures}

    def _score_in_threads(self, requests: Mapping[str, Request]) -> dict[str, Reply | None]:
        """Return the replies to those requests that only run the model forward, if they gain from threads."""
        clients = [self.clients[name] for name in requests]
        plain_clients = [client for client in clients if isinstance(client, Client) and _can_take_jobs(client)]
        possible_jobs = [scoring_job(client, requests[client.name]) for client in plain_clients]
        jobs = [job for job in possible_jobs if job]
        if not jobs:
            return {}
        runner = plain_clients[0].runner
        threads = thread_count(jobs, runner)
        if threads == 1:
            return {}
        replies: dict[str, Reply | None] = {}

        def keep(job: Job, reply: Reply | None) -> None:
            replies[job.clients[0]] = reply

        run_jobs(jobs, runner, threads, keep)
        return replies

    def _train_in_jobs(
        self, requests: Mapping[str, Request], accumulator: Accumulator
    ) -> tuple[set[str], dict[str, Failure]]:
        """Train those clients that gain from a shared pass or from threads. Return who was added, and who failed.

        A lone client fails if its update is not finite. A group whose update is not is left to train in turn.
        """
        clients = {}
        training = {}
        for name, request in requests.items():
            client = self._plain_client(name, request)
            if client and isinstance(request, Train):
                clients[name] = client
                training[name] = request
        if len(clients) < 2:
            return set(), {}

        mean = accumulator.inner if isinstance(accumulator, Metered) else accumulator
        sketcher = mean.sketcher if isinstance(mean, RunningMean) else None
        first = next(iter(clients))
        may_share = isinstance(mean, RunningMean) and self._may_share(clients[first], training[first].plan)
        runner = clients[first].runner
        jobs = training_jobs(training, clients, sketcher, may_share=may_share)
        threads = thread_count(jobs, runner)
        if threads == 1:  # `exchange` then asks each lone client in turn
            jobs = [job for job in jobs if len(job.clients) > 1]
        added: set[str] = set()
        failures: dict[str, Failure] = {}

        def add(job: Job, reply: Reply | None) -> None:
            if reply is None:
                return
            try:
                accumulator.add(job.clients[0], reply)
                added.update(job.clients)
            except NotFinite as error:
                if len(job.clients) == 1:
                    failures[job.clients[0]] = failure_of(error)

        run_jobs(jobs, runner, threads, add)
        return added, failures

    def _plain_client(self, name: str, request: Request) -> Client | None:
        """Return the client if it is asked to train with nothing that needs its own turn on the runner.

        Planted faults, privacy protocols and a user's plug-in all do.
        """
        if type(request) is not Train or request.plan.dp != "none" or is_plugin(request.plan.algorithm):
            return None
        client = self.clients[name]
        if isinstance(client, PrivateClient):
            client = client.client
        if type(client) is not Client or not _can_take_jobs(client):
            return None
        return client

    def _may_share(self, client: Client, plan: Plan) -> bool:
        if not plan.shares_passes:
            return False
        if plan.needs_only_the_sum:
            return True
        if self._has_per_client_gradients is None:
            self._has_per_client_gradients = has_per_client_gradients(client)
        return self._has_per_client_gradients


def _can_take_jobs(client: Client) -> bool:
    """Return whether a client is on the fast path, with no cache of frozen layers, which belongs to one runner."""
    return client.runner.is_fast and not client.runner.caches_frozen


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
