"""Train across real sites. Each function imports what it needs only once FLARE is known to be installed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedloom.api.run import Run
from fedloom.models.process_settings import borrowing_process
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
    """Write a federation's kits, or change its members.

    Names of sites are given as a list, or as one string with commas.

    Args:
        out: The folder of the federation's kits, or with `request` that of one site's keys.
        server: The address at which the sites reach the server, as HOST or HOST:PORT.
        sites: The sites of a new federation.
        sign: Files of requests, from sites that made their own keys.
        add: Sites to add to the federation.
        remove: Sites to remove from it.
        renew: Sites, or `server`, that get new certificates.
        request: A site's name. The site then makes its own keys, and a request that the coordinator passes to `sign`.
        days: How long new certificates are valid.

    Returns:
        What `fedloom provision --json` prints.
    """
    require_flare()
    from fedloom.sites.pki.provision import Changes, provision_kits

    if isinstance(sign, str | os.PathLike):
        sign = [sign]
    files = [Path(file) for file in sign]
    changes = Changes(server, _names(sites), _names(add), _names(remove), _names(renew), files, request, days)
    return provision_kits(Path(out).absolute(), changes)


@borrowing_process()
def serve(
    kit: Location, *, config: Location | None = None, out: Location | None = None, quiet: bool = False, **options: Any
) -> Run:
    """Fine-tune a model across the sites of a federation. It resumes a run that the same call left unfinished.

    Args:
        kit: The server's kit, from `provision`.
        config: A TOML file of options.
        out: A folder for the run: a new one, or that of the run to resume.
        quiet: Print no progress.
        **options: The flags of `fedloom serve`, with underscores. They override the ones in `config`.

    Returns:
        The server's run, once it has ended.
    """
    require_flare()
    server_kit = open_kit(kit, is_server=True)
    from fedloom.sites.server.serve import serve_run

    return Run(serve_run(server_kit, config, out, quiet, options))


def join(
    kit: Location,
    data: Location,
    *,
    out: Location | None = None,
    alone: bool = True,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Take part in one run as a site.

    Args:
        kit: The site's kit, from `provision`.
        data: The path of the site's own rows.
        out: A folder for the site's report and its copy of the model.
        alone: Also train a model on this site's rows alone, and compare the shared model with it in the report.
        quiet: Print no progress.
        **options: The flags of `fedloom join`, with underscores: how to read `data`, where the model is, and how to
            compute.

    Returns:
        The site's own folder, with the final model and its report.
    """
    require_flare()
    from fedloom.sites.site.supervisor import supervise

    return Run(supervise(open_kit(kit, is_server=False), data, out, alone, quiet, options))


def _names(given: Names) -> list[str]:
    if isinstance(given, str):
        return [name.strip() for name in given.split(",")]
    return list(given)
