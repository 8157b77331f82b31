"""The settings of the rounds, with nothing left to a default. The server sends them with each request to train."""

from dataclasses import dataclass

from fedloom.config.algorithms import AlgorithmInfo, algorithm_info
from fedloom.config.heterogeneity import rank_of
from fedloom.config.releases import FIRST_RELEASE, RELEASES, ReleaseDefaults, ReleaseName


@dataclass(frozen=True)
class Release:
    """What a Gaussian mechanism releases: `steps` noised sums, each over a Poisson sample of the privacy units.

    Journals store these fields by name.
    """

    noise: float  # the noise multiplier: the noise's standard deviation, divided by the clipping norm
    rate: float = 1.0  # the sampling rate
    steps: int = 1


@dataclass(frozen=True)
class Plan:
    """The resolved settings of the rounds. Each field is the option of the same name."""

    algorithm: str
    rounds: int
    epochs: float
    lr: float
    schedule: str
    eval_every: int
    batch_size: int
    weight_decay: float
    fraction: float
    weighting: str
    head_rows: int
    best_by: str
    patience: int | None
    seed: int
    optimizer: str = "adamw"
    momentum: float | None = None  # here and below, None is for a method that is not in use
    server_optimizer: str | None = None
    server_lr: float | None = None
    server_schedule: str | None = None
    server_momentum: float | None = None
    server_epsilon: float | None = None
    mu: float | None = None
    logit_adjust: float = 0.0
    selection: str = "uniform"
    aggregate: str = "mean"
    compress: str = "none"
    skip_diagnostics: bool = False
    secure: bool = False
    dp: str = "none"
    epsilon: float | None = None
    delta: float | None = None
    dp_clip: float | None = None
    dp_noise: float | None = None
    defaults: ReleaseName = FIRST_RELEASE  # whose stored plans do not have this field

    @property
    def algorithm_info(self) -> AlgorithmInfo:
        return algorithm_info(self.algorithm)

    @property
    def release(self) -> ReleaseDefaults:
        return RELEASES[self.defaults]

    @property
    def hides_clients(self) -> bool:
        """Whether nothing is recorded of a single client's update."""
        return self.secure or self.dp != "none" or self.skip_diagnostics

    @property
    def needs_only_the_sum(self) -> bool:
        """Whether all clients compute at the same weights, and nothing reads or changes one's own gradient."""
        if not self.algorithm_info.can_be_fused or not self.skip_diagnostics:
            return False
        is_private = self.secure or self.dp != "none"
        return self.aggregate == "mean" and not self.compresses_uploads and not is_private and not self.logit_adjust

    @property
    def rank(self) -> int | None:
        """The rank of the gradients' factors, or None if the rounds are dense."""
        return rank_of(self.compress)

    @property
    def compresses_uploads(self) -> bool:
        """Whether a client quantises or sparsifies its update."""
        return self.compress != "none" and self.rank is None

    @property
    def feeds_errors_back(self) -> bool:
        """Whether low-rank rounds use error feedback. The clients' errors cancel only in a sum over all of them."""
        return self.fraction == 1

    @property
    def keeps_state(self) -> bool:
        """Whether a client carries anything from one round to the next."""
        return self.algorithm_info.client_state is not None or self.keeps_residual

    @property
    def keeps_residual(self) -> bool:
        """Whether a client keeps what compression has left out, to send later (error feedback)."""
        return self.compress.startswith("topk")

    def clients_a_round(self, clients: int) -> int:
        """Return how many of this many clients are selected for a round."""
        return max(1, int(self.fraction * clients + 0.5))

    def is_eval_round(self, round: int) -> bool:
        """Return whether the closed-form head is solved and the model validated after this round."""
        return round % self.eval_every == 0 or round == self.rounds
