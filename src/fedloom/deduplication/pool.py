"""Run the parties of `dedup` in several processes, since hashing holds the GIL.

`marshal` frames the batches on the pipes. It carries bytes as they are, and unlike `pickle` it calls no code to read.
"""

import json
import marshal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO

from fedloom.deduplication.worker import ERROR, Batch, Message, Worker
from fedloom.errors import FedloomError
from fedloom.processes import Pipes, piped_child


class WorkerPool:
    """A worker in this process for the first group of parties, and a child process for each other group."""

    def __init__(
        self, groups: Sequence[Sequence[str]], in_memory_sources: Mapping[str, object], stack: ExitStack
    ) -> None:
        """Start the child processes. They are killed when `stack` closes."""
        self._local_parties = groups[0]
        self._local_worker = Worker(in_memory_sources)
        self._children: list[tuple[Sequence[str], Pipes]] = []
        for parties in groups[1:]:
            pipes = stack.enter_context(piped_child("fedloom.deduplication"))
            self._children.append((parties, pipes))

    def ask(self, requests: Batch) -> Batch:
        """Send each party its request, and return the replies. The parties of a process that has died give none."""
        for parties, pipes in self._children:
            with suppress(OSError):
                _send(pipes.outgoing, _select(requests, parties))

        replies = dict(self._local_worker.answer(_select(requests, self._local_parties)))
        _raise_any_error(replies)
        for _, pipes in self._children:
            with suppress(EOFError):
                replies.update(_receive(pipes.incoming))
            _raise_any_error(replies)
        return replies


def serve(pipes: Pipes) -> None:
    """Answer the pool's requests in a child process, until the parent has gone."""
    worker = Worker(in_memory_sources={})
    with suppress(EOFError, BrokenPipeError):
        while True:
            requests = _receive(pipes.incoming)
            _send(pipes.outgoing, worker.answer(requests))


def _select(requests: Batch, parties: Sequence[str]) -> Batch:
    return {name: requests[name] for name in parties if name in requests}


def _raise_any_error(replies: Batch) -> None:
    for reply in replies.values():
        if reply.kind == ERROR:
            raise FedloomError(reply.fields["message"])


def _send(pipe: IO[bytes], batch: Batch) -> None:
    entries = [(name, message.kind, json.dumps(message.fields), message.payload) for name, message in batch.items()]
    marshal.dump(entries, pipe)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Batch:
    """Return the next batch. Raise `EOFError` if the pipe closes before it is complete."""
    entries = marshal.load(pipe)
    return {name: Message(kind, json.loads(fields), payload) for name, kind, fields, payload in entries}
