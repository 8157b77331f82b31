"""The `study` command."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import fedloom
from fedloom.cli.arguments import Json, Quiet, print_result
from fedloom.cli.flags import with_flags
from fedloom.cli.tables import print_line, print_paragraph, print_rows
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
    jobs: Annotated[int | None, typer.Option(metavar="N", help="Runs at a time. Default: one per GPU or core.")] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Only check it, and say how long it takes.")] = False,
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Run a study or estimate its time, or list the recipes. Exit with 1 if any of its jobs has failed."""
    if listing:
        print_result(_list_recipes(name), as_json, _print_recipes)
        return
    if name is None:
        raise FedloomError("Name a recipe or a study's file. `fedloom study --list` gives the recipes.")
    options["size"] = size
    options["seeds"] = _parse_seeds(seeds)
    result = fedloom.study(name, data=data, out=out, jobs=jobs, estimate=estimate, quiet=quiet, **options)
    print_result(result, as_json, _print_estimate if estimate else _print_study)
    if result.get("failed"):
        raise typer.Exit(1)


def _parse_seeds(seeds: str | None) -> list[int] | None:
    if seeds is None:
        return None
    if not re.fullmatch(r"[0-9]+( *, *[0-9]+)*", seeds):
        raise FedloomError(f"--seeds cannot be {seeds!r}: give whole numbers, as in 0,1,2.")
    return [int(seed) for seed in seeds.split(",")]


def _list_recipes(name: str | None) -> dict[str, Any]:
    """Return the named recipe, or all recipes, with the files that each needs."""
    from fedloom.studies.spec import find_spec_file, read_spec, recipes

    paths = [find_spec_file(name)] if name else recipes()
    entries = []
    for path in paths:
        paper_spec = read_spec(path, "paper")
        quick_spec = read_spec(path, "quick")
        files = {file: f"{source} (for --size paper)" for file, source in paper_spec.files.items()}
        files |= quick_spec.files  # those that both sizes need lose the remark
        entries.append({"name": path.stem, "title": paper_spec.title, "files": files, "path": str(path)})
    return {"recipes": entries}


def _print_recipes(result: dict[str, Any]) -> None:
    recipes = result["recipes"]
    width = max(len(recipe["name"]) for recipe in recipes)
    for recipe in recipes:
        print_line(f"{recipe['name']:{width}}  {recipe['title']}")
    if len(recipes) > 1:
        print_paragraph(["`fedloom study --list NAME` says which files one needs, and where they are published."])
        return
    (recipe,) = recipes
    print_paragraph(f"{file} is {source}." for file, source in recipe["files"].items())
    print_paragraph([f"To change it, copy {recipe['path']}."])


def _print_estimate(result: dict[str, Any]) -> None:
    remaining = counted(result["jobs"] - result["done"], "job")
    print_line(f"{remaining} to do, in roughly {format_duration(result['seconds'])}.")


def _print_study(result: dict[str, Any]) -> None:
    from fedloom.studies.tables import describe_figures, table_cells

    for table in result["tables"]:
        if table["title"]:
            print_paragraph([table["title"]])
        titles, *rows = table_cells(table)
        print_rows(titles, rows)
    print_paragraph([describe_figures(result["seeds"]), f"The report is {result['study']}/report.md."])
    runs_folder = shlex.quote(str(Path(result["study"]).parent))
    print_line(f"To look at each run: fedloom ui --runs {runs_folder}")
    failures = [f"{job['title']}: {job['error']}" for job in result["failed"]]
    if failures:
        heading = f"{counted(len(failures), 'job')} failed. Each has a log in jobs/, and the same command tries again."
        print_paragraph([heading, *failures])
