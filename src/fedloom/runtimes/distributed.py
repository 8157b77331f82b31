"""The distributed runtime: each worker holds some clients. Plain updates are all-reduced, and the rest gathered."""

import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

from torch import Tensor

from fedloom.algorithms.diagnostics import UpdateSketch, UpdateSketcher
from fedloom.errors import FedloomError, as_fedloom_error, first_line
from fedloom.models.flat_params import ParamLayout, zeros
from fedloom.protocol.base import NotFinite, Request
from fedloom.protocol.messages import Train
from fedloom.protocol.secure import without_mask
from fedloom.reasons import StopReason
from fedloom.runtimes.collectives import WorkerGroup
from fedloom.runtimes.local import LocalRuntime, failure_of
from fedloom.server.accumulators import Accumulator, Failure, Gather, Metered
from fedloom.server.updates import Contribution, RunningMean


@dataclass(frozen=True)
class WorkOrder:
    """Requests that rank 0 broadcasts, and how their replies are combined."""

    requests: dict[str, Any]
    is_reduced: bool = False  # whether the workers add the updates up. If not, each reply is sent to rank 0 whole
    sketched_clients: int | None = None  # what the mean's `UpdateSketcher` was made for


@dataclass(frozen=True)
class WorkerError:
    """An error at a worker, in a form that can be sent to rank 0."""

    code: str
    message: str
    traceback: str

    @staticmethod
    def of(error: Exception) -> "WorkerError":
        known = as_fedloom_error(error)
        if known:
            return WorkerError(known.code, str(known), known.traceback)
        return WorkerError(StopReason.UNEXPECTED_ERROR, first_line(error), "".join(traceback.format_exception(error)))

    def as_exception(self, rank: int) -> Exception:
        """Return the exception that rank 0 raises for it."""
        error: Exception
        if self.code == StopReason.UNEXPECTED_ERROR:
            error = RuntimeError(f"worker {rank} raised {self.message}")
        else:
            error = FedloomError(self.message, self.traceback)
            error.code = StopReason(self.code)
        if self.traceback:
            error.add_note(f"At worker {rank}:\n{self.traceback}")
        return error


@dataclass(frozen=True)
class WorkerReport:
    """What a worker sends to rank 0 about its clients."""

    records: dict[str, Any] = field(default_factory=dict)  # by client: the accumulator's record, or the whole reply
    failures: dict[str, Failure] = field(default_factory=dict)
    bytes: int = 0
    error: WorkerError | None = None


@dataclass
class DistributedRuntime:
    """Rank 0 calls `exchange`, and every other rank calls `serve`. A client stays on one rank."""

    group: WorkerGroup
    local: LocalRuntime  # this rank's clients
    ranks: Mapping[str, int]
    layout: ParamLayout

    def exchange(self, requests: Mapping[str, Request], accumulator: Accumulator) -> dict[str, Failure]:
        if not requests:
            return {}
        metered = accumulator if isinstance(accumulator, Metered) else Metered(accumulator)
        inner = metered.inner
        if type(inner) is RunningMean:  # its subclass needs each update whole
            sketched_clients = inner.sketcher.clients if inner.sketcher else None
            failures = self._reduce(WorkOrder(dict(requests), True, sketched_clients), inner, metered)
        else:
            failures = {}
            for batch in self._batches(requests):
                failures |= self._gather(WorkOrder(batch), metered)
        return {name: failures[name] for name in requests if name in failures}

    def serve(self) -> None:
        """Answer rank 0's orders until it broadcasts None."""
        while True:
            order = self.group.receive([WorkOrder])
            if order is None:
                return
            if order.is_reduced:
                self._answer_and_reduce(order)
            else:
                self._answer_whole(order)

    def _reduce(self, order: WorkOrder, accumulator: RunningMean, metered: Metered) -> dict[str, Failure]:
        """Have the workers add up the replies, and merge that sum into the accumulator."""
        self.group.broadcast(order)
        total, reports = self._answer_and_reduce(order)
        total.records, failures = _combine(reports)
        accumulator.merge(total)
        metered.bytes += sum(report.bytes for report in reports)
        return failures

    def _gather(self, order: WorkOrder, accumulator: Accumulator) -> dict[str, Failure]:
        """Have the workers send each reply whole, and add the replies in the order of the requests."""
        self.group.broadcast(order)
        replies, failures = _combine(self._answer_whole(order))
        for name in order.requests:
            if name not in replies:
                continue
            try:
                accumulator.add(name, replies[name])
            except NotFinite as error:
                failures[name] = failure_of(error)
        return failures

    def _batches(self, requests: Mapping[str, Request]) -> Iterator[dict[str, Request]]:
        """Split requests for updates so that each worker sends one at a time. An update is as large as the model."""
        if type(without_mask(next(iter(requests.values())))) is not Train:
            yield dict(requests)
            return
        queues = [[name for name in requests if self.ranks[name] == rank] for rank in range(self.group.size)]
        for names in zip_longest(*queues):
            yield {name: requests[name] for name in names if name is not None}

    def _answer_and_reduce(self, order: WorkOrder) -> tuple[RunningMean, list[WorkerReport]]:
        """Answer for this rank's clients. Return an accumulator with all ranks' sums, and at rank 0 the reports."""
        any_request = next(iter(order.requests.values()))
        sketcher = None
        if order.sketched_clients:
            sketcher = UpdateSketcher(self.layout, order.sketched_clients, any_request.plan.seed)
        accumulator = RunningMean(self.layout, self._sum_buffer, sketcher, any_request.clip)
        # The reports go over Gloo, so a worker that has died is noticed before NCCL would wait for it.
        reports = self._answer(order, accumulator, accumulator.records)
        for tensor in accumulator.partial_sums(any_request, self.layout):
            self.group.all_reduce(tensor)
        return accumulator, reports

    def _answer_whole(self, order: WorkOrder) -> list[WorkerReport]:
        accumulator = Gather()
        return self._answer(order, accumulator, accumulator.replies)

    def _answer(self, order: WorkOrder, accumulator: Accumulator, records: dict[str, Any]) -> list[WorkerReport]:
        """Answer for this rank's clients, and send rank 0 the `records` that the accumulator has then filled."""
        requests = {name: request for name, request in order.requests.items() if name in self.local.clients}
        metered = Metered(accumulator)
        try:
            failures = self.local.exchange(requests, metered)
            report = WorkerReport(records, failures, metered.bytes)
        except Exception as error:
            report = WorkerReport(error=WorkerError.of(error))
        return self.group.gather(report, [WorkerReport, WorkerError, Failure, Contribution, UpdateSketch])

    @cached_property
    def _sum_buffer(self) -> Tensor:
        return zeros(self.layout.trained, self.group.device)


def _combine(reports: list[WorkerReport]) -> tuple[dict[str, Any], dict[str, Failure]]:
    """Return all workers' records and failures, or raise the first worker's error."""
    records: dict[str, Any] = {}
    failures: dict[str, Failure] = {}
    for rank, report in enumerate(reports):
        if report.error:
            raise report.error.as_exception(rank)
        records |= report.records
        failures |= report.failures
    return records, failures
