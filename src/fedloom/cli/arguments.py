"""The arguments that several commands share, and the choice between JSON and text that --json makes."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and all else to standard error.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Print no progress.")]
Data = Annotated[list[str] | None, typer.Argument(metavar="DATA", help="A file or a folder, or one for each client.")]
File = Annotated[
    str | None, typer.Option("--config", metavar="FILE", help="A TOML file of options. Flags override it.")
]
Out = Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder. Default: a new one under runs/.")]
Folder = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")]
MovedData = Annotated[list[str] | None, typer.Option(metavar="FILE", help="Where each training file is now.")]
MovedVal = Annotated[str | None, typer.Option(metavar="FILE", help="Where the validation file is now.")]
MovedTest = Annotated[str | None, typer.Option(metavar="FILE", help="Where the test file is now.")]
Device = Annotated[str, typer.Option(metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]


def print_result(result: dict[str, Any], as_json: bool, print_text: Callable[[dict[str, Any]], None]) -> None:
    """Print a command's result as one JSON object, or else with `print_text`."""
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        print_text(result)
