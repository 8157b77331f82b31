"""The command `study`."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import fedloom
from fedloom.cli.arguments import Json, Quiet, print_result
from fedloom.cli.flags import with_flags
from fedloom.cli.tables import grid, paragraph, say
from fedloom.config import Config
from fedloom.errors import FedloomError, counted
from fedloom.reporting.format import format_duration


@with_flags(Config, without=("data", "seed", "quorum", "deadline", "grace"))
def study(
    name: Annotated[str | None, typer.Argument(metavar="NAME|FILE", help="A recipe, or a TOML file.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the recipes, and the files that each needs.")] = False,
    data: Annotated[str | None, typer.Option(metavar="DIR", help="Where its paths start. Default: its folder.")] = None,
    size: Annotated[str, typer.Option(metavar="quick|paper", help="paper has the published settings.")] = "quick",
    seeds: Annotated[str | None, typer.Option(metavar="A,B,...", help="Default: the study's.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The study's folder. Default: under runs/.")] = None,
    jobs: Annotated[int | None, typer.Option(metavar="N", help="Runs at a time. Default: one a GPU or core.")] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Only check it, and say how long it takes.")] = False,
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    if listing:
        print_result(_recipes(name), as_json, _print_recipes)
        return
    if name is None:
        raise FedloomError("Name a recipe or a study's file. `fedloom study --list` gives the recipes.")
    if seeds is not None and not re.fullmatch(r"[0-9]+( *, *[0-9]+)*", seeds):
        raise FedloomError(f"--seeds cannot be {seeds!r}: give whole numbers, as in 0,1,2.")
    options |= {"size": size, "seeds": seeds and [int(seed) for seed in seeds.split(",")]}
    found = fedloom.study(name, data=data, out=out, jobs=jobs, estimate=estimate, quiet=quiet, **options)
    print_result(found, as_json, _print_estimate if estimate else _print_study)
    if found.get("failed"):
        raise typer.Exit(1)


def _recipes(only: str | None) -> dict[str, Any]:
    from fedloom.studies.spec import find, read_spec, recipes

    def entry(path: Path) -> dict[str, Any]:
        design, quick = read_spec(path, "paper"), read_spec(path, "quick").files
        files = {name: source + " (for --size paper)" * (name not in quick) for name, source in design.files.items()}
        return {"name": path.stem, "title": design.title, "files": files | quick, "path": str(path)}

    return {"recipes": list(map(entry, [find(only)] if only else recipes()))}


def _print_recipes(found: dict[str, Any]) -> None:
    recipes = found["recipes"]
    width = max(len(each["name"]) for each in recipes)
    for each in recipes:
        say(f"{each['name']:{width}}  {each['title']}")
    if len(recipes) > 1:
        paragraph(["`fedloom study --list NAME` says which files one needs, and where they are published."])
    else:
        paragraph(f"{name} is {source}." for name, source in recipes[0]["files"].items())
        paragraph([f"To change it, copy {recipes[0]['path']}."])


def _print_estimate(found: dict[str, Any]) -> None:
    say(f"{counted(found['jobs'] - found['done'], 'job')} to do, in roughly {format_duration(found['seconds'])}.")


def _print_study(found: dict[str, Any]) -> None:
    from fedloom.studies.tables import cells, method

    for table in found["tables"]:
        paragraph(filter(None, [table["title"]]))
        titles, *rows = cells(table)
        grid(titles, rows)
    paragraph([method(found["seeds"]), f"The report is {found['study']}/report.md."])
    say(f"To look at each run: fedloom ui --runs {shlex.quote(str(Path(found['study']).parent))}")
    if failed := [f"{each['title']}: {each['error']}" for each in found["failed"]]:
        paragraph(
            [
                f"{counted(len(failed), 'job')} failed. Each has a log in jobs/, and the same command tries again.",
                *failed,
            ]
        )
