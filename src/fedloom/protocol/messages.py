"""All that passes between the server and a client. docs/architecture.md lists every field of every reply."""

from dataclasses import dataclass, fields, is_dataclass
from typing import ClassVar, Literal

from torch import Tensor

from fedloom.config import Split
from fedloom.config.plan import Plan, Release
from fedloom.reasons import DropReason


@dataclass(frozen=True)
class Describe:
    """Asks for a `Description`."""

    kind: ClassVar[str] = "Describe"


@dataclass(frozen=True)
class Description:
    kind: ClassVar[str] = "Description"

    rows: dict[str, int]  # by split
    tokens: dict[str, int]  # by split
    labels: list[int]  # training rows of each label, or spans of each type
    examples: int  # training rows, with each window of a tagged or modelled text counted
    adjacent_tags: list[list[int]] | None = None  # how often each tag is followed by each, in the training rows
    weight: int = 0  # of an update that covers those rows once: their outputs, or the units that DP protects


@dataclass(frozen=True)
class Train:
    """Asks for an `Update`."""

    kind: ClassVar[str] = "Train"

    round: int
    turn: int  # rounds that this client has trained in so far, which says where in its rows it goes on
    plan: Plan
    weights: Tensor
    control: Tensor | None = None  # SCAFFOLD's estimate of the whole federation's gradient
    label_shares: list[float] | None = None  # in all clients' training rows, for logit adjustment
    release: Release | None = None  # under differential privacy


@dataclass(frozen=True)
class Update:
    """A change to the weights under FedAvg, or a gradient under FedSGD: `values + shrink * weights`.

    `values` and `control` may be views of the resident model's buffers, which hold only until its next request.
    """

    kind: ClassVar[str] = "Update"

    values: Tensor  # the trained weights in the layout's order, with the embedding table cut down to `token_ids`
    token_ids: Tensor | None  # None when the table is whole, or does not train
    shrink: float  # weight decay, which moves every weight alike and so need not be written out
    weight: float  # the update's share of the average, before normalising
    loss: float  # summed over `count`
    count: int  # the rows, words or tokens trained on
    control: Tensor | None = None  # the change in SCAFFOLD's estimate of the client's gradient, times its size
    scales: Tensor | None = None  # compressed: what each block of `values` is to be multiplied by
    places: Tensor | None = None  # compressed: where `values` belong in the whole vector, whose rest is 0


@dataclass(frozen=True, kw_only=True)
class JointUpdate(Update):
    """In a simulation, the mean of several clients' updates, whose weight is that of them all."""

    kind: ClassVar[str] = "JointUpdate"

    bytes: int  # that the clients would have sent


@dataclass(frozen=True)
class SumFeatures:
    """Asks for `FeatureSums` over a sample of the training rows."""

    kind: ClassVar[str] = "SumFeatures"

    round: int
    rate: float
    weights: Tensor


@dataclass(frozen=True)
class FeatureSums:
    """X is the features that enter the last linear layer, then a column of ones. Y is the targets."""

    kind: ClassVar[str] = "FeatureSums"

    xx: Tensor  # the upper triangle of XᵀX, row by row
    xy: Tensor  # (features + 1, labels)
    yy: Tensor  # the sum of Y's squares


@dataclass(frozen=True)
class TryScales:
    """Asks for `ScaleLosses` on the same sample, once `weights` hold the solved head."""

    kind: ClassVar[str] = "TryScales"

    round: int
    rate: float
    weights: Tensor
    scales: list[float]
    leverage: float  # the share of a row's fitted value that is owed to its own target, on average


@dataclass(frozen=True)
class ScaleLosses:
    kind: ClassVar[str] = "ScaleLosses"

    losses: Tensor  # summed over outputs, for each scale


@dataclass(frozen=True)
class Evaluate:
    """Asks for a `MetricCounts`."""

    kind: ClassVar[str] = "Evaluate"

    split: Split
    weights: Tensor
    full: bool = False  # all that a report needs, computed as the exported model would


@dataclass(frozen=True)
class MetricCounts:
    kind: ClassVar[str] = "Tally"

    counts: dict[str, Tensor]  # numerators and denominators, which the task turns into scores once they are summed


@dataclass(frozen=True)
class SumDirections:
    """Asks for `DirectionSums`, from which the head is solved under differential privacy."""

    kind: ClassVar[str] = "SumDirections"

    round: int
    rate: float
    weights: Tensor
    release: Release
    centre: Tensor | None = None  # of the features. The first of two requests finds it


@dataclass(frozen=True)
class DirectionSums:
    kind: ClassVar[str] = "DirectionSums"

    values: Tensor  # as privacy/dp/lda_head.py lays them out


Summable = Train | SumFeatures | TryScales | SumDirections
Summand = Update | FeatureSums | ScaleLosses | DirectionSums


@dataclass(frozen=True)
class ShareKeys:
    """Begins a secure sum, and asks for `KeyShares` of new secrets."""

    kind: ClassVar[str] = "Deal"

    topic: str  # what is summed, and in which round
    members: list[str]
    step: float  # what 1 stands for, in an update's fixed-point values
    fewest: int = 0  # members that must last to the end, where a site demands more than the usual threshold


@dataclass(frozen=True)
class KeyShares:
    kind: ClassVar[str] = "Shares"

    public_key: bytes
    letters: dict[str, bytes]  # sealed, for each other member


@dataclass(frozen=True)
class Mask:
    """Asks for the reply to `request` as a `Masked`."""

    kind: ClassVar[str] = "Mask"

    request: Summable
    letters: dict[str, bytes]  # from each other member that dealt


@dataclass(frozen=True)
class Masked:
    """Integers that are uniformly random until all clients' are added up."""

    kind: ClassVar[str] = "Masked"

    narrow: Tensor  # int32: an update's values
    wide: Tensor  # int64: all other numbers


@dataclass(frozen=True)
class Unmask:
    """Asks for the `Unmasking` of a sum over these clients."""

    kind: ClassVar[str] = "Unmask"

    topic: str
    survivors: list[str]


@dataclass(frozen=True)
class Unmasking:
    kind: ClassVar[str] = "Unmasking"

    shares: dict[str, bytes]  # of a survivor's own mask, or else of a dropped member's key; never of both


@dataclass(frozen=True)
class PsiStep:
    """Asks for the next `EncryptedMessage` to a peer, with whom the client counts duplicates."""

    kind: ClassVar[str] = "Meet"

    session: str
    peer: str
    step: int
    letter: bytes


@dataclass(frozen=True)
class EncryptedMessage:
    kind: ClassVar[str] = "Letter"

    sealed: bytes


@dataclass(frozen=True)
class ApplyDedup:
    """Asks the client to drop or to weight its repeated rows, and for its new `Description`."""

    kind: ClassVar[str] = "Settle"

    covered: list[str]  # the clients whose rows count


@dataclass(frozen=True)
class GetSiteInfo:
    """Asks a site for its `SiteInfo`, from which the task and the labels are settled."""

    kind: ClassVar[str] = "Survey"


@dataclass(frozen=True)
class SiteInfo:
    kind: ClassVar[str] = "Findings"

    form: str  # of its rows, as corpus.py names them
    has_pairs: bool
    labels: list[str]  # their names; none if the job declares them
    gives_head_sums: bool  # whether its policy lets them leave in this job
    min_sites: int  # that its policy demands
    versions: dict[str, str]  # of torch and transformers


@dataclass(frozen=True)
class DeliverModel:
    """Hands a site the run's model, and asks for a `Ack`."""

    kind: ClassVar[str] = "Conclude"

    weights: Tensor
    round: int
    plan: Plan
    thresholds: dict[str, float]


@dataclass(frozen=True)
class Ack:
    """The site has the model on its disk."""

    kind: ClassVar[str] = "Receipt"


@dataclass(frozen=True)
class Declined:
    """What a site sends when it has no other answer."""

    kind: ClassVar[str] = "Declined"

    code: Literal["refused", "update_not_finite", "outputs_not_finite", "error"]  # the value of a `DropReason`
    reason: str  # in fedloom's own words, which never quote a row, a path or an error


class NotFinite(Exception):
    """A reply holds an infinity or a NaN."""

    def __init__(self, *, is_update: bool) -> None:
        if is_update:
            super().__init__("its update was not finite")
            self.code = DropReason.UPDATE_NOT_FINITE
        else:
            super().__init__("the model's outputs on its rows were not finite")
            self.code = DropReason.OUTPUTS_NOT_FINITE


class Malformed(Exception):
    """A reply is not one that its request can have."""


Request = Describe | Summable | Evaluate | ShareKeys | Mask | Unmask | PsiStep | ApplyDedup | GetSiteInfo | DeliverModel
Reply = (
    Description | Summand | MetricCounts | KeyShares | Masked | Unmasking | EncryptedMessage | SiteInfo | Ack | Declined
)


def tensors_of(message: Request | Reply) -> dict[str, Tensor]:
    """A message's tensors by field name, or by `field.key` for a field that holds several."""
    found: dict[str, Tensor] = {}
    for field in fields(message):
        value = getattr(message, field.name)
        parts = {f"{field.name}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {}
        found |= {name: part for name, part in (parts or {field.name: value}).items() if isinstance(part, Tensor)}
    return found


def payload_bytes(part: object) -> int:
    """The bytes of a message's tensors and letters, beside which its other fields are a rounding error."""
    if isinstance(part, JointUpdate):
        return part.bytes
    if isinstance(part, Tensor) and part.is_sparse:
        filled = part.coalesce()
        return filled.indices().nbytes + filled.values().nbytes
    if isinstance(part, Tensor | bytes):
        return part.nbytes if isinstance(part, Tensor) else len(part)
    return sum(
        map(payload_bytes, (vars(part) if is_dataclass(part) else part if isinstance(part, dict) else {}).values())
    )
