"""Read a folder that holds one text a file. Its subfolders, if it has them, are the classes."""

import re
from pathlib import Path

from fedloom.config import ReadOptions
from fedloom.data.readers.brat import read_brat
from fedloom.data.readers.files import read_bytes
from fedloom.data.readers.table import Columns
from fedloom.data.readers.text import Document, NotText, decode, encoding_notes
from fedloom.data.schema.known_names import SPLIT_NAMES, name_key
from fedloom.errors import FedloomError, quoted_list

_DATA_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".conll", ".conllu", ".iob2", ".bio", ".gz"}
_HIDDEN_NAME = re.compile(r"\..*|__macosx|thumbs\.db|desktop\.ini", re.IGNORECASE)
_NON_DOCUMENT_STEMS = {"readme", "license", "licence"}


def read_folder(source: str, reading: ReadOptions) -> Columns:
    """Return one row for each file under a folder. A folder with .ann files is read as brat."""
    root = Path(source).expanduser()
    files = _list_files(root, visited=set())
    if not files:
        raise FedloomError(f"The folder {source} is empty. Put a file in it for each text.")
    if any(path.suffix == ".ann" for path in files):
        return read_brat(source, root, files, reading)

    relative_paths = [path.relative_to(root) for path in files]
    _refuse_data_files(source, relative_paths, reading)
    labels = [path.parts[0] if len(path.parts) > 1 else "" for path in relative_paths]
    has_classes = labels.count("") <= len(labels) / 2
    if has_classes:
        _refuse_split_folders(source, labels)

    texts = [""] * len(files)
    faults = {}
    encodings = set()
    for row, path in enumerate(files):
        document = _read_document(path, reading)
        if document is None:
            faults[row] = "not a document"
            continue
        texts[row] = document.text.strip()
        encodings.add(document.encoding)
        if not texts[row]:
            faults[row] = "no text"
    return Columns(
        source,
        names=["text", "label"] if has_classes else ["text"],
        cells=[texts, labels] if has_classes else [texts],
        positions=[path.as_posix() for path in relative_paths],
        unit="file",
        reading={"format": "class folders" if has_classes else "files"},
        notes=encoding_notes(encodings, reading.encoding),
        faults=faults,
        task="classify" if has_classes else "lm",
    )


def _list_files(folder: Path, visited: set[Path]) -> list[Path]:
    """Return the files under a folder that are not hidden, sorted. `visited` stops a loop of symbolic links."""
    if folder.resolve() in visited:
        return []
    visited.add(folder.resolve())
    try:
        entries = sorted(path for path in folder.iterdir() if not _HIDDEN_NAME.fullmatch(path.name))
    except OSError as error:
        raise FedloomError(f"Cannot read the folder {folder}: {error.strerror}. Check its permissions.") from None
    files = []
    for path in entries:
        if path.is_dir():
            files += _list_files(path, visited)
        elif path.is_file():
            files.append(path)
    return files


def _holds_many_rows(path: Path, reading: ReadOptions) -> bool:
    return path.suffix.lower() in _DATA_SUFFIXES and reading.format != "files"


def _refuse_data_files(source: str, relative_paths: list[Path], reading: ReadOptions) -> None:
    data_files = [path.as_posix() for path in relative_paths if _holds_many_rows(path, reading)]
    if len(data_files) >= len(relative_paths) / 2:
        raise FedloomError(
            f"{source} is a folder of files that each hold many rows: {quoted_list(data_files)}. Name the one to read, "
            "or several for one client each. If each file is one text, give --format files."
        )


def _refuse_split_folders(source: str, labels: list[str]) -> None:
    subfolders = sorted(set(labels) - {""})
    if all(name_key(name) in SPLIT_NAMES for name in subfolders):
        raise FedloomError(
            f"{source} holds the splits {quoted_list(subfolders)}. "
            "Name the training folder, and give the others with --val and --test."
        )


def _read_document(path: Path, reading: ReadOptions) -> Document | None:
    """Return a file's text, or None if it is a README, a licence, a table or binary."""
    if path.stem.lower() in _NON_DOCUMENT_STEMS or _holds_many_rows(path, reading):
        return None
    try:
        return decode(str(path), read_bytes(str(path)), reading.encoding)
    except NotText:
        return None
