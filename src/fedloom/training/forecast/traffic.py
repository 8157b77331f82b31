"""Forecast the bytes that an average site sends and receives in a whole run, and the time that they take on its line.

The forecast is for a run that goes to its last round. benchmarks/sites.py compares it with the bytes on the wire.
"""

from collections.abc import Collection
from dataclasses import dataclass

from fedloom.algorithms import compression, head_from_sums
from fedloom.algorithms.diagnostics import site_sketcher
from fedloom.algorithms.low_rank import PowerSGD
from fedloom.algorithms.reported_figures import LEVELS
from fedloom.config import Config
from fedloom.config.plan import Plan
from fedloom.models.flat_params import ParamLayout
from fedloom.protocol.messages import OUTPUT_BINS, Description
from fedloom.server.traffic import PART
from fedloom.tasks.metrics.curves import BINS
from fedloom.training.forecast.sizes import FP32_BYTES, FP64_BYTES, touched_weights

# What an exchange takes beyond its tensors: the job, the plan, and the headers of the calls and of TLS.
_EXCHANGE_BYTES_UP = 3000
_EXCHANGE_BYTES_DOWN = 8000
_SET_UP_EXCHANGES = 8  # the connection, what the site holds, its keys, its description, the plan and the final model
_SECURE_SET_UP_EXCHANGES = 2  # the sum of the counts, and its total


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
    head_solves = sum(head_from_sums.must_set_head_in(layout, plan, round) for round in range(plan.rounds + 1))
    validations = eval_rounds if _sites_score(plan, clients, "val") else 0
    tests = 1 if _sites_score(plan, clients, "test") else 0
    head_bytes = head_solves * head_sums_bytes(plan, layout)

    if plan.keeps_log:
        sum_bytes = round_sums_bytes(plan, layout)
        up = share * plan.rounds * (sum_bytes + _sketch_bytes(plan, layout)) + head_bytes
        down: float = plan.rounds * sum_bytes + head_bytes
        if config.fork:
            down += FP32_BYTES * layout.size
    else:
        tokens_a_round = plan.epochs * sum(client.tokens["train"] for client in training) / len(training)
        up = share * plan.rounds * _update_bytes(plan, layout, tokens_a_round) + head_bytes
        down = _dense_bytes_down(plan, layout, share, max(head_solves, validations), head_solves)

    exchanges_a_round = 2 if plan.rank else 1
    exchanges = 3.0 * head_solves + validations + tests + _SET_UP_EXCHANGES
    if plan.secure:
        exchanges += _SECURE_SET_UP_EXCHANGES
        exchanges_a_round += int(plan.has_diagnostics)
        up += _masked_scores_bytes(config, layout, validations, tests)
    exchanges += share * plan.rounds * exchanges_a_round
    up += exchanges * _EXCHANGE_BYTES_UP
    down += exchanges * _EXCHANGE_BYTES_DOWN
    seconds = 8 * (up + down) / (1e6 * config.link)
    return TrafficForecast(round(up), round(down), config.link, seconds / 3600)


def _sites_score(plan: Plan, clients: Collection[Description], split: str) -> bool:
    return plan.dp == "none" and any(client.rows[split] for client in clients)


def round_sums_bytes(plan: Plan, layout: ParamLayout) -> int:
    """Return the bytes that a round of training adds to the log of sums."""
    values = layout.trained
    if plan.rank:
        values = PowerSGD(layout, plan.rank).values_per_round
    sketcher = site_sketcher(layout, plan)
    if plan.secure and sketcher:
        values += sketcher.sample_size + LEVELS
    return FP32_BYTES * values


def _masked_scores_bytes(config: Config, layout: ParamLayout, validations: int, tests: int) -> int:
    """Return the bytes of a classifier's confusion matrices and histograms, which masks make dense."""
    if config.task != "classify" or not layout.classifier:
        return 0
    labels, _ = layout.classifier.shape
    return FP32_BYTES * ((validations + tests) * labels**2 + tests * labels * 2 * BINS)


def head_sums_bytes(plan: Plan, layout: ParamLayout) -> int:
    """Return the bytes of the sums that the head is set from once."""
    if not layout.classifier:
        return 0
    labels, features = layout.classifier.shape
    values = labels * (features + 1)
    if plan.dp != "none":
        return FP64_BYTES * (values + labels + features**2)
    if plan.head_init == "means":
        values += 2 * (features + 1)
    else:
        values += (features + 1) * (features + 2) // 2
    if head_from_sums.is_calibrated(layout, plan):
        values += labels * 2 * OUTPUT_BINS
    return FP64_BYTES * values


def _sketch_bytes(plan: Plan, layout: ParamLayout) -> int:
    sketcher = site_sketcher(layout, plan)
    return FP32_BYTES * sketcher.size if sketcher and not plan.secure else 0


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
