"""From a file, a folder, a frame or a dataset to texts and what should be made of each."""

import os
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedloom import seeds
from fedloom.config import ReadOptions, TaskName, flag
from fedloom.corpus import Form
from fedloom.data.labels.chats import read_chats
from fedloom.data.labels.classes import class_notes, read_classes, read_indicators
from fedloom.data.labels.spans import read_spans, read_tokens
from fedloom.data.readers.cells import strings
from fedloom.data.readers.detect import read_columns
from fedloom.data.readers.table import Answers, Columns, excerpt
from fedloom.data.schema.columns import join_columns, resolve, wanted_names
from fedloom.data.schema.infer_task import TASKS, Roles, assign, task_of
from fedloom.data.schema.known_names import SPLIT_NAMES, name_key
from fedloom.errors import FedloomError, counted

TOTALS = {"total", "totals", "grand total", "sum"}
_ARCHIVES = (".gz", ".bz2", ".xz")


@dataclass(frozen=True)
class Rows:
    """The usable rows of one source, and an account of how they were read."""

    source: str  # the path as given, or "the data frame" or "the dataset"
    name: str
    task: TaskName
    form: Form
    texts: list[str]
    answers: list[Any]  # see `Form`
    pairs: list[str] | None
    clients: list[str] | None
    groups: list[str] | None
    splits: list[str] | None  # each "train", "val" or "test"
    skipped: dict[str, int]  # reason → rows
    text_columns: list[str]  # as --text would take them
    pair_column: str | None
    label_column: str | None
    target_column: str | None
    reading: dict[str, object]
    notes: list[str]

    @property
    def columns(self) -> dict[str, Any]:
        """What another file's `prefer` takes, so that it is read like this one."""
        jobs = {"text": self.text_columns, "pair": self.pair_column, "label": self.label_column}
        parted = {key: value for key, value in self.reading.items() if key == "label_separator"}
        return jobs | {"target": self.target_column} | parted


def read_rows(
    source: object,
    reading: ReadOptions,
    *,
    task: TaskName | None = None,
    form: Form | None = None,
    client_column: str | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    limit: int | None = None,
    sample: int | None = None,
    prefer: Mapping[str, Any] | None = None,
) -> Rows:
    """Read rows to learn from or to score. `form` and `prefer` are the training file's `form` and `columns`."""
    given = {"client_column": client_column, "group_column": group_column, "split_column": split_column}
    extras = {key: value for key, value in given.items() if value is not None}
    task, prefer = task_of(reading, task, form), prefer or {}
    wanted = [*wanted_names(reading, prefer), *extras.values()]
    columns = read_columns(source, reading, wanted, task)
    has_token_lines = "tag_column" in columns.reading
    if has_token_lines and "tag_column" in prefer and (prefer["text"] or prefer["label"]):
        # With one token a line, columns are chosen as the file is read, so training's flags call for a second reading.
        chosen = {"text": reading.text or prefer["text"], "label": reading.label or prefer["label"]}
        columns = read_columns(source, reading.model_copy(update=chosen), wanted, task)
    if not any(map(any, columns.cells)) and not columns.faults:
        content = "a header and no rows" if columns.names and not columns.task else "no rows"
        raise FedloomError(f"There is nothing to read: {columns.source} has {content}. Add a row for each text.")

    extra = {key: resolve(columns, value, flag(key)) for key, value in extras.items()}
    roles = assign(columns, reading, task, form, set(extra.values()), prefer)
    answers = _answers(columns, roles, form, reading.label_separator or prefer.get("label_separator"))
    pairs = None if roles.pair is None else join_columns(columns, [roles.pair])
    needed = {key.removesuffix("_column"): columns.cells[at] for key, at in extra.items()}
    kept, skipped, notes = _usable(columns, roles, answers, needed | ({"pair": pairs} if pairs else {}), limit)
    kept = seeds.sample(kept, sample, 0, "sample") if sample else kept
    values = [answers.values[row] for row in kept]
    if answers.form == "label":
        notes += class_notes(columns, values, kept)
    if columns.task:
        text, answer = (reading.text, reading.label) if has_token_lines else ([], None)
    else:
        text, answer = list(map(columns.reference, roles.text)), ",".join(map(columns.reference, roles.answer)) or None
    is_labelled = TASKS[answers.form] in ("classify", "tag")
    return Rows(
        source=columns.source,
        name=_name(source),
        task=TASKS[answers.form],
        form=answers.form,
        texts=[answers.texts[row] for row in kept],
        answers=values,
        pairs=None if pairs is None else [pairs[row] for row in kept],
        clients=_identifiers(columns, extra.get("client_column"), kept),
        groups=_identifiers(columns, extra.get("group_column"), kept),
        splits=_splits(columns, extra.get("split_column"), kept),
        skipped=skipped,
        text_columns=text,
        pair_column=None if roles.pair is None else columns.reference(roles.pair),
        label_column=answer if is_labelled else None,
        target_column=None if is_labelled else answer,
        reading=columns.reading | ({"label_separator": answers.label_separator} if answers.label_separator else {}),
        notes=columns.notes + roles.notes + answers.notes + notes,
    )


def _name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        return "data"
    path = Path(os.fsdecode(source)).expanduser()
    if path.is_dir():
        return path.resolve().name
    return Path(path.stem).stem if path.suffix.lower() in _ARCHIVES else path.stem


def _answers(columns: Columns, roles: Roles, form: Form | None, separator: str | None) -> Answers:
    if roles.kind == "chat":
        return read_chats(columns, roles.text + roles.answer)
    if roles.kind == "tokens":
        return read_tokens(columns, roles.text[0], roles.answer[0], form)
    if roles.kind == "offsets":
        return read_spans(columns, roles.text[0], roles.answer[0])
    texts, notes = _texts(columns, roles.text)
    if roles.kind == "text":
        answers = Answers("text", texts, [None] * len(texts))
    elif roles.kind != "classes":
        answers = _targets(columns, texts, roles.answer[0], roles.kind)
    elif len(roles.answer) > 1:
        answers = read_indicators(columns, texts, roles.answer)
    else:
        answers = read_classes(columns, texts, roles.answer[0], form, separator)
    return replace(answers, notes=notes + answers.notes)


def _targets(columns: Columns, texts: list[str], at: int, form: Form) -> Answers:
    targets, several = [], 0
    for cell in columns.cells[at]:
        references = strings(cell)
        filled = [str(cell)] if references is None else list(filter(None, map(str.strip, references)))
        several += len(filled) > 1
        targets.append(filled[0] if filled else "")
    faults = {row: f"no {form}" for row, target in enumerate(targets) if not target}
    note = f"Column {columns.reference(at)!r} lists several references in {counted(several, 'row')}: took the first."
    return Answers(form, texts, targets, faults, [note] if several else [])


def _texts(columns: Columns, text: list[int]) -> tuple[list[str], list[str]]:
    """Each row's text. Where it is the last column, what spilled past the header is the rest of it."""
    texts = join_columns(columns, text)
    spilled = _spilled(columns) if text[-1] + 1 in columns.overflow else set()
    if not spilled:
        return texts, []
    separator = str(columns.reading.get("separator", " "))
    for row in spilled:
        rest = (columns.cells[at][row] for at in sorted(columns.overflow))
        texts[row] = f"{separator.strip()} ".join(filter(None, [texts[row], *rest]))
    first = columns.place(min(spilled))
    return texts, [f"The text runs on into unnamed columns in {len(spilled):,} of the rows ({first} first): rejoined."]


def _spilled(columns: Columns) -> set[int]:
    return {row for at in columns.overflow for row, cell in enumerate(columns.cells[at]) if cell}


def _faults(columns: Columns, roles: Roles, answers: Answers) -> dict[int, str]:
    """Why each row that cannot be used cannot. Of several reasons, the later one here explains the earlier."""
    texts, values = answers.texts, answers.values
    faults: dict[int, str] = {}
    if spilled := _spilled(columns):
        if answers.form == "label":
            steady = {label for row, label in enumerate(values) if row not in spilled}
            spilled = {row for row in spilled if values[row] not in steady and roles.answer[0] > 0}
        elif roles.text[-1] + 1 in columns.overflow:
            spilled = set()
        faults |= dict.fromkeys(spilled, "shifted columns")
    last = next((row for row in reversed(range(len(texts))) if texts[row]), 0)
    is_total = name_key(texts[last]).rstrip(":") in TOTALS and roles.answer and values.count(values[last]) == 1
    if is_total and (roles.kind == "classes" or str(values[last]).isdecimal()):
        faults[last] = "total row"
    faults |= answers.faults
    if roles.kind != "chat":
        faults |= {row: "no text" for row, text in enumerate(texts) if not text or text.isspace()}
    header, cells = list(map(name_key, columns.names)), columns.cells[roles.text[0]]
    if "header_row" in columns.reading and columns.has_header and not columns.task:
        name = header[roles.text[0]]
        longest = 2 * len(name) + 1
        like = (row for row, cell in enumerate(cells) if len(cell) <= longest and name_key(cell) == name)
        faults |= {row: "repeated header" for row in like if [name_key(each[row]) for each in columns.cells] == header}
    if "answer" in header and ("_input_hash" in header or roles.kind == "offsets"):  # Prodigy's verdict on each row
        verdicts = enumerate(columns.cells[header.index("answer")])
        faults |= {row: "not accepted" for row, verdict in verdicts if verdict in ("reject", "ignore")}
    return faults | columns.faults


def _usable(
    columns: Columns, roles: Roles, answers: Answers, needed: dict[str, list[str]], limit: int | None
) -> tuple[list[int], dict[str, int], list[str]]:
    """The rows to keep, the count of the others by reason, and notes that say where those are."""
    faults = {row: f"no {job}" for job, cells in needed.items() for row, cell in enumerate(cells) if not cell}
    faults |= _faults(columns, roles, answers)
    kept: list[int] = []
    skipped: Counter[str] = Counter()
    first: dict[str, int] = {}
    if answers.texts and not faults:
        return list(range(len(answers.texts))[:limit]), {}, []
    for row in range(len(answers.texts)):
        if len(kept) == limit:
            break
        if (reason := faults.get(row)) is None:
            kept.append(row)
        elif row in columns.faults or any(cells[row] for cells in columns.cells):
            skipped[reason] += 1
            first.setdefault(reason, row)
    account = ", ".join(f"{n:,} for {reason} ({columns.place(first[reason])} first)" for reason, n in skipped.items())
    if not kept:
        chosen = "" if columns.task else ", or name other columns with --text and --label or --target"
        raise FedloomError(f"No row of {columns.source} can be used. Skipped: {account}. Correct those rows{chosen}.")
    return kept, dict(skipped), [f"Skipped rows: {account}."] if skipped else []


def _identifiers(columns: Columns, column: int | None, kept: list[int]) -> list[str] | None:
    if column is None:
        return None
    cells = columns.cells[column]
    composed = {cell: unicodedata.normalize("NFC", cell) for cell in set(cells)}
    return [composed[cells[row]] for row in kept]


def _splits(columns: Columns, column: int | None, kept: list[int]) -> list[str] | None:
    if column is None:
        return None
    cells = columns.cells[column]
    splits = {cell: SPLIT_NAMES.get(name_key(cell), "") for cell in set(cells)}
    for row in kept:
        if not splits[cells[row]]:
            raise FedloomError(
                f"--split-column {columns.reference(column)!r} has {excerpt(cells[row])} on {columns.place(row)} "
                f"of {columns.source}. Write train, val or test in every row."
            )
    return [splits[cells[row]] for row in kept]
