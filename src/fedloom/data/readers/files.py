"""Read a file's bytes, and decompress them."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from fedloom.data.readers import limits
from fedloom.errors import FedloomError, suggestion

_Opener = Callable[[io.BytesIO], io.BufferedIOBase]

_OPENER_BY_SIGNATURE: dict[bytes, _Opener] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_CHUNK_BYTES = 2**24


def read_bytes(source: str) -> bytes:
    """Return the bytes of the file at a path, or raise a `FedloomError` that says why it cannot be read."""
    path = Path(source)
    try:
        return path.expanduser().read_bytes()
    except FileNotFoundError:
        advice = suggestion(source, map(str, path.parent.glob("*"))) or " Check the path."
        raise FedloomError(f"There is no file {source}.{advice}") from None
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise FedloomError(f"Cannot read {source}: {reason}. Check the path and its permissions.") from None


def decompress(source: str, data: bytes) -> bytes:
    """Return the content of a gzip, bzip2 or xz file, and any other bytes as they are."""
    for signature, opener in _OPENER_BY_SIGNATURE.items():
        if re.match(signature, data):
            return _read_compressed(source, data, opener)
    return data


def _read_compressed(source: str, data: bytes, opener: _Opener) -> bytes:
    try:
        with opener(io.BytesIO(data)) as stream:
            # The content is measured before it is kept, so that a file past the limit takes no memory.
            while stream.read(_CHUNK_BYTES):
                limits.check_unpacked_size(stream.tell(), source)
            stream.seek(0)
            return stream.read()
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise FedloomError(f"{source} is compressed, but cannot be unpacked ({error}). Copy it again.") from None
