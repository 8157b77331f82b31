"""Time the private duplicate count, which is a private set intersection (PSI), on synthetic rows."""

import tempfile
from pathlib import Path

import numpy as np

from fedloom.deduplication.command import dedup

_SHARED_PERCENT = 15


def write_parties(folder: Path, parties: int, rows: int) -> tuple[list[Path], np.ndarray]:
    """Write a CSV file for each party. Return the files, and their sentences' ids, of shape (parties, rows).

    The parties form a ring, and each shares 15% of its rows with either neighbour.
    """
    stride = rows - rows * _SHARED_PERCENT // 100
    sentence_ids = (np.arange(parties)[:, None] * stride + np.arange(rows)) % (parties * stride)
    files = [folder / f"{party}.csv" for party in range(parties)]
    for file, party_ids in zip(files, sentence_ids, strict=True):
        file.write_text("text\n" + "".join(f"this is sentence number {number}\n" for number in party_ids.tolist()))
    return files, sentence_ids


def time_psi(parties: int, rows: int) -> dict[str, float]:
    """Return the `seconds` and `bytes` that it takes to count the duplicates among parties of this size."""
    with tempfile.TemporaryDirectory() as folder:
        files, _ = write_parties(Path(folder), parties, rows)
        result = dedup(files, out=Path(folder, "counts"), task="lm")
    return {"seconds": result["seconds"], "bytes": result["bytes"]}
