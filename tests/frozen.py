"""Unpack the frozen samples of a release, and compare today's results with those that the release gave.

tests/stored/make_samples.py made the samples, and lists them.
"""

import functools
import json
import tarfile
from pathlib import Path, PurePosixPath

import pytest

ARCHIVE = Path(__file__).parent / "stored" / "release-0.1.0.tar.xz"

# Kinds of CPU round differently, and a solved head magnifies the difference.
TOLERANCE = 1e-4
# Adam turns a gradient that is only rounding error into a whole step. That shows in an update's direction, and in the
# tagger's scores, whose head is solved again after each round. Both move by about 1e-3 without vector kernels.
_WIDE_TOLERANCE = 1e-2

# Advice is worded anew each time that a summary is made.
_ADVICE = {"notes", "next_steps", "flags"}
# These measure the work, and are no result of it.
_COSTS = {"train_seconds", "peak_memory_mb", "bytes_down", "bytes_up", "since"}


@functools.cache
def _read_archive():
    """Return the archive's members by name, each with its bytes, or with None if it is a folder."""
    members = {}
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            content = archive.extractfile(member).read() if member.isfile() else None
            members[PurePosixPath(member.name)] = (member, content)
    return members


class Samples:
    """The samples, to be unpacked under `root`. The models and the rows are there from the start."""

    def __init__(self, root):
        self.root = root
        self.names = list(_read_archive())
        _, content = _read_archive()[PurePosixPath("expected.json")]
        self._made_in = json.loads(content)["root"]
        stored = json.loads(self.unpack("expected.json").read_bytes())
        self.texts = stored["texts"]
        self.expected = stored["samples"]
        self.unpack("models")
        self.unpack("data")

    def unpack(self, name):
        """Write one file or folder of the archive, and return its path.

        It gets the modes that the release gave it, and the paths stored in it point under `root`.
        """
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        for inner, (member, content) in _read_archive().items():
            if not inner.is_relative_to(name):
                continue
            path = self.root / inner
            if content is None:
                path.mkdir()
            elif path.suffix in (".json", ".jsonl", ".toml"):
                path.write_bytes(content.replace(self._made_in.encode(), bytes(self.root)))
            else:
                path.write_bytes(content)
            path.chmod(member.mode)
        return self.root / name

    def assert_opens(self, run, name):
        """Check that a run has the summary and the predictions that the release gave for the sample `name`."""
        expected = self.expected[name]
        summary = run.summary()
        assert_matches(summary, expected["summary"], 1e-9, ignored=_ADVICE)
        assert _flag_kinds(summary) == _flag_kinds(expected["summary"])
        assert_matches(run.predict(self.texts), expected["predictions"], TOLERANCE)

    def assert_trained_like(self, run, name):
        """Check that a run which was trained today ended as the sample `name` did under the release."""
        expected = self.expected[name]
        summary = run.summary()
        tolerance = _WIDE_TOLERANCE if name == "runs/tag" else TOLERANCE
        ignored = _ADVICE | _COSTS | {"run", "dropped", "updates"}
        assert_matches(summary, expected["summary"], tolerance, ignored)
        assert_matches(_updates(summary), _updates(expected["summary"]), _WIDE_TOLERANCE)
        assert _dropped_clients(summary) == _dropped_clients(expected["summary"])
        assert_matches(run.predict(self.texts), expected["predictions"], tolerance)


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


def _updates(summary):
    return [client["updates"] for client in summary["clients"]]
