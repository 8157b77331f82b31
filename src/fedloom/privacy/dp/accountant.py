"""The privacy that a party has spent, by Opacus's PRV accountant (Gopi, Lee and Wutschitz 2021).

A `Release` is some steps of the Gaussian mechanism under Poisson sampling. Its `noise` is the noise multiplier, and
its `rate` the sampling rate.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cache
from typing import TYPE_CHECKING

from fedloom.config.plan import Release
from fedloom.runs.journal import Journal

if TYPE_CHECKING:
    from fedloom.privacy.dp.prv import History

MIN_NOISE_MULTIPLIER = 0.3  # below it, the accountant's grid outgrows memory
DEFAULT_DELTA = 1e-5

# The accountant's bound lies above the true ε by an error that the caller chooses. A smaller error takes longer.
_COARSE_ERROR = 0.05  # of a first estimate, in units of ε
_RELATIVE_ERROR = 0.003  # of the final bound, as a share of ε
_MIN_EPSILON_SCALE = 0.05  # a smaller ε gets the same absolute error as this one

_NEAR_BUDGET = 0.99  # a coarse bound above this share of the budget is computed again, finely
_SEARCH_START = 8.0
_SEARCH_GROWTH = 4
_SEARCH_TOLERANCE = 1.005


@dataclass(frozen=True)
class PrivacyAccountant:
    """A privacy budget (ε, δ), and the journal of the releases that have been charged to it."""

    journal: Journal
    budget: float
    delta: float

    @property
    def spent(self) -> float:
        """Return the ε of all the releases so far."""
        return self._epsilon_after()

    def affords(self, *releases: Release) -> bool:
        """Return whether ε would stay within the budget after these releases."""
        return self._epsilon_after(*releases) <= self.budget

    def charge(self, release: Release) -> None:
        """Record a release. Call it before anything is computed, so that a round which is killed stays spent."""
        epsilon = self._epsilon_after(release)
        self.journal.add("release", release=asdict(release), epsilon=epsilon)

    def _epsilon_after(self, *releases: Release) -> float:
        charged = [Release(**entry["release"]) for entry in self.journal.entries("release")]
        return epsilon_of([*charged, *releases], self.delta)


def epsilon_of(releases: Iterable[Release], delta: float) -> float:
    """Return an upper bound on the ε of all these releases together."""
    history = _history(releases)
    if not history:
        return 0.0
    coarse_epsilon = _upper_bound(history, delta, _COARSE_ERROR)
    scale = max(coarse_epsilon - _COARSE_ERROR, _MIN_EPSILON_SCALE)
    epsilon = _upper_bound(history, delta, _RELATIVE_ERROR * scale)
    return max(epsilon, 0.0)


def smallest_noise_multiplier(releases: Callable[[float], list[Release]], budget: float, delta: float) -> float:
    """Return the smallest noise multiplier, to within 0.5%, at which `releases(noise_multiplier)` fit the budget."""
    too_low = 0.0
    sufficient = _SEARCH_START
    while not _fits_budget(releases(sufficient), budget, delta):
        too_low = sufficient
        sufficient *= _SEARCH_GROWTH

    # Bisect on a logarithmic scale.
    while sufficient > _SEARCH_TOLERANCE * max(too_low, MIN_NOISE_MULTIPLIER):
        lower_end = max(too_low, sufficient / _SEARCH_GROWTH, MIN_NOISE_MULTIPLIER)
        geometric_mean = math.sqrt(lower_end * sufficient)
        candidate = float(f"{geometric_mean:.4g}")
        if _fits_budget(releases(candidate), budget, delta):
            sufficient = candidate
        else:
            too_low = candidate
    return sufficient


def _fits_budget(releases: list[Release], budget: float, delta: float) -> bool:
    """Return whether the releases stay within the budget. The fine bound is slow, and needed only near the budget."""
    epsilon = _upper_bound(_history(releases), delta, _COARSE_ERROR)
    if _NEAR_BUDGET * budget < epsilon < budget + 2 * _COARSE_ERROR:
        epsilon = epsilon_of(releases, delta)
    return epsilon <= budget


def _history(releases: Iterable[Release]) -> "History":
    """Return the releases in Opacus's form, with the steps of equal mechanisms added up."""
    steps: Counter[tuple[float, float]] = Counter()
    for release in releases:
        steps[release.noise, release.rate] += release.steps
    entries = [(*mechanism, count) for mechanism, count in steps.items() if count]
    return tuple(sorted(entries))


@cache
def _upper_bound(history: "History", delta: float, error: float) -> float:
    from fedloom.privacy.dp.prv import FastPRVAccountant  # Opacus takes seconds to import

    # At a sampling rate of 1, Opacus warns of the logarithm of 0.
    with warnings.catch_warnings(action="ignore"):
        return float(FastPRVAccountant(history).get_epsilon(delta, eps_error=error))
