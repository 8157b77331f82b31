"""The checksum in a tensor file's header. It needs no torch, so that the dashboard can verify diagnostics."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from fedloom.runs.files import damaged

HEADER_KEY = "fedloom"  # the one key of the file's metadata, since safetensors writes several in no fixed order
_CHECKSUM_KEY = "checksum"


class Checksum:
    """The XXH3 hash of a header, and of tensors that are added in order of name."""

    def __init__(self, header: Mapping[str, Any]) -> None:
        self.header = dict(header)
        self._stored = self.header.pop(_CHECKSUM_KEY, None)  # fedloom 0.1 wrote none
        self._hash = xxhash.xxh3_128(json.dumps(self.header, sort_keys=True).encode())

    @staticmethod
    def of_file(path: Path, file: Any) -> "Checksum":
        """Return a checksum that begins with the header of an open safetensors file."""
        try:
            return Checksum(json.loads(file.metadata()[HEADER_KEY]))
        except (KeyError, TypeError, ValueError):
            raise damaged(path, "its header cannot be read") from None

    def add(self, name: str, dtype: str, shape: tuple[int, ...], data: memoryview) -> None:
        """Add one tensor to the hash."""
        self._hash.update(f"{name} {dtype} {shape}".encode())
        self._hash.update(data)

    def metadata(self) -> dict[str, str]:
        """Return the file's metadata: the header, with the checksum in it."""
        header = self.header | {_CHECKSUM_KEY: self._hash.hexdigest()}
        return {HEADER_KEY: json.dumps(header, sort_keys=True)}

    def verify(self, path: Path) -> None:
        """Raise `DamagedFileError` unless what was added matches the checksum that the header held."""
        if self._stored is not None and self._stored != self._hash.hexdigest():
            raise damaged(path, "its checksum does not match")
