"""The settings of the rounds, with nothing left to a default. The server sends them with each request to train."""

from dataclasses import asdict, dataclass
from typing import Any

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
    """The resolved settings of the rounds. Each field but the last five is the option of the same name."""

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
    head_init: str | None = None
    sites_check_sums: bool = False  # whether real sites compute the model from sums that they can verify
    skips_head_solves: bool = False  # at the validations between the first and the last, while their scores improve
    # With `rounds` and `dp_noise`, these are the schedule of all that the run releases under differential privacy.
    head_noise: float | None = None  # the noise multiplier of the noised head's second sum
    dp_rate: float = 1.0  # the sampling rate of a step
    dp_steps: int = 1  # in a round

    def options(self) -> dict[str, Any]:
        """Return the fields that are options."""
        options = asdict(self)
        for derived in ("sites_check_sums", "skips_head_solves", "head_noise", "dp_rate", "dp_steps"):
            del options[derived]
        if self.head_init is None:  # as in the stored plans of the first release
            del options["head_init"]
        return options

    @property
    def algorithm_info(self) -> AlgorithmInfo:
        return algorithm_info(self.algorithm)

    @property
    def release(self) -> ReleaseDefaults:
        return RELEASES[self.defaults]

    @property
    def has_diagnostics(self) -> bool:
        """Whether each client's loss, and its update's norm and cosine, are recorded."""
        if self.dp != "none" or self.skip_diagnostics:
            return False
        return not self.secure or self.release.diagnoses_secure_rounds

    @property
    def keeps_sketches(self) -> bool:
        """Whether the server gets a sample of each client's update."""
        return self.has_diagnostics and not self.secure

    @property
    def clips_updates(self) -> bool:
        """Whether an update is clipped if it is far larger than the clients' usual one."""
        is_plain_mean = self.aggregate == "mean" and not self.algorithm_info.has_control_variates
        return self.release.clips_updates and self.has_diagnostics and is_plain_mean

    @property
    def keeps_log(self) -> bool:
        """Whether every change to the model is an entry in the log of sums, which is then the checkpoint."""
        return self.rank is not None or self.sites_check_sums

    @property
    def shares_passes(self) -> bool:
        """Whether simulated clients that each have one small batch go through the model together."""
        if not self.algorithm_info.can_share_a_pass or self.secure or self.dp != "none":
            return False
        if self.aggregate != "mean" or self.compresses_uploads or self.logit_adjust:
            return False
        return self.release.shares_passes or self._reads_no_gradient

    @property
    def needs_only_the_sum(self) -> bool:
        """Whether clients share passes, and nothing reads or changes one client's own gradient."""
        return self.shares_passes and self._reads_no_gradient

    @property
    def _reads_no_gradient(self) -> bool:
        return self.algorithm_info.sends_gradient and self.skip_diagnostics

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
    def stores_errors(self) -> bool:
        """Whether each simulated client keeps its own low-rank error on disk, as it must if the sums are masked."""
        return self.secure and self.rank is not None and self.feeds_errors_back

    @property
    def keeps_residual(self) -> bool:
        """Whether a client keeps what compression has left out, to send later (error feedback)."""
        return self.compress.startswith("topk")

    def clients_a_round(self, clients: int) -> int:
        """Return how many of this many clients are selected for a round."""
        return max(1, int(self.fraction * clients + 0.5))

    def is_eval_round(self, round: int) -> bool:
        """Return whether the model is validated after this round. Only then may the head be solved again."""
        return round % self.eval_every == 0 or round == self.rounds
