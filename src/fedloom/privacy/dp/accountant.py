"""The privacy that a party has spent, by Opacus's PRV accountant (Gopi, Lee and Wutschitz 2021)."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cache
from unittest.mock import patch

from fedloom.config.plan import Release
from fedloom.runs.journal import Journal

MIN_NOISE_MULTIPLIER = 0.3  # below it, the accountant's grid outgrows memory
DEFAULT_DELTA = 1e-5
_SLACK = 0.003  # of ε, by which the accountant's bound may lie above the truth
_ROUGH = 0.05  # the same for a first estimate, in ε itself

_History = tuple[tuple[float, float, int], ...]  # noise, rate and steps


@dataclass(frozen=True)
class PrivacyAccountant:
    journal: Journal
    budget: float
    delta: float

    @property
    def spent(self) -> float:
        return self._after()

    def affords(self, *releases: Release) -> bool:
        return self._after(*releases) <= self.budget

    def charge(self, release: Release) -> None:
        """Before anything is computed, so that a round which is killed stays spent."""
        self.journal.add("release", release=asdict(release), epsilon=self._after(release))

    def _after(self, *releases: Release) -> float:
        made = (Release(**entry["release"]) for entry in self.journal.entries("release"))
        return epsilon_of([*made, *releases], self.delta)


def epsilon_of(releases: Iterable[Release], delta: float) -> float:
    """An upper bound."""
    if not (history := _history(releases)):
        return 0.0
    return max(_bound(history, delta, _SLACK * max(_bound(history, delta, _ROUGH) - _ROUGH, 0.05)), 0.0)


def smallest_noise_multiplier(releases: Callable[[float], list[Release]], budget: float, delta: float) -> float:
    """To within 0.5%, the least noise with which `releases(noise)` stay in the budget."""

    def fits(noise: float) -> bool:
        """A fine bound is slow, and needed only near the budget."""
        rough = _bound(_history(releases(noise)), delta, _ROUGH)
        is_near = 0.99 * budget < rough < budget + 2 * _ROUGH
        return (epsilon_of(releases(noise), delta) if is_near else rough) <= budget

    low, high = 0.0, 8.0
    while not fits(high):
        low, high = high, 4 * high
    while high > 1.005 * max(low, MIN_NOISE_MULTIPLIER):
        middle = float(f"{math.sqrt(max(low, high / 4, MIN_NOISE_MULTIPLIER) * high):.4g}")
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def _history(releases: Iterable[Release]) -> _History:
    steps: Counter[tuple[float, float]] = Counter()
    for release in releases:
        steps[release.noise, release.rate] += release.steps
    return tuple(sorted((*kind, count) for kind, count in steps.items() if count))


@cache
def _bound(history: _History, delta: float, error: float) -> float:
    from opacus.accountants import PRVAccountant, RDPAccountant  # they take seconds to import

    accountant = PRVAccountant()
    accountant.history = list(history)
    # Rényi bounds only size the grid. Any orders give a safe one, and fractional ones would take most of the time.
    whole_orders = patch.object(RDPAccountant, "DEFAULT_ALPHAS", [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64])
    with whole_orders, warnings.catch_warnings(action="ignore"):  # of the logarithm of 0, where every unit is drawn
        return float(accountant.get_epsilon(delta, eps_error=error))
