"""The sites runtime: it offers each site its request, waits for the deadline and the quorum, and folds the replies."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fedloom.errors import quoted_list
from fedloom.privacy.secagg.masker import threshold_of
from fedloom.protocol import serialization
from fedloom.protocol.base import Malformed, NotFinite, Request
from fedloom.protocol.messages import Declined, DeliverModel, Mask, ShareKeys, Train, Unmask
from fedloom.reasons import DropReason
from fedloom.runs.files import wrap_io_errors
from fedloom.runtimes.local import failure_of
from fedloom.server.accumulators import Accumulator, Failure
from fedloom.sites.job import Job
from fedloom.sites.server.validation import ReplyValidator
from fedloom.sites.transport.chunks import Chunker
from fedloom.sites.transport.server import Order, RpcServer

_GLANCE = 0.2  # seconds


@dataclass
class SitesRuntime:
    board: RpcServer
    job: Job
    spool: Path  # replies wait here, so the server's memory does not grow with the sites
    tell: Callable[[str, str, str], None]  # what happened, to which site, and why
    deadline: float
    grace: float
    may_miss: int = 0
    validator: ReplyValidator = field(default_factory=ReplyValidator)
    _threshold: int = field(default=0, init=False)  # of the secure sum that is under way

    def exchange(self, requests: Mapping[str, Request], accumulator: Accumulator) -> dict[str, Failure]:
        cutter, job = Chunker(), self.job.model_dump()
        orders = {
            name: Order(
                {"job": job, "request": cutter.listing(each)}, self.validator.most_bytes(each), self.spool / name
            )
            for name, each in requests.items()
        }
        failures: dict[str, Failure | None] = {}

        def fold(name: str) -> None:
            if name not in failures:
                failures[name] = self._fold(name, requests[name], orders[name], accumulator)

        first = next(iter(requests.values()), None)
        with self.board.offering(orders, cutter.parts):
            self._wait(orders, self._quorum(first, len(orders)), fold if isinstance(first, DeliverModel) else None)
        for name in orders:  # as a simulation does, so that the order of arrival changes no digit
            fold(name)
        self.glance(0)
        return {name: failure for name, failure in failures.items() if failure}

    def glance(self, seconds: float = _GLANCE, unless: Callable[[], object] = bool) -> list[str]:
        """Wait a little for news, pass it on, and return who is connected."""
        board = self.board
        with board.changed:
            board.changed.wait_for(lambda: board.news or unless(), seconds)
        connected = board.connected()
        while board.news:
            self.tell(*board.news.popleft())
        if board.failure:
            with wrap_io_errors(self.spool, ", and resume"):
                raise board.failure
        return connected

    def _quorum(self, request: Request | None, asked: int) -> int:
        if isinstance(request, ShareKeys):
            self._threshold = threshold_of(request)
        least = (
            self._threshold if isinstance(request, ShareKeys | Mask | Unmask) else int(not isinstance(request, Train))
        )
        return 0 if isinstance(request, DeliverModel) else max(asked - self.may_miss, least)

    def _wait(self, orders: Mapping[str, Order], quorum: int, on_answer: Callable[[str], None] | None) -> None:
        started, has_said = time.monotonic(), False
        while True:
            connected = self.glance(unless=lambda: all(order.is_answered for order in orders.values()))
            for name, order in orders.items():
                if on_answer and order.is_answered:
                    on_answer(name)
            if not (waiting := [name for name, order in orders.items() if not order.is_answered]):
                return
            if time.monotonic() - started < self.deadline and self._expects(waiting, connected):
                continue
            if len(orders) - len(waiting) >= quorum:
                for name in set(waiting).intersection(connected):
                    self.board.sites[name].is_overdue = True
                return
            if not has_said:
                self.tell("waiting", "", f"too few sites have answered without {quoted_list(waiting)}")
                has_said = True

    def _expects(self, names: list[str], connected: Collection[str]) -> bool:
        sites, now = self.board.sites, time.monotonic()
        return any(
            not sites[name].is_overdue if name in connected else now - sites[name].heard < self.grace for name in names
        )

    def _fold(self, name: str, request: Request, order: Order, accumulator: Accumulator) -> Failure | None:
        try:
            if not order.is_answered:
                why = "it missed the deadline" if self.board.sites[name].line else "it was not connected"
                return Failure(DropReason.NO_ANSWER, why)
            if not order.fault:
                self.validator.check(request, reply := _read(order.file), name)
                if isinstance(reply, Declined):
                    return Failure(DropReason(reply.code), reply.reason[:300])
                accumulator.add(name, reply)
                return None
        except NotFinite as error:
            return failure_of(error)
        except Malformed as error:
            order.fault = f"a malformed reply: {error}"
        finally:
            order.file.unlink(missing_ok=True)
        self.tell("ignored", name, order.fault)
        return Failure(DropReason.MALFORMED, order.fault)


def _read(file: Path) -> Any:
    try:
        return serialization.from_bytes(file)
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError):
        raise Malformed("it is not a message") from None
