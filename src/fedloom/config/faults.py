"""Faults that a simulation plants in chosen clients, to see what they cost and whether they are found."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fedloom.config.client_names import find_clients
from fedloom.errors import FedloomError, suggestion

_KINDS = {  # the usual amount, the most, and what it does
    "labels": (1.0, 1.0, "wrong labels in {:.0%} of the training rows"),
    "text": (1.0, 1.0, "scrambled text in {:.0%} of the training rows"),
    "scale": (10.0, 1e30, "updates multiplied by {:g}"),
    "reverse": (1.0, 1e30, "updates reversed, and multiplied by {:g}"),
    "drop": (0.5, 1.0, "dropping out of {:.0%} of the rounds"),
}


class DroppedOut(Exception):
    """A client gives no answer, because it was told to."""


@dataclass(frozen=True)
class Fault:
    clients: tuple[str, ...]
    kind: str
    amount: float

    @property
    def description(self) -> str:
        return _KINDS[self.kind][2].format(self.amount)


def parse_faults(entries: Iterable[str], clients: Collection[str]) -> list[Fault]:
    faults = []
    for entry in entries:
        named, _, what = entry.rpartition(":")
        kind, _, given = map(str.strip, what.partition("="))
        if not named or kind not in _KINDS:
            raise FedloomError(
                f"--fault cannot be {entry!r}. Name clients and one of {', '.join(_KINDS)}, as in 3,4:labels."
                + suggestion(kind, _KINDS) * bool(named)
            )
        usual, most, _ = _KINDS[kind]
        try:
            amount = float(given or usual)
        except ValueError:
            amount = math.nan
        if not 0 < amount <= most:
            wanted = "a share above 0 and at most 1" if most == 1 else "a factor above 0"
            raise FedloomError(f"--fault cannot be {entry!r}: {kind} takes {wanted}, as in {kind}={usual:g}.")
        names = map(str.strip, named.split(","))
        faults.append(Fault(tuple(find_clients("--fault", names, clients)), kind, amount))
    return faults
