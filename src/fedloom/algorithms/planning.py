"""Fill in the settings that the user left open, from what the clients say of their rows.

The numbers were chosen on validation data with benchmarks/defaults.py; docs/reference/methods.md has its table.
"""

import math
from collections.abc import Collection
from dataclasses import MISSING, fields, replace
from typing import Any

import numpy as np

from fedloom.algorithms.aggregators import find_aggregator
from fedloom.algorithms.label_skew import label_skew
from fedloom.algorithms.plugin import check_plugin
from fedloom.config import Config
from fedloom.config.algorithms import algorithm_info
from fedloom.config.fields import is_plugin
from fedloom.config.plan import Plan
from fedloom.config.task_defaults import TaskDefaults
from fedloom.models.trainable import ModelShape
from fedloom.protocol.messages import Description

_PASSES = 3
_FEWEST_GRADIENT_ROUNDS = 15
_NOISED_ROUNDS = 20
_ENOUGH_LABELS = 14
_MOST_SKEW = 0.15
_FEWEST_LOCAL_STEPS = 30
_OPTIMIZER_RATES = {"sgd": 25.0, "adagrad": 2.0}  # times Adam's
_LORA_RATE = 8  # times that of the whole model


def plan_rounds(
    config: Config, task_defaults: TaskDefaults, clients: Collection[Description], shape: ModelShape
) -> tuple[Plan, str]:
    """The plan, and the reason for its algorithm."""
    counts = np.array([client.labels for client in clients if client.examples])
    sizes = np.array([client.examples for client in clients])
    algorithm, reason = _algorithm(config, counts, sizes)
    sends_gradient = algorithm_info(algorithm).sends_gradient
    if not sends_gradient:
        usual = min(math.ceil(_PASSES / config.fraction / min(config.epochs or 1, 1)), 30)
        rounds = usual if config.rounds is None else config.rounds
        epochs, eval_every, schedule = 1.0, math.ceil(rounds / 10), "constant"
    else:
        usual = min(max(round(_PASSES * int(sizes.sum()) // task_defaults.gradient_rows, -1), 30), 200)
        usual = usual if config.dp == "none" else _NOISED_ROUNDS
        rounds = usual if config.rounds is None else config.rounds
        epochs = 1.0 if config.dp == "client" else min(_PASSES / max(rounds, 1) / config.fraction, 1.0)
        eval_every, schedule = math.ceil(rounds / (10 if config.patience else _PASSES)), "linear"
    if config.only_solves_head:
        rounds, reason = 0, "since with --tune head the solved head is the whole run"
    elif not rounds:
        reason = "as asked"
    # Nothing averages a lone client's steps, so they are as short as those of ordinary fine-tuning.
    usual_rate = task_defaults.rates["fedsgd" if sends_gradient else "pooled" if len(sizes) == 1 else "fedavg"]
    if sends_gradient and config.task == "classify":  # with two labels, one step can swing every logit alike
        usual_rate *= math.sqrt(min(counts.shape[1], _ENOUGH_LABELS) / 2)
    rate = _rate(config, usual_rate, shape, config.optimizer)
    chosen = {"epochs": epochs, "lr": rate, "schedule": schedule, "eval_every": max(eval_every, 1)} | _methods(config)
    given = {field.name: getattr(config, field.name) for field in fields(Plan)}
    settings: dict[str, Any] = given | {name: value for name, value in chosen.items() if given[name] is None}
    settings.update(algorithm=algorithm, rounds=rounds)
    return Plan(**settings), reason


def check_plugins(config: Config) -> None:
    """Refuse a researcher's own code before the run starts, if it cannot be what its option needs."""
    find_aggregator(config.aggregate)
    if is_plugin(config.algorithm):
        check_plugin(config.algorithm)


def plan_baseline(config: Config, task_defaults: TaskDefaults, federated: Plan, rows: int, shape: ModelShape) -> Plan:
    """Ordinary fine-tuning by one party: FedSGD with one batch a round keeps Adam's state from start to end."""
    passes = max(_PASSES, math.ceil(round(federated.rounds * federated.epochs * federated.fraction, 6)))
    steps, rate = math.ceil(rows / 32), _rate(config, task_defaults.rates["pooled"], shape)
    if config.scratch:  # a rate for fine-tuning would hardly move it
        rate = max(rate, federated.lr / _OPTIMIZER_RATES.get(federated.optimizer, 1))
    plain: dict[str, Any] = {field.name: field.default for field in fields(Plan) if field.default is not MISSING}
    return replace(
        federated,
        **plain,
        algorithm="fedsgd",
        rounds=passes * steps if federated.rounds else 0,
        epochs=1 / steps,
        eval_every=steps * math.ceil(passes / 10),
        lr=config.baseline_lr or rate,
        schedule="linear",
        fraction=1.0,
        patience=None,
    )


def plan_personal(config: Config, task_defaults: TaskDefaults, shape: ModelShape) -> Config:
    """`config.tune` is the personal part. A head's passes cost next to nothing, since the layers below run once."""
    usual = {"personal_epochs": 20 if config.tune == "linear:1" else _PASSES}
    rate = {"personal_lr": _rate(config, task_defaults.rates["pooled"] / 2, shape)}
    return config.model_copy(update={key: getattr(config, key) or value for key, value in (usual | rate).items()})


def _methods(config: Config) -> dict[str, Any]:
    """The defaults of the methods that are in use."""
    chosen: dict[str, Any] = {"momentum": 0.9} if config.optimizer == "sgd" else {}
    chosen |= {"mu": config.algorithm_info.default_mu}
    if name := config.server_optimizer:
        chosen |= {"server_schedule": "constant", "server_momentum": 0.0 if name == "adagrad" else 0.9}
        chosen |= {"server_lr": 1.0} if name == "sgd" else {"server_lr": 3e-3, "server_epsilon": 1e-3}
    return chosen


def _algorithm(config: Config, counts: np.ndarray, sizes: np.ndarray) -> tuple[str, str]:
    if config.algorithm != "auto":
        return config.algorithm, "as asked"
    if config.server_optimizer:
        return "fedavg", "since --server-optimizer steps on the change after local training"
    if config.dp != "none" and (config.epochs or 0) <= 1:
        return "fedsgd", "since its large batches bear noise best"
    if config.dp != "none":
        return "fedavg", "since --epochs is over 1"
    skew = label_skew(counts)
    steps = float(sizes @ sizes / sizes.sum()) * (config.epochs or 1) / config.batch_size  # at a typical row's client
    if config.rounds is not None and config.rounds < _FEWEST_GRADIENT_ROUNDS:
        return "fedavg", f"since FedSGD takes only one step a round, and --rounds {config.rounds} is too few for that"
    if config.rounds is None and (config.epochs or 0) * config.fraction * _FEWEST_GRADIENT_ROUNDS > _PASSES:
        return "fedavg", f"since at --epochs {config.epochs:g}, enough rounds for FedSGD would be too many passes"
    if skew > _MOST_SKEW:
        return "fedsgd", f"since the clients' label mixes differ (skew {skew:.2f}), so local steps would pull apart"
    if steps < _FEWEST_LOCAL_STEPS:
        return "fedsgd", f"since clients hold too few rows for FedAvg (local steps a round: {math.ceil(steps)})"
    if not counts.any():
        return "fedavg", "since the clients hold many rows"
    return "fedavg", f"since the clients' label mixes are alike (skew {skew:.2f}) and they hold many rows"


def _rate(config: Config, usual: float, shape: ModelShape, optimizer: str = "adamw") -> float:
    """Larger models take smaller steps."""
    scale = _OPTIMIZER_RATES.get(optimizer, 1)
    if config.tune in ("head", "linear:1") and config.task not in ("seq2seq", "lm"):
        return 3e-3 * scale
    scale *= 384 / max(shape.width, 128) * math.sqrt(6 / max(shape.depth, 6))
    return float(f"{usual * scale * (_LORA_RATE if config.tune == 'lora' else 1):.2g}")
