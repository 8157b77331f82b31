"""Where the parties of `dedup` run: some in this process and the rest in others, since hashing holds the GIL."""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nacl.public import PrivateKey, PublicKey

from fedloom.deduplication.options import DedupOptions
from fedloom.deduplication.party import Holder
from fedloom.errors import FedloomError
from fedloom.privacy.channel import Keyring, Refusal
from fedloom.privacy.psi.party import Turn
from fedloom.privacy.psi.primitives import WORD

# A request or a reply: fields that JSON can hold, and bytes. A batch has one for each of several parties, by name.
Message = tuple[dict[str, Any], bytes]
Batch = Mapping[str, Message]


class Host:
    """The parties of one process. `objects` are their frames and datasets, which no request can carry."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self._objects = objects
        self._holders: dict[str, Holder] = {}

    def answer(self, requests: Batch) -> Batch:
        """A party that refuses gives no reply."""
        replies: dict[str, Message] = {}
        for name, (request, letter) in requests.items():
            try:
                with suppress(Refusal), _without_collection():
                    replies[name] = self._answer(name, request, letter)
            except FedloomError as error:
                return {name: ({"error": str(error)}, b"")}
        return replies

    def _answer(self, name: str, request: dict[str, Any], letter: bytes) -> Message:
        if "turn" in request:
            session, peer, step = request["turn"]
            return {}, self._holders[name].party.answer(Turn(session, peer, step, letter))
        if "covered" in request:
            found, counts = self._holders.pop(name).finish(request["covered"], Path(request["path"]))
            return found, counts.astype(WORD).tobytes()
        pinned = {peer: PublicKey(bytes.fromhex(key)) for peer, key in request["pinned"].items()}
        source, options = self._objects.get(name, request["file"]), DedupOptions.model_validate(request["options"])
        self._holders[name] = Holder(source, options, Keyring(name, PrivateKey(letter), pinned))
        return self._holders[name].describe(), b""


class Hosts:
    """`groups` are the parties of each process, and the first is this one. A process that dies gives no replies."""

    def __init__(self, groups: Sequence[Sequence[str]], objects: Mapping[str, object], stack: ExitStack) -> None:
        self._own, self._host = groups[0], Host(objects)
        self._others = [(names, stack.enter_context(_process())) for names in groups[1:]]

    def ask(self, requests: Batch) -> Batch:
        def of(names: Sequence[str]) -> Batch:
            return {name: requests[name] for name in names if name in requests}

        for names, (inbox, _) in self._others:
            with suppress(OSError):
                _send(inbox, of(names))
        replies = dict(_checked(self._host.answer(of(self._own))))
        for _, (_, outbox) in self._others:
            with suppress(EOFError):
                replies |= _checked(_receive(outbox))
        return replies


def _checked(replies: Batch) -> Batch:
    for reply, _ in replies.values():
        if "error" in reply:
            raise FedloomError(reply["error"])
    return replies


@contextmanager
def _process() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """A new interpreter: `multiprocessing` would run the user's script again, or fork amid other libraries' threads."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for this process to handle
    )
    assert process.stdin and process.stdout
    with process:
        try:
            yield process.stdin, process.stdout
        finally:
            process.kill()
            with suppress(OSError):
                process.stdin.close()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Rows are many small objects in no cycle, and to scan them again and again takes as long as to read them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _send(pipe: IO[bytes], batch: Batch) -> None:
    pipe.write(json.dumps([[name, fields, len(rest)] for name, (fields, rest) in batch.items()]).encode() + b"\n")
    pipe.writelines(rest for _, rest in batch.values())
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Batch:
    if not (line := pipe.readline()).endswith(b"\n"):
        raise EOFError
    batch = {}
    for name, fields, size in json.loads(line):
        if len(rest := pipe.read(size)) < size:
            raise EOFError
        batch[name] = fields, rest
    return batch


def _serve() -> None:
    host, outbox, sys.stdout = Host({}), sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):
        while True:
            _send(outbox, host.answer(_receive(sys.stdin.buffer)))


if __name__ == "__main__":
    _serve()
