"""Faults that a simulation plants in chosen clients, to see what they cost and whether they are found."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fedloom.config.client_names import find_clients
from fedloom.errors import FedloomError, suggestion


@dataclass(frozen=True)
class _Kind:
    default_amount: float
    is_share: bool  # of the rows or the rounds; otherwise a factor
    description: str


_KINDS = {
    "labels": _Kind(1.0, True, "wrong labels in {:.0%} of the training rows"),
    "text": _Kind(1.0, True, "scrambled text in {:.0%} of the training rows"),
    "scale": _Kind(10.0, False, "updates multiplied by {:g}"),
    "reverse": _Kind(1.0, False, "updates reversed, and multiplied by {:g}"),
    "drop": _Kind(0.5, True, "dropping out of {:.0%} of the rounds"),
}
_MAX_FACTOR = 1e30


class DroppedOut(Exception):
    """A client gives no answer, because it was told to."""


@dataclass(frozen=True)
class Fault:
    """One entry of --fault."""

    clients: tuple[str, ...]
    kind: str
    amount: float

    @property
    def description(self) -> str:
        return _KINDS[self.kind].description.format(self.amount)


def parse_faults(entries: Iterable[str], clients: Collection[str]) -> list[Fault]:
    """Return the faults that --fault names, each as CLIENTS:KIND[=AMOUNT]."""
    faults = []
    for entry in entries:
        named_clients, _, fault = entry.rpartition(":")
        kind, _, amount = (part.strip() for part in fault.partition("="))
        if not named_clients or kind not in _KINDS:
            hint = suggestion(kind, _KINDS) if named_clients else ""
            raise FedloomError(
                f"--fault cannot be {entry!r}. Name clients and one of {', '.join(_KINDS)}, as in 3,4:labels.{hint}"
            )
        checked_amount = _amount(entry, kind, amount)
        names = find_clients("--fault", [name.strip() for name in named_clients.split(",")], clients)
        faults.append(Fault(tuple(names), kind, checked_amount))
    return faults


def _amount(entry: str, kind_name: str, text: str) -> float:
    kind = _KINDS[kind_name]
    try:
        amount = float(text or kind.default_amount)
    except ValueError:
        amount = math.nan
    largest = 1.0 if kind.is_share else _MAX_FACTOR
    if 0 < amount <= largest:
        return amount
    wanted = "a share above 0 and at most 1" if kind.is_share else "a factor above 0"
    example = f"{kind_name}={kind.default_amount:g}"
    raise FedloomError(f"--fault cannot be {entry!r}: {kind_name} takes {wanted}, as in {example}.")
