"""The job that the server asks a site to take part in, and the options that it may hold."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from fedloom.config import Config, DataOptions
from fedloom.config.fields import Scope, declaration, options_in
from fedloom.config.releases import FIRST_RELEASE
from fedloom.corpus import Form

SIMULATION_OPTIONS = options_in(Config, Scope.SIMULATION)
SHARED_OPTIONS = options_in(Config, Scope.SHARED)  # all that a job may hold
JOIN_OPTIONS = [key for key in Config.model_fields if declaration(Config, key).site_may_set]
# The server never chooses a site's columns, since the names of the labels may leave the site.
SITE_READ_OPTIONS = [key for key in options_in(Config, Scope.SITE) if key in DataOptions.model_fields]


class Job(BaseModel):
    """The settings of a run, which come with every request. A job holds no code and names no file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    run: str = Field(pattern=r"^[0-9a-z-]{1,40}$")
    options: dict[str, Any]
    keys: dict[str, str]  # each participating site's public key, to compare with those that a site has pinned
    # The server completes the job with these once it has each site's `SiteInfo`.
    form: Form | None = None
    fingerprint: str | None = None  # of the server's copy of the model
    fewest: int = 0  # the largest `min_sites` in any site's policy

    @property
    def options_with_release(self) -> dict[str, Any]:
        """The options, with the release whose defaults apply. A run that fedloom 0.1 began names none."""
        return {"defaults": FIRST_RELEASE} | self.options


def shared_options(config: Config) -> dict[str, Any]:
    """Return the options that the server sends to the sites."""
    options = config.model_dump(include=set(SHARED_OPTIONS), exclude_none=True)
    for split in ("val", "test"):
        is_servers_file = isinstance(options.get(split), str)
        if is_servers_file:
            options[split] = 0.0
    if config.precision != "fp32":
        options.pop("precision", None)  # bf16 is fast on one machine, and very slow on another
    if options.get("val") == 0:
        for key in ("threshold", "positive", "patience"):  # these need validation rows
            options.pop(key, None)
    return options
