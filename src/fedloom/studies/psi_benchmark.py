"""Timing private duplicate counts, on made-up rows."""

import tempfile
from pathlib import Path

import numpy as np

from fedloom.deduplication.command import dedup


def write_parties(folder: Path, parties: int, rows: int) -> tuple[list[Path], np.ndarray]:
    """The files, and the number of each one's sentences.

    The parties sit in a ring, and each shares 15% of its rows with either neighbour.
    """
    step = rows - rows * 3 // 20
    numbers = (np.arange(parties)[:, None] * step + np.arange(rows)) % (parties * step)
    files = [folder / f"{party}.csv" for party in range(parties)]
    for file, own in zip(files, numbers, strict=True):
        file.write_text("text\n" + "".join(f"this is sentence number {n}\n" for n in own.tolist()))
    return files, numbers


def time_count(parties: int, rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        found = dedup(write_parties(Path(folder), parties, rows)[0], out=Path(folder, "counts"), task="lm")
    return {key: found[key] for key in ("seconds", "bytes")}
