"""Find damage to what a run leaves when it ends: its results, and the files of its model and adapter."""

import hashlib
from pathlib import Path

import xxhash

from fedloom.errors import DamagedFileError
from fedloom.reasons import StopReason
from fedloom.runs.files import damaged
from fedloom.runs.folder import RunFolder


def checksums_of(path: Path) -> dict[str, str]:
    """Return the checksum of each file in a folder, by its path within that folder."""
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return {file.relative_to(path).as_posix(): _checksum(file) for file in files}


def has_checksums(folder: RunFolder, path: Path) -> bool:
    """Return whether run.json has checksums for the run's model/ or adapter/. fedloom 0.1 recorded none."""
    return path.name in folder.manifest().get("checksums", {})


def model_damage(folder: RunFolder, path: Path) -> DamagedFileError | None:
    """Return the error for the first file of the run's model/ or adapter/ that is missing or has changed."""
    if not path.is_dir():
        return damaged(path, "there is no such folder")
    recorded = folder.manifest().get("checksums", {})
    for name, expected in recorded.get(path.name, {}).items():
        file = path / name
        if not file.is_file():
            return damaged(file, "there is no such file")
        if _checksum(file) != expected:
            return damaged(file, "its checksum does not match")
    return None


def results_damage(folder: RunFolder) -> DamagedFileError | None:
    """Return the error for an ended run whose results.json cannot be read, or lacks the test scores."""
    try:
        results = folder.results()
    except DamagedFileError as damage:
        return damage
    is_untested = folder.manifest().get("reason_code") == StopReason.TEST_NOT_FINITE
    if is_untested or results.get("best_round") is not None:
        return None
    return damaged(folder.results_path, "the test scores are gone")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
