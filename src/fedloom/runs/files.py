"""Write files that only their owner can read, and that a crash or a full disk cannot leave half written."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from filelock import FileLock, Timeout

from fedloom.errors import DamagedFileError, FedloomError, as_os_error

PARTIAL = ".fedloom-partial"  # whatever ends in this is ours to remove
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700


@contextmanager
def wrap_io_errors(path: Path, remedy: str = "") -> Iterator[None]:
    """Turn a failure to write `path` into a `FedloomError` that names the cause."""
    try:
        yield
    except Exception as error:
        cause = as_os_error(error)
        if cause is None:
            raise
        if cause.errno in (errno.ENOSPC, errno.EDQUOT):
            action = "The disk is full: free some space"
        else:
            action = "Put that right, or choose another folder"
        raise FedloomError(f"Cannot write {path}: {cause.strerror or cause}. {action}{remedy}.") from error


def damaged(path: Path, cause: object) -> DamagedFileError:
    """Return the error for a stored file that cannot be used."""
    return DamagedFileError(f"{path} is damaged or missing: {cause}.", "Restore it from a copy, or train again.")


def make_private_folder(path: Path) -> None:
    """Create a folder and its missing parents, for their owner alone. Existing folders keep their modes."""
    if not path.parent.exists():
        make_private_folder(path.parent)
    path.mkdir(PRIVATE_FOLDER, exist_ok=True)


def open_private(path: Path, mode: Literal["wb", "xb", "ab", "a+b"]) -> BinaryIO:
    """Open a file for writing. If it is new, only its owner can read it."""
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE))


@contextmanager
def lock_folder(folder: Path, lock_path: Path) -> Iterator[None]:
    """Lock a folder against other writers, and close it to other accounts. It is created if it is missing."""
    # A reader holds the lock for an instant, to see whether the writer is alive.
    lock = FileLock(lock_path, timeout=1, mode=PRIVATE_FILE)
    with wrap_io_errors(folder):
        make_private_folder(folder)
        # Another account's folder, such as a container's volume, keeps its mode. The files in it are still private.
        with contextlib.suppress(PermissionError):
            folder.chmod(PRIVATE_FOLDER)
        try:
            lock.acquire()
        except Timeout:
            raise FedloomError(f"Another process is writing {folder}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield an empty private file to write. Then sync it, and rename it to `path`."""
    partial = path.with_name(path.name + PARTIAL)
    _remove(partial)
    try:
        partial.touch(PRIVATE_FILE, exist_ok=False)
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        _remove(partial)


@contextmanager
def atomic_folder(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill with files. Then sync them, and move them to `path`.

    The folder and its files are private. With `shared`, they get the modes that the umask allows.
    """
    partial = path.with_name(path.name + PARTIAL)
    _remove(partial)
    try:
        partial.mkdir(0o777 if shared else PRIVATE_FOLDER)
        file_mode = partial.stat().st_mode & 0o666  # the umask has been applied to the folder's mode
        yield partial
        for file in partial.iterdir():
            if file.is_file():
                file.chmod(file_mode)  # libraries choose modes of their own
            sync(file)
        sync(partial)
        if path.is_dir():  # no system swaps two full folders in one step, but each file is still whole at all times
            for file in partial.iterdir():
                if file.is_dir():
                    _remove(path / file.name)
                file.replace(path / file.name)
            sync(path)
        else:
            partial.replace(path)
        sync(path.parent)
    finally:
        _remove(partial)


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n", encoding="utf-8")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
