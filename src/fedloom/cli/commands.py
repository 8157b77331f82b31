"""The commands that `main.py` lists. Each imports torch only when it runs, so that its --help answers at once."""

from typing import Annotated, Any

import typer

import fedloom
from fedloom.cli import print_analysis, print_dedup, print_run
from fedloom.cli.arguments import (
    Data,
    Device,
    File,
    Folder,
    Json,
    MovedData,
    MovedTest,
    MovedVal,
    Out,
    Quiet,
    print_result,
)
from fedloom.cli.flags import with_flags
from fedloom.config import AnalysisOptions, Config, DataOptions, PredictOptions
from fedloom.deduplication.options import DedupOptions
from fedloom.reporting.format import printable


def demo(out: Out = None, as_json: Json = False, quiet: Quiet = False) -> None:
    from fedloom.api.demo import run_demo

    print_result(run_demo(out, quiet).summary(), as_json, print_run.print_run)


@with_flags(DataOptions)
def inspect(
    data: Data = None,
    config: File = None,
    save_partition: Annotated[str | None, typer.Option(metavar="FILE", help="Write the deal, for file:PATH.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    found = fedloom.inspect(data, config=config, save_partition=save_partition, **options)
    print_result(found, as_json, print_run.print_inspection)


@with_flags(Config)
def train(
    data: Data = None, config: File = None, out: Out = None, as_json: Json = False, quiet: Quiet = False, **options: Any
) -> None:
    print_result(
        fedloom.train(data, config=config, out=out, quiet=quiet, **options).summary(), as_json, print_run.print_run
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
    print_result(resumed.summary(), as_json, print_run.print_run)


def show(run: Folder, as_json: Json = False) -> None:
    print_result(fedloom.Run(run).summary(), as_json, print_run.print_run)


@with_flags(AnalysisOptions)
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
    print_result(found, as_json, print_analysis.print_analysis)


@with_flags(PredictOptions)
def evaluate(
    run: Folder,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A labelled file.")],
    device: Device = "auto",
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    print_result(
        fedloom.Run(run).evaluate(data, device=device, quiet=quiet, **options), as_json, print_run.print_evaluation
    )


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


@with_flags(DedupOptions)
def dedup(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Two or more: one for each party.")],
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="A new folder for the counts. Default: one under runs/.")
    ] = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    print_result(fedloom.dedup(files, out=out, quiet=quiet, **options), as_json, print_dedup.print_counts)
