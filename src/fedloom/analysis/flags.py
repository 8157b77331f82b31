"""Which clients need a look, and why. docs/how-to/non-iid.md states the rules.

A client that holds other labels pulls against the rest as hard as one that is faulty. What tells them apart is that
the model learns its rows all the same.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from fedloom.analysis.client_stats import ClientStats
from fedloom.config import Config
from fedloom.reasons import DropReason

_DIFFERENT = 0.25  # label distance
_OVERSIZED = 4
_OFTEN = 0.25  # of its rounds
_FEWEST_ROWS = 20  # for a trend in a client's loss to mean anything


@dataclass(frozen=True)
class Flag:
    kind: str  # harmful or different
    cause: str  # labels, absence, loss, size or direction
    reason: str


@dataclass(frozen=True)
class Signs:
    """A client's figures in a form that can be compared with another's."""

    loss: float
    loss_left: float  # its loss at the end, as a share of that at the start
    size: float  # its updates' norm, less what its rows account for
    agreement: float


def flag_clients(profiles: Sequence[ClientStats], config: Config, outputs: int) -> list[list[Flag]]:
    """`outputs` is the number of the head's labels or tags, and 0 for a model that writes."""
    trained = [profile for profile in profiles if profile.turns]
    signs = np.array([_signs(profile, config) for profile in trained]).reshape(-1, 4)
    usual = _medians_of_the_others(signs, np.array([profile.rows for profile in trained]))
    found = {
        profile.name: list(_against_the_others(profile, Signs(*own), Signs(*theirs), outputs))
        for profile, own, theirs in zip(trained, signs.tolist(), usual.tolist(), strict=True)
    }
    return [[*found.get(profile.name, ()), *_on_its_own(profile)] for profile in profiles]


def _signs(profile: ClientStats, config: Config) -> list[float]:
    turns = profile.turns
    # Under a head that has just been solved, the loss is free of the swings that it takes in training.
    losses = [fit["head_loss"] for fit in profile.fits] or [turn["train_loss"] for turn in turns]
    third, rows = max(len(losses) // 3, 1), profile.rows * (config.epochs or 1)
    if config.algorithm_info.sends_gradient:  # a gradient grows with the loss, and shrinks as more rows are averaged
        norm, loss = (fmean([turn[key] for turn in turns]) for key in ("norm", "train_loss"))
        size = norm * max(rows, 1) ** 0.25 / max(loss, 0.01) ** 0.5
    else:  # local steps wander
        size = median(turn["norm"] for turn in turns) / math.ceil(rows / config.batch_size) ** 0.5
    left = fmean(losses[-third:]) / max(fmean(losses[:third]), 1e-9)
    return [fmean(losses), left, size, fmean([turn["agreement"] or 0 for turn in turns])]


def _medians_of_the_others(signs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of each column, over all clients but the one, weighted by their rows. A client alone is compared with itself."""
    if len(rows) < 2:
        return signs
    found = np.empty_like(signs)
    for column, values in enumerate(signs.T):
        order = np.argsort(values)
        below, places, half = np.cumsum(rows[order]), np.argsort(order), (rows.sum() - rows) / 2
        middle = np.searchsorted(below, half)
        found[:, column] = values[order][np.where(middle < places, middle, np.searchsorted(below, half + rows))]
    return found


def _against_the_others(profile: ClientStats, own: Signs, usual: Signs, outputs: int) -> Iterator[Flag]:
    if own.size > _OVERSIZED * usual.size > 0:
        yield Flag("harmful", "size", f"its updates are {own.size / usual.size:.0f} times as large as its rows explain")
    excess, luck = own.loss - usual.loss, 3 / math.sqrt(profile.rows)
    losses = f"loss {own.loss:.2f}, where {usual.loss:.2f} is usual"
    pull = f"its updates point against the others' (cosine {own.agreement:+.2f}, where {usual.agreement:+.2f} is usual)"
    is_opposed, has_other_labels = own.agreement < 0 < usual.agreement, profile.label_distance > _DIFFERENT
    is_left_behind = is_opposed and profile.rows >= _FEWEST_ROWS and own.loss_left > 1.5 * usual.loss_left
    cosines = [turn["agreement"] or 0 for turn in profile.turns]
    is_unlearnable = outputs and excess > max(usual.loss, 0.3 * math.log(outputs), luck)
    if is_left_behind and own.loss_left > (1.2 if is_unlearnable else 1 if has_other_labels else 0.7):
        yield Flag("harmful", "direction", f"{pull}, and the model learns their rows but not its own")
    elif is_unlearnable:
        yield Flag(
            "harmful", "loss", f"the model cannot learn its rows ({losses}), as with wrong labels or damaged text"
        )
    elif not outputs and excess > max(luck, 1):
        yield Flag("different", "loss", f"its text is much harder to predict ({losses}), and may be damaged")
    elif is_opposed and not has_other_labels and len(cosines) > 2:
        is_steady = own.agreement < -2 * float(np.std(cosines, ddof=1)) / math.sqrt(len(cosines))
        yield from [Flag("different", "direction", pull)] * is_steady


def _on_its_own(profile: ClientStats) -> Iterator[Flag]:
    if times := profile.failures[DropReason.UPDATE_NOT_FINITE]:
        yield Flag("harmful", "size", f"its update was not finite in {times} of the rounds")
    missed, asked = profile.failures.total() - times, profile.failures.total() + len(profile.turns)
    if missed and missed >= _OFTEN * asked:
        yield Flag("different", "absence", f"it dropped out of {missed} of its {asked} rounds")
    if profile.label_distance > _DIFFERENT:
        shares = {label: count / sum(profile.labels.values()) for label, count in profile.labels.items()}
        label = max(shares, key=lambda label: shares[label] - profile.overall[label])
        reason = (
            f"{shares[label]:.0%} of its training labels are {label!r}, against {profile.overall[label]:.0%} in all"
        )
        yield Flag("different", "labels", reason)
