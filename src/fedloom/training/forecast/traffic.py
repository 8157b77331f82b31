"""Forecast the bytes that an average site sends and receives in a whole run, and the time that they take on its line.

The forecast is for a run that goes to its last round. benchmarks/sites.py compares it with the bytes on the wire.
"""

from collections.abc import Collection
from dataclasses import dataclass

from fedloom.algorithms import compression, head_from_sums
from fedloom.algorithms.diagnostics import site_sketcher
from fedloom.algorithms.low_rank import PowerSGD
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.protocol.messages import OUTPUT_BINS, Description
from fedloom.server.traffic import PART
from fedloom.training.forecast.sizes import FP32_BYTES, FP64_BYTES, touched_weights

# What an exchange takes beyond its tensors: the job, the plan, and the headers of the calls and of TLS.
_EXCHANGE_BYTES_UP = 3000
_EXCHANGE_BYTES_DOWN = 8000
_SET_UP_EXCHANGES = 4  # the connection, what the site holds, its description, and the final model
_SECURE_SUM_EXCHANGES = 3


@dataclass(frozen=True)
class TrafficForecast:
    """The traffic of one site."""

    bytes_up: int
    bytes_down: int
    link: float  # in Mbit/s
    hours: float  # a site either sends or receives, so the two directions add up


def forecast_traffic(
    config: Config, plan: Plan, layout: ParamLayout, clients: Collection[Description]
) -> TrafficForecast:
    """Return the traffic of an average one of these clients, were it a real site."""
    training = [client for client in clients if client.rows["train"]]
    share = plan.clients_a_round(len(training)) / len(training)  # of the rounds that a site trains in
    eval_rounds = sum(plan.is_eval_round(round) for round in range(plan.rounds + 1))
    head_solves = _head_solves(plan, layout, eval_rounds)
    validations = eval_rounds if _sites_score(plan, clients, "val") else 0
    tests = 1 if _sites_score(plan, clients, "test") else 0
    head_bytes = head_solves * head_sums_bytes(plan, layout)

    if plan.rank:
        factor_bytes = FP32_BYTES * PowerSGD(layout, plan.rank).values_per_round
        up = share * plan.rounds * (factor_bytes + _sketch_bytes(plan, layout)) + head_bytes
        down: float = plan.rounds * factor_bytes + head_bytes
        if config.fork:
            down += FP32_BYTES * layout.size
        sums = 2 * share * plan.rounds
    else:
        tokens_a_round = plan.epochs * sum(client.tokens["train"] for client in training) / len(training)
        up = share * plan.rounds * _update_bytes(plan, layout, tokens_a_round) + head_bytes
        down = _dense_bytes_down(plan, layout, share, max(head_solves, validations), head_solves)
        sums = share * plan.rounds

    sums += 3 * head_solves
    exchanges = sums * (_SECURE_SUM_EXCHANGES if plan.secure else 1) + validations + tests + _SET_UP_EXCHANGES
    up += exchanges * _EXCHANGE_BYTES_UP
    down += exchanges * _EXCHANGE_BYTES_DOWN
    seconds = 8 * (up + down) / (1e6 * config.link)
    return TrafficForecast(round(up), round(down), config.link, seconds / 3600)


def _sites_score(plan: Plan, clients: Collection[Description], split: str) -> bool:
    return plan.dp == "none" and any(client.rows[split] for client in clients)


def _head_solves(plan: Plan, layout: ParamLayout, eval_rounds: int) -> int:
    if not layout.head:
        return 0
    if plan.dp != "none":  # each solution spends privacy
        return 1
    return eval_rounds


def head_sums_bytes(plan: Plan, layout: ParamLayout) -> int:
    """Return the bytes of the sums that the closed-form head is solved from once."""
    if not layout.head:
        return 0
    labels, features = layout.head[0].shape
    values = labels * (features + 1)
    if plan.dp != "none":
        return FP64_BYTES * (values + features**2)
    values += (features + 1) * (features + 2) // 2
    if head_from_sums.is_calibrated(layout, plan):
        values += labels * 2 * OUTPUT_BINS
    return FP64_BYTES * values


def _sketch_bytes(plan: Plan, layout: ParamLayout) -> int:
    sketcher = site_sketcher(layout, plan)
    return FP32_BYTES * sketcher.size if sketcher else 0


def _update_bytes(plan: Plan, layout: ParamLayout, tokens: float) -> float:
    """Return the bytes that a site uploads in a dense round, in which it trains on this many tokens."""
    info = plan.algorithm_info
    values = layout.trained
    is_whole = plan.secure or plan.dp != "none" or plan.keeps_residual or info.corrects_gradient
    if not is_whole:
        values = touched_weights(layout, tokens)
    if info.has_control_variates:
        values *= 2
    return values * compression.bytes_per_value(plan.compress)


def _dense_bytes_down(plan: Plan, layout: ParamLayout, share: float, scored_rounds: int, head_solves: int) -> float:
    """Return the bytes of the weights that a site fetches. It keeps the last that it was sent."""
    weights = FP32_BYTES * layout.size
    always_fetched = max(scored_rounds, 1)  # the last round's weights too, or the best round's in their place
    total = weights * (always_fetched + share * (plan.rounds + 1 - always_fetched))
    if plan.algorithm_info.has_control_variates:
        total += share * max(plan.rounds - 1, 0) * FP32_BYTES * layout.trained
    # Each solution of the head changes the parts that hold it twice.
    head_parts = weights - FP32_BYTES * layout.trained // PART * PART
    return total + 2 * head_solves * head_parts
