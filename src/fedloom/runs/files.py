"""Write files that only their owner can read, and that a crash or a full disk cannot leave half written."""

import contextlib
import errno
import json
import os
import shutil
import sys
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

    def open_with_private_mode(name: str, flags: int) -> int:
        return os.open(name, flags, PRIVATE_FILE)

    return open(path, mode, opener=open_with_private_mode)


@contextmanager
def hold_lock(lock_path: Path, seconds: float, busy_message: str) -> Iterator[None]:
    """Hold a file lock. Raise `FedloomError` with `busy_message` if another process keeps it for `seconds`."""
    lock = FileLock(lock_path, timeout=seconds, mode=PRIVATE_FILE)
    with wrap_io_errors(lock_path.parent):
        try:
            lock.acquire()
        except Timeout:
            raise FedloomError(busy_message) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_folder(folder: Path, lock_path: Path) -> Iterator[None]:
    """Lock a folder against other writers, and close it to other accounts. It is created if it is missing."""
    with wrap_io_errors(folder):
        make_private_folder(folder)
        # Another account's folder, such as a container's volume, keeps its mode. The files in it are still private.
        with contextlib.suppress(PermissionError):
            folder.chmod(PRIVATE_FOLDER)
    busy_message = f"Another process is writing {folder}. Wait for it, or stop it."
    # A reader holds the lock for an instant, to see whether the writer is alive.
    with hold_lock(lock_path, seconds=1, busy_message=busy_message):
        yield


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
        if path.is_dir():
            _move_contents(partial, path)
        else:
            partial.replace(path)
        sync(path.parent)
    finally:
        _remove(partial)


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    """Write a private JSON file, whole or not at all."""
    text = json.dumps(value, indent=indent, allow_nan=False) + "\n"
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def append_json_line(file: BinaryIO, value: object, *, allow_nan: bool = False) -> None:
    """Append one line of JSON to an open file, and flush it to the disk."""
    file.write(json.dumps(value, allow_nan=allow_nan).encode() + b"\n")
    file.flush()
    os.fsync(file.fileno())


def complete_lines(path: Path) -> list[bytes]:
    """Return a file's lines, without a last one that a crash has torn. A missing file has none."""
    if not path.exists():
        return []
    return path.read_bytes().split(b"\n")[:-1]


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's entries, to the disk."""
    if sys.platform != "win32":
        flags = os.O_RDONLY
    elif path.is_dir():
        return  # Windows cannot open a folder
    else:
        flags = os.O_RDWR  # and it flushes only a file that is open for writing
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move_contents(source: Path, target: Path) -> None:
    """Move a folder's entries over another's. No system swaps two full folders at once, but each file stays whole."""
    for entry in source.iterdir():
        if entry.is_dir():
            _remove(target / entry.name)
        entry.replace(target / entry.name)
    sync(target)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
