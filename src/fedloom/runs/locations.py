"""Paths as a user gives them, and the folder that is taken where none is given."""

import os
from datetime import datetime
from itertools import count
from pathlib import Path

Location = str | os.PathLike[str]


def new_folder(name: str, parent: Path = Path("runs")) -> Path:
    """A path at which there is nothing yet, named for the present time."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (parent / (stem if n == 1 else f"{stem}-{n}") for n in count(1))
    return next(path for path in paths if not os.path.lexists(path))
