"""The public functions. Each imports what it needs only once FLARE is known to be installed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedloom.api.run import Run
from fedloom.runs.locations import Location
from fedloom.sites.pki.kit import open_kit, require_flare

Names = str | Iterable[str]


def provision(
    out: Location,
    *,
    server: str | None = None,
    sites: Names = (),
    sign: Iterable[Location] = (),
    add: Names = (),
    remove: Names = (),
    renew: Names = (),
    request: str | None = None,
    days: int = 365,
) -> dict[str, Any]:
    """Write a federation's kits, or change its members. It returns what `fedloom provision --json` prints.

    With `request`, a site makes its own keys in `out`, and a request that the coordinator passes to `sign`.
    """
    require_flare()
    from fedloom.sites.pki.provision import Changes, provision_kits

    files = [Path(each) for each in ([sign] if isinstance(sign, str | os.PathLike) else sign)]
    changes = Changes(server, _names(sites), _names(add), _names(remove), _names(renew), files, request, days)
    return provision_kits(Path(out).absolute(), changes)


def serve(
    kit: Location, *, config: Location | None = None, out: Location | None = None, quiet: bool = False, **options: Any
) -> Run:
    """Fine-tune a model across the sites of a federation. `config` and `options` are those of `train`.

    It goes on with a run that the same call left unfinished.
    """
    require_flare()
    own = open_kit(kit, is_server=True)
    from fedloom.sites.server.serve import serve_run

    return Run(serve_run(own, config, out, quiet, options))


def join(
    kit: Location,
    data: Location,
    *,
    out: Location | None = None,
    alone: bool = True,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Take part in one run as a site, and return the site's own folder, with the final model and its report.

    `options` say how to read `data`, where the model is and how to compute. With `alone` the report compares the
    shared model with one that the site trains by itself.
    """
    require_flare()
    from fedloom.sites.site.supervisor import supervise

    return Run(supervise(open_kit(kit, is_server=False), data, out, alone, quiet, options))


def _names(given: Names) -> list[str]:
    return [name.strip() for name in given.split(",")] if isinstance(given, str) else list(given)
