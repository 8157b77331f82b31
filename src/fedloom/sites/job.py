"""What the server asks a site to take part in. It comes with every order, and holds settings alone."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from fedloom.config import Config, DataOptions
from fedloom.config.fields import Scope, declaration, options_in
from fedloom.corpus import Form

SIMULATION_OPTIONS = options_in(Config, Scope.SIMULATION)
SHARED_OPTIONS = options_in(Config, Scope.SHARED)  # all that a job may hold
JOIN_OPTIONS = [key for key in Config.model_fields if declaration(Config, key).site_may_set]
# The server never chooses a site's columns, since the names of the labels may leave the site.
SITE_READ_OPTIONS = [key for key in options_in(Config, Scope.SITE) if key in DataOptions.model_fields]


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
    options = config.model_dump(include=set(SHARED_OPTIONS), exclude_none=True)
    options |= {split: 0.0 for split in ("val", "test") if isinstance(options.get(split), str)}  # the server's files
    unused = ["precision"] * (config.precision != "fp32")  # bf16 is fast on one machine, and very slow on another
    unused += ["threshold", "positive", "patience"] * (options.get("val") == 0)
    return {key: value for key, value in options.items() if key not in unused}
