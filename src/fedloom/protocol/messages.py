"""The messages between the server and a client. Each reply comes before the request that asks for it.

Those of secure aggregation are in secure.py. docs/reference/architecture.md lists every field of every reply.
"""

from dataclasses import dataclass, field, is_dataclass
from typing import ClassVar, Literal

from torch import Tensor

from fedloom.config import Split
from fedloom.config.decoding import Decoding
from fedloom.config.plan import Plan, Release
from fedloom.config.policy_keys import PolicyKey
from fedloom.config.privacy import MAX_DP_CLIP, MIN_DP_CLIP
from fedloom.protocol.base import HeadRequest, Reply, Request, SummedRequest

# Training and evaluation


@dataclass(frozen=True)
class Description(Reply):
    """How much data a client holds."""

    kind = "Description"

    rows: dict[str, int]  # by split
    tokens: dict[str, int]  # by split
    labels: list[int]  # training rows of each label, or spans of each type
    examples: int  # training rows, with each window of a tagged or modelled text counted
    adjacent_tags: list[list[int]] | None = None  # how often each tag is followed by each, in the training rows
    weight: int = 0  # of an update that covers those rows once: their outputs, or the units that DP protects
    target_counts: dict[str, int] | None = None  # in seq2seq, each of `TARGET_COUNTS` in the training rows
    holders: dict[str, int] | None = None  # in a total over clients: how many of them have rows in each split


@dataclass(frozen=True)
class Describe(Request):
    """Asks how much data the client holds."""

    kind = "Describe"
    reply_type = Description
    policy_key = PolicyKey.TAKE_PART


@dataclass(frozen=True)
class Update(Reply):
    """A change to the weights after local steps, or a gradient. It stands for `values + shrink * weights`.

    `values` and `control` may be views of the model runner's buffers, which hold only until its next request.
    """

    kind = "Update"

    values: Tensor  # the trained weights in the layout's order, with the embedding table cut down to `token_ids`
    token_ids: Tensor | None  # None when the table is whole, or does not train
    shrink: float  # weight decay, which moves every weight alike and so need not be written out
    weight: float  # the update's share of the average, before normalising
    loss: float  # summed over `count`
    count: int  # the rows, words or tokens trained on
    control: Tensor | None = None  # the change in the client's control variate, times the client's size
    scales: Tensor | None = None  # if quantised: what each block of `values` is to be multiplied by
    places: Tensor | None = None  # if sparsified: the indices of `values` in the whole vector, whose rest is 0


@dataclass(frozen=True)
class JointPart:
    """What is recorded of one client in a `JointUpdate`. Without diagnostics, its last two fields are empty."""

    loss: float
    count: int
    weight: float
    layer_norms: list[float]
    sample: Tensor


@dataclass(frozen=True, kw_only=True)
class JointUpdate(Update):
    """The mean of several simulated clients' updates, with the weight of them all. It is never serialised."""

    bytes: int  # that the clients would have sent
    parts: dict[str, JointPart] | None = None  # by client, if their updates were told apart. They are clipped already


@dataclass(frozen=True)
class Train(SummedRequest):
    """Asks the client to train for one round from these weights."""

    kind = "Train"
    reply_type: ClassVar[type[Reply]] = Update
    policy_key = PolicyKey.TAKE_PART
    model_fields: ClassVar[tuple[str, ...]] = ("weights",)

    turn: int  # the rounds that this client has trained in, which says where in its rows it goes on
    plan: Plan
    weights: Tensor
    control: Tensor | None = None  # the server's control variate: an estimate of the whole federation's gradient
    label_shares: list[float] | None = None  # in all clients' training rows, for logit adjustment
    release: Release | None = None  # under differential privacy
    clip: float | None = None  # the L2 norm that the update is clipped to, which bounds a faulty client

    @property
    def privacy_cost(self) -> Release | None:
        return self.release

    def matches_privacy_cost(self) -> bool:
        if self.release is None or not MIN_DP_CLIP <= (self.plan.dp_clip or 0) <= MAX_DP_CLIP:
            return False
        if self.label_shares:  # one row would change the site's own shares, and so every row's gradient
            return False
        if self.plan.algorithm_info.sends_gradient:  # one gradient is one draw of rows and of noise
            return self.release.steps == 1
        return True


@dataclass(frozen=True)
class MetricCounts(Reply):
    """The numerators and denominators of a task's metrics. They add up across clients."""

    kind = "Tally"

    counts: dict[str, Tensor]


@dataclass(frozen=True)
class Evaluate(Request):
    """Asks the client to score these weights on one of its splits."""

    kind = "Evaluate"
    reply_type = MetricCounts
    policy_key = PolicyKey.LABEL_COUNTS  # scores show how many rows each label has
    model_fields = ("weights",)

    split: Split
    weights: Tensor
    full: bool = False  # all that a test report needs, computed as the exported model would
    decoding: Decoding | None = None  # how a seq2seq model generates, if not by the run's options alone
    rouge_rate: float = 0.0  # the share of the rows that is sampled for ROUGE, when it is not `full`


# Low-rank rounds. A plain simulation sends none of these: it factors the sum of its clients' gradients.


@dataclass(frozen=True)
class LeftFactors(Reply):
    """M Q for each matrix M of a client's weighted gradient, as algorithms/low_rank.py lays them out."""

    kind = "LeftFactors"

    values: Tensor


@dataclass(frozen=True)
class SumLeftFactors(Train):
    """Asks the client to compute its gradient, and for its part in the round's first sum."""

    kind = "SumLeftFactors"
    reply_type = LeftFactors
    model_fields = ("weights", "q")

    with_error: bool = False  # whether to add what the factors of earlier rounds have missed
    q: Tensor = field(kw_only=True)


@dataclass(frozen=True)
class RightFactors(Reply):
    """Mᵀ P for each matrix M of a client's weighted gradient, and the values that are sent whole."""

    kind = "RightFactors"

    values: Tensor
    weight: float  # these three are as in an `Update`
    loss: float
    count: int
    layer_norms: Tensor  # these two are the sketch of this round's gradient before clipping, or empty
    sample: Tensor


@dataclass(frozen=True)
class SumRightFactors(Train):
    """Asks for the client's part in the round's second sum, once the first is in the log."""

    kind = "SumRightFactors"
    reply_type = RightFactors
    model_fields = ("weights", "p")

    with_error: bool = False
    p: Tensor = field(kw_only=True)


# The closed-form head


@dataclass(frozen=True)
class RidgeRequest(HeadRequest):
    """One of the requests from which the ridge head is solved. Those of one round are about the same sample."""

    label_rates: list[float] | None = field(default=None, kw_only=True)  # higher than `rate` for a rare label


@dataclass(frozen=True)
class FeatureSums(Reply):
    """The sums for ridge regression. X is the features that enter the last layer, then ones. Y is the targets."""

    kind = "FeatureSums"

    xx: Tensor  # the upper triangle of XᵀX, row by row, or only its diagonal
    xy: Tensor  # (features + 1, labels). Beside a diagonal, it has one more column with the sums of X
    yy: Tensor  # the sum of Y's squares


@dataclass(frozen=True)
class SumFeatures(RidgeRequest):
    """Asks for the sums that the ridge head is solved from."""

    kind = "SumFeatures"
    reply_type = FeatureSums

    only_diagonal: bool = False  # of XᵀX, for a head from the class means

    def reply_shapes(self, labels: int, features: int) -> list[tuple[int, ...]]:
        if self.only_diagonal:
            return [(features + 1,), (features + 1, labels + 1), ()]
        triangle = (features + 1) * (features + 2) // 2
        return [(triangle,), (features + 1, labels), ()]


OUTPUT_BINS = 64


@dataclass(frozen=True)
class OutputCounts(Reply):
    """Histograms of the ridge head's outputs, as algorithms/calibration.py lays them out."""

    kind = "OutputCounts"

    counts: Tensor  # (labels, without and with the label, bins)


@dataclass(frozen=True)
class CountOutputs(RidgeRequest):
    """Asks for the histograms by which the head is calibrated, once `weights` hold the ridge solution."""

    kind = "CountOutputs"
    reply_type = OutputCounts
    model_fields = ("weights", "leverage", "slopes", "intercepts")

    leverage: float  # the share of a row's fitted value that comes from its own target, on average
    slopes: Tensor  # these and the intercepts standardise the outputs
    intercepts: Tensor

    def reply_shapes(self, labels: int, features: int) -> list[tuple[int, ...]]:
        return [(labels, 2, OUTPUT_BINS)]


@dataclass(frozen=True)
class ScaleLosses(Reply):
    """The loss at each scale of the logits, summed over the sampled outputs."""

    kind = "ScaleLosses"

    losses: Tensor


@dataclass(frozen=True)
class TryScales(RidgeRequest):
    """Asks for the loss at each of these scales of the logits, once `weights` hold the closed-form head."""

    kind = "TryScales"
    reply_type = ScaleLosses
    model_fields = ("weights", "leverage", "slopes", "intercepts")

    scales: list[float]
    leverage: float  # as in `CountOutputs`
    slopes: Tensor | None = None  # these and the intercepts calibrate the outputs, before they are scaled
    intercepts: Tensor | None = None

    def reply_shapes(self, labels: int, features: int) -> list[tuple[int, ...]]:
        return [(len(self.scales),)]


@dataclass(frozen=True)
class DirectionSums(Reply):
    """Sums of bounded features, as privacy/dp/lda_head.py lays them out."""

    kind = "DirectionSums"

    values: Tensor


@dataclass(frozen=True)
class SumDirections(HeadRequest):
    """Asks for the sums that the head is solved from under differential privacy."""

    kind = "SumDirections"
    reply_type = DirectionSums
    model_fields = ("weights", "centre")

    release: Release
    centre: Tensor | None = None  # of the features. The first of two requests finds it

    @property
    def topic(self) -> str:
        if self.centre is None:
            return f"round {self.round}: centre"
        return super().topic

    @property
    def privacy_cost(self) -> Release:
        return self.release

    def matches_privacy_cost(self) -> bool:
        """The sums are one release over every row."""
        return self.release.rate == 1 and self.release.steps == 1

    def reply_shapes(self, labels: int, features: int) -> list[tuple[int, ...]]:
        if self.centre is None:
            return [(features + 2,)]
        return [(1 + labels * (features + 2) + features**2,)]


# Counting duplicates


@dataclass(frozen=True)
class EncryptedMessage(Reply):
    """A message for a peer, which the server passes on and cannot read."""

    kind = "Letter"

    sealed: bytes


@dataclass(frozen=True)
class PsiStep(Request):
    """Passes on a peer's message in their private set intersection, and asks for the client's next."""

    kind = "Meet"
    reply_type = EncryptedMessage
    policy_key = PolicyKey.DUPLICATE_COUNTS

    session: str
    peer: str
    step: int
    peer_message: bytes


@dataclass(frozen=True)
class ApplyDedup(Request):
    """Asks the client to drop or to down-weight its duplicate rows, and to describe itself again."""

    kind = "Settle"
    reply_type = Description
    policy_key = PolicyKey.DUPLICATE_COUNTS

    covered: list[str]  # the clients whose rows count


# Real sites only


@dataclass(frozen=True)
class SiteInfo(Reply):
    """What the server needs of a site to choose the task, the labels and the head."""

    kind = "Findings"

    form: str  # of its rows, as corpus.py names them
    has_pairs: bool
    labels: list[str]  # their names; none if the job declares them
    gives_head_sums: bool  # whether its policy lets them leave in this job
    versions: dict[str, str]  # of torch and transformers


@dataclass(frozen=True)
class GetSiteInfo(Request):
    """Asks a site what kind of rows it has, before the job is complete."""

    kind = "Survey"
    reply_type = SiteInfo
    policy_key = PolicyKey.TAKE_PART


@dataclass(frozen=True)
class Ack(Reply):
    """The client has done what was asked, and has nothing to tell."""

    kind = "Receipt"


@dataclass(frozen=True)
class ApprovePlan(Request):
    """Asks a site to check the run's plan, and to hold every later request to it."""

    kind = "ApprovePlan"
    reply_type = Ack
    policy_key = PolicyKey.TAKE_PART

    plan: Plan


@dataclass(frozen=True)
class DeliverModel(Request):
    """Gives a site the run's final model."""

    kind = "Conclude"
    reply_type = Ack
    policy_key = PolicyKey.TAKE_PART
    model_fields = ("weights",)

    weights: Tensor
    round: int
    plan: Plan
    thresholds: dict[str, float]
    decoding: Decoding | None = None


@dataclass(frozen=True)
class Declined(Reply):
    """What a site sends in place of any reply that it cannot or will not give."""

    kind = "Declined"

    # The value of a `DropReason`.
    code: Literal["refused", "answered_before", "update_not_finite", "outputs_not_finite", "error"]
    reason: str  # in fedloom's own words, which never quote a row, a path or an error


def payload_bytes(value: object) -> int:
    """Return the bytes of the tensors and byte strings in a message. Its other fields are negligible."""
    if isinstance(value, JointUpdate):
        return value.bytes
    if isinstance(value, Tensor):
        if value.is_sparse:
            filled = value.coalesce()
            return filled.indices().nbytes + filled.values().nbytes
        return value.nbytes
    if isinstance(value, bytes):
        return len(value)
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return sum(map(payload_bytes, value.values()))
    return 0
