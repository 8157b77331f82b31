"""Which of its rows a client trains on in a round."""

import math
from fractions import Fraction

from fedloom import seeds
from fedloom.models.tokens import Indices


def batches(laps: list[Indices], size: int) -> list[Indices]:
    return [lap[at : at + size] for lap in laps for at in range(0, len(lap), size)]


def passes(seed: int, client: str, rows: int, epochs: float, turn: int) -> list[Indices]:
    """The next `epochs` passes over the rows, going on where the last turn stopped. Each pass is shuffled anew."""
    share = Fraction(epochs).limit_denominator(10**9) * rows
    # Clients with under a row a round would otherwise all wait for the same round.
    stagger = Fraction(seeds.generator(seed, "stagger", client).random())
    start, stop = (math.floor(share * done + stagger) for done in (turn, turn + 1))
    return [
        seeds.generator(seed, "order", client, lap).permutation(rows)[max(start - lap * rows, 0) : stop - lap * rows]
        for lap in range(start // rows, -(-stop // rows))
        if stop > start
    ]
