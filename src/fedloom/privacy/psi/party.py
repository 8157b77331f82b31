"""A party's side of counting duplicates privately (FedRW): it meets each peer, and they intersect their sets."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2s

import numpy as np
from nacl.exceptions import CryptoError
from numpy.typing import ArrayLike, NDArray

from fedloom.privacy.channel import Keyring, Refusal
from fedloom.privacy.psi import cuckoo, ecdh, items, kkrt
from fedloom.privacy.psi.primitives import VALUE, WORD, Dialogue, parsed

EPSILON = 1e-6
SMALL = 1024  # rows of a pair. Up to about here, Diffie-Hellman costs less than the base transfers of KKRT
STEPS = 8  # turns of the longer protocol
_PROTOCOL = "duplicates 1"
_NONCE = 16  # bytes

_Shared = tuple[np.ndarray, np.ndarray]  # the texts that a peer holds too, and its value for each


@dataclass(frozen=True)
class Turn:
    """A party's next step with one peer. `letter` is what that peer answered at the step before."""

    session: str
    peer: str
    step: int
    letter: bytes = b""


def duplicate_weights(counts: ArrayLike) -> NDArray[np.float64]:
    """FedRW's weight of a row that occurs so many times."""
    return 1 / (np.log1p(np.asarray(counts, np.float64)) + EPSILON)


class Party:
    """Holds a key for each row. A peer that has the same key learns how many rows have it, and if any is marked."""

    def __init__(self, keyring: Keyring, keys: Sequence[str], marks: NDArray[np.bool_] | None = None) -> None:
        self._keyring = keyring
        self._own = items.distinct(keys)
        self._values = self._own.counts << 1  # the lowest bit is the mark
        if marks is not None:
            self._values[self._own.places[marks]] |= 1
        self._parts, self._half_size = items.halves(self._own)
        self._tables: dict[int, cuckoo.Table] = {}
        self._session: str | None = None
        self._shared: dict[str, _Shared] = {}
        self._meeting: tuple[Turn, Dialogue[_Shared]] | None = None  # the turn that is due, less its letter

    def answer(self, turn: Turn) -> bytes:
        """The letter for the peer, or nothing once they are done. A refusal ends their meeting.

        Step 0 begins a meeting, and gives up one that a peer left unfinished. In a new session, all meet again.
        """
        meeting, self._meeting = self._meeting, None
        if turn.step == 0 and not turn.letter:
            if turn.session != self._session:
                self._session, self._shared = turn.session, {}
            if turn.peer in self._shared:
                raise Refusal(f"it has already counted with {turn.peer!r}")
            dialogue = self._meet(turn.session, turn.peer)
        elif meeting and meeting[0] == Turn(turn.session, turn.peer, turn.step):
            dialogue = meeting[1]
        else:
            raise Refusal(f"step {turn.step} with {turn.peer!r} is out of order")
        try:
            letter = dialogue.send(turn.letter) if turn.step else next(dialogue)
        except StopIteration as end:
            self._shared[turn.peer] = end.value
            return b""
        except CryptoError:
            raise Refusal(f"{turn.peer!r} sent a point that is not in the group") from None
        self._meeting = Turn(turn.session, turn.peer, turn.step + 1), dialogue
        return letter

    def counts(self, covered: Collection[str]) -> NDArray[np.int64]:
        """For each row, how often it occurs here and among the covered parties."""
        totals = self._own.counts.astype(np.int64)
        for _, (texts, values) in self._peers(covered):
            totals[texts] += values >> 1
        return totals.take(self._own.places)

    def keeps(self, covered: Collection[str]) -> NDArray[np.bool_]:
        """The rows to keep, so that the covered parties have one copy of each text between them.

        All holders of a text know each other, so each can tell which of them, in the order of names, its digest picks.
        """
        holders, ahead = np.ones(len(self._values), WORD), np.zeros(len(self._values), WORD)
        for peer, (texts, _) in self._peers(covered):
            holders[texts] += 1
            ahead[texts] += peer < self._keyring.name
        kept = np.zeros(len(self._own.places), np.bool_)
        kept[self._own.firsts[self._own.digests[:, 1] % holders == ahead]] = True
        return kept

    def marked_elsewhere(self, covered: Collection[str]) -> NDArray[np.bool_]:
        """For each row, whether another of the covered parties has marked a copy of it."""
        marked = np.zeros(len(self._values), np.bool_)
        for _, (texts, values) in self._peers(covered):
            marked[texts[values & 1 == 1]] = True
        return marked.take(self._own.places)

    def _peers(self, covered: Collection[str]) -> Iterator[tuple[str, _Shared]]:
        for peer in sorted(set(covered) - {self._keyring.name}):
            if peer not in self._shared:
                raise Refusal(f"it has not counted with {peer!r}")
            yield peer, self._shared[peer]

    def _meet(self, session: str, peer: str) -> Dialogue[_Shared]:
        """The letters of a meeting. Both sides' nonces go into the seals, so no letter of an earlier one opens."""
        keyring, is_first = self._keyring, self._keyring.name < peer

        def context(*rest: object) -> str:
            return json.dumps([_PROTOCOL, session, *rest])

        hello = os.urandom(_NONCE) + np.array([len(self._own.places), self._half_size], VALUE).tobytes()
        theirs = keyring.open(peer, context(0), (yield keyring.seal(peer, context(0), hello)))
        rows, half_size = parsed(theirs[_NONCE:], VALUE, 2).tolist()
        common = blake2s(hello + theirs if is_first else theirs + hello).digest()
        if not rows or not len(self._own.places):
            return np.empty(0, np.int32), np.empty(0, VALUE)

        dialogue = self._intersect(rows, half_size, int(is_first), common)
        payload, step = next(dialogue), 1
        while True:
            sealed_for = context(step, common.hex())
            payload = keyring.seal(peer, sealed_for, payload)
            payload = keyring.open(peer, sealed_for, (yield payload))
            try:
                payload, step = dialogue.send(payload), step + 1
            except StopIteration as end:
                texts, values = end.value
                is_shared = (values > 0) & (texts >= 0)
                return texts[is_shared].astype(np.int32), values[is_shared]

    def _intersect(self, peer_rows: int, peer_half_size: int, side: int, code_key: bytes) -> Dialogue[_Shared]:
        if len(self._own.places) + peer_rows <= SMALL:
            whole, points = self._on_the_curve
            return whole.texts, (yield from ecdh.intersect(whole, points, peer_rows))
        asked, offered = self._halves[side], self._halves[1 - side]
        if side not in self._tables:
            self._tables[side] = cuckoo.build(asked.digests)
        values = yield from kkrt.intersect(asked, self._tables[side], offered, peer_half_size, code_key)
        return np.concatenate([asked.texts, offered.texts]), np.concatenate(values)

    @cached_property
    def _on_the_curve(self) -> tuple[items.Items, list[bytes]]:
        whole = items.padded(self._own, self._values, np.arange(len(self._values)), len(self._own.places))
        return whole, ecdh.to_curve(whole.digests)

    @cached_property
    def _halves(self) -> list[items.Items]:
        return [items.padded(self._own, self._values, texts, self._half_size) for texts in self._parts]
