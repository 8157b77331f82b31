"""The commands that `main.py` lists. Each imports torch only when it runs, so that its --help answers at once."""

import json
import os
import sys
import threading
import webbrowser
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import fedloom
from fedloom.api.dedup.options import Counting
from fedloom.api.wording import printable
from fedloom.cli import duplicates, findings, reports
from fedloom.cli.options import with_flags
from fedloom.config import Analyzing, Applying, Config, Dealing, Generating, Reading, validate
from fedloom.errors import FedloomError, counted

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and all else to standard error.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Print no progress.")]
Data = Annotated[list[str] | None, typer.Argument(metavar="DATA", help="A file or a folder; or one a client.")]
File = Annotated[
    str | None, typer.Option("--config", metavar="FILE", help="A TOML file of options. Flags override it.")
]
Out = Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder. Default: a new one under runs/.")]
Folder = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")]
MovedData = Annotated[list[str] | None, typer.Option(metavar="FILE", help="Where each training file is now.")]
MovedVal = Annotated[str | None, typer.Option(metavar="FILE", help="Where the validation file is now.")]
MovedTest = Annotated[str | None, typer.Option(metavar="FILE", help="Where the test file is now.")]
Device = Annotated[str, typer.Option(metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")]


def print_result(result: dict[str, Any], as_json: bool, report: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        report(result)


def demo(out: Out = None, as_json: Json = False, quiet: Quiet = False) -> None:
    from fedloom.api.demo import run_demo

    print_result(run_demo(out, quiet).summary(), as_json, reports.print_run)


@with_flags(Dealing)
def inspect(
    data: Data = None,
    config: File = None,
    save_partition: Annotated[str | None, typer.Option(metavar="FILE", help="Write the deal, for file:PATH.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    found = fedloom.inspect(data, config=config, save_partition=save_partition, **options)
    print_result(found, as_json, reports.print_inspection)


@with_flags(Config)
def train(
    data: Data = None, config: File = None, out: Out = None, as_json: Json = False, quiet: Quiet = False, **options: Any
) -> None:
    print_result(
        fedloom.train(data, config=config, out=out, quiet=quiet, **options).summary(), as_json, reports.print_run
    )


def resume(
    run: Folder,
    rounds: Annotated[int | None, typer.Option(metavar="N", help="How many rounds, from the start.")] = None,
    data: MovedData = None,
    val: MovedVal = None,
    test: MovedTest = None,
    device: Annotated[str | None, typer.Option(metavar="DEVICE", help="Go on on another device.")] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Go on with this many processes.")] = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    moved = {"data": data, "val": val, "test": test}
    resumed = fedloom.resume(run, rounds=rounds, device=device, workers=workers, quiet=quiet, **moved)
    print_result(resumed.summary(), as_json, reports.print_run)


def show(run: Folder, as_json: Json = False) -> None:
    print_result(fedloom.Run(run).summary(), as_json, reports.print_run)


@with_flags(Analyzing)
def analyze(
    run: Folder,
    data: MovedData = None,
    val: MovedVal = None,
    test: MovedTest = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    found = fedloom.Run(run).analyze(data=data, val=val, test=test, quiet=quiet, **options)
    print_result(found, as_json, findings.print_analysis)


@with_flags(Applying)
def evaluate(
    run: Folder,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A labelled file.")],
    device: Device = "auto",
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    print_result(
        fedloom.Run(run).evaluate(data, device=device, quiet=quiet, **options), as_json, reports.print_evaluation
    )


@with_flags(Applying, without=("label", "label_separator", "target"))
def predict(
    run: Folder,
    texts: Annotated[list[str] | None, typer.Argument(metavar="TEXT", help="With none, standard input.")] = None,
    file: Annotated[str | None, typer.Option(metavar="FILE", help="A table, or one text a line.")] = None,
    lines: Annotated[bool, typer.Option("--lines", help="Read one text a line, whatever it looks like.")] = False,
    redact: Annotated[
        bool, typer.Option("--redact", help="Replace each span that a tagger finds by its type.")
    ] = False,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the predictions to a new CSV file.")] = None,
    device: Device = "auto",
    as_json: Json = False,
    **options: Any,
) -> None:
    from fedloom.cli.predictions import print_predictions, write_table

    trained, generating = fedloom.Run(run), {key: options.pop(key) for key in Generating.model_fields}
    if out and os.path.lexists(out):
        raise FedloomError(f"{out} already exists. Give --out a new name.")
    items = _items(trained.path, texts or [], file, validate(Reading, options), lines)
    found = trained.predict(items, device=device, redact=redact, **generating)
    result = {"run": str(trained.path), "predictions": found}
    if out:
        write_table(Path(out), found)
    written = f"Wrote {counted(len(found), 'row')} to {out}."
    print_result(
        result, as_json, (lambda _: print(printable(written))) if out else partial(print_predictions, redacted=redact)
    )


def _items(run: Path, texts: list[str], file: str | None, reading: Reading, lines: bool) -> Sequence[object]:
    """What `predict` was given, as `Run.predict` takes it."""
    from fedloom.api.prompts import items_of
    from fedloom.data.unlabelled import read_texts
    from fedloom.runs.folder import RunFolder

    columns = RunFolder(run).manifest()["sources"][0]
    if texts and file:
        raise FedloomError("There are texts in the arguments and in --file. Give one or the other.")
    if texts in ([], ["-"]):
        if not texts and not file and sys.stdin.isatty():
            raise FedloomError("There is nothing to label. Give texts as arguments, in --file, or on standard input.")
        return items_of(read_texts(file or sys.stdin.buffer.read(), reading, prefer=columns, lines=lines))
    if os.path.isfile(texts[0]):  # noqa: PTH113 - Path raises on a text that is too long for a name
        print(f"Taking the words {texts[0]!r} as a text. To read what that file holds, use --file.", file=sys.stderr)
    if columns.get("pair") and len(texts) % 2:
        raise FedloomError("The run reads pairs of texts. Give two arguments for each, or a table in --file.")
    return list(zip(texts[::2], texts[1::2], strict=True)) if columns.get("pair") else texts


def export(
    run: Folder,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new folder.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="After LoRA, the adapter and not the merged model.")
    ] = False,
    client: Annotated[str | None, typer.Option(metavar="NAME", help="That client's personal model.")] = None,
    as_json: Json = False,
) -> None:
    trained = fedloom.Run(run)
    result = {"run": str(trained.path), "folder": str(trained.export(folder, adapter=adapter, client=client))}
    print_result(
        result,
        as_json,
        lambda _: print(printable(f"Wrote the {'adapter' if adapter else 'model'} to {result['folder']}.")),
    )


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


@with_flags(Counting)
def dedup(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Two or more: one for each party.")],
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="A new folder for the counts. Default: one under runs/.")
    ] = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    print_result(fedloom.dedup(files, out=out, quiet=quiet, **options), as_json, duplicates.print_counts)
