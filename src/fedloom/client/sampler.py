"""Choose the rows that a client trains on in a round."""

import math
from fractions import Fraction

from fedloom import seeds
from fedloom.models.tokens import Indices


def passes(seed: int, client: str, rows: int, epochs: float, turn: int) -> list[Indices]:
    """Return the rows of this turn, with one array for each epoch that it touches.

    A client goes through its rows in an endless series of shuffled epochs. Each turn takes the next `epochs` of them,
    which may be a fraction, from where the last turn stopped.
    """
    rows_per_turn = Fraction(epochs).limit_denominator(10**9) * rows
    # Clients with under a row a round would otherwise all wait for the same round.
    offset = Fraction(seeds.generator(seed, "stagger", client).random())
    start = math.floor(rows_per_turn * turn + offset)
    stop = math.floor(rows_per_turn * (turn + 1) + offset)
    if stop <= start:
        return []
    parts = []
    for epoch in range(start // rows, (stop - 1) // rows + 1):
        order = seeds.generator(seed, "order", client, epoch).permutation(rows)
        parts.append(order[max(start - epoch * rows, 0) : stop - epoch * rows])
    return parts


def batches(epochs: list[Indices], size: int) -> list[Indices]:
    """Split each epoch's rows into batches of at most this size."""
    return [rows[start : start + size] for rows in epochs for start in range(0, len(rows), size)]
