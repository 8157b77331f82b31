"""A site's policy: the jobs that it takes, and what may leave it. docs/how-to/site.md describes each setting."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedloom.config import Config, TaskName
from fedloom.config.algorithms import ALGORITHMS
from fedloom.config.fields import first_problem
from fedloom.config.policy_keys import PolicyKey
from fedloom.errors import FedloomError, suggestion
from fedloom.privacy.channel import Refusal
from fedloom.runs.config_file import load_toml

When = Literal["always", "secure", "never"]

TEMPLATE = """\
# What this site agrees to, whatever the server asks. `fedloom join KIT --data FILE --dry-run` puts it in words.
version = 1

# models = ["distilbert/distilbert-base-uncased"]  # only these; left out, any that this machine already holds
# tasks = ["classify", "tag"]                      # only these; left out, seq2seq and lm too
plugins = []                  # installed methods, as module:Name, that a job may name

# What may leave. "secure" is only as a part of a secure sum.
label_names = true            # when the server declares no list of labels
label_counts = true           # rows of each label, and scores on held-out rows, which show those too
duplicate_counts = true       # under --dedup, each peer learns which of its own rows are here too
head_sums = "secure"          # always, secure or never: they can show whether a given text is here
embedding_updates = "always"  # always, secure or never: they show which words are here

# What every job must have.
secure = false                # secure aggregation
min_sites = 1                 # at least this many sites
# epsilon = 8                 # --dp sample, within this total over all runs with this kit
# delta = 1e-5
"""


class Policy(BaseModel):
    """The settings in a site's policy.toml. `TEMPLATE` explains each."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    version: Literal[1] = 1
    models: list[str] | None = None
    tasks: list[TaskName] | None = None
    plugins: list[str] = []
    label_names: bool = True
    label_counts: bool = True
    duplicate_counts: bool = True
    head_sums: When = "secure"
    embedding_updates: When = "always"
    secure: bool = False
    min_sites: int = Field(1, ge=1)
    epsilon: float | None = Field(None, gt=0)
    delta: float = Field(1e-5, ge=1e-10, le=0.1)

    @property
    def effective_head_sums(self) -> When:
        """When the sums for the closed-form head may leave. They reveal the label counts, so that limits them."""
        if self.head_sums == "always" and not self.label_counts:
            return "secure"
        return self.head_sums

    def gives_head_sums(self, is_secure: bool) -> bool:
        """Return whether the sums for the closed-form head may leave, with or without secure aggregation."""
        return _allows(self.effective_head_sums, is_secure)

    def check_algorithm(self, algorithm: str) -> None:
        """Raise `Refusal` unless the algorithm is fedloom's own, or a plug-in that the policy lists."""
        if algorithm not in ("auto", *ALGORITHMS, *self.plugins):
            raise Refusal("the job names code to run, which its policy's `plugins` does not list")

    def check_permission(self, key: PolicyKey | None, *, is_masked: bool) -> None:
        """Raise `Refusal` unless the policy permits the key that a request declares."""
        match key:
            case PolicyKey.TAKE_PART:
                is_permitted = True
            case PolicyKey.LABEL_COUNTS:
                is_permitted = self.label_counts
            case PolicyKey.HEAD_SUMS:
                is_permitted = self.gives_head_sums(is_masked)
            case PolicyKey.DUPLICATE_COUNTS:
                is_permitted = self.duplicate_counts
            case _:
                raise Refusal("its policy does not cover a request of this kind")
        if not is_permitted:
            raise Refusal(f"its policy keeps back `{key}`")

    def check_job(self, config: Config, site_count: int, *, is_complete: bool) -> None:
        """Raise `Refusal` unless the policy permits a job with these options among this many sites.

        Until the job is complete, the server may not have chosen the model or the head, so those are not checked.
        """
        self.check_algorithm(config.algorithm)
        if self.tasks is not None and config.task not in self.tasks:
            raise Refusal("its policy allows other `tasks` alone")
        if is_complete and self.models is not None and config.model not in self.models:
            raise Refusal("its policy allows other `models` alone")

        # What every job must have.
        if self.secure and not config.secure:
            raise Refusal("its policy demands --secure")
        if site_count < self.min_sites:
            raise Refusal(f"its policy demands {self.min_sites} sites")
        if self.epsilon and config.dp != "sample":
            raise Refusal("its policy demands --dp sample")
        if self.epsilon and config.limit:
            raise Refusal("its policy has an `epsilon`, which --limit would get round")

        # What may leave.
        if config.dedup != "none" and not self.duplicate_counts:
            raise Refusal("its policy keeps back `duplicate_counts`, which --dedup needs")
        if config.logit_adjust and not self.label_counts:
            raise Refusal("its policy keeps back `label_counts`, which --logit-adjust needs")
        trains_embeddings = config.tune == "full" and config.embeddings != "frozen"
        if trains_embeddings and not _allows(self.embedding_updates, config.secure):
            raise Refusal("its policy keeps back `embedding_updates`, which --embeddings trained needs")
        needs_head_sums = is_complete and config.task in ("classify", "tag") and config.solves_head
        if needs_head_sums and not self.gives_head_sums(config.secure):
            raise Refusal("its policy keeps back `head_sums`, which --head-init solved needs")


def read_policy(path: Path) -> Policy:
    """Read a policy.toml. Raise `FedloomError` if it is missing or empty, or has a setting that is not valid."""
    settings = load_toml(path, "policy", remedy="A site joins only with one.")
    if not settings:
        raise FedloomError(f"The policy {path} is empty. Restore it, or write `version = 1` to take the defaults.")
    try:
        return Policy.model_validate(settings)
    except ValidationError as error:
        problem = first_problem(error)
    if problem.is_unknown_key:
        remedy = suggestion(str(problem.key), Policy.model_fields)
        raise FedloomError(f"In {path}: there is no setting {problem.key!r}.{remedy}")
    raise FedloomError(f"In {path}: {problem.key} cannot be {problem.value!r}: {problem.reason}.")


def _allows(when: When, is_secure: bool) -> bool:
    if when == "secure":
        return is_secure
    return when == "always"
