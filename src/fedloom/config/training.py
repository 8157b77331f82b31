"""The options of every run."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedloom.config.algorithms import ALGORITHMS, AlgorithmInfo, algorithm_info
from fedloom.config.data import ReadOptions
from fedloom.config.fields import Location, Names, Options, Plugin, Repeated, Scope, is_plugin, option

MAX_BEAMS = 64


class GenerationOptions(Options):
    """Generating text"""

    beams: int | None = option(
        None,
        "N",
        "The width of the beam search; 1 is greedy. Default: 1, or in seq2seq chosen by validation ROUGE.",
        Scope.SHARED,
        ge=1,
        le=MAX_BEAMS,
    )
    max_new_tokens: int = option(128, "TOKENS", "The most tokens that the model may generate.", Scope.SHARED, ge=1)
    min_new_tokens: int | None = option(
        None,
        "TOKENS",
        "The fewest tokens that the model must generate. In seq2seq, only 0 allows a blank text. Default: 0, or in "
        "seq2seq chosen by validation ROUGE, from 1 up.",
        Scope.SHARED,
        ge=0,
    )
    length_penalty: float = option(1.0, "POWER", "With several beams, more than 1 favours long texts.", Scope.SHARED)
    no_repeat: int | None = option(
        None,
        "N",
        "Never generate the same N-gram of tokens twice; 0 allows it. Default: 0, or in seq2seq 3 unless the targets "
        "repeat themselves.",
        Scope.SHARED,
        ge=0,
    )
    temperature: float = option(0.0, "T", "Above 0, tokens are sampled at this temperature.", Scope.SHARED, ge=0)

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if (self.min_new_tokens or 0) > self.max_new_tokens:
            raise ValueError(f"--min-new-tokens is more than --max-new-tokens, {self.max_new_tokens}. Change one")
        return self


class WindowOptions(Options):
    """Long texts"""

    windows: int | None = option(
        None, "N", "Classify a long text from up to N windows. Default: as in training.", Scope.SHARED, ge=1
    )


class PredictOptions(WindowOptions, GenerationOptions, ReadOptions):
    """The options of `predict`."""


class _RenameOptions(Options):
    """Renaming labels"""

    label_map: Repeated = option([], "OLD=NEW,...", "Rename the file's labels to the model's. May be repeated.")
    tag_map: Repeated = option([], "OLD=NEW,...", "Rename the file's entity types; OLD=O drops one. May be repeated.")


class EvaluateOptions(_RenameOptions, PredictOptions):
    """The options of `evaluate`."""


class TrainingOptions(Options):
    """Training"""

    algorithm: Plugin = option(
        "auto", "NAME", f"{', '.join(ALGORITHMS)}, or your own module:Name; auto chooses and says why.", Scope.SHARED
    )
    head_init: Literal["solved", "means", "random"] | None = option(
        None,
        "solved|means|random",
        "solved: set the last layer in closed form, by ridge regression. means: start it from the class means, and "
        "train it. random: train it from random weights. Default: by task, and means in place of solved for few rows.",
        Scope.SHARED,
    )
    new_head: bool = option(
        False,
        "",
        "Train the last layer from random weights even if the model has a trained one for the same labels.",
        Scope.SERVER,
    )
    head_rows: int | None = option(
        None,
        "N",
        "About how many rows, at most, the closed-form head is solved from. Default: 4000, or 1000 for tagging.",
        Scope.SHARED,
        ge=2,
    )
    tune: str = option(
        "full",
        "PART",
        "What trains: full; or head, alone or with last:N layers or lora; or the last linear:N layers.",
        Scope.SHARED,
    )
    embeddings: Literal["trained", "frozen"] | None = option(
        None,
        "trained|frozen",
        "The table of word embeddings, under --tune full. Default: frozen, except in a simulation from --scratch.",
        Scope.SHARED,
    )
    lora_rank: int = option(16, "R", "The rank of LoRA's adapters.", Scope.SHARED, ge=1)
    lora_alpha: int = option(32, "ALPHA", "An adapter's output is scaled by this over the rank.", Scope.SHARED, ge=1)
    lora_targets: Names = option(
        [],
        "A,B,...",
        "The linear layers to adapt, by name, or all-linear. Default: attention's queries and values.",
        Scope.SHARED,
    )
    lora_average: Literal["plain", "ffa"] = option(
        "plain",
        "plain|ffa",
        "plain averages LoRA's A and B separately; ffa freezes A, so that the average is exact.",
        Scope.SHARED,
    )
    scratch: bool = option(False, "", "Start from random weights.", Scope.SHARED)
    fork: Location | None = option(
        None, "RUN", "Start from the weights of this run. It gives its model too, but no other setting.", Scope.SERVER
    )
    fork_round: Annotated[int, Field(ge=0)] | Literal["best", "last"] | None = option(
        None, "best|last|N", "The round of --fork to start from. Default: best.", Scope.SERVER
    )
    rounds: int | None = option(None, "N", "How many rounds. Default: by algorithm and data.", Scope.SHARED, ge=0)
    fraction: float = option(
        1.0, "SHARE", "The share of the clients that are sampled to train in a round.", Scope.SHARED, gt=0, le=1
    )
    epochs: float | None = option(
        None,
        "EPOCHS",
        "Local epochs: passes over a client's rows in a round. It may be a fraction. Default: by algorithm.",
        Scope.SHARED,
        gt=0,
    )
    batch_size: int = option(32, "ROWS", "The rows in one local step. FedSGD takes no local steps.", Scope.SHARED, ge=1)
    lr: float | None = option(
        None, "LR", "The learning rate. Default: by algorithm, optimiser and model size.", Scope.SHARED, gt=0
    )
    schedule: Literal["constant", "linear"] | None = option(
        None,
        "constant|linear",
        "The learning-rate schedule. linear warms up over a tenth of the run, then decays to 0. Default: by algorithm.",
        Scope.SHARED,
    )
    weight_decay: float = option(0.01, "DECAY", "AdamW's weight decay.", Scope.SHARED, ge=0)
    dropout: float | None = option(
        None,
        "SHARE",
        "The dropout probability in every layer. Default: 0 under a closed-form head, and otherwise the model's own.",
        Scope.SHARED,
        ge=0,
        le=0.9,
    )
    weighting: Literal["size", "uniform"] = option(
        "size",
        "size|uniform",
        "Weight each update by its number of rows, words or tokens, or weight all equally.",
        Scope.SHARED,
    )
    eval_every: int | None = option(
        None,
        "ROUNDS",
        "Rounds between validations. The closed-form head is solved again only in these. Default: by algorithm.",
        Scope.SHARED,
        ge=1,
    )
    best_by: str | None = option(
        None,
        "SCORE",
        "The validation score that chooses the best round, such as macro_f1, rougeL or loss. Default: by task.",
        Scope.SHARED,
    )
    threshold: str | None = option(
        None,
        "f1|recall:R|none",
        "For two classes or several labels a row, set thresholds on validation data. Default: f1 for several labels, "
        "and for two imbalanced classes.",
        Scope.SHARED,
    )
    positive: str | None = option(
        None, "LABEL", "Of two classes, the one that --threshold is for. Default: the rarer.", Scope.SHARED
    )
    patience: int | None = option(
        None,
        "N",
        "Early stopping: stop after N validations without a better score; 0 for never. Default: half of the "
        "validations, and at least 2; never if --rounds is given.",
        Scope.SHARED,
        ge=0,
    )
    baselines: bool = option(
        False, "", "Also train on the pooled data and on each client alone, and compare.", Scope.SIMULATION
    )
    baseline_lr: float | None = option(
        None, "LR", "The baselines' learning rate. Default: by model size.", Scope.SHARED, gt=0
    )
    baseline_clients: int = option(
        10, "N", "How many clients, at most, train alone for --baselines.", Scope.SIMULATION, ge=0
    )

    @field_validator("algorithm")
    @classmethod
    def _algorithm_is_known(cls, value: str) -> str:
        if value not in ("auto", *ALGORITHMS) and not is_plugin(value):
            raise ValueError(f"give auto, {', '.join(ALGORITHMS)}, or module:Name")
        return value

    @field_validator("tune")
    @classmethod
    def _tune_is_known(cls, value: str) -> str:
        if not re.fullmatch(r"full|head|lora|(last|linear):[1-9][0-9]*", value):
            raise ValueError("give full, head, lora, or last:N or linear:N with N at least 1")
        return value

    @field_validator("threshold")
    @classmethod
    def _threshold_is_known(cls, value: str) -> str:
        if not re.fullmatch(r"f1|none|recall:(0?\.\d*[1-9]\d*|1(\.0*)?)", value):
            raise ValueError("give f1, none, or recall:R with R above 0 and at most 1, such as recall:0.95")
        return value

    @property
    def algorithm_info(self) -> AlgorithmInfo:
        return algorithm_info(self.algorithm)

    @property
    def solves_head(self) -> bool:
        """Whether the last layer is set in closed form, and takes no gradient steps."""
        return not self.scratch and self.head_init in (None, "solved")

    @property
    def fits_head(self) -> bool:
        """Whether the last layer is set from sums of the features, at least at the start."""
        return self.solves_head or self.head_init == "means"

    @property
    def only_solves_head(self) -> bool:
        """Whether the closed-form head is all that trains, so that the run has no rounds."""
        return self.tune in ("head", "linear:1") and self.solves_head
