"""Checks of who can read what was written."""

import os
import stat
from contextlib import contextmanager


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def modes(folder):
    """The permissions of everything below a folder, by relative path."""
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


def open_to_others(folder):
    return {name: oct(mode) for name, mode in modes(folder).items() if mode & 0o077}
