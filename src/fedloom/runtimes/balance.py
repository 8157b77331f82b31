"""Spread work evenly over workers, threads or passes."""

import heapq
from collections.abc import Mapping
from typing import TypeVar

Key = TypeVar("Key")


def balance(tokens: Mapping[Key, int], places: int) -> dict[Key, int]:
    """Return each item's place. From the largest down, each goes to the place that has the fewest tokens so far."""
    loads = [(0, place) for place in range(places)]
    place_of = {}
    for item in sorted(tokens, key=lambda item: -tokens[item]):
        load, place = loads[0]
        place_of[item] = place
        heapq.heapreplace(loads, (load + tokens[item], place))
    return place_of
