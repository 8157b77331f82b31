"""The server's side of counting duplicates: it says who meets whom, and carries letters that it cannot open."""

import secrets
from collections.abc import Callable, Iterable, Mapping

from fedloom.privacy.psi.party import STEPS, Turn

# Delivers a turn to each named party, and returns the letters of those that did not fail.
Exchange = Callable[[Mapping[str, Turn]], Mapping[str, bytes]]


def schedule(names: Iterable[str]) -> list[list[tuple[str, str]]]:
    """Sittings of disjoint pairs in which each two meet once: n - 1 of them, or n if n is odd (the circle method)."""
    seats: list[str | None] = list(names)
    seats += [None] * (len(seats) % 2)
    sittings = []
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        sittings.append([(one, other) for one, other in facing if one is not None and other is not None])
        seats.insert(1, seats.pop())
    return [pairs for pairs in sittings if pairs]


def relay(names: Iterable[str], exchange: Exchange) -> list[str]:
    """Have each two parties meet, and return those whom the counts cover: all that never failed."""
    covered, session = list(names), secrets.token_hex(16)
    for pairs in schedule(covered):
        present = set(covered)
        lost = _sit(session, [pair for pair in pairs if present.issuperset(pair)], exchange)
        covered = [name for name in covered if name not in lost]
    return covered


def _sit(session: str, pairs: list[tuple[str, str]], exchange: Exchange) -> set[str]:
    """Carry letters until each pair is done, and return who failed. The two of a pair fall silent at the same step."""
    peers = dict(pairs) | {other: one for one, other in pairs}
    turns = {name: Turn(session, peer, 0) for name, peer in peers.items()}
    lost: set[str] = set()
    for step in range(1, STEPS + 1):
        if not turns:
            break
        letters = exchange(turns)
        lost |= {name for name in turns if name not in letters}
        spoke = {name for name in turns if letters.get(name)}
        lost |= spoke if step == STEPS else {peers[name] for name in spoke} - spoke
        turns = {
            name: Turn(session, peers[name], step, letters[peers[name]])
            for name in turns
            if name in spoke and peers[name] in spoke
        }
    return lost
