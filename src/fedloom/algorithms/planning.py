"""Choose the algorithm and the hyperparameters that the user left open, from how much data the clients hold.

The numbers were chosen on validation data with benchmarks/defaults.py.
"""

import math
from collections.abc import Collection
from dataclasses import MISSING, fields, replace
from typing import Any

import numpy as np

from fedloom.algorithms.aggregators import find_aggregator
from fedloom.algorithms.label_skew import label_skew
from fedloom.algorithms.low_rank import PowerSGD
from fedloom.algorithms.plugin import check_plugin
from fedloom.algorithms.private_rounds import is_head_enough, noised_rounds_lr
from fedloom.algorithms.small_sums import MIN_ROWS, has_too_few_for_ridge, min_rows_a_round
from fedloom.algorithms.summands import total_of
from fedloom.config import Config
from fedloom.config.algorithms import algorithm_info
from fedloom.config.fields import is_plugin
from fedloom.config.heterogeneity import LOW_RANK, rank_of
from fedloom.config.plan import Plan
from fedloom.config.task_defaults import DP_ROUNDS, TaskDefaults
from fedloom.models.flat_params import ParamLayout
from fedloom.models.trainable import ModelShape
from fedloom.protocol.messages import Description

_EPOCHS = 3  # over all rows, in a whole run

# With dense rounds, FedAvg is chosen if the labels are near IID, and a typical client has enough steps in a round.
_MAX_SKEW = 0.15
_MIN_LOCAL_STEPS = 30
_MAX_LOCAL_STEP_ROUNDS = 30

_TOO_FEW_GRADIENT_ROUNDS = 15  # with fewer, FedSGD is not chosen
_MIN_GRADIENT_ROUNDS = 30
_MAX_GRADIENT_ROUNDS = 200
_MAX_LOW_RANK_ROUNDS = 500
_MIN_PATIENCE = 2  # validations

_ENOUGH_LABELS = 14  # from here on, FedSGD's learning rate no longer grows with the labels
_OPTIMIZER_LR_FACTORS = {"sgd": 25.0, "adagrad": 2.0}  # times Adam's
_LORA_LR_FACTOR = 8  # times that of the whole model
_HEAD_LR = 3e-3
_DEEP_CLASSIFIER_LR_FACTOR = 1 / 3  # larger steps move its features away from those that the head was solved on
_BASELINE_BATCH = 32
_PERSONAL_HEAD_EPOCHS = 20  # they cost next to nothing, since the layers below run once


def plan_rounds(
    config: Config,
    task_defaults: TaskDefaults,
    clients: Collection[Description],
    shape: ModelShape,
    layout: ParamLayout,
    total: Description | None = None,
    *,
    allows_local_steps: bool = True,
) -> tuple[Plan, str]:
    """Return the plan, and the reason for its algorithm as the end of a sentence.

    `total` is the clients' secure sum, if their own descriptions are only rounded.
    """
    total = total or total_of(clients)
    label_counts = np.array([client.labels for client in clients if client.examples])
    sizes = np.array([client.examples for client in clients])
    rank = _choose_rank(config, task_defaults, layout)
    hides_labels = any(total.labels) and not label_counts.any(1).all()
    algorithm, reason = _choose_algorithm(
        config, label_counts, sizes, can_be_low_rank=rank is not None, hides_labels=hides_labels and config.is_secure
    )
    is_free_choice = config.algorithm == "auto" and not config.server_optimizer
    if is_free_choice and algorithm == "fedavg" and not allows_local_steps:
        algorithm = "fedsgd"
        reason = "since a site's policy keeps back `local_steps`"
    if algorithm_info(algorithm).sends_gradient:
        rows_per_round = task_defaults.low_rank_rows if rank else task_defaults.gradient_rows
        max_rounds = _MAX_LOW_RANK_ROUNDS if rank else _MAX_GRADIENT_ROUNDS
        defaults = _gradient_defaults(config, task_defaults, total, len(label_counts), rows_per_round, max_rounds)
    else:
        rank = None
        defaults = _local_step_defaults(config, task_defaults, sizes)
    defaults["lr"] = _scaled_lr(config, defaults["lr"], shape, config.optimizer)
    if algorithm_info(algorithm).sends_gradient:
        defaults["lr"] = noised_rounds_lr(config, shape, layout) or defaults["lr"]
    defaults["eval_every"] = max(defaults["eval_every"], 1)
    defaults |= _optimizer_defaults(config)
    defaults["best_by"] = task_defaults.selection_metrics[0]
    has_validation = isinstance(config.val, str) or total.rows["val"] > 0
    if has_validation and _stops_early_by_default(config):
        evaluations = math.ceil(defaults["rounds"] / (config.eval_every or defaults["eval_every"]))
        defaults["patience"] = max(math.ceil(evaluations / 2), _MIN_PATIENCE)

    settings = {field.name: getattr(config, field.name) for field in fields(Plan) if field.name in Config.model_fields}
    settings["secure"] = config.is_secure
    for name, default in defaults.items():
        if settings[name] is None:
            settings[name] = default
    settings["algorithm"] = algorithm
    # Local steps move the features too far for an old head. Without validation rows, only a solution tests the model.
    can_skip_solves = algorithm_info(algorithm).sends_gradient and has_validation
    if config.patience == 1:  # an old head alone would end the run
        can_skip_solves = False
    settings["skips_head_solves"] = can_skip_solves and config.release.skips_head_solves
    if config.only_solves_head:
        settings["rounds"] = 0
        reason = "since with --tune head the closed-form head is the whole run"
    elif is_head_enough(config, clients, layout):
        settings["rounds"] = 0
        reason = "since the noised head gets the whole budget unless --rounds asks for some"
    elif not settings["rounds"]:
        reason = "as asked"
    may_get_rounds = config.asks_for_low_rank and not config.only_solves_head  # from a later resume
    if rank and (settings["rounds"] or may_get_rounds):
        settings["compress"] = f"{LOW_RANK}:{rank}"
    elif not config.compresses_uploads:
        settings["compress"] = "none"
    return Plan(**settings), reason


def needs_class_means(given: Config, config: Config, layout: ParamLayout, outputs: int, rows: int) -> bool:
    """Return whether a head that is closed-form only by default has too few rows, and must start from class means.

    `given` is the configuration before the task's defaults. `outputs` are the training rows or their tagged tokens.
    """
    is_default = given.head_init is None and not config.only_solves_head
    if not layout.head or not is_default or config.dp != "none" or not config.release.avoids_small_sums:
        return False
    assert config.head_rows
    _, features = layout.head[0].shape
    return has_too_few_for_ridge(outputs, rows, config.head_rows, features)


def check_plugins(config: Config) -> None:
    """Refuse a researcher's own code before the run starts, if it cannot be what its option needs."""
    find_aggregator(config.aggregate)
    if is_plugin(config.algorithm):
        check_plugin(config.algorithm)


def plan_baseline(config: Config, task_defaults: TaskDefaults, federated: Plan, rows: int, shape: ModelShape) -> Plan:
    """Return a plan for ordinary fine-tuning by one party.

    It is FedSGD with one batch a round, which keeps Adam's state from start to end.
    """
    federated_epochs = round(federated.rounds * federated.epochs * federated.fraction, 6)
    epochs = max(_EPOCHS, math.ceil(federated_epochs))
    steps_per_epoch = math.ceil(rows / _BASELINE_BATCH)
    lr = _scaled_lr(config, task_defaults.learning_rates["pooled"], shape)
    if config.scratch:  # a learning rate for fine-tuning would hardly move it
        lr = max(lr, federated.lr / _OPTIMIZER_LR_FACTORS.get(federated.optimizer, 1))
    no_methods: dict[str, Any] = {field.name: field.default for field in fields(Plan) if field.default is not MISSING}
    del no_methods["defaults"]
    no_methods["skips_head_solves"] = federated.skips_head_solves  # so that both choose their best round alike
    no_methods["head_init"] = "means" if federated.head_init == "means" else None
    return replace(
        federated,
        **no_methods,
        algorithm="fedsgd",
        rounds=epochs * steps_per_epoch if federated.rounds else 0,
        epochs=1 / steps_per_epoch,
        eval_every=steps_per_epoch * math.ceil(epochs / 10),
        lr=config.baseline_lr or lr,
        schedule="linear",
        fraction=1.0,
        patience=None,
    )


def plan_personal(config: Config, task_defaults: TaskDefaults, shape: ModelShape) -> Config:
    """Return the configuration with the epochs and the learning rate for fine-tuning `config.tune` at one client."""
    epochs = _PERSONAL_HEAD_EPOCHS if config.tune == "linear:1" else _EPOCHS
    lr = _scaled_lr(config, task_defaults.learning_rates["pooled"] / 2, shape)
    chosen = {"personal_epochs": config.personal_epochs or epochs, "personal_lr": config.personal_lr or lr}
    return config.model_copy(update=chosen)


def _stops_early_by_default(config: Config) -> bool:
    """Return whether a run ends once validation stops improving. A number of rounds that was asked for is kept to."""
    # From random weights, or under noise, the score can stand still for long before it rises.
    may_stall = config.scratch or config.dp != "none"
    return config.release.stops_early and config.rounds is None and not may_stall and not config.only_solves_head


def _choose_rank(config: Config, task_defaults: TaskDefaults, layout: ParamLayout) -> int | None:
    """Return the rank that FedSGD's rounds would have, or None if they would be dense."""
    if config.asks_for_low_rank:
        return rank_of(config.compress) or task_defaults.rank
    if config.compress != "auto" or not config.allows_low_rank:
        return None
    factors = PowerSGD(layout, task_defaults.rank)
    # A client uploads only when it is sampled, but it downloads the sums of every round.
    low_rank_values = (1 + config.fraction) * factors.values_per_round
    dense_values = 2 * config.fraction * layout.trained
    if factors.matrices and low_rank_values < dense_values:
        return task_defaults.rank
    return None


def _choose_algorithm(
    config: Config, label_counts: np.ndarray, sizes: np.ndarray, *, can_be_low_rank: bool, hides_labels: bool
) -> tuple[str, str]:
    """Return the algorithm for --algorithm auto, and the reason."""
    if config.algorithm != "auto":
        return config.algorithm, "as asked"
    if config.asks_for_low_rank:
        return "fedsgd", "since --compress lowrank is for gradients"
    if config.server_optimizer:
        return "fedavg", "since --server-optimizer steps on the change after local training"
    if config.dp != "none" and (config.epochs or 0) <= 1:
        return "fedsgd", "since its large batches bear noise best"
    if config.dp != "none":
        return "fedavg", "since --epochs is over 1"
    if config.rounds is not None and config.rounds < _TOO_FEW_GRADIENT_ROUNDS:
        return "fedavg", f"since FedSGD takes only one step a round, and --rounds {config.rounds} is too few for that"
    if config.rounds is None and (config.epochs or 0) * config.fraction * _TOO_FEW_GRADIENT_ROUNDS > _EPOCHS:
        return "fedavg", f"since at --epochs {config.epochs:g}, enough rounds for FedSGD would be too many passes"

    skew = label_skew(label_counts)
    if skew > _MAX_SKEW:
        return "fedsgd", f"since the clients' label mixes differ (skew {skew:.2f}), so local steps would pull apart"
    if can_be_low_rank:
        return "fedsgd", "since no partition can hurt it, and its low-rank rounds are small"
    if hides_labels:
        return "fedsgd", "since no partition can hurt it, and the server does not see the clients' label mixes"
    typical_size = float(sizes @ sizes / sizes.sum())  # of the client that holds a random row
    steps = typical_size * (config.epochs or 1) / config.batch_size
    if steps < _MIN_LOCAL_STEPS:
        return "fedsgd", f"since clients hold too few rows for FedAvg (local steps a round: {math.ceil(steps)})"
    if not label_counts.any():
        return "fedavg", "since the clients hold many rows"
    return "fedavg", f"since the clients' label mixes are alike (skew {skew:.2f}) and they hold many rows"


def _local_step_defaults(config: Config, task_defaults: TaskDefaults, sizes: np.ndarray) -> dict[str, Any]:
    """Return the defaults of an algorithm whose clients take local steps. `lr` is not yet scaled to the model."""
    rounds = config.rounds
    if rounds is None:
        rounds = min(math.ceil(_EPOCHS / config.fraction / min(config.epochs or 1, 1)), _MAX_LOCAL_STEP_ROUNDS)
    # Nothing averages a lone client's steps, so they are as short as those of ordinary fine-tuning.
    lr = task_defaults.learning_rates["pooled" if len(sizes) == 1 else "fedavg"]
    return {"rounds": rounds, "epochs": 1.0, "lr": lr, "schedule": "constant", "eval_every": math.ceil(rounds / 10)}


def _gradient_defaults(
    config: Config,
    task_defaults: TaskDefaults,
    total: Description,
    clients: int,
    rows_per_round: int,
    max_rounds: int,
) -> dict[str, Any]:
    """Return the defaults of an algorithm whose clients send a gradient. `lr` is not yet scaled to the model."""
    if config.rounds is not None:
        rounds = config.rounds
    elif config.dp != "none":
        rounds = DP_ROUNDS
    else:
        batches = _EPOCHS * total.examples // rows_per_round
        rounds = min(max(round(batches, -1), _MIN_GRADIENT_ROUNDS), max_rounds)

    epochs = 1.0
    if config.dp != "client":
        epochs = min(_EPOCHS / max(rounds, 1) / config.fraction, 1.0)
    if config.dp == "none" and config.release.avoids_small_sums:
        participants = math.ceil(clients * config.fraction)
        least_epochs = min(min_rows_a_round(participants) / total.rows["train"] / config.fraction, 1.0)
        if config.rounds is None and config.epochs is None:
            rounds = min(rounds, max(_EPOCHS * total.examples // MIN_ROWS, _TOO_FEW_GRADIENT_ROUNDS))
            epochs = min(_EPOCHS / rounds / config.fraction, 1.0)
        epochs = max(epochs, least_epochs)
    lr = task_defaults.learning_rates["fedsgd"]
    if config.task == "classify":  # with two labels, one step can swing every logit alike
        lr *= math.sqrt(min(len(total.labels), _ENOUGH_LABELS) / 2)
    evaluations = 10 if config.patience else _EPOCHS
    eval_every = math.ceil(rounds / evaluations)
    return {"rounds": rounds, "epochs": epochs, "lr": lr, "schedule": "linear", "eval_every": eval_every}


def _optimizer_defaults(config: Config) -> dict[str, Any]:
    """Return the defaults of the proximal term and of the optimisers that are in use."""
    defaults: dict[str, Any] = {"mu": config.algorithm_info.default_mu}
    if config.optimizer == "sgd":
        defaults["momentum"] = 0.9
    if not config.server_optimizer:
        return defaults
    defaults["server_schedule"] = "constant"
    defaults["server_momentum"] = 0.0 if config.server_optimizer == "adagrad" else 0.9
    if config.server_optimizer == "sgd":
        defaults["server_lr"] = 1.0
    else:
        defaults["server_lr"] = 3e-3
        defaults["server_epsilon"] = 1e-3
    return defaults


def _scaled_lr(config: Config, base_lr: float, shape: ModelShape, optimizer: str = "adamw") -> float:
    """Return a learning rate for this model, from one for 6 layers of width 384. Larger models take smaller steps."""
    factor = _OPTIMIZER_LR_FACTORS.get(optimizer, 1)
    if config.tune in ("head", "linear:1") and config.task not in ("seq2seq", "lm"):
        return _HEAD_LR * factor
    factor *= 384 / max(shape.width, 128) * math.sqrt(6 / max(shape.depth, 6))
    is_deep_classifier = config.task == "classify" and shape.depth > 6
    if is_deep_classifier and config.fits_head and config.release.keeps_head_inputs_steady:
        factor *= _DEEP_CLASSIFIER_LR_FACTOR
    lr = base_lr * factor
    if config.tune == "lora":
        lr *= _LORA_LR_FACTOR
    return float(f"{lr:.2g}")
