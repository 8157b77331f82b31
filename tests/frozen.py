"""Unpack the frozen samples of a release, and compare today's results with those that the release gave.

tests/stored/make_samples.py made the samples, and lists them.
"""

import json
import tarfile
from pathlib import Path

import pytest

ARCHIVE = Path(__file__).parent / "stored" / "release-0.1.0.tar.xz"

# Kinds of CPU round differently, and training magnifies the difference.
PREDICTING_TOLERANCE = 1e-5
TRAINING_TOLERANCE = 1e-4

# Advice is worded anew each time that a summary is made.
_ADVICE = {"notes", "next_steps", "flags"}
# These measure the work, and are no result of it.
_COSTS = {"train_seconds", "peak_memory_mb", "bytes_down", "bytes_up", "since"}


class Samples:
    """A copy of the samples, with the modes that the release gave them, and with their paths pointing into the copy."""

    def __init__(self, root):
        self.root = root
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(root, filter="tar")
        made_in = json.loads((root / "expected.json").read_text())["root"]
        for path in root.rglob("*"):
            if path.suffix in (".json", ".jsonl", ".toml"):
                path.write_text(path.read_text(encoding="utf-8").replace(made_in, str(root)), encoding="utf-8")

        stored = json.loads((root / "expected.json").read_text())
        self.texts = stored["texts"]
        self.expected = stored["samples"]

    def assert_opens(self, run, name):
        """Check that a run has the summary and the predictions that the release gave for the sample `name`."""
        expected = self.expected[name]
        summary = run.summary()
        assert_matches(summary, expected["summary"], 1e-9, ignored=_ADVICE)
        assert _flag_kinds(summary) == _flag_kinds(expected["summary"])
        assert_matches(run.predict(self.texts), expected["predictions"], PREDICTING_TOLERANCE)

    def assert_trained_like(self, run, name):
        """Check that a run which was trained today ended as the sample `name` did under the release."""
        expected = self.expected[name]
        summary = run.summary()
        ignored = _ADVICE | _COSTS | {"run", "dropped"}
        assert_matches(summary, expected["summary"], TRAINING_TOLERANCE, ignored)
        assert _dropped_clients(summary) == _dropped_clients(expected["summary"])
        assert_matches(run.predict(self.texts), expected["predictions"], TRAINING_TOLERANCE)


def assert_matches(found, expected, tolerance, ignored=(), where=""):
    """Compare two JSON values. `found` may have more keys than `expected`, since a release may add some."""
    if isinstance(expected, dict):
        assert isinstance(found, dict), where
        assert expected or not found, f"{where} is not empty"
        for key in expected.keys() - set(ignored):
            assert key in found, f"{where}/{key} is missing"
            assert_matches(found[key], expected[key], tolerance, ignored, f"{where}/{key}")
    elif isinstance(expected, list):
        assert isinstance(found, list | tuple) and len(found) == len(expected), where
        for index, item in enumerate(expected):
            assert_matches(found[index], item, tolerance, ignored, f"{where}/{index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance), f"{where}: {found} is not {expected}"
    else:
        assert found == expected, f"{where}: {found!r} is not {expected!r}"


def _flag_kinds(summary):
    return [[flag["kind"] for flag in client["flags"]] for client in summary["clients"]]


def _dropped_clients(summary):
    return [sorted(record["dropped"]) for record in summary["rounds"]]
