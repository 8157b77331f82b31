"""The server's end of the link. Sites call it for their orders and the parts of those, and to hand in replies.

An order stands until it is answered or withdrawn, so a site that is restarted finds it again.
"""

import hashlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedloom.runs.files import PRIVATE_FILE
from fedloom.sites.pki.kit import Card
from fedloom.sites.transport.flare import VERSION, Header, Response

HOLD = 2.0  # seconds for which a call waits for an order, and between the calls of a site that is working
_SILENCE = 30.0  # seconds without a call, after which a site is taken to have gone
_MOST_HELD = 64  # calls, of the 100 that FLARE answers at once


@dataclass
class Order:
    words: Header
    most_bytes: int
    file: Path  # where the reply arrives
    ticket: str = field(default_factory=lambda: secrets.token_hex(8))
    is_answered: bool = False
    fault: str | None = None  # why its reply was ignored


@dataclass
class Presence:
    heard: float = field(default_factory=time.monotonic)
    line: str | None = None  # None while it is not connected
    version: str = ""
    is_overdue: bool = False  # it has missed a deadline, and has not asked for an order since


class RpcServer:
    def __init__(self, card: Card) -> None:
        self._names = {member.identity: name for name, member in card.sites.items()}
        self.sites = {name: Presence() for name in card.sites}
        self.news: deque[tuple[str, str, str]] = deque(maxlen=1000)  # what happened, to whom, and why
        self.notice = ""  # what a site with no order is told
        self.failure: OSError | None = None  # in writing a reply
        self.changed = threading.Condition()
        self._orders: Mapping[str, Order] = {}
        self._parts: Mapping[str, memoryview] = {}
        self._held = 0

    @contextmanager
    def offering(self, orders: Mapping[str, Order], parts: Mapping[str, memoryview]) -> Iterator[None]:
        try:
            with self.changed:
                self._orders, self._parts = orders, parts
                self.changed.notify_all()
            yield
        finally:
            with self.changed:
                self._orders, self._parts = {}, {}

    def connected(self) -> list[str]:
        with self.changed:
            for name, site in self.sites.items():
                if site.line and time.monotonic() - site.heard > _SILENCE:
                    self._lose(name, "it fell silent")
            return [name for name, site in self.sites.items() if site.line]

    def hung_up(self, line: str) -> None:
        with self.changed:
            for name in (name for name, site in self.sites.items() if site.line == line):
                self._lose(name, "it closed the connection")

    def answer(self, caller: str, line: str, words: Header, data: bytes) -> Response:
        with self.changed:
            if (name := self._names.get(caller)) is None:
                self._tell("ignored", "", "a call with a certificate that was removed or replaced")
                return {"is_unknown": True}, b""
            site, version = self.sites[name], str(words.get("version"))[:40]
            if version != VERSION:
                why = f"it runs fedloom {version}, and the server {VERSION}"
                if site.version != version:
                    self._tell("ignored", name, f"its calls, since {why}")
                site.version = version
                return {"notice": f"This site cannot take part, since {why}.", "pause": HOLD}, b""
            if site.line != line:
                self._tell("connected", name)
            site.heard, site.line, site.version = time.monotonic(), line, version
            match words.get("call"):
                case "next":
                    return self._next(name), b""
                case "part":
                    part = self._parts.get(str(words.get("digest"))) if name in self._orders else None
                    return {"is_withdrawn": part is None}, bytes(part or b"")
                case "put":
                    return {"is_taken": self._put(name, words, data)}, b""
            return {}, b""

    def _next(self, name: str) -> Header:
        self.sites[name].is_overdue = False
        if is_held := self._held < _MOST_HELD:
            self._held += 1
            self.changed.wait_for(lambda: self._open(name), HOLD)
            self._held -= 1
        if order := self._open(name):
            return {"ticket": order.ticket, **order.words}
        return {"notice": self.notice, "pause": 0 if is_held else HOLD / 10}

    def _open(self, name: str) -> Order | None:
        order = self._orders.get(name)
        return order if order and not order.is_answered else None

    def _put(self, name: str, words: Mapping[str, Any], data: bytes) -> bool:
        order, offset, size = self._orders.get(name), words.get("offset"), words.get("size")
        if not order or order.ticket != words.get("ticket") or order.is_answered:
            why = "repeated" if order and order.ticket == words.get("ticket") else "late"
            self._tell("ignored", name, f"a {why} reply")
            return False
        if not isinstance(offset, int) or not isinstance(size, int) or not 0 <= offset <= size - len(data):
            order.fault = "a malformed reply: its parts do not fit together"
        elif size > order.most_bytes:
            order.fault = f"an oversized reply: {size:,} bytes, where {order.most_bytes:,} is the most"
        else:
            try:
                order.file.touch(PRIVATE_FILE)
                with order.file.open("a+b") as file:
                    file.truncate(offset)
                    file.write(data)
                    if offset + len(data) < size:
                        return True
                    file.seek(0)
                    if hashlib.file_digest(file, "sha256").hexdigest() != words.get("digest"):
                        order.fault = "a malformed reply: it does not match its digest"
            except OSError as error:
                self.failure = error
        order.is_answered = True
        self.changed.notify_all()
        return not order.fault

    def _lose(self, name: str, why: str) -> None:
        self.sites[name].line = None
        self._tell("disconnected", name, why)

    def _tell(self, kind: str, name: str, why: str = "") -> None:
        self.news.append((kind, name, why))
        self.changed.notify_all()
