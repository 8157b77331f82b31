"""Check the JSON records of a run folder as they are read, and add the codes that fedloom 0.1 did not write."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.reasons import DropReason, StopReason
from fedloom.runs.files import damaged

_MANIFEST_KEYS = {
    "status": str,
    "form": str,
    "labels": list,
    "sources": list,
    "clients": list,
    "left_out": list,
    "notes": list,
    "model_fingerprint": str,
}
_CLIENT_KEYS = {"name": str, "role": str, "rows": int, "train_rows": int, "train_labels": dict}
_SOURCE_KEYS = {"role": str, "skipped": dict}
_ROUND_KEYS = {
    "event": str,
    "round": int,
    "best_round": int,
    "clients": dict,
    "dropped": dict,
    "bytes_down": int,
    "bytes_up": int,
}

# The sentences that fedloom 0.1 stored, by how they begin. They are part of that format, and so never change.
_OLD_STOP_REASONS = {
    r"the validation ": StopReason.PATIENCE,
    r"round \d+ would have passed the budget": StopReason.PRIVACY_BUDGET,
    r"in round \d+ the training loss reached": StopReason.LOSS_TOO_HIGH,
    r"in round \d+ the model's features": StopReason.FEATURES_COLLAPSED,
    r"in round \d+ ": StopReason.NOT_FINITE,
    r"on the test rows ": StopReason.TEST_NOT_FINITE,
}
_OLD_DROP_REASONS = {
    r"it did not answer|it missed the deadline|it was not connected": DropReason.NO_ANSWER,
    r"a refusal": DropReason.REFUSED,
    r"its update was not finite": DropReason.UPDATE_NOT_FINITE,
    r"the model's outputs on its rows were not finite": DropReason.OUTPUTS_NOT_FINITE,
    r"a \w+ reply": DropReason.MALFORMED,
}


def read_manifest(path: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of run.json, checked and with a `reason_code` wherever there is a `reason`."""
    _check_keys(path, manifest, _MANIFEST_KEYS, "it")
    for client in manifest["clients"]:
        _check_keys(path, client, _CLIENT_KEYS, "a client")
    for source in manifest["sources"]:
        _check_keys(path, source, _SOURCE_KEYS, "a source")
    if "reason" not in manifest or "reason_code" in manifest:
        return manifest
    code = None
    if manifest["status"] != "failed":
        code = _old_code(manifest["reason"], _OLD_STOP_REASONS)
    return manifest | {"reason_code": code or StopReason.ERROR.value}


def read_round(path: Path, record: Any) -> dict[str, Any]:
    """Return a line of events.jsonl, checked and with its `dropped_codes`."""
    _check_keys(path, record, _ROUND_KEYS, "a line")
    if "dropped_codes" not in record:
        record["dropped_codes"] = {}
        for name, reason in record["dropped"].items():
            code = _old_code(reason, _OLD_DROP_REASONS)
            record["dropped_codes"][name] = code or DropReason.ERROR.value
    return dict(record)


def delivered_round(entry: Mapping[str, Any]) -> int:
    """Return the round of the model that a `delivered` line of sites.jsonl is about."""
    if "round" in entry:
        return int(entry["round"])
    # fedloom 0.1 wrote it as "round N".
    return int(entry["why"].removeprefix("round "))


def _check_keys(path: Path, record: Any, types: Mapping[str, type], subject: str) -> None:
    """Raise `DamagedFileError` unless the record has each key, with a value of its type."""
    for key, expected in types.items():
        if not isinstance(record, dict) or not isinstance(record.get(key), expected):
            raise damaged(path, f"{subject} has no valid `{key}`")


def _old_code(sentence: str, codes: Mapping[str, StopReason | DropReason]) -> str | None:
    """Return the code for a reason that fedloom 0.1 stored as a sentence alone."""
    for beginning, code in codes.items():
        if re.match(beginning, sentence):
            return code.value
    return None
