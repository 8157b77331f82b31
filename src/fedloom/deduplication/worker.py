"""The parties of `dedup` that run in one process, and the requests that they answer."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nacl.public import PrivateKey, PublicKey

from fedloom.deduplication.options import DedupOptions
from fedloom.deduplication.party import DedupParty
from fedloom.errors import FedloomError
from fedloom.privacy.channel import Keyring, Refusal
from fedloom.privacy.psi.party import Turn
from fedloom.privacy.psi.primitives import WORD

# The kinds of request, in the order in which a party gets them.
READ = "read"
PSI_STEP = "psi step"
WRITE = "write"
# The kinds of reply.
DONE = "done"
ERROR = "error"


class Message(NamedTuple):
    """A request to a party, or its reply."""

    kind: str
    fields: dict[str, Any]  # what JSON can hold
    payload: bytes = b""


Batch = Mapping[str, Message]  # by the name of the party


class Worker:
    """The parties of one process."""

    def __init__(self, in_memory_sources: Mapping[str, object]) -> None:
        """`in_memory_sources` are the parties' frames and datasets, which no request can carry."""
        self._in_memory_sources = in_memory_sources
        self._parties: dict[str, DedupParty] = {}

    def answer(self, requests: Batch) -> Batch:
        """Return each party's reply. One that refuses gives none, and a user's mistake is the only reply."""
        handlers = {READ: self._read, PSI_STEP: self._psi_step, WRITE: self._write}
        replies = {}
        for name, request in requests.items():
            try:
                with _garbage_collection_paused():
                    replies[name] = handlers[request.kind](name, request)
            except Refusal:
                continue
            except FedloomError as error:
                return {name: Message(ERROR, {"message": str(error)})}
        return replies

    def _read(self, name: str, request: Message) -> Message:
        """Read a party's rows. The request's payload is its private key."""
        public_keys = {peer: PublicKey(bytes.fromhex(key)) for peer, key in request.fields["public_keys"].items()}
        keyring = Keyring(name, PrivateKey(request.payload), public_keys)
        source = self._in_memory_sources.get(name, request.fields["file"])
        options = DedupOptions.model_validate(request.fields["options"])
        party = DedupParty(source, options, keyring)
        self._parties[name] = party
        return Message(DONE, party.describe())

    def _psi_step(self, name: str, request: Message) -> Message:
        """Take one step with a peer. Both payloads are encrypted messages."""
        fields = request.fields
        turn = Turn(fields["session"], fields["peer"], fields["step"], request.payload)
        return Message(DONE, {}, self._parties[name].psi.answer(turn))

    def _write(self, name: str, request: Message) -> Message:
        """Write a party's table, and free its rows. The reply's payload is each row's count."""
        party = self._parties.pop(name)
        summary, counts = party.write_counts(request.fields["covered"], Path(request.fields["path"]))
        return Message(DONE, summary, counts.astype(WORD).tobytes())


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the collector. Rows are many small objects in no cycle, and to scan them takes as long as to read them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
