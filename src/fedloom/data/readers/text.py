"""From a path to bytes and to text, refusing the formats that fedloom does not read."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import chardet

from fedloom.data.readers import limits
from fedloom.errors import FedloomError, suggestion

SAVE_AS = "Save it as CSV, JSONL or Parquet."
COMPRESSED: dict[bytes, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
SIGNATURES = {
    rb"(?s)PK\x03\x04|\x1f\x8b|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[ \x00]": ("an archive", "Unpack it first."),
    rb"ARROW1\x00|\xff\xff\xff\xff": ("an Arrow file", SAVE_AS),
    rb"SQLite format 3\x00": ("a SQLite database", SAVE_AS),
    rb"%PDF-\d": ("a PDF document", SAVE_AS),
}
# A line of JSONL, or an array on one line, or a line of indented JSON.
_JSON_LINE = re.compile(r'\s*(\{\s*".*\},?\s*$|\[\s*\{\s*")|\s+"[^"]*": ["\d\[{tfn-]|\s*[\[\]{}],?\s*$')


class NotText(FedloomError):
    """In a folder of texts, such a file is skipped."""


@dataclass(frozen=True)
class Document:
    source: str
    text: str  # every line ends in \n
    encoding: str
    notes: list[str]


def read_bytes(source: str) -> bytes:
    path = Path(source)
    try:
        return path.expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, FileNotFoundError):
            nearest = suggestion(source, map(str, path.parent.glob("*")))
            raise FedloomError(f"There is no file {source}.{nearest or ' Check the path.'}") from None
        reason = getattr(error, "strerror", error)
        raise FedloomError(f"Cannot read {source}: {reason}. Check the path and its permissions.") from None


def unpacked(source: str, data: bytes) -> bytes:
    """The content of a compressed file, or any other file as it is."""
    opener = next((opener for signature, opener in COMPRESSED.items() if re.match(signature, data)), None)
    if opener is None:
        return data
    try:
        with opener(io.BytesIO(data)) as stream:
            # It is measured before it is kept, so that a file past the limit takes no memory.
            while stream.read(2**24):
                limits.check_unpacked(stream.tell(), source)
            stream.seek(0)
            return stream.read()
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise FedloomError(f"{source} is compressed, but cannot be unpacked ({error}). Copy it again.") from None


def decode(source: str, data: bytes, given: str | None) -> Document:
    for signature, (kind, remedy) in SIGNATURES.items():
        if re.match(signature, data):
            raise NotText(f"{source} is {kind}, which fedloom does not read. {remedy}")
    encoding = given or _detect(data)
    if encoding is None:
        raise NotText(f"{source} is not a text file. {SAVE_AS} If it is text, name its encoding with --encoding.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise FedloomError(
            f"Line {line} of {source} is not valid {encoding}. Name the file's encoding with --encoding."
        ) from None
    except (LookupError, ValueError):
        raise FedloomError(
            f"--encoding {encoding!r} is not a text encoding that can read {source}. Try utf-8, utf-16 or cp1252."
        ) from None
    if text.count("\0") > max(1, len(text) / 20):
        raise NotText(f"{source} is not text in {encoding}. {SAVE_AS} If it is text, try --encoding utf-16.")
    text = text.replace("\0", " ").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\ufeff" in text:
        # Files that were joined end to end have a byte-order mark at each seam. Elsewhere, offsets count it.
        text = re.sub(r'(?m)^("?)\ufeff+|\ufeff(?=\{")', r"\1", text)
    encoding = codecs.lookup(encoding).name
    if not given and encoding == "cp1252" and data.isascii():
        encoding = "utf-8"  # the same letters, and nothing for the user to check
    notes = []
    if not given and not encoding.startswith("utf"):
        notes.append(f"Read as {encoding}. If letters look wrong, name the encoding with --encoding.")
    return Document(source, text if text.endswith("\n") else text + "\n", encoding, notes)


def _detect(data: bytes) -> str | None:
    # By default chardet reads only the start, and so misses the one accent on the last line.
    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(data, max_bytes=max(1, len(data)), prefer_superset=True, encoding_era=era)["encoding"]


def refuse_other_formats(document: Document, is_text_expected: bool) -> None:
    """Stop at formats that would otherwise pass for a table or for plain text."""
    start = document.text[:50_000].lstrip()
    lines = [line for line in start.split("\n") if line.strip() and not line.startswith(("#", "//"))]
    if sum(bool(_JSON_LINE.match(line)) for line in lines) > len(lines) / 2:
        kind = "JSON under a first line that is not JSON"
    elif is_text_expected:
        return
    elif re.match(r"<\?xml|<!doctype html|<html", start, re.IGNORECASE) and "," not in start.partition("\n")[0]:
        kind = "XML or HTML"
    elif start.startswith("```") or re.search(r"\A.*\n[ |:]*---[-|: ]*\|[-|: ]*\n", start):
        kind = "Markdown (it starts with a ``` fence or a drawn table)"
    else:
        return
    raise FedloomError(
        f"{document.source} is {kind}, which fedloom does not read. {SAVE_AS} "
        "To learn it as plain text, give --format lines or --format paragraphs."
    )
