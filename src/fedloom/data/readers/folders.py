"""Folders: one text a file, a folder for each class, and brat's .txt and .ann pairs."""

import re
from pathlib import Path

from fedloom.config import ReadOptions
from fedloom.data.labels.spans import Span
from fedloom.data.readers.cells import cell_of
from fedloom.data.readers.table import Columns
from fedloom.data.readers.text import NotText, decode, read_bytes
from fedloom.data.schema.known_names import SPLIT_NAMES, name_key
from fedloom.errors import FedloomError, counted, quoted_list

_DATA_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".conll", ".conllu", ".iob2", ".bio", ".gz"}
_CLUTTER = re.compile(r"\..*|__macosx|thumbs\.db|desktop\.ini", re.IGNORECASE)
_ABOUT = {"readme", "license", "licence"}


def read_folder(source: str, reading: ReadOptions) -> Columns:
    root = Path(source).expanduser()
    files = _files(root, set())
    if not files:
        raise FedloomError(f"The folder {source} is empty. Put a file in it for each text.")
    if any(path.suffix == ".ann" for path in files):
        return read_brat(source, root, files, reading)
    tables = [path.relative_to(root).as_posix() for path in files if path.suffix.lower() in _DATA_SUFFIXES]
    if 2 * len(tables) >= len(files) and reading.format != "files":
        raise FedloomError(
            f"{source} is a folder of files that each hold many rows: {quoted_list(tables)}. Name the one to read, "
            "or several for one client each. If each file is one text, give --format files."
        )
    places = [path.relative_to(root) for path in files]
    labels = [place.parts[0] if len(place.parts) > 1 else "" for place in places]
    has_classes = labels.count("") <= len(labels) / 2
    if has_classes and all(name_key(label) in SPLIT_NAMES for label in labels if label):
        raise FedloomError(
            f"{source} holds the splits {quoted_list(sorted(set(labels) - {''}))}. "
            "Name the training folder, and give the others with --val and --test."
        )
    texts, faults, encodings = [""] * len(files), {}, set()
    for row, path in enumerate(files):
        if path.stem.lower() in _ABOUT or (path.suffix.lower() in _DATA_SUFFIXES and reading.format != "files"):
            faults[row] = "not a document"
            continue
        try:
            document = decode(str(path), read_bytes(str(path)), reading.encoding)
        except NotText:
            faults[row] = "not a document"
            continue
        texts[row] = document.text.strip()
        encodings.add(document.encoding)
        if not texts[row]:
            faults[row] = "no text"
    return Columns(
        source,
        ["text", "label"] if has_classes else ["text"],
        [texts, labels] if has_classes else [texts],
        [place.as_posix() for place in places],
        "file",
        reading={"format": "class folders" if has_classes else "files"},
        notes=_encoding_notes(encodings, reading),
        faults=faults,
        task="classify" if has_classes else "lm",
    )


def read_brat(source: str, root: Path, files: list[Path], reading: ReadOptions) -> Columns:
    stems = sorted({path.with_suffix("") for path in files if path.suffix in (".txt", ".ann")})
    texts, spans, faults, encodings, broken = [""] * len(stems), [""] * len(stems), {}, set(), 0
    for row, stem in enumerate(stems):
        written, marks = f"{stem}.txt", f"{stem}.ann"
        if not Path(written).exists():
            faults[row] = "no .txt file"
            continue
        data = read_bytes(written)
        document = decode(written, data, reading.encoding)
        texts[row] = document.text
        encodings.add(document.encoding)
        if not Path(marks).exists():
            faults[row] = "no .ann file"
            continue
        quoted, pieces = _entities(marks, decode(marks, read_bytes(marks), reading.encoding).text)
        broken += pieces
        # Versions of brat differ on whether a carriage return or a byte-order mark counts.
        verbatim = data.decode(document.encoding)
        versions = (document.text, verbatim.removeprefix("\ufeff"), "\ufeff" + verbatim, "\ufeff" + document.text)
        fitting = (text for text in versions if all(_quotes(text, span, quote) for span, quote in quoted))
        if (text := next(fitting, None)) is None:
            faults[row] = "spans that do not match the text"
        else:
            texts[row], spans[row] = text.replace("\ufeff", " ").rstrip(), cell_of([span for span, _ in quoted])
    notes = [f"Left out {counted(broken, 'discontinuous span')}, which tags cannot express."] if broken else []
    return Columns(
        source,
        ["text", "spans"],
        [[text.strip() for text in texts], spans],
        [f"{stem.relative_to(root).as_posix()}.txt" for stem in stems],
        "file",
        nested=frozenset([1]),
        reading={"format": "brat"},
        notes=_encoding_notes(encodings, reading) + notes,
        untrimmed=[texts, spans].__getitem__,
        faults={row: "no text" for row, text in enumerate(texts) if not text} | faults,
        task="tag",
    )


def _entities(source: str, annotations: str) -> tuple[list[tuple[Span, str]], int]:
    """Each span with the words that it quotes, and the count of those in separate pieces."""
    quoted: list[tuple[Span, str]] = []
    broken = 0
    for number, line in enumerate(annotations.split("\n"), 1):
        if not re.match(r"T\d", line):
            continue
        if not (found := re.match(r"T\S+\s+(\S+) (\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*)(?:\s(.*))?$", line)):
            raise FedloomError(
                f"Line {number} of {source} is not a brat entity, such as 'T1<tab>PERSON 0 3<tab>Ann'. Correct it."
            )
        edges = list(map(int, re.split("[ ;]", found[2])))
        # brat cuts a span at each line's end, and such pieces are one span.
        if all(0 <= start - end <= 2 for end, start in zip(edges[1::2], edges[2::2], strict=False)):
            quoted.append(((edges[0], edges[-1], found[1]), (found[3] or "") if len(edges) == 2 else ""))
        else:
            broken += 1
    return quoted, broken


def _quotes(text: str, span: Span, quote: str) -> bool:
    return not quote or text[span[0] : span[1]].split() == quote.split()


def _files(folder: Path, seen: set[Path]) -> list[Path]:
    if folder.resolve() in seen:
        return []
    seen.add(folder.resolve())
    try:
        entries = sorted(path for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))
    except OSError as error:
        raise FedloomError(f"Cannot read the folder {folder}: {error.strerror}. Check its permissions.") from None
    return [file for path in entries for file in (_files(path, seen) if path.is_dir() else [path]) if file.is_file()]


def _encoding_notes(encodings: set[str], reading: ReadOptions) -> list[str]:
    guessed = [] if reading.encoding else sorted(name for name in encodings if not name.startswith("utf"))
    note = f"Read some files as {', '.join(guessed)}. If letters look wrong, name the encoding with --encoding."
    return [note] if guessed else []
