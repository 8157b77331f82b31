"""The demo's data, which needs no download: the docstrings of Python's own library, labelled by package."""

import ast
import json
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.models.device import cache_folder
from fedloom.runs.files import atomic_write, make_private_folder, wrap_io_errors

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")
_MIN_WORDS = 4


def write_demo_data() -> Path:
    """Write the rows to a file in the cache, and return its path. The file is kept, so that a demo can be resumed."""
    path = cache_folder() / f"python-{platform.python_version()}" / "docstrings.jsonl"
    with wrap_io_errors(path):
        make_private_folder(path.parent)
        with atomic_write(path) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in docstrings()))
    return path


def docstrings() -> Iterator[dict[str, str]]:
    """Yield a row for the first paragraph of each docstring. The files are parsed, and never imported."""
    library = Path(sysconfig.get_path("stdlib"))
    for package in PACKAGES:
        paths = sorted((library / package).rglob("*.py"))
        if not paths:
            raise FedloomError(f"The demo reads Python's library, but {library} has no source. Use `fedloom train`.")
        for path in paths:
            if "test" in path.relative_to(library).parts:
                continue
            for text in _first_paragraphs(path):
                yield {"text": text, "label": package}


def _first_paragraphs(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            docstring = ast.get_docstring(node) or ""
            words = docstring.partition("\n\n")[0].split()
            if len(words) >= _MIN_WORDS:
                yield " ".join(words)
