"""The server's side of counting duplicates: it pairs the parties, and relays messages that it cannot decrypt."""

import secrets
from collections.abc import Callable, Iterable, Mapping

from fedloom.privacy.psi.party import MAX_STEPS, Turn

# Delivers a turn to each named party, and returns the encrypted messages of those that did not fail.
Exchange = Callable[[Mapping[str, Turn]], Mapping[str, bytes]]

Pair = tuple[str, str]


def schedule(names: Iterable[str]) -> list[list[Pair]]:
    """Return a round-robin schedule: stages of disjoint pairs, in which every pair occurs once.

    It is the circle method, which takes n - 1 stages, or n if n is odd.
    """
    circle: list[str | None] = list(names)
    if len(circle) % 2:
        circle.append(None)  # whoever is paired with it waits for that stage
    stages = []
    for _ in range(len(circle) - 1):
        pairs = []
        for index in range(len(circle) // 2):
            first = circle[index]
            second = circle[-1 - index]
            if first is not None and second is not None:
                pairs.append((first, second))
        if pairs:
            stages.append(pairs)
        circle.insert(1, circle.pop())
    return stages


def relay(names: Iterable[str], exchange: Exchange) -> list[str]:
    """Have every two parties intersect their sets, and return those whom the counts cover: all that never failed."""
    covered = list(names)
    session = secrets.token_hex(16)
    for pairs in schedule(covered):
        remaining = set(covered)
        remaining_pairs = [pair for pair in pairs if remaining.issuperset(pair)]
        failed = _run_stage(session, remaining_pairs, exchange)
        covered = [name for name in covered if name not in failed]
    return covered


def _run_stage(session: str, pairs: list[Pair], exchange: Exchange) -> set[str]:
    """Relay messages until each pair is done, and return the parties that failed.

    A party that is done sends no bytes, and the two of a pair must be done at the same step.
    """
    peer_of = dict(pairs) | {second: first for first, second in pairs}
    turns = {name: Turn(session, peer, 0) for name, peer in peer_of.items()}
    failed: set[str] = set()
    for step in range(1, MAX_STEPS + 1):
        if not turns:
            break
        messages = exchange(turns)
        next_turns = {}
        for name in turns:
            peer = peer_of[name]
            if name not in messages:
                failed.add(name)
            elif not messages[name]:
                continue  # it is done
            elif step == MAX_STEPS:
                failed.add(name)  # it goes on past the end of the protocol
            elif not messages.get(peer):
                failed.add(peer)  # the peer has stopped too soon
            else:
                next_turns[name] = Turn(session, peer, step, messages[peer])
        turns = next_turns
    return failed
