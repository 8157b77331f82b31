"""A simulation uses nothing that Windows lacks, unless it tests for it first. Real sites need POSIX.

What each system has is read from the stubs of the standard library that come with mypy.
"""

import ast
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import pytest

import fedloom

PACKAGE = Path(fedloom.__file__).parent
STUBS = Path(str(files("mypy"))) / "typeshed" / "stdlib"
OLDEST_PYTHON = (3, 11)


def defined_names(statements, platform):
    """Yield the names that a stub's statements define on a platform."""
    system = SimpleNamespace(platform=platform, version_info=OLDEST_PYTHON)
    for statement in statements:
        if isinstance(statement, ast.If):
            holds = eval(ast.unparse(statement.test), {"sys": system})
            yield from defined_names(statement.body if holds else statement.orelse, platform)
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.AnnAssign):
            yield statement.target.id
        elif isinstance(statement, ast.Assign):
            yield from (target.id for target in statement.targets)


@cache
def names_in(module, platform):
    """Return the public names of a top-level module of the standard library."""
    for stub in (STUBS / f"{module}.pyi", STUBS / module / "__init__.pyi"):
        if module in sys.stdlib_module_names and stub.is_file():
            statements = ast.parse(stub.read_text(encoding="utf-8")).body
            return {name for name in defined_names(statements, platform) if not name.startswith("_")}
    return set()


def is_posix_only(module, name=None):
    if name is None:
        return bool(names_in(module, "linux")) and not names_in(module, "win32")
    return name in names_in(module, "linux") - names_in(module, "win32")


def is_guard(node):
    if not isinstance(node, ast.If | ast.IfExp):
        return False
    condition = ast.unparse(node.test)
    return "sys.platform" in condition or "hasattr(" in condition


def unguarded_uses(node):
    """Yield the line and the name of each use of something that Windows lacks."""
    if is_guard(node):
        return
    if isinstance(node, ast.Import):
        yield from ((node.lineno, alias.name) for alias in node.names if is_posix_only(alias.name))
    elif isinstance(node, ast.ImportFrom):
        yield from ((node.lineno, alias.name) for alias in node.names if is_posix_only(node.module, alias.name))
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        module = node.value.id
        if module in ("os", "signal") and is_posix_only(module, node.attr):
            yield node.lineno, node.attr
    for child in ast.iter_child_nodes(node):
        yield from unguarded_uses(child)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import resource, fcntl, json, torch", ["resource", "fcntl"]),
        ("from os import getuid, getpid", ["getuid"]),
        ("os.pread(os.open(path, os.O_NOFOLLOW), 1, 0)", ["pread", "O_NOFOLLOW"]),
        ("os.fchmod, os.fsync, signal.SIGKILL, signal.SIGTERM", ["fchmod", "SIGKILL"]),
        ("if sys.platform != 'win32':\n    import resource", []),
        ("os.getuid() if hasattr(os, 'getuid') else 0", []),
    ],
)
def test_the_check_finds_what_windows_lacks(source, expected):
    assert [name for _, name in unguarded_uses(ast.parse(source))] == expected


def test_only_sites_need_posix():
    uses = []
    for path in sorted(PACKAGE.rglob("*.py")):
        if not path.is_relative_to(PACKAGE / "sites"):
            tree = ast.parse(path.read_text(encoding="utf-8"))
            uses += [f"{path.relative_to(PACKAGE)}:{line} {name}" for line, name in unguarded_uses(tree)]
    assert uses == []
