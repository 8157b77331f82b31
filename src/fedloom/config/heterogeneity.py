"""The options of the optimisers, and of the methods for non-IID or faulty clients."""

import re
from typing import Literal

from pydantic import field_validator

from fedloom.config.algorithms import ALGORITHMS
from fedloom.config.fields import Names, Options, Plugin, Scope, is_plugin, option

LOW_RANK = "lowrank"
OptimizerName = Literal["adamw", "adam", "sgd", "adagrad", "yogi"]
_DEFAULT_MU = ", ".join(f"{each.default_mu} for {name}" for name, each in ALGORITHMS.items() if each.default_mu)
_SHARE = r"0?\.\d*[1-9]\d*"


def rank_of(compress: str) -> int | None:
    """Return the rank that a value of --compress names, if it names one."""
    name, _, rank = compress.partition(":")
    if name != LOW_RANK or not rank:
        return None
    return int(rank)


class OptimizerOptions(Options):
    """Optimisers"""

    optimizer: OptimizerName = option(
        "adamw",
        "NAME",
        "adamw, adam, sgd, adagrad or yogi, for a client's steps; under FedSGD, for the server's.",
        Scope.SHARED,
    )
    momentum: float | None = option(
        None, "SHARE", "The momentum of --optimizer sgd. Default: 0.9.", Scope.SHARED, ge=0, lt=1
    )
    server_optimizer: OptimizerName | None = option(
        None,
        "NAME",
        "A server optimiser, from the same list, that steps on the clients' mean change (FedOpt). Default: add that "
        "change.",
        Scope.SHARED,
    )
    server_lr: float | None = option(
        None, "LR", "The server optimiser's learning rate. Default: 1 for sgd, and otherwise 0.003.", Scope.SHARED, gt=0
    )
    server_schedule: Literal["constant", "linear"] | None = option(
        None, "constant|linear", "The server optimiser's learning-rate schedule. Default: constant.", Scope.SHARED
    )
    server_momentum: float | None = option(
        None,
        "SHARE",
        "The server optimiser's momentum, or β₁. Default: 0 for adagrad, and otherwise 0.9.",
        Scope.SHARED,
        ge=0,
        lt=1,
    )
    server_epsilon: float | None = option(
        None,
        "TAU",
        "The adaptivity τ of an adaptive server optimiser: changes well below it are not scaled up. Default: 0.001.",
        Scope.SHARED,
        gt=0,
    )
    mu: float | None = option(
        None,
        "MU",
        f"The weight of the proximal term, which keeps a client near the global model. Default: {_DEFAULT_MU}.",
        Scope.SHARED,
        ge=0,
    )
    logit_adjust: float = option(
        0.0,
        "POWER",
        "Logit adjustment: in training, shift a client's logits by its label distribution; 1 is the whole shift.",
        Scope.SHARED,
        ge=0,
    )


class HeterogeneityOptions(Options):
    """Non-IID and faulty clients"""

    selection: Literal["uniform", "size"] = option(
        "uniform",
        "uniform|size",
        "With --fraction, sample clients uniformly, or in proportion to their rows.",
        Scope.SHARED,
    )
    min_rows: int = option(
        1, "ROWS", "A client with fewer training rows is scored, and does not train.", Scope.SHARED, ge=1
    )
    exclude: Names = option([], "A,B,...", "Clients that take no part, by name or number.", Scope.SERVER)
    unseen: Names = option(
        [], "A,B,...|SHARE", "Clients, or a share of them, that are held out whole and scored at the end.", Scope.SERVER
    )
    aggregate: Plugin = option(
        "mean",
        "NAME",
        "How updates are aggregated: mean; the Byzantine-robust median, trimmed[:SHARE] or clip[:NORM]; or your own "
        "module:Name.",
        Scope.SHARED,
    )
    compress: str = option(
        "auto",
        "NAME",
        "lowrank[:RANK] sends FedSGD's gradients as low-rank factors, both ways (PowerSGD); auto takes that where it "
        "can. none sends dense rounds. fp16, int8 and topk[:SHARE] compress only the uploads.",
        Scope.SHARED,
    )
    skip_diagnostics: bool = option(
        False,
        "",
        "Record nothing of a single client's update. Simulated FedSGD is then a little faster.",
        Scope.SHARED,
    )
    personalize: Literal["none", "finetune", "head", "adapter"] = option(
        "none",
        "NAME",
        "Give each client a personal model after the rounds: finetune, head, adapter or none. --algorithm ditto "
        "trains one in the rounds.",
        Scope.SHARED,
    )
    personal_epochs: int | None = option(
        None, "EPOCHS", "The most epochs for a personal model. Default: 3, or 20 for a head.", Scope.SHARED, ge=1
    )
    personal_lr: float | None = option(
        None, "LR", "The learning rate for a personal model. Default: by what trains.", Scope.SHARED, gt=0
    )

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
        if not re.fullmatch(rf"auto|none|lowrank(:[1-9][0-9]{{0,3}})?|fp16|int8|topk(:{_SHARE})?", value):
            raise ValueError(
                "give auto, none, lowrank:RANK with a rank from 1 to 9999, fp16, int8, or topk:SHARE with a share "
                "between 0 and 1, such as topk:0.01"
            )
        return value

    @property
    def asks_for_low_rank(self) -> bool:
        return self.compress.startswith(LOW_RANK)

    @property
    def compresses_uploads(self) -> bool:
        """Whether a client quantises or sparsifies its update."""
        return self.compress not in ("auto", "none") and not self.asks_for_low_rank

    @property
    def is_robust(self) -> bool:
        return self.aggregate.partition(":")[0] in ("median", "trimmed", "clip")
