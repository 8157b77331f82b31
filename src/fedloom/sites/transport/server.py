"""The RPC server. Sites call it to poll for requests, to download their parts, and to upload replies.

A request is pending until it is answered or withdrawn, so a site that is restarted finds it again.
"""

import hashlib
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedloom.errors import DamagedFileError
from fedloom.protocol.sums import NAME_PATTERN
from fedloom.runs.files import PRIVATE_FILE
from fedloom.server.traffic import PART
from fedloom.sites.pki.kit import KitInfo
from fedloom.sites.transport.flare import VERSION, Header, Response

LONG_POLL_SECONDS = 2.0  # how long a call waits for a request, and the time between a site's heartbeats
_SILENCE_SECONDS = 30.0  # without a call, after which a site is taken to have gone
_MAX_LONG_POLLS = 64  # calls, of the 100 that FLARE answers at once


@dataclass
class PendingRequest:
    """A request that is published for one site, and the state of its reply."""

    header: Header
    max_bytes: int
    reply_path: Path
    ticket: str = field(default_factory=lambda: secrets.token_hex(8))
    is_answered: bool = False
    rejection: str | None = None  # why its reply was ignored


@dataclass
class SiteConnection:
    """What the server knows of a site's connection."""

    last_seen: float = field(default_factory=time.monotonic)
    connection_id: str | None = None  # None while it is not connected
    version: str = ""
    is_overdue: bool = False  # it has missed a deadline, and has not polled for a request since


class RpcServer:
    """Answers the sites' calls. The condition `changed` guards its state, and is notified of each event."""

    def __init__(self, info: KitInfo) -> None:
        self._names = {member.identity: name for name, member in info.sites.items()}
        self.sites = {name: SiteConnection() for name in info.sites}
        self.events: deque[tuple[str, str, str]] = deque(maxlen=1000)  # what happened, to whom, and why
        self.notice = ""  # what a site with no request is told
        self.read_sum: Callable[[str], bytes | None] = lambda name: None  # an entry in the log of sums, by name
        self.error: OSError | DamagedFileError | None = None  # in writing a reply, or in reading such an entry
        self.changed = threading.Condition()
        self._pending: Mapping[str, PendingRequest] = {}
        self._parts: Mapping[str, memoryview] = {}
        self._long_polls = 0

    @contextmanager
    def publishing(self, pending: Mapping[str, PendingRequest], parts: Mapping[str, memoryview]) -> Iterator[None]:
        """Let the sites fetch these requests and their parts, and withdraw them on exit."""
        try:
            with self.changed:
                self._pending, self._parts = pending, parts
                self.changed.notify_all()
            yield
        finally:
            with self.changed:
                self._pending, self._parts = {}, {}

    def connected(self) -> list[str]:
        """Return the connected sites, after disconnecting any that has fallen silent."""
        with self.changed:
            for name, site in self.sites.items():
                if site.connection_id and time.monotonic() - site.last_seen > _SILENCE_SECONDS:
                    self._disconnect(name, "it fell silent")
            return [name for name, site in self.sites.items() if site.connection_id]

    def on_disconnect(self, connection_id: str) -> None:
        """Record that a connection has been closed."""
        with self.changed:
            for name in (name for name, site in self.sites.items() if site.connection_id == connection_id):
                self._disconnect(name, "it closed the connection")

    def answer(self, caller: str, connection_id: str, header: Header, data: bytes) -> Response:
        """Answer one call. `caller` is the common name in the site's certificate."""
        with self.changed:
            if (name := self._names.get(caller)) is None:
                self._add_event("ignored", "", "a call with a certificate that was removed or replaced")
                return {"is_unknown": True}, b""
            site, version = self.sites[name], str(header.get("version"))[:40]
            if version != VERSION:
                reason = f"it runs fedloom {version}, and the server {VERSION}"
                if site.version != version:
                    self._add_event("ignored", name, f"its calls, since {reason}")
                site.version = version
                return {"notice": f"This site cannot take part, since {reason}.", "pause": LONG_POLL_SECONDS}, b""
            if site.connection_id != connection_id:
                self._add_event("connected", name)
            site.last_seen, site.connection_id, site.version = time.monotonic(), connection_id, version
            match header.get("call"):
                case "next":
                    return self._next(name), b""
                case "part":
                    part = self._parts.get(str(header.get("digest"))) if name in self._pending else None
                    return {"is_withdrawn": part is None}, bytes(part or b"")
                case "sum":
                    return self._sum_part(name, header)
                case "put":
                    return {"is_taken": self._put(name, header, data)}, b""
            return {}, b""

    def _next(self, name: str) -> Header:
        self.sites[name].is_overdue = False
        if is_long_poll := self._long_polls < _MAX_LONG_POLLS:
            self._long_polls += 1
            self.changed.wait_for(lambda: self._unanswered(name), LONG_POLL_SECONDS)
            self._long_polls -= 1
        if pending := self._unanswered(name):
            return {"ticket": pending.ticket, **pending.header}
        return {"notice": self.notice, "pause": 0 if is_long_poll else LONG_POLL_SECONDS / 10}

    def _sum_part(self, name: str, header: Mapping[str, Any]) -> Response:
        """Return a part of an entry in the log of sums, to a site that has a request to answer."""
        sum_name = str(header.get("name"))
        offset = header.get("offset")
        data = None
        if name in self._pending and re.fullmatch(NAME_PATTERN, sum_name) and isinstance(offset, int):
            try:
                data = self.read_sum(sum_name)
            except DamagedFileError as error:
                self.error = error
        if data is None or not isinstance(offset, int):
            return {"is_withdrawn": True}, b""
        return {"is_withdrawn": False, "is_last": offset + PART >= len(data)}, data[offset : offset + PART]

    def _unanswered(self, name: str) -> PendingRequest | None:
        pending = self._pending.get(name)
        return pending if pending and not pending.is_answered else None

    def _put(self, name: str, header: Mapping[str, Any], data: bytes) -> bool:
        pending, offset, size = self._pending.get(name), header.get("offset"), header.get("size")
        if not pending or pending.ticket != header.get("ticket") or pending.is_answered:
            reason = "repeated" if pending and pending.ticket == header.get("ticket") else "late"
            self._add_event("ignored", name, f"a {reason} reply")
            return False
        if not isinstance(offset, int) or not isinstance(size, int) or not 0 <= offset <= size - len(data):
            pending.rejection = "a malformed reply: its parts do not fit together"
        elif size > pending.max_bytes:
            pending.rejection = f"an oversized reply: {size:,} bytes, where {pending.max_bytes:,} is the most"
        else:
            try:
                pending.reply_path.touch(PRIVATE_FILE)
                with pending.reply_path.open("a+b") as file:
                    file.truncate(offset)
                    file.write(data)
                    if offset + len(data) < size:
                        return True
                    file.seek(0)
                    if hashlib.file_digest(file, "sha256").hexdigest() != header.get("digest"):
                        pending.rejection = "a malformed reply: it does not match its digest"
            except OSError as error:
                self.error = error
        pending.is_answered = True
        self.changed.notify_all()
        return not pending.rejection

    def _disconnect(self, name: str, reason: str) -> None:
        self.sites[name].connection_id = None
        self._add_event("disconnected", name, reason)

    def _add_event(self, kind: str, name: str, reason: str = "") -> None:
        self.events.append((kind, name, reason))
        self.changed.notify_all()
