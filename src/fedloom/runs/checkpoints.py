"""Checkpoints: safetensors files of named weights, with where the run stood as JSON in the header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fedloom.runs.files import aside
from fedloom.runs.folder import damaged


def save(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    for stale in path.parent.glob(".tmp??????"):  # safetensors' own, from a write that was killed
        stale.unlink()
    with aside(path) as partial:
        safetensors.torch.save_file(dict(tensors), partial, {"fedloom": json.dumps(header, sort_keys=True)})


def names_in(path: Path) -> set[str]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return set(file.keys())
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None


def load_into(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Fill the tensors from the file, and return its header."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))
            return dict(json.loads(file.metadata()["fedloom"]))
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None
