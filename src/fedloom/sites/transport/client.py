"""A site's end of the link: it asks for orders, and hands in replies. Each is in the ledger before it leaves."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from fedloom.errors import FedloomError
from fedloom.protocol import serialization
from fedloom.protocol.base import Reply
from fedloom.protocol.messages import Declined
from fedloom.runs.journal import Journal, now
from fedloom.server.traffic import PART
from fedloom.sites.pki.kit import LEDGER, Kit
from fedloom.sites.transport.chunks import Assembler
from fedloom.sites.transport.flare import VERSION, Call, Header, Response, Unreachable, probe_tls
from fedloom.sites.transport.server import HOLD

_PAUSE = 0.2  # seconds
_KNOCKS = 10  # seconds


class Withdrawn(Exception):
    """The server no longer wants an answer to this order."""


class RpcClient:
    def __init__(self, kit: Kit, call: Call, say: Callable[[str], None]) -> None:
        self._kit, self._link, self._say = kit, call, say
        self._ledger, self._joiner = Journal(kit.path / LEDGER), Assembler(self._fetch)
        self._is_up, self._notice = False, ""

    def next_order(self) -> Header:
        while True:
            words, _ = self._call("next")
            if "ticket" in words:
                return words
            if (notice := str(words.get("notice", ""))[:300]) not in ("", self._notice):
                self._say(f"The server says: {notice}")
            self._notice = notice
            time.sleep(min(words.get("pause", 0), HOLD))

    def request_of(self, order: Header) -> Any:
        return self._joiner.request(order["request"])

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Let the server hear that the site is still there."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HOLD):
                with contextlib.suppress(Unreachable):
                    self._link({"call": "beat", "version": VERSION}, b"")

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def send(self, order: Header, run: str, reply: Reply, *, is_patient: bool = True) -> None:
        data = serialization.to_bytes(reply)
        about = {"size": len(data), "digest": hashlib.sha256(data).hexdigest()}
        reason = {"reason": reply.reason} if isinstance(reply, Declined) else {}
        self._ledger.add(reply.kind, time=now(), run=run, **about, **reason)
        for offset in range(0, len(data), PART):
            part = data[offset : offset + PART]
            if not self._call("put", part, is_patient, ticket=order["ticket"], offset=offset, **about)[0].get(
                "is_taken"
            ):
                raise Withdrawn

    def _fetch(self, digest: str) -> bytes:
        words, part = self._call("part", digest=digest)
        if words.get("is_withdrawn", True):
            raise Withdrawn
        return part

    def _call(self, kind: str, data: bytes = b"", is_patient: bool = True, **words: object) -> Response:
        """Again and again, until the server answers."""
        knocked = time.monotonic()
        while True:
            try:
                said = self._link({"call": kind, "version": VERSION, **words}, data)
                break
            except Unreachable:
                if not is_patient:
                    raise Withdrawn from None
            if self._is_up:
                self._say(f"The connection to {self._kit.address} is lost. Waiting for it to come back.")
            self._is_up = False
            if time.monotonic() - knocked > _KNOCKS:  # another federation's server may have taken its place
                probe_tls(self._kit)
                knocked = time.monotonic()
            time.sleep(_PAUSE)
        if said[0].get("is_unknown"):
            raise FedloomError(
                f"The server does not know the kit {self._kit.path}: its site was removed, or its certificate was "
                "replaced. Ask the coordinator for a kit."
            )
        if not self._is_up:
            self._say(f"Connected to {self._kit.address} as {self._kit.card.name!r}.")
        self._is_up = True
        return said
