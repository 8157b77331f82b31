"""What the server asks a site to take part in. It comes with every order, and holds settings alone."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from fedloom.config import Config, ReadOptions
from fedloom.corpus import Form

# For dealing one file to simulated clients, and for what only a simulation can see.
_DEALING = ("data", "sample", "clients", "partition", "label_mix", "clusters", "embedder", "client_column", "workers")
SIMULATED = (*_DEALING, "fault", "duplicates", "canaries", "canary_copies", "baselines", "baseline_clients")
# Each party's own. The server never chooses a site's columns, since the names of the labels may leave it.
READING = (*ReadOptions.model_fields, "tag_map")
MACHINE = ("device", "kernel", "threads", "micro_batch", "checkpointing", "cache_mb")
_SERVERS = ("fork", "fork_round", "new_head", "exclude", "unseen", "quorum", "deadline", "grace")
JOINING = (*READING, *MACHINE, "precision", "model", "task", "limit", "group_column", "split_column")  # join's options
SHARED = frozenset(Config.model_fields) - {*SIMULATED, *READING, *MACHINE, *_SERVERS}


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    run: str = Field(pattern=r"^[0-9a-z-]{1,40}$")
    options: dict[str, Any]
    keys: dict[str, str]  # of the sites that take part, to compare with those that a site has pinned
    # These are settled from the sites' findings.
    form: Form | None = None
    fingerprint: str | None = None
    fewest: int = 0  # the most that any site's `min_sites` is


def shared_options(config: Config) -> dict[str, Any]:
    options = config.model_dump(include=set(SHARED), exclude_none=True)
    options |= {split: 0.0 for split in ("val", "test") if isinstance(options.get(split), str)}  # the server's files
    unused = ["precision"] * (config.precision != "fp32")  # bf16 is fast on one machine, and very slow on another
    unused += ["threshold", "positive", "patience"] * (options.get("val") == 0)
    return {key: value for key, value in options.items() if key not in unused}
