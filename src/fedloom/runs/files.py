"""Writing that a crash or a full disk cannot leave half done."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedloom.errors import FedloomError

PARTIAL = ".fedloom-partial"  # whatever ends in this is ours to remove


@contextmanager
def writing(path: Path, remedy: str = "") -> Iterator[None]:
    """Put a failure to write in plain words."""
    try:
        yield
    except Exception as error:
        # safetensors and the tokenizers write from Rust, and raise kinds of their own.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        cause = getattr(error, "strerror", None) or str(error)
        is_full = "No space" in cause or "quota" in cause
        action = "The disk is full: free some space" if is_full else "Put that right, or choose another folder"
        raise FedloomError(f"Cannot write {path}: {cause}. {action}{remedy}.") from error


@contextmanager
def exclusive(folder: Path, lock_path: Path) -> Iterator[None]:
    """Be the folder's one writer."""
    lock = FileLock(lock_path, timeout=1)  # a reader holds it for an instant, to see whether the writer is alive
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise FedloomError(f"Another process is writing {folder}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def aside(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or a folder of files; then sync it and rename it to `path`."""
    partial = path.with_name(path.name + PARTIAL)
    _remove(partial)
    try:
        yield partial
        for file in partial.iterdir() if partial.is_dir() else ():
            sync(file)
        sync(partial)
        if path.is_dir():  # no system swaps two full folders in one step, but each file is still whole at all times
            for file in partial.iterdir():
                file.replace(path / file.name)
            sync(path)
        else:
            partial.replace(path)
        sync(path.parent)
    finally:
        _remove(partial)


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    with aside(path) as partial:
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
