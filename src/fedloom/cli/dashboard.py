"""The `ui` and `report` commands."""

import os
import sys
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

import fedloom
from fedloom.api.wording import printable
from fedloom.cli.arguments import Folder, Json, print_result


def ui(
    runs: Annotated[str, typer.Option(metavar="DIR", help="The folder that holds the runs.")] = "runs",
    port: Annotated[int, typer.Option(metavar="P", min=0, max=65535, help="0 takes any that is free.")] = 8765,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[bool, typer.Option("--token", help="Need a token on loopback too, on a shared machine.")] = False,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
) -> None:
    from fedloom.web.server import serve

    def announce(address: str) -> None:
        print(f"The dashboard is at {address}\nCtrl-C closes it, and leaves the runs going.", flush=True)
        # With no desktop, the browser would be a text one that takes over the terminal.
        if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()):
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    serve(Path(runs), host, port, token, announce)


def report(
    run: Folder,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="A new file. Default: the run's name, here.")] = None,
    rows: Annotated[bool, typer.Option("--rows", help="Also put in the views that quote rows of data.")] = False,
    as_json: Json = False,
) -> None:
    from fedloom.web.report import write_report

    folder = fedloom.Run(run).path
    file = Path(out or f"{folder.resolve().name}.html").absolute()
    write_report(folder, file, rows)
    print_result({"run": str(folder), "file": str(file)}, as_json, lambda _: print(printable(f"Wrote {file}.")))
