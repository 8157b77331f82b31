"""Checkpoints: safetensors files of named tensors, with a JSON header that includes their checksum."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from fedloom.runs.files import aside, damaged

_HEADER = "fedloom"  # the one key of the file's metadata, since safetensors writes several in no fixed order
_CHECKSUM = "checksum"


def save(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write the tensors and the header, whole or not at all."""
    for stale in path.parent.glob(".tmp??????"):  # safetensors' own, from a write that was killed
        stale.unlink()
    on_cpu = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    checksum = _Checksum(header)
    for name in sorted(on_cpu):
        checksum.add(name, on_cpu[name])
    stored_header = json.dumps({**header, _CHECKSUM: checksum.value()}, sort_keys=True)
    with aside(path) as partial:
        safetensors.torch.save_file(on_cpu, partial, {_HEADER: stored_header})


def names_in(path: Path) -> set[str]:
    """Return the names of the file's tensors."""
    with _opened(path) as file:
        return set(file.keys())


def verify(path: Path) -> dict[str, Any]:
    """Return the file's header, or raise `DamagedFileError` if the file is not what was written."""
    return load_into(path, {})


def load_into(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Fill the tensors from the file, and return its header. The whole file is verified."""
    with _opened(path) as file:
        header = _read_header(path, file)
        expected = header.pop(_CHECKSUM, None)  # fedloom 0.1 wrote none
        checksum = _Checksum(header)
        names = sorted(file.keys())
        missing = tensors.keys() - set(names)
        if missing:
            raise damaged(path, f"it lacks {min(missing)}")
        for name in names:
            stored = file.get_tensor(name)
            checksum.add(name, stored)
            if name not in tensors:
                continue
            if stored.shape != tensors[name].shape:
                raise damaged(path, f"{name} has the shape {tuple(stored.shape)}, not {tuple(tensors[name].shape)}")
            tensors[name].copy_(stored)
    if expected is not None and expected != checksum.value():
        raise damaged(path, "its checksum does not match")
    return header


class _Checksum:
    """The XXH3 hash of a header and of tensors, in the order in which they are added."""

    def __init__(self, header: Mapping[str, Any]) -> None:
        self._hash = xxhash.xxh3_128(json.dumps(header, sort_keys=True).encode())

    def add(self, name: str, tensor: Tensor) -> None:
        self._hash.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        self._hash.update(tensor.flatten().view(torch.uint8).numpy().data)

    def value(self) -> str:
        return self._hash.hexdigest()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except FileNotFoundError:
        raise damaged(path, "there is no such file") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None


def _read_header(path: Path, file: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(file.metadata()[_HEADER]))
    except (KeyError, TypeError, ValueError):
        raise damaged(path, "its header cannot be read") from None
