"""The `ui` and `report` commands."""

from pathlib import Path
from typing import Annotated

import typer

import fedloom
from fedloom.cli.arguments import Folder, Json, print_result
from fedloom.cli.tables import print_line


def ui(
    runs: Annotated[str, typer.Option(metavar="DIR", help="The folder that holds the runs.")] = "runs",
    port: Annotated[int, typer.Option(metavar="P", min=0, max=65535, help="0 takes any that is free.")] = 8765,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    token: Annotated[bool, typer.Option("--token", hidden=True)] = False,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
) -> None:
    """Serve the dashboard until Ctrl-C."""
    from fedloom.web.server import serve

    def announce(address: str) -> None:
        print(f"The dashboard is at {address}\nCtrl-C closes it, and leaves the runs going.", flush=True)

    serve(Path(runs), host, port, browser, announce)


def report(
    run: Folder,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="A new file. Default: the run's name, here.")] = None,
    rows: Annotated[bool, typer.Option("--rows", help="Also put in the views that quote rows of data.")] = False,
    as_json: Json = False,
) -> None:
    """Write a run's dashboard as one HTML file."""
    from fedloom.web.static_report import write_report

    folder = fedloom.Run(run).path
    file = Path(out or f"{folder.resolve().name}.html").absolute()
    write_report(folder, file, rows)
    print_result({"run": str(folder), "file": str(file)}, as_json, lambda _: print_line(f"Wrote {file}."))
