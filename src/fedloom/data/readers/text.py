"""Decode bytes as text. chardet finds the encoding, and recognises the binary formats."""

import codecs
import re
from dataclasses import dataclass

import chardet

from fedloom.errors import FedloomError

SAVE_AS = "Save it as CSV, JSONL or Parquet."

_SAMPLE_CHARACTERS = 200_000
_MAX_NUL_SHARE = 0.05
_UNKNOWN_BINARY = "application/octet-stream"
_ARCHIVE = ("an archive", "Unpack it first.")
_KIND_AND_REMEDY = {
    "application/zip": _ARCHIVE,
    "application/gzip": _ARCHIVE,
    "application/zstd": _ARCHIVE,
    "application/x-7z-compressed": _ARCHIVE,
    "application/x-tar": _ARCHIVE,
    "application/vnd.apache.arrow.file": ("an Arrow file", SAVE_AS),
    "application/x-sqlite3": ("a SQLite database", SAVE_AS),
    "application/pdf": ("a PDF document", SAVE_AS),
}
# Signatures of binary formats that also begin ordinary words, such as "BMI".
_WORDLIKE_SIGNATURES = (b"BM", b"MZ", b"ID3", b"OTTO", b"PAR1", b"BZh", b"dex\n")
# Files that were joined end to end have a byte-order mark at each seam. One elsewhere stays, since offsets count it.
_MARK_AT_SEAM = re.compile(r'(?m)^("?)\ufeff+|\ufeff(?=\{")')


class NotText(FedloomError):
    """The file is binary. In a folder of texts, such a file is skipped."""


@dataclass(frozen=True)
class Document:
    """The decoded content of a text file."""

    source: str  # the name to use in messages
    text: str  # every line ends in \n
    encoding: str
    notes: list[str]  # for the user

    def head(self) -> str:
        """Return the start of the text, which is enough to tell its format. It ends with a line if one fits."""
        end_of_lines = self.text.rfind("\n", 0, _SAMPLE_CHARACTERS) + 1
        return self.text[: end_of_lines or _SAMPLE_CHARACTERS]

    def head_lines(self) -> list[str]:
        """Return the lines of `head`, trimmed, without the empty ones."""
        lines = (line.strip() for line in self.head().split("\n"))
        return [line for line in lines if line]


def decode(source: str, data: bytes, given_encoding: str | None) -> Document:
    """Decode a file in the encoding that --encoding gives, or else in the detected one."""
    detected_encoding = _detect_encoding(source, data)
    encoding = given_encoding or detected_encoding
    if encoding is None:
        raise NotText(f"{source} is not a text file. {SAVE_AS} If it is text, name its encoding with --encoding.")
    text = _decode_as(source, data, encoding)

    # A wrong --encoding often raises no error: UTF-16 is valid UTF-8, with a NUL beside each letter.
    if given_encoding and text.count("\0") > max(1, _MAX_NUL_SHARE * len(text)):
        raise NotText(f"{source} is not text in {encoding}. {SAVE_AS} If it is text, try --encoding utf-16.")

    encoding = codecs.lookup(encoding).name
    notes = []
    if not given_encoding and not encoding.startswith("utf"):
        notes.append(f"Read as {encoding}. If letters look wrong, name the encoding with --encoding.")
    return Document(source, _normalize(text), encoding, notes)


def encoding_notes(encodings: set[str], given_encoding: str | None) -> list[str]:
    """Return one note for the files of a folder, if any was detected to be in an encoding other than Unicode."""
    legacy_encodings = sorted(name for name in encodings if not name.startswith("utf"))
    if given_encoding or not legacy_encodings:
        return []
    names = ", ".join(legacy_encodings)
    return [f"Read some files as {names}. If letters look wrong, name the encoding with --encoding."]


def _detect_encoding(source: str, data: bytes) -> str | None:
    """Return the encoding, or None if none fits. Raise `NotText` for an archive, a PDF or the like."""
    if data.startswith(_WORDLIKE_SIGNATURES) and b"\0" not in data[:16]:
        data = b" " + data  # hides the signature; a real file in one of these formats has a NUL in its header
    detection = chardet.detect(
        data,
        max_bytes=max(1, len(data)),  # by default it reads only the start, and misses an accent on the last line
        prefer_superset=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
    )
    encoding = detection["encoding"]
    mime_type = str(detection["mime_type"])
    if encoding is None and mime_type.startswith("application/") and mime_type != _UNKNOWN_BINARY:
        kind, remedy = _KIND_AND_REMEDY.get(mime_type, (f"a file of type {mime_type}", SAVE_AS))
        raise NotText(f"{source} is {kind}, which fedloom does not read. {remedy}")
    if encoding == "Windows-1252" and data.isascii():
        return "utf-8"  # `prefer_superset` reports ASCII so, which would ask the user to check the letters
    return encoding


def _decode_as(source: str, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise FedloomError(
            f"Line {line} of {source} is not valid {encoding}. Name the file's encoding with --encoding."
        ) from None
    except (LookupError, ValueError):
        raise FedloomError(
            f"--encoding {encoding!r} is not a text encoding that can read {source}. Try utf-8, utf-16 or cp1252."
        ) from None


def _normalize(text: str) -> str:
    r"""Return a text in which every line ends in \n, with no NUL and no byte-order mark at a seam."""
    text = text.replace("\0", " ")
    if "\r" in text:  # a search for one character is many times as fast
        for line_end in ("\r\r\n", "\r\n", "\r"):
            text = text.replace(line_end, "\n")
    if "\ufeff" in text:
        text = _MARK_AT_SEAM.sub(r"\1", text)
    if not text.endswith("\n"):
        text += "\n"
    return text
