"""A run that needs no data download: the docstrings of Python's own library, labelled by package."""

import ast
import json
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from fedloom.api.run import Run
from fedloom.api.train import train
from fedloom.errors import FedloomError
from fedloom.models.device import cache_folder
from fedloom.runs.files import atomic_write, make_private_folder, wrap_io_errors

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")


def docstrings() -> Iterator[dict[str, str]]:
    """The first paragraph of each. The files are parsed, never imported."""
    library = Path(sysconfig.get_path("stdlib"))
    for package in PACKAGES:
        if not (paths := sorted((library / package).rglob("*.py"))):
            raise FedloomError(f"The demo reads Python's library, but {library} has no source. Use `fedloom train`.")
        for path in paths:
            if "test" in path.relative_to(library).parts:
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    words = (ast.get_docstring(node) or "").partition("\n\n")[0].split()
                    if len(words) >= 4:
                        yield {"text": " ".join(words), "label": package}


def run_demo(out: str | None, quiet: bool) -> Run:
    data = cache_folder() / f"python-{platform.python_version()}" / "docstrings.jsonl"  # kept, so that a demo resumes
    with wrap_io_errors(data):
        make_private_folder(data.parent)
        with atomic_write(data) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in docstrings()))
    return train(data, out=out, quiet=quiet, clients=5, rounds=2, max_length=32)
