"""Paths as a user gives them, and the default folder where none is given."""

import os
from datetime import datetime
from pathlib import Path

Location = str | os.PathLike[str]


def new_folder(name: str, parent: Path = Path("runs")) -> Path:
    """Return a path at which there is nothing yet, named for the present time. It creates nothing."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    path = parent / stem
    suffix = 1
    while os.path.lexists(path):
        suffix += 1
        path = parent / f"{stem}-{suffix}"
    return path
