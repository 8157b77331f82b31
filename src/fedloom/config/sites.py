"""The options of a server of real sites. A simulation accepts them, so that one file can serve both."""

from fedloom.config.fields import Options, Scope, option


class SiteOptions(Options):
    """Sites"""

    link: float = option(
        10.0, "MBIT", "The speed of a site's line in Mbit/s, for the forecast of its traffic.", Scope.SERVER, gt=0
    )
    quorum: int | None = option(
        None,
        "N",
        "The sites that `serve` needs. Default: all of them to start, and over half in a round.",
        Scope.SERVER,
        ge=1,
    )
    deadline: float | None = option(
        None,
        "SECONDS",
        "How long a site has for each request, once a quorum has answered. Default: 3600.",
        Scope.SERVER,
        gt=0,
    )
    grace: float | None = option(
        None, "SECONDS", "How long a round waits for a site that is not connected. Default: 60.", Scope.SERVER, ge=0
    )
