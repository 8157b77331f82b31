"""A site's policy: the jobs that it takes, and what may leave it. docs/how-to/site.md describes each setting."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedloom.config import Config, TaskName
from fedloom.config.algorithms import ALGORITHMS
from fedloom.config.policy_keys import PolicyKey
from fedloom.errors import FedloomError, suggestion
from fedloom.privacy.channel import Refusal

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

    def gives_head_sums(self, is_secure: bool) -> bool:
        """The sums hold the number of rows of each label."""
        return _allows(self.head_sums, is_secure) and (self.label_counts or is_secure)

    def check_algorithm(self, algorithm: str) -> None:
        """Refuse any algorithm but fedloom's own and the plug-ins that the policy lists."""
        if algorithm not in ("auto", *ALGORITHMS, *self.plugins):
            raise Refusal("the job names code to run, which its policy's `plugins` does not list")

    def check_permission(self, key: PolicyKey | None, *, is_masked: bool) -> None:
        """Refuse a request unless the policy permits the key that it declares."""
        permitted = {
            PolicyKey.TAKE_PART: True,
            PolicyKey.LABEL_COUNTS: self.label_counts,
            PolicyKey.HEAD_SUMS: self.gives_head_sums(is_masked),
            PolicyKey.DUPLICATE_COUNTS: self.duplicate_counts,
        }
        if key is None or key not in permitted:
            raise Refusal("its policy does not cover a request of this kind")
        if not permitted[key]:
            raise Refusal(f"its policy keeps back `{key}`")

    def check_job(self, config: Config, sites: int, *, is_settled: bool) -> None:
        """Until the job is settled, the model and the head may be left open."""
        self.check_algorithm(config.algorithm)
        trains_embeddings = config.tune == "full" and config.embeddings != "frozen"
        solves_head = is_settled and config.task in ("classify", "tag") and config.solves_head
        faults = {
            "allows other `tasks` alone": self.tasks is not None and config.task not in self.tasks,
            "allows other `models` alone": self.models is not None and is_settled and config.model not in self.models,
            "demands --secure": self.secure and not config.secure,
            f"demands {self.min_sites} sites": sites < self.min_sites,
            "demands --dp sample": self.epsilon and config.dp != "sample",
            "has an `epsilon`, which --limit would get round": self.epsilon and config.limit,
            "keeps back `duplicate_counts`, which --dedup needs": config.dedup != "none" and not self.duplicate_counts,
            "keeps back `label_counts`, which --logit-adjust needs": config.logit_adjust and not self.label_counts,
            "keeps back `embedding_updates`, which --embeddings trained needs": trains_embeddings
            and not _allows(self.embedding_updates, config.secure),
            "keeps back `head_sums`, which --head-init solved needs": solves_head
            and not self.gives_head_sums(config.secure),
        }
        for fault in filter(faults.get, faults):
            raise Refusal(f"its policy {fault}")


def read_policy(path: Path) -> Policy:
    try:
        if not (stored := tomllib.loads(path.read_text(encoding="utf-8-sig"))):
            raise FedloomError(f"The policy {path} is empty. Restore it, or write `version = 1` to take the defaults.")
        return Policy.model_validate(stored)
    except OSError as error:
        raise FedloomError(f"Cannot read the policy {path}: {error.strerror}. A site joins only with one.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            raise FedloomError(
                f"In {path}: there is no setting {key!r}.{suggestion(key, Policy.model_fields)}"
            ) from None
        reason = fault["msg"].replace("Input should be", "it should be")
        raise FedloomError(f"In {path}: {key} cannot be {fault['input']!r}: {reason}.") from None
    except ValueError as error:
        raise FedloomError(f"{path} is not valid TOML in UTF-8: {error}. Correct the file.") from None


def _allows(when: When, is_secure: bool) -> bool:
    return when == "always" or (when == "secure" and is_secure)
