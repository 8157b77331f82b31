"""Checkpoints: safetensors files of named tensors, with a JSON header that includes their checksum."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedloom.runs.checksum import Checksum
from fedloom.runs.files import atomic_write, damaged


def save(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write the tensors and the header, whole or not at all."""
    for stale in path.parent.glob(".tmp??????"):  # safetensors' own, from a write that was killed
        stale.unlink()
    on_cpu = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    checksum = Checksum(header)
    for name in sorted(on_cpu):
        _add_to_checksum(checksum, name, on_cpu[name])
    with atomic_write(path) as partial:
        safetensors.torch.save_file(on_cpu, partial, checksum.metadata())


def names_in(path: Path) -> set[str]:
    """Return the names of the file's tensors."""
    with _open_checkpoint(path) as file:
        return set(file.keys())


def verify(path: Path) -> dict[str, Any]:
    """Return the file's header, or raise `DamagedFileError` if the file is not what was written."""
    return load_into(path, {})


def load(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the file's header and all its tensors. The whole file is verified."""
    with _open_checkpoint(path) as file:
        checksum = Checksum.of_file(path, file)
        tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
    for name, tensor in tensors.items():
        _add_to_checksum(checksum, name, tensor)
    checksum.verify(path)
    return checksum.header, tensors


def load_into(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Fill the tensors from the file, and return its header. The whole file is verified."""
    with _open_checkpoint(path) as file:
        checksum = Checksum.of_file(path, file)
        names = sorted(file.keys())
        missing = tensors.keys() - set(names)
        if missing:
            raise damaged(path, f"it lacks {min(missing)}")
        for name in names:
            stored = file.get_tensor(name)
            _add_to_checksum(checksum, name, stored)
            if name not in tensors:
                continue
            if stored.shape != tensors[name].shape:
                raise damaged(path, f"{name} has the shape {tuple(stored.shape)}, not {tuple(tensors[name].shape)}")
            tensors[name].copy_(stored)
    checksum.verify(path)
    return checksum.header


def _add_to_checksum(checksum: Checksum, name: str, tensor: Tensor) -> None:
    dtype = str(tensor.dtype).removeprefix("torch.")
    raw_bytes = tensor.flatten().view(torch.uint8).numpy().data
    checksum.add(name, dtype, tuple(tensor.shape), raw_bytes)


@contextmanager
def _open_checkpoint(path: Path) -> Iterator[Any]:
    """Open a safetensors file, and turn any failure to read it into a `DamagedFileError`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except FileNotFoundError:
        raise damaged(path, "there is no such file") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None
