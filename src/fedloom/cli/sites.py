"""The commands for real sites, and what they print."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import fedloom
from fedloom.cli import print_run
from fedloom.cli.arguments import File, Json, Out, Quiet, print_result
from fedloom.cli.flags import with_flags
from fedloom.cli.tables import grid, paragraph, say
from fedloom.config import Config
from fedloom.errors import counted, quoted_list
from fedloom.reporting.format import roles
from fedloom.sites.job import JOIN_OPTIONS

Kit = Annotated[str, typer.Argument(metavar="KIT", help="A folder that `provision` wrote.")]


def provision(
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder of the kits; with --request, of the site's own.")],
    server: Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Where sites reach the server.")] = None,
    sites: Annotated[str | None, typer.Option(metavar="A,B,...", help="The sites of a new federation.")] = None,
    add: Annotated[str | None, typer.Option(metavar="A,B,...", help="Sites to add to the federation in --out.")] = None,
    remove: Annotated[str | None, typer.Option(metavar="A,B,...", help="Sites to turn away from now on.")] = None,
    renew: Annotated[str | None, typer.Option(metavar="A,B,...", help="Sites, or `server`, to certify anew.")] = None,
    request: Annotated[str | None, typer.Option(metavar="NAME", help="At a site: make keys and a request.")] = None,
    sign: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Add the site that sent this request.")] = None,
    days: Annotated[int, typer.Option(metavar="N", help="How long the new certificates last.")] = 365,
    as_json: Json = False,
) -> None:
    members = {"sites": sites or (), "add": add or (), "remove": remove or (), "renew": renew or ()}
    done = fedloom.provision(out, server=server, sign=sign or (), request=request, days=days, **members)
    print_result(done, as_json, _print_kits)


@with_flags(Config)
def serve(
    kit: Kit, config: File = None, out: Out = None, as_json: Json = False, quiet: Quiet = False, **options: Any
) -> None:
    print_result(
        fedloom.serve(kit, config=config, out=out, quiet=quiet, **options).summary(), as_json, print_run.print_run
    )


@with_flags(Config, without=tuple(key for key in Config.model_fields if key not in JOIN_OPTIONS or key == "model"))
def join(
    kit: Kit,
    data: Annotated[str, typer.Option(metavar="FILE", help="The site's rows: a file or a folder.")],
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run's model, if it is not in the cache.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="For the model and report. Default: in KIT/runs.")
    ] = None,
    alone: Annotated[bool, typer.Option(help="At the end, train alone too, to compare.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would leave the site, and stop.")] = False,
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    if dry_run:
        from fedloom.sites.site import dry_run as approval

        print_result(approval.dry_run(kit, data, options | {"model": model}), as_json, _print_approval)
    else:
        run = fedloom.join(kit, data, out=out, alone=alone, quiet=quiet, model=model, **options)
        print_result(run.summary(), as_json, print_run.print_run)


def _print_kits(done: dict[str, Any]) -> None:
    if "request" in done:
        say(f"Send {done['request']} to the coordinator. The keys beside it stay here.")
        say("Put the files that come back into the same folder.")
        return
    kits = Path(done["kits"])
    say(f"The federation in {kits} has the sites {quoted_list(done['sites'], 20)}, and its server at {done['server']}.")
    for name in done["added"]:
        say(f"Send {kits / name} to {name}, by a way that no one else can read or change.")
    for name in done["renewed"]:
        say(f"Copy tls.crt and kit.json, and nothing else, from {kits / name} into the kit that {name} uses.")
    if done["added"] and len(done["added"]) < len(done["sites"]):
        say("For --secure and --dedup, each other site needs the new kit.json from its folder here.")
    say(f"Keep {kits / 'authority'} safe and offline: it can admit any site.")
    say(f"Start the server, or start it again, with: fedloom serve {shlex.quote(str(kits / 'server'))}")


def _print_approval(found: dict[str, Any]) -> None:
    policy, columns = found["policy"], roles(found["columns"])
    say(f"The site {found['site']!r} would connect to {found['server']}, and to nothing else.")
    say(f"Its peers, whose letters the server carries: {quoted_list(found['peers'], 20) or 'none'}.")
    held = f"It holds {counted(found['rows'], 'row')} for the task {found['task']} in {found['source']}"
    say(f"{held}: {columns}." if columns else f"{held}.")
    grid(["Label", "Count"], list(found["labels"].items()))
    paragraph(["What would leave it:", *(f"- {each['what']}: {each['when']}." for each in found["leaves"])])
    limits = {key: policy[key] for key in ("models", "tasks")}
    demands = [
        f"It takes only the {key} {quoted_list(names, 20)}." for key, names in limits.items() if names is not None
    ]
    demands += [f"It runs no code from the server, and of its own plugins {quoted_list(policy['plugins']) or 'none'}."]
    demands += [f"It demands {policy['min_sites']} sites."] * (policy["min_sites"] > 1)
    if policy["epsilon"]:
        demands += [f"It has spent ε = {found['epsilon_spent']:.3g} of its total of {policy['epsilon']:g}."]
    paragraph([*demands, *found["notes"], "Nothing was sent. policy.toml in the kit changes these terms."])
