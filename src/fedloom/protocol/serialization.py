"""Messages as JSON and tensors, for another process or machine. Nothing is pickled."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedloom.config.plan import Plan, Release
from fedloom.protocol import messages  # noqa: F401 - importing them fills MESSAGE_TYPES
from fedloom.protocol.base import MESSAGE_TYPES, Message

VERSION = 1
_KIND = "\0"  # a key that is neither a field's name nor a client's


def pack(value: object) -> tuple[str, dict[str, Tensor]]:
    """Dataclasses as JSON, which names their tensors, arrays and bytes by key. One that recurs has one key."""
    keys: dict[int, str] = {}
    tensors: dict[str, Tensor] = {}
    sparse_parts: list[dict[str, object]] = []  # kept alive, so that no later object gets the id of one

    def plain(part: Any) -> dict[str, object]:
        if isinstance(part, np.ndarray) and part.dtype == object:
            return {_KIND: "texts", "texts": part.tolist()}
        if isinstance(part, Tensor) and part.is_sparse:
            filled = part.coalesce()
            sparse_parts.append({"indices": filled.indices(), "values": filled.values(), "shape": list(part.shape)})
            return {_KIND: "sparse", **sparse_parts[-1]}
        if not isinstance(part, Tensor | np.ndarray | bytes):
            return {_KIND: _kind_of(type(part))} | {field.name: getattr(part, field.name) for field in fields(part)}
        if (key := keys.setdefault(id(part), str(len(keys)))) not in tensors:
            tensors[key] = _as_tensor(part)
        kind = "tensor" if isinstance(part, Tensor) else "bytes" if isinstance(part, bytes) else "array"
        return {_KIND: kind, "key": key}

    return json.dumps({"version": VERSION, "message": value}, default=plain), tensors


def unpack(header: str | bytes, tensors: Mapping[str, Tensor], kinds: Iterable[type] = ()) -> Any:
    """`kinds` are the dataclasses that may occur, beside the messages."""
    known = {_kind_of(kind): kind for kind in (*MESSAGE_TYPES.values(), Plan, Release, *kinds)}

    def whole(part: dict[str, Any]) -> object:
        match part.pop(_KIND, None):
            case None:
                return part
            case "tensor":
                return tensors[part["key"]]
            case "sparse":
                return _sparse(**part)
            case "array":
                return tensors[part["key"]].cpu().numpy()
            case "bytes":
                return tensors[part["key"]].numpy().tobytes()
            case "texts":
                return np.array(part["texts"], object)
            case kind:
                return known[kind](**part)

    if (version := json.loads(header)["version"]) != VERSION:
        raise ValueError(f"a message of version {version}, where {VERSION} was expected")
    return json.loads(header, object_hook=whole)["message"]


def to_bytes(value: object) -> bytes:
    """A safetensors file, with the JSON in its entry `plain`."""
    return joined(*pack(value))


def joined(header: str, tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {key: each.cpu() for key, each in tensors.items()} | {"plain": _as_tensor(header.encode())}
    )


def from_bytes(data: bytes | Path, kinds: Iterable[type] = (), more: Mapping[str, Tensor] | None = None) -> Any:
    """A file is mapped, and not read. `more` are tensors that came another way."""
    tensors = safetensors.torch.load(data) if isinstance(data, bytes) else safetensors.torch.load_file(data)
    return unpack(tensors["plain"].numpy().tobytes(), {**tensors, **(more or {})}, kinds)


def _kind_of(dataclass_type: type) -> str:
    """Return the string that stands for a dataclass. A message's is fixed, since it may be stored."""
    if issubclass(dataclass_type, Message):
        return dataclass_type.kind
    return dataclass_type.__name__


def _sparse(indices: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    """Another party may have made it, so torch must check that its indices are in order and in bounds."""
    try:
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=True)
    except RuntimeError as error:
        raise ValueError("a sparse tensor that is not valid") from error


def _as_tensor(part: Tensor | np.ndarray | bytes) -> Tensor:
    if isinstance(part, Tensor):
        return part.detach().contiguous()
    return torch.from_numpy((np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part).copy())
