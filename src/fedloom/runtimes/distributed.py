"""The distributed runtime: each worker holds some of the clients. Sums are all-reduced, and the rest is gathered."""

import heapq
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal

from torch import Tensor

from fedloom.errors import FedloomError, as_fedloom_error, first_line
from fedloom.models.flat_params import ParamLayout, zeros
from fedloom.privacy.secagg import encoding
from fedloom.protocol.base import NotFinite, Request
from fedloom.protocol.messages import Mask, Train
from fedloom.reasons import StopReason
from fedloom.runtimes.collectives import WorkerGroup
from fedloom.runtimes.local import LocalRuntime, failure_of
from fedloom.server.accumulators import Accumulator, Failure, Gather, Metered
from fedloom.server.diagnostics import UpdateSketch, UpdateSketcher
from fedloom.server.secagg import RingSum
from fedloom.server.updates import Contribution, RunningMean


@dataclass(frozen=True)
class Order:
    requests: dict[str, Any]
    join: Literal["mean", "ring", "gather"]
    probed: int | None = None  # the clients that the mean's probe was made for


@dataclass(frozen=True)
class WorkerError:
    """An error at another worker, in a form that can be sent to rank 0."""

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
class Report:
    """What a worker tells of its clients, beside the sums."""

    records: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    bytes: int = 0
    error: WorkerError | None = None


def balance(tokens: Mapping[str, int], workers: int) -> dict[str, int]:
    """Each client's rank: from the largest down, each goes to the worker that has the least so far."""
    loads, ranks = [(0, rank) for rank in range(workers)], {}
    for name in sorted(tokens, key=lambda name: -tokens[name]):
        load, ranks[name] = loads[0]
        heapq.heapreplace(loads, (load + tokens[name], ranks[name]))
    return ranks


@dataclass
class DistributedRuntime:
    """Rank 0 calls `exchange`, and every other rank `serve`. A client stays on one rank."""

    group: WorkerGroup
    own: LocalRuntime
    ranks: Mapping[str, int]
    layout: ParamLayout

    def exchange(self, requests: Mapping[str, Request], accumulator: Accumulator) -> dict[str, Failure]:
        metered = accumulator if isinstance(accumulator, Metered) else Metered(accumulator)
        failures: dict[str, Failure] = {}
        for order in self._orders(dict(requests), metered.inner):
            self.group.broadcast(order)
            part, reports = self._work(order)
            for rank, report in enumerate(reports):
                if report.error:
                    raise report.error.as_exception(rank)
                failures |= report.failures
            records = {name: record for report in reports for name, record in report.records.items()}
            if isinstance(part, Gather):
                for name in filter(records.__contains__, order.requests):
                    try:
                        metered.add(name, records[name])
                    except NotFinite as error:
                        failures[name] = failure_of(error)
                continue
            if isinstance(part, RunningMean):
                part.records = records
            else:
                part.names = set(records)
            metered.merge(Metered(part, sum(report.bytes for report in reports)))
        return {name: failures[name] for name in requests if name in failures}

    def serve(self) -> None:
        """Until rank 0 says None."""
        while order := self.group.receive([Order]):
            self._work(order)

    def _orders(self, requests: dict[str, Request], accumulator: Accumulator) -> Iterator[Order]:
        if not requests:
            return
        if type(accumulator) is RunningMean:
            yield Order(requests, "mean", accumulator.sketcher.clients if accumulator.sketcher else None)
        elif isinstance(accumulator, RingSum):
            yield Order(requests, "ring")
        elif isinstance(next(iter(requests.values())), Train):  # whole updates: one from each worker at a time
            queues = [[name for name in requests if self.ranks[name] == rank] for rank in range(self.group.size)]
            for names in zip_longest(*queues):
                yield Order({name: requests[name] for name in names if name is not None}, "gather")
        else:
            yield Order(requests, "gather")

    def _work(self, order: Order) -> tuple[RunningMean | RingSum | Gather, list[Report]]:
        """Answer for this worker's clients. Afterwards the accumulator's sums are those of all workers."""
        first, part = next(iter(order.requests.values())), self._accumulator(order)
        own, metered = {name: each for name, each in order.requests.items() if name in self.own.clients}, Metered(part)
        try:
            failures = self.own.exchange(own, metered)
        except Exception as error:
            report = Report(error=WorkerError.of(error))
        else:
            records: dict[str, Any] = (
                part.records
                if isinstance(part, RunningMean)
                else part.replies
                if isinstance(part, Gather)
                else dict.fromkeys(part.names)
            )
            report = Report(records, failures, metered.bytes)
        # This goes over Gloo, so a worker that has died is noticed before NCCL would wait for it.
        reports = self.group.gather(report, [Report, WorkerError, Failure, Contribution, UpdateSketch])
        sums: list[Tensor] = []
        if isinstance(part, RunningMean):
            sums = part.sums(has_control=first.control is not None)
        elif isinstance(part, RingSum):
            assert isinstance(first, Mask)
            sums = part.sums(*encoding.sizes_of(first.request, self.layout))
        for each in sums:
            self.group.all_reduce(each)
        return part, reports

    def _accumulator(self, order: Order) -> RunningMean | RingSum | Gather:
        if order.join != "mean":
            return RingSum() if order.join == "ring" else Gather()
        seed = next(iter(order.requests.values())).plan.seed
        return RunningMean(
            self.layout, self._room, UpdateSketcher(self.layout, order.probed, seed) if order.probed else None
        )

    @cached_property
    def _room(self) -> Tensor:
        return zeros(self.layout.trained, self.group.device)
