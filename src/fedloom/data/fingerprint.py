"""Fingerprint the rows of a file, so that a run can tell whether its data changed."""

import hashlib
import json
from typing import Any

from fedloom.corpus import Chat, Tagged
from fedloom.data.load import Rows

_FINGERPRINT_CHUNK_ROWS = 10_000


def fingerprint(rows: Rows) -> str:
    """Return a digest of the rows as they were read, so a file that is only saved another way keeps it."""
    columns: list[list[Any]] = [rows.texts, rows.answers, rows.clients or [], rows.groups or [], rows.splits or []]
    if rows.pairs:
        columns.append(rows.pairs)
    digest = hashlib.sha256()
    for column in columns:
        for start in range(0, len(column) + 1, _FINGERPRINT_CHUNK_ROWS):
            chunk = column[start : start + _FINGERPRINT_CHUNK_ROWS]
            digest.update(json.dumps(chunk, default=_answer_as_json).encode())
    return digest.hexdigest()


def _answer_as_json(answer: Tagged | Chat) -> object:
    if isinstance(answer, Chat):
        return answer.messages, answer.tools
    return list(answer.starts), list(answer.ends), answer.tags
