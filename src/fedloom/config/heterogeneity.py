"""The options that pick a method for clients that differ."""

import re
from typing import Literal

from pydantic import field_validator

from fedloom.config.fields import Names, Plugin, is_plugin, option
from fedloom.config.training import TrainingOptions

OptimizerName = Literal["adamw", "adam", "sgd", "adagrad", "yogi"]
_SHARE = r"0?\.\d*[1-9]\d*"


class OptimizerOptions(TrainingOptions):
    """Optimisers"""

    optimizer: OptimizerName = option(
        "adamw", "NAME", "adamw, adam, sgd, adagrad or yogi, for a client's steps; under FedSGD, for the server's."
    )
    momentum: float | None = option(None, "SHARE", "The momentum of --optimizer sgd. Default: 0.9.", ge=0, lt=1)
    server_optimizer: OptimizerName | None = option(
        None, "NAME", "One of the same, which steps on the clients' mean change (FedOpt). Default: add that change."
    )
    server_lr: float | None = option(None, "RATE", "Its rate. Default: 1 for sgd, and otherwise 0.003.", gt=0)
    server_schedule: Literal["constant", "linear"] | None = option(
        None, "constant|linear", "Its schedule. Default: constant."
    )
    server_momentum: float | None = option(
        None, "SHARE", "Its momentum, or β₁. Default: 0 for adagrad, and otherwise 0.9.", ge=0, lt=1
    )
    server_epsilon: float | None = option(
        None, "TAU", "Changes well below this are not scaled up by an adaptive server. Default: 0.001.", gt=0
    )
    mu: float | None = option(None, "MU", "How hard FedProx pulls a client back to the start. Default: 0.01.", ge=0)
    logit_adjust: float = option(
        0.0, "POWER", "In training, shift a client's logits by its own label mix; 1 is the whole shift.", ge=0
    )


class HeterogeneityOptions(OptimizerOptions):
    """Clients that differ"""

    selection: Literal["uniform", "size"] = option(
        "uniform", "uniform|size", "With --fraction, draw clients alike, or in proportion to their rows."
    )
    min_rows: int = option(1, "ROWS", "A client with fewer training rows is scored, and does not train.", ge=1)
    exclude: Names = option([], "A,B,...", "Clients that take no part, by name or number.")
    unseen: Names = option(
        [], "A,B,...|SHARE", "Clients, or a share of them, that are held out whole and scored at the end."
    )
    aggregate: Plugin = option(
        "mean", "NAME", "How updates are joined: mean, median, trimmed[:SHARE], clip[:NORM], or your own module:Name."
    )
    compress: str = option("none", "NAME", "How an update is sent: none, fp16, int8, or topk[:SHARE] of its values.")
    skip_diagnostics: bool = option(
        False, "", "Record nothing of a single client's update. Simulated FedSGD then runs all clients' rows at once."
    )
    personalize: Literal["none", "finetune", "head", "adapter"] = option(
        "none", "NAME", "After the rounds each client tunes a model of its own: finetune, head, adapter or none."
    )
    personal_epochs: int | None = option(None, "PASSES", "For at most this long. Default: 3, or 20 for a head.", ge=1)
    personal_lr: float | None = option(None, "RATE", "At this rate. Default: by what trains.", gt=0)

    @field_validator("aggregate")
    @classmethod
    def _aggregate_is_known(cls, value: str) -> str:
        name, _, argument = value.partition(":")
        known = {
            "mean": not argument,
            "median": not argument,
            "trimmed": not argument or (re.fullmatch(_SHARE, argument) and float(argument) < 0.5),
            "clip": not argument or (re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", argument) and float(argument) > 0),
        }
        if not known.get(name, is_plugin(value)):
            raise ValueError("give mean, median, trimmed:SHARE with a share under 0.5, clip:NORM, or module:Name")
        return value

    @field_validator("compress")
    @classmethod
    def _compress_is_known(cls, value: str) -> str:
        if not re.fullmatch(rf"none|fp16|int8|topk(:{_SHARE})?", value):
            raise ValueError("give none, fp16, int8, or topk:SHARE with a share between 0 and 1, such as topk:0.01")
        return value

    @property
    def is_robust(self) -> bool:
        return self.aggregate.partition(":")[0] in ("median", "trimmed", "clip")
