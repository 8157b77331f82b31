"""One party of `dedup`, from its file to its table of counts."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.config import SPLITS
from fedloom.corpus import Corpus
from fedloom.data.load import Rows, read_rows
from fedloom.data.partition.row_keys import row_keys
from fedloom.data.partition.splits import TEST, TRAIN, hold_out
from fedloom.deduplication.options import DedupOptions
from fedloom.privacy.channel import Keyring
from fedloom.privacy.psi.party import Party, duplicate_weights
from fedloom.reporting.spreadsheets import as_text
from fedloom.runs.files import atomic_write, wrap_io_errors

_BATCH = 4096  # lines


class Holder:
    def __init__(self, source: object, options: DedupOptions, keyring: Keyring) -> None:
        reading = options.model_dump(include={"task", "limit", "group_column", "split_column"})
        self._rows = rows = read_rows(source, options, **reading)
        self._name, self._splits = keyring.name, _splits(rows, options)
        keys = row_keys(Corpus(rows.texts, rows.answers, rows.pairs), rows.form)
        self.party = Party(keyring, keys, None if self._splits is None else self._splits == TRAIN)

    def describe(self) -> dict[str, Any]:
        rows = self._rows
        compared = [*self._texts(), *["tool calls"] * (rows.form == "chat")]
        found = {"name": rows.name, "file": rows.source, "rows": len(rows.texts), "skipped": rows.skipped}
        return found | {"compared": compared, "columns": rows.columns, "notes": rows.notes}

    def finish(self, covered: Sequence[str], path: Path) -> tuple[dict[str, Any], np.ndarray]:
        """Write the table, and return what was found and each row's count."""
        counts, own = self.party.counts(covered), self.party.counts([self._name])
        columns: dict[str, Iterable[str]] = {
            "row": map(str, range(1, len(counts) + 1)),
            "count": _printed(counts),
            "weight": _printed(duplicate_weights(counts)),
        }
        leaked = np.zeros(len(counts), np.bool_)
        if self._splits is not None:
            leaked = (self._splits == TEST) & self.party.marked_elsewhere(covered)
            columns["split"] = map(SPLITS.__getitem__, self._splits.tolist())
            columns["leaked"] = _printed(leaked.astype(np.int8))
        _write(path, columns | {title: _cells(texts) for title, texts in self._texts().items()})
        found = {"repeated_rows": int((counts > 1).sum()), "shared_rows": int((counts > own).sum())}
        return found | {"leaked_rows": (np.flatnonzero(leaked) + 1).tolist(), "output": str(path)}, counts

    def _texts(self) -> dict[str, list[str]]:
        rows = self._rows
        targets = rows.answers if rows.form in ("target", "completion") else None
        return {
            title: part for title, part in {"text": rows.texts, "pair": rows.pairs, "target": targets}.items() if part
        }


def _splits(rows: Rows, options: DedupOptions) -> np.ndarray | None:
    """None where rows are held out by their text: all copies then fall into one split, whoever holds them."""
    if rows.splits:
        return np.array(list(map(SPLITS.index, rows.splits)), np.int8)
    return hold_out(rows.texts, rows.groups, options.seed, options.val, options.test) if rows.groups else None


def _printed(numbers: np.ndarray) -> list[str]:
    """Each distinct number is printed once, since there are few."""
    distinct = np.unique(numbers)
    return list(np.array(list(map(repr, distinct.tolist())), object)[np.searchsorted(distinct, numbers)])


def _cells(texts: Iterable[str]) -> Iterable[str]:
    """Quote each text as a CSV cell that a spreadsheet does not run."""
    escaped = map(str.replace, map(as_text, texts), repeat('"'), repeat('""'))
    return (f'"{text}"' for text in escaped)


def _write(path: Path, columns: dict[str, Iterable[str]]) -> None:
    """CSV, several times as fast as the csv module writes it. The byte-order mark makes Excel read it as UTF-8."""
    lines = map(",".join, chain([columns], zip(*columns.values(), strict=True)))
    with (
        wrap_io_errors(path),
        atomic_write(path) as partial,
        partial.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        while batch := list(islice(lines, _BATCH)):
            file.write("\r\n".join(batch) + "\r\n")
