"""The entry point. It loads only the command that is named, so that --help answers at once."""

import io
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

import fedloom
from fedloom.api.wording import printable
from fedloom.errors import FedloomError

COMMANDS = {
    "demo": "Make a whole run on built-in data.",
    "inspect": "Show how a file is read and dealt to clients.",
    "train": "Fine-tune a model across simulated clients.",
    "resume": "Go on from a run's last checkpoint.",
    "show": "Summarise a run, finished or not.",
    "analyze": "Look closer at a run's updates and its clients' texts.",
    "evaluate": "Score a run's best model on a file.",
    "predict": "Label, tag or answer texts with a run's best model.",
    "export": "Write a run's best model for transformers.",
    "study": "Make a grid of runs and report on it, from a recipe or a file.",
    "ui": "Open the dashboard: start, watch and compare runs.",
    "report": "Write a run's dashboard as one HTML file.",
    "dedup": "Count each party's duplicates across all parties, privately.",
    "provision": "Write the kits of a federation of real sites, or change its members.",
    "serve": "Fine-tune a model across real sites.",
    "join": "Take part in a run as a site.",
}
_MODULES = {  # where a command is, if not in commands.py
    "predict": "predict",
    "study": "studies",
    "ui": "dashboard",
    "report": "dashboard",
    "provision": "sites",
    "serve": "sites",
    "join": "sites",
}


def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Fine-tune a pretrained language model across parties that cannot pool their text."""
    if version or not context.invoked_subcommand:
        print(fedloom.__version__ if version else context.get_help())
        raise typer.Exit


def _app(arguments: list[str]) -> typer.Typer:
    named = next((argument for argument in arguments if not argument.startswith("-")), None)
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if named else None,  # its panels sort a command's many flags, and are slow to import
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_root)
    for name, summary in COMMANDS.items():
        module = f"fedloom.cli.{_MODULES.get(name, 'commands')}"
        command = getattr(import_module(module), name) if name == named else lambda: None
        app.command(name, help=summary)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's request to stop is a Ctrl-C
    try:
        sys.exit(_app(sys.argv[1:])(prog_name="fedloom", standalone_mode=False))
    except (FedloomError, typer.TyperException) as error:
        message = getattr(error, "format_message", error.__str__)()
        if not isinstance(error, FedloomError):
            message += (" " if message.endswith((".", "?")) else ". ") + "--help lists what is accepted."
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(2)
