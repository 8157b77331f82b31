"""Flag the clients that need a look, and say why. docs/how-to/non-iid.md states the rules.

A non-IID client pulls against the rest as hard as one that is faulty. What tells them apart is that the model learns
its rows all the same.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from statistics import fmean, median

import numpy as np

from fedloom.analysis.client_stats import ClientStats
from fedloom.config import Config
from fedloom.reasons import DropReason

_SKEWED_LABEL_DISTANCE = 0.25
_OVERSIZED_FACTOR = 4  # times the usual size of an update
_OVERSIZED_FACTOR_OVER_ONE_CLIENT = 8  # if only one of several other clients has far smaller updates
_MIN_PEERS = 3  # to compare losses under the closed-form head. The client itself counts as one
_OFTEN_ABSENT = 0.25  # of its rounds
_MIN_ROWS_FOR_TREND = 20  # for a trend in a client's loss to mean anything
_LAGGING_FACTOR = 1.5  # times the usual loss ratio
_STANDARD_ERRORS_OF_LOSS = 3
_STANDARD_ERRORS_OF_AGREEMENT = 2
_MIN_ROUNDS_FOR_AGREEMENT = 3
_UNLEARNABLE_SHARE = 0.3  # of the loss of guessing, as a client's excess over the usual loss
_MAX_FIRST_FIT_SHARE = 0.25  # of a client's mean loss. Before any training, it tells least of what can be learnt
_HARD_TEXT_EXCESS = 1  # in the loss for each token

# A lagging client is harmful if its loss ratio is above one of these. The more else explains it, the higher the bar.
_LOSS_RATIO_IF_UNLEARNABLE = 1.2
_LOSS_RATIO_IF_SKEWED = 1.0
_LOSS_RATIO = 0.7


@dataclass(frozen=True)
class Flag:
    """One finding about a client."""

    kind: str  # harmful or different
    cause: str  # labels, absence, loss, size or direction
    reason: str


@dataclass(frozen=True)
class Indicators:
    """A client's figures in a form that can be compared with another's."""

    loss: float
    loss_ratio: float  # its loss in the last third of the rounds, over that in the first
    update_size: float  # its updates' L2 norm, less what its rows account for
    agreement: float  # a cosine with the other clients' updates


def flag_clients(clients: Sequence[ClientStats], config: Config, output_count: int) -> dict[str, list[Flag]]:
    """Return each client's flags. `output_count` is the head's labels or tags, and 0 for a generative model."""
    trained = [client for client in clients if client.updates]
    flags: dict[str, list[Flag]] = {client.name: [] for client in clients}

    for names, peers in _comparisons(trained, config):
        indicators = [_indicators(client, config) for client in peers]
        sizes = sorted(row.update_size for row in indicators)
        rows = np.array([client.train_rows for client in peers])
        medians = _medians_of_the_others(np.array([astuple(row) for row in indicators]), rows)
        for client, actual, usual_values in zip(peers, indicators, medians.tolist(), strict=True):
            if client.name in names:
                usual = Indicators(*usual_values)
                flags[client.name] += _size_flags(actual, usual, sizes, config)
                flags[client.name] += _learning_flags(client, actual, usual, output_count, config)
    for client in clients:
        flags[client.name] += _failure_flags(client)
        flags[client.name] += _label_flags(client)
    return flags


def _comparisons(trained: list[ClientStats], config: Config) -> Iterator[tuple[set[str], list[ClientStats]]]:
    """Yield each group's names, and the peers that the group is compared with. The peers include the group.

    A group is the clients with the same first and last solution of the head. Losses fall as a run goes on, so its
    peers are those that took part in both, without their losses from before or after.
    With too few such peers, all clients are compared by their training losses.
    """
    if trained and not config.release.compares_same_solutions:
        yield {client.name for client in trained}, trained
        return

    names_by_rounds = defaultdict(set)
    for client in trained:
        names_by_rounds[_solved_rounds(client)].add(client.name)
    for rounds, names in names_by_rounds.items():
        peers = []
        if rounds:
            peers = [client for client in trained if client.head_losses.keys() >= {rounds[0], rounds[-1]}]
        if len(peers) >= min(len(trained), _MIN_PEERS):
            yield names, [_with_head_losses_in(client, rounds) for client in peers]
        else:
            yield names, [replace(client, head_losses={}) for client in trained]


def _with_head_losses_in(client: ClientStats, rounds: range) -> ClientStats:
    head_losses = {round: loss for round, loss in client.head_losses.items() if round in rounds}
    return replace(client, head_losses=head_losses)


def _solved_rounds(client: ClientStats) -> range:
    """Return the rounds from the first to the last in which the client helped to solve the head."""
    if not client.head_losses:
        return range(0)
    return range(min(client.head_losses), max(client.head_losses) + 1)


def _indicators(client: ClientStats, config: Config) -> Indicators:
    """Return a client's indicators. Losses under a new head are preferred, since they do not swing as in training."""
    head_losses = list(client.head_losses.values())
    train_losses = [update["train_loss"] for update in client.updates]
    if len(head_losses) > 1 and config.release.skips_head_solves:
        first_share = min(1 / len(head_losses), _MAX_FIRST_FIT_SHARE)
        loss = first_share * head_losses[0] + (1 - first_share) * fmean(head_losses[1:])
    else:
        loss = fmean(head_losses or train_losses)
    trend = head_losses or train_losses
    if len(head_losses) == 1 and config.release.compares_same_solutions:  # one loss shows no trend
        trend = train_losses
    third = max(len(trend) // 3, 1)
    return Indicators(
        loss=loss,
        loss_ratio=fmean(trend[-third:]) / max(fmean(trend[:third]), 1e-9),
        update_size=_update_size(client, config),
        agreement=fmean(_agreements(client)),
    )


def _update_size(client: ClientStats, config: Config) -> float:
    norms: list[float] = [update["norm"] for update in client.updates]
    rows_per_round = client.train_rows * (config.epochs or 1)
    if config.algorithm_info.sends_gradient:  # a gradient grows with the loss, and shrinks as more rows are averaged
        loss = fmean(update["train_loss"] for update in client.updates)
        return float(fmean(norms) * max(rows_per_round, 1) ** 0.25 / max(loss, 0.01) ** 0.5)
    steps = math.ceil(rows_per_round / config.batch_size)
    return float(median(norms) / steps**0.5)  # local steps are like a random walk


def _agreements(client: ClientStats) -> list[float]:
    return [update["agreement"] or 0 for update in client.updates]


def _medians_of_the_others(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each client and column of `table`, the weighted median over all other clients.

    A client alone is compared with itself.
    """
    if len(weights) < 2:
        return table
    half_of_others = (weights.sum() - weights) / 2
    medians = np.empty_like(table)
    for column, values in enumerate(table.T):
        order = np.argsort(values)
        ranks = np.argsort(order)
        cumulative_weights = np.cumsum(weights[order])
        # From a client's rank on, the cumulative weights include its own, which must not count.
        median_if_below = np.searchsorted(cumulative_weights, half_of_others)
        median_if_above = np.searchsorted(cumulative_weights, half_of_others + weights)
        median_ranks = np.where(median_if_below < ranks, median_if_below, median_if_above)
        medians[:, column] = values[order][median_ranks]
    return medians


def _size_flags(actual: Indicators, usual: Indicators, sizes: Sequence[float], config: Config) -> list[Flag]:
    """Return a flag if a client's updates are far larger than is usual. `sizes` are its peers', smallest first.

    Among few clients, the usual size is that of a single one, whose updates may be small by chance.
    """
    largest_factor = _OVERSIZED_FACTOR
    if len(sizes) > 2 and config.release.compares_size_with_two_clients:
        second_smallest = sizes[1]
        if actual.update_size <= _OVERSIZED_FACTOR * second_smallest:
            largest_factor = _OVERSIZED_FACTOR_OVER_ONE_CLIENT

    if usual.update_size > 0 and actual.update_size > largest_factor * usual.update_size:
        factor = actual.update_size / usual.update_size
        return [Flag("harmful", "size", f"its updates are {factor:.0f} times as large as its rows explain")]
    return []


def _learning_flags(
    client: ClientStats, actual: Indicators, usual: Indicators, output_count: int, config: Config
) -> list[Flag]:
    """Return at most one flag, for a client whose loss or direction stands out from the others'."""
    is_generative = output_count == 0
    is_skewed = client.label_distance > _SKEWED_LABEL_DISTANCE
    is_opposed = actual.agreement < 0 < usual.agreement
    is_lagging = client.train_rows >= _MIN_ROWS_FOR_TREND and actual.loss_ratio > _LAGGING_FACTOR * usual.loss_ratio
    excess_loss = actual.loss - usual.loss
    chance_excess = _STANDARD_ERRORS_OF_LOSS / math.sqrt(client.train_rows)
    is_unlearnable = False
    if not is_generative:
        is_unlearnable = excess_loss > max(usual.loss, _UNLEARNABLE_SHARE * math.log(output_count), chance_excess)
    if config.task == "tag" and config.release.flags_wrong_tags and is_opposed and not is_skewed:
        # Most words are outside any span, so even tags at random have a loss far below that of a uniform guess.
        is_unlearnable = excess_loss > max(usual.loss, chance_excess)

    if is_unlearnable:
        harmful_loss_ratio = _LOSS_RATIO_IF_UNLEARNABLE
    elif is_skewed:
        harmful_loss_ratio = _LOSS_RATIO_IF_SKEWED
    else:
        harmful_loss_ratio = _LOSS_RATIO

    measured = "under the closed-form head" if client.head_losses else "over the rounds"
    losses = f"mean loss {actual.loss:.2f} {measured}, where {usual.loss:.2f} is usual"
    cosines = f"mean cosine {actual.agreement:+.2f} over the rounds, where {usual.agreement:+.2f} is usual"
    opposition = f"its updates point against the others' ({cosines})"
    if is_opposed and is_lagging and actual.loss_ratio > harmful_loss_ratio:
        cause = "damaged text" if is_generative else "wrong labels"
        reason = f"{opposition}, and the model learns their rows but not its own, as with {cause} or a faulty update"
        return [Flag("harmful", "direction", reason)]
    if is_unlearnable:
        reason = f"the model cannot learn its rows ({losses}), as with wrong labels or damaged text"
        return [Flag("harmful", "loss", reason)]
    if is_generative and excess_loss > max(chance_excess, _HARD_TEXT_EXCESS):
        return [Flag("different", "loss", f"its text is much harder to predict ({losses}), and may be damaged")]
    if is_opposed and not is_skewed and _is_steadily_opposed(client):
        return [Flag("different", "direction", opposition)]
    return []


def _is_steadily_opposed(client: ClientStats) -> bool:
    """Return whether the client's mean agreement is further below 0 than its spread over the rounds explains."""
    agreements = _agreements(client)
    if len(agreements) < _MIN_ROUNDS_FOR_AGREEMENT:
        return False
    standard_error = float(np.std(agreements, ddof=1)) / math.sqrt(len(agreements))
    return fmean(agreements) < -_STANDARD_ERRORS_OF_AGREEMENT * standard_error


def _failure_flags(client: ClientStats) -> list[Flag]:
    flags = []
    not_finite = client.failures[DropReason.UPDATE_NOT_FINITE]
    if not_finite:
        flags.append(Flag("harmful", "size", f"its update was not finite in {not_finite} of the rounds"))
    missed = client.failures.total() - not_finite
    selected = client.failures.total() + len(client.updates)
    if missed and missed >= _OFTEN_ABSENT * selected:
        flags.append(Flag("different", "absence", f"it dropped out of {missed} of its {selected} rounds"))
    return flags


def _label_flags(client: ClientStats) -> list[Flag]:
    """Return a flag that names the most over-represented label, if the client's label mix is skewed."""
    if client.label_distance <= _SKEWED_LABEL_DISTANCE:
        return []
    total = sum(client.label_counts.values())
    if not total:  # the site keeps its counts to itself
        reason = f"about {client.label_distance:.0%} of its labels would have to change to match the overall mix"
        return [Flag("different", "labels", reason)]
    shares = {label: count / total for label, count in client.label_counts.items()}
    overall = client.federation_label_shares
    label = max(shares, key=lambda label: shares[label] - overall[label])
    reason = f"{shares[label]:.0%} of its training labels are {label!r}, against {overall[label]:.0%} in all"
    return [Flag("different", "labels", reason)]
