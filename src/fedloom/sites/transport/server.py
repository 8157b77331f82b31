"""The RPC server. It announces requests to the sites, which call it to download parts and to upload replies.

A request is pending until it is answered or withdrawn, so a site that is restarted finds it again.
"""

import hashlib
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fedloom.errors import DamagedFileError
from fedloom.protocol.sums import NAME_PATTERN, round_of
from fedloom.runs.files import PRIVATE_FILE
from fedloom.sites.ledger import LedgerHead
from fedloom.sites.pki.kit import KitInfo
from fedloom.sites.transport import grpc_link
from fedloom.sites.transport.calls import VERSION, Frame, Header

MAX_SPEED_TEST_BYTES = 2**22
_MAX_ANNOUNCED_SUM_BYTES = 2**22  # a larger one is downloaded, since a download can be continued
_MAX_WORD_LENGTH = 40  # of a version or a step's name, as a site gives them


@dataclass
class PendingRequest:
    """A request that is published for one site, and the state of its reply."""

    header: Header
    data: bytes  # the request, but for its vectors of weights
    max_bytes: int
    reply_path: Path
    last_sum: str | None = None  # the entry in the log of sums that the request's model ends with
    ticket: str = field(default_factory=lambda: secrets.token_hex(8))
    is_answered: bool = False
    rejection: str | None = None  # why its reply was ignored
    upload: Header | None = None  # the header of the upload that may write to the file
    received: int = 0  # bytes in the file

    def receipt(self) -> dict[str, object]:
        """Return the reply's size, and the head of the site's ledger that came with it."""
        assert self.upload
        head = LedgerHead.parse(self.upload.get("ledger"))
        return {"size": self.received, "ledger": asdict(head) if head else None}


@dataclass
class SiteConnection:
    """What the server knows of a site's connection."""

    disconnected_at: float = field(default_factory=time.monotonic)
    connection_id: str | None = None  # None while it is not connected
    last_download: float = 0.0  # when it last asked for a part or a sum
    version: str = ""
    is_overdue: bool = False  # it has missed a deadline, and has not called since
    notice: str = ""  # what it is told while it has no request


class RpcServer:
    """Answers the sites' calls. The condition `changed` guards its state, and is notified of each event."""

    def __init__(self, info: KitInfo) -> None:
        self._names = {member.identity: name for name, member in info.sites.items()}
        self.sites = {name: SiteConnection() for name in info.sites}
        self.events: deque[tuple[str, str, str]] = deque(maxlen=1000)  # what happened, to whom, and why
        self.describe_run: Callable[[], Header] = dict  # what a site checks itself against
        self.read_sum: Callable[[str], bytes | None] = lambda name: None  # an entry in the log of sums, by name
        self.error: OSError | DamagedFileError | None = None  # in writing a reply, or in reading such an entry
        self.changed = threading.Condition()
        self._pending: Mapping[str, PendingRequest] = {}
        self._parts: Mapping[str, memoryview] = {}
        self._is_closed = False

    @contextmanager
    def publishing(self, pending: Mapping[str, PendingRequest], parts: Mapping[str, memoryview]) -> Iterator[None]:
        """Announce these requests and let the sites fetch their parts. Withdraw them on exit."""
        try:
            with self.changed:
                self._pending = pending
                self._parts = parts
                self.changed.notify_all()
            yield
        finally:
            with self.changed:
                self._pending = {}
                self._parts = {}

    def connected(self) -> list[str]:
        """Return the connected sites."""
        with self.changed:
            return [name for name, site in self.sites.items() if site.connection_id]

    def close(self) -> None:
        """Tell the sites that the server stops, and end their announcements."""
        with self.changed:
            self._is_closed = True
            self.changed.notify_all()

    def announcements(self, caller: str, connection_id: str, header: Header) -> Iterator[Frame]:
        """Yield each request for a site as soon as it is published, and a notice every few seconds otherwise."""
        with self.changed:
            refusal = self._refusal(caller, header)
            if not refusal:
                name = self._names[caller]
                self.sites[name].connection_id = connection_id
                self.sites[name].is_overdue = False
                self._add_event("connected", name)
        if refusal:
            yield refusal, b""
            return

        site = self.sites[name]
        announced: PendingRequest | None = None
        held_sum: str | None = None  # the last that a request on this connection has named
        yield {"is_greeting": True}, b""
        while True:
            pending = self._wait_for_request(name, connection_id, announced)
            if site.connection_id != connection_id:
                return
            if self._is_closed:
                yield {"is_closing": True}, b""
                return
            if pending is None:
                yield {"notice": site.notice}, b""
            elif pending is announced:
                yield {"ticket": pending.ticket}, b""
            else:
                if held_sum and pending.last_sum:
                    yield from self._new_sum(name, pending.last_sum, held_sum)
                held_sum = pending.last_sum or held_sum
                yield {"ticket": pending.ticket, **pending.header}, pending.data
                announced = pending

    def on_disconnect(self, connection_id: str) -> None:
        """Record that a connection has been closed, or has gone silent."""
        with self.changed:
            for name, site in self.sites.items():
                if site.connection_id == connection_id:
                    site.connection_id = None
                    site.disconnected_at = time.monotonic()
                    self._add_event("disconnected", name, "its connection has closed or gone silent")

    def answer(self, caller: str, header: Header, blocks: Iterable[bytes]) -> Frame:
        """Answer one call."""
        with self.changed:
            refusal = self._refusal(caller, header)
            if refusal:
                return refusal, b""
            name = self._names[caller]
            self.sites[name].is_overdue = False
        match header.get("call"):
            case "put":
                is_taken = self._put(name, header, blocks)
                pending = self._unanswered(name)
                is_wanted = pending is not None and pending.ticket == header.get("ticket")
                return {"is_taken": is_taken, "is_still_wanted": is_wanted}, b""
            case "received":
                return {"received": self._received(name, header)}, b""
            case "part" | "sum":
                return self._download(name, header)
            case "hello":
                return {"version": VERSION, "time": time.time(), **self.describe_run()}, b""
            case "speed":
                return _speed_test(header, blocks)
            case "checked" | "awaiting":
                self._add_event(header["call"], name, _word(header.get("about")))
        return {}, b""

    def _refusal(self, caller: str, header: Header) -> Header | None:
        """Return the answer to a caller that cannot take part."""
        name = self._names.get(caller)
        if name is None:
            self._add_event("ignored", "", "a call with a certificate that was removed or replaced")
            return {"is_unknown": True}
        site = self.sites[name]
        version = _word(header.get("version"))
        is_new = version != site.version
        site.version = version
        if version == VERSION:
            return None
        if is_new:
            self._add_event("ignored", name, f"its calls, since it runs fedloom {version}, and the server {VERSION}")
        return {"is_other_version": True, "version": VERSION, "time": time.time()}

    def _wait_for_request(
        self, name: str, connection_id: str, announced: PendingRequest | None
    ) -> PendingRequest | None:
        """Wait a few seconds for a new request. Return the site's unanswered request, new or not."""

        def has_news() -> bool:
            pending = self._unanswered(name)
            has_ended = self._is_closed or self.sites[name].connection_id != connection_id
            return has_ended or (pending is not None and pending is not announced)

        with self.changed:
            self.changed.wait_for(has_news, grpc_link.TICK_SECONDS)
            return self._unanswered(name)

    def _new_sum(self, name: str, needed_sum: str, held_sum: str) -> Iterator[Frame]:
        """Yield the entry that the site would ask for next, which saves a round trip.

        After a new connection the server does not know what the site holds, and does not call this.
        """
        if needed_sum == held_sum or self.sites[name].is_overdue:
            return
        if round_of(needed_sum) < round_of(held_sum):  # the run has gone back to its best round
            return
        data = self._read_sum(needed_sum)
        if data is not None and len(data) <= _MAX_ANNOUNCED_SUM_BYTES:
            yield {"sum": needed_sum}, data

    def _read_sum(self, name: str) -> bytes | None:
        if not re.fullmatch(NAME_PATTERN, name):
            return None
        with self.changed:
            try:
                return self.read_sum(name)
            except DamagedFileError as error:
                self.error = error
                return None

    def _download(self, name: str, header: Header) -> Frame:
        """Return a part of the weights or an entry in the log of sums, to a site that has a request to answer."""
        offset = header.get("offset")
        with self.changed:  # the parts are views of weights that change once the request is withdrawn
            if name not in self._pending or not isinstance(offset, int):
                return {"is_withdrawn": True}, b""
            self.sites[name].last_download = time.monotonic()
            if header["call"] == "sum":  # a site declines a sum that does not match its name
                return {"is_withdrawn": False}, (self._read_sum(str(header.get("name"))) or b"")[offset:]
            part = self._parts.get(str(header.get("name")))
            if part is None:  # it belongs to an earlier request
                return {"is_withdrawn": True}, b""
            return {"is_withdrawn": False}, bytes(part[offset:])

    def _unanswered(self, name: str) -> PendingRequest | None:
        pending = self._pending.get(name)
        return pending if pending and not pending.is_answered else None

    def _received(self, name: str, header: Header) -> int:
        """Return how many bytes of a reply have arrived, so that its upload can go on from there."""
        with self.changed:
            pending = self._unanswered(name)
            if pending and pending.upload and pending.upload.get("digest") == header.get("digest"):
                return pending.received
            return 0

    def _put(self, name: str, header: Header, blocks: Iterable[bytes]) -> bool:
        """Write a reply to its file as it arrives, and return whether it is taken."""
        with self.changed:
            pending = self._pending.get(name)
            if pending is None or pending.ticket != header.get("ticket"):
                self._add_event("ignored", name, "a late reply")
                return False
            if pending.is_answered:
                self._add_event("ignored", name, "a repeated reply")
                return False
            rejection = _why_not_to_upload(pending, header)
            if rejection:
                return self._finish(pending, rejection)
            if header["offset"] > pending.received:  # a late upload from a broken connection has come between
                return False
            pending.upload = header
            pending.received = header["offset"]

        for block in blocks:
            with self.changed:
                if not self._may_write(name, pending, header):
                    return False
                if pending.received + len(block) > header["size"]:
                    return self._finish(pending, "a malformed reply: it is longer than it says")
                if not self._append(pending, block):
                    return False

        with self.changed:
            # A broken connection can end the blocks early too. The site then sends the rest.
            if not self._may_write(name, pending, header) or pending.received < header["size"]:
                return False
            with pending.reply_path.open("rb") as file:
                is_intact = hashlib.file_digest(file, "sha256").hexdigest() == header.get("digest")
            return self._finish(pending, None if is_intact else "a malformed reply: it does not match its digest")

    def _may_write(self, name: str, pending: PendingRequest, header: Header) -> bool:
        """Return whether the request still waits for this upload. One over a new connection takes its place."""
        return self._unanswered(name) is pending and pending.upload is header

    def _append(self, pending: PendingRequest, block: bytes) -> bool:
        try:
            pending.reply_path.touch(PRIVATE_FILE)
            with pending.reply_path.open("ab") as file:
                file.truncate(pending.received)
                file.write(block)
        except OSError as error:
            self.error = error
            self.changed.notify_all()
            return False
        pending.received += len(block)
        return True

    def _finish(self, pending: PendingRequest, rejection: str | None) -> bool:
        pending.rejection = rejection
        pending.is_answered = True
        self.changed.notify_all()
        return rejection is None

    def _add_event(self, kind: str, name: str, reason: str = "") -> None:
        with self.changed:
            self.events.append((kind, name, reason))
            self.changed.notify_all()


def _why_not_to_upload(pending: PendingRequest, header: Header) -> str | None:
    offset = header.get("offset")
    size = header.get("size")
    if not isinstance(offset, int) or not isinstance(size, int) or size < 1 or not 0 <= offset <= size:
        return "a malformed reply: its parts do not fit together"
    if size > pending.max_bytes:
        return f"an oversized reply: {size:,} bytes, where {pending.max_bytes:,} is the most"
    return None


def _speed_test(header: Header, blocks: Iterable[bytes]) -> Frame:
    """Read what the site sends, and return as many random bytes as it asks for."""
    received = 0
    for block in blocks:
        received += len(block)
        if received > MAX_SPEED_TEST_BYTES:
            break
    size = header.get("size")
    if not isinstance(size, int) or not 0 <= size <= MAX_SPEED_TEST_BYTES:
        size = 0
    return {}, secrets.token_bytes(size)


def _word(value: object) -> str:
    """Return a short word of a site's, without what a terminal would act on."""
    return re.sub(r"[^\w .+-]", "", str(value))[:_MAX_WORD_LENGTH]
