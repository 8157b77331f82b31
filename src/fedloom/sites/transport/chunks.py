"""A request in parts that are named by their digests, so that a site fetches only those that it lacks.

After a round's head is solved, the weights differ from those just sent only in their last part.
server/traffic.py counts what this moves, so a change to what a site keeps belongs there too.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedloom.protocol import serialization
from fedloom.protocol.base import Request
from fedloom.server.traffic import PART, is_sent_in_parts

Listing = dict[str, Any]


class Chunker:
    """The parts are views of the tensors, so those must not change while the parts are offered."""

    def __init__(self) -> None:
        self.parts: dict[str, memoryview] = {}
        self._known: dict[tuple[int, int], tuple[Tensor, list[str]]] = {}  # all sites are sent the same weights

    def listing(self, request: Request) -> Listing:
        header, tensors = serialization.pack(request)
        large = {key: each for key, each in tensors.items() if is_sent_in_parts(each)}
        rest = serialization.joined(header, {key: each for key, each in tensors.items() if key not in large})
        return {
            "rest": self._cut(memoryview(rest)),
            "vectors": {key: self._vector(each) for key, each in large.items()},
        }

    def _vector(self, tensor: Tensor) -> list[str]:
        if (key := (tensor.data_ptr(), len(tensor))) not in self._known:
            self._known[key] = tensor, self._cut(tensor.cpu().numpy().data.cast("B"))
        return self._known[key][1]

    def _cut(self, whole: memoryview) -> list[str]:
        parts = [whole[start : start + PART] for start in range(0, len(whole), PART)]
        digests = [hashlib.sha256(part).hexdigest() for part in parts]
        self.parts.update(zip(digests, parts, strict=True))
        return digests


class Assembler:
    """It keeps the parts of the last weights."""

    def __init__(self, fetch: Callable[[str], bytes]) -> None:
        self._fetch = fetch
        self._kept: dict[str, bytes] = {}

    def request(self, listing: Listing) -> Any:
        if wanted := {digest for digests in listing["vectors"].values() for digest in digests}:
            self._kept = {digest: part for digest, part in self._kept.items() if digest in wanted}
            for digest in wanted - self._kept.keys():
                self._kept[digest] = self._checked(digest)
        vectors = {key: self._vector(digests) for key, digests in listing["vectors"].items()}
        return serialization.from_bytes(b"".join(map(self._checked, listing["rest"])), more=vectors)

    def _vector(self, digests: list[str]) -> Tensor:
        vector = torch.empty(sum(len(self._kept[digest]) for digest in digests) // 4)
        room = vector.numpy().data.cast("B")
        for at, digest in enumerate(digests):
            room[at * PART : (at + 1) * PART] = self._kept[digest]
        return vector

    def _checked(self, digest: str) -> bytes:
        if hashlib.sha256(part := self._fetch(digest)).hexdigest() != digest:
            raise ValueError("a part does not match its digest")
        return part
