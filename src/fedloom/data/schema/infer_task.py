"""What a file is for, and each column's job in that: the user's word, then the training file's, then inference."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fedloom.config import ReadOptions, TaskName, flag
from fedloom.corpus import Form
from fedloom.data.labels.chats import chat_columns
from fedloom.data.labels.spans import holds_spans, holds_tags
from fedloom.data.readers.table import Columns
from fedloom.data.schema import columns as choose
from fedloom.data.schema.known_names import (
    COMPLETIONS,
    LABEL_NAMES,
    PEOPLE,
    TAG_NAMES,
    TARGETS,
    TOKEN_NAMES,
    name_key,
    rank,
    words,
)
from fedloom.errors import FedloomError

Kind = Literal["classes", "tokens", "offsets", "target", "completion", "text", "chat"]

TASKS: dict[Kind | Form, TaskName] = {
    **dict.fromkeys(("classes", "label", "labels"), "classify"),
    **dict.fromkeys(("tokens", "offsets", "spans", "words"), "tag"),
    "target": "seq2seq",
    **dict.fromkeys(("completion", "text", "chat"), "lm"),
}
_NEEDS = {"classify": "a label", "tag": "tags or spans", "seq2seq": "a text to write", "lm": "messages or a completion"}
_MANY_PEOPLE = 100  # more than anyone would try to tell apart


@dataclass(frozen=True)
class Roles:
    kind: Kind
    text: list[int]
    answer: list[int] = field(default_factory=list)  # several only where each label has a column
    pair: int | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Known:
    """The columns that flags or the training file name, and those that may take no further job."""

    text: list[int]
    label: list[int]
    target: list[int]
    taken: set[int]


def task_of(reading: ReadOptions, task: TaskName | None, form: Form | None) -> TaskName | None:
    """The task that the options give or imply, after checking that they agree."""
    task = TASKS[form] if form else task or ("seq2seq" if reading.target else "classify" if reading.pair else None)
    uses = {"target": ("seq2seq", "lm"), "pair": ("classify",), "label": ("classify", "tag", None)}
    for key, tasks in uses.items():
        if getattr(reading, key) is not None and task not in tasks:
            remedy = "Name the text to write with --target" if key == "label" and task == "seq2seq" else "Leave it out"
            raise FedloomError(f"{flag(key)} has no use in the task {task}. {remedy}, or give another --task.")
    return task


def assign(
    columns: Columns,
    reading: ReadOptions,
    task: TaskName | None,
    form: Form | None,
    taken: set[int],
    prefer: Mapping[str, Any],
) -> Roles:
    """`taken` are the columns that name clients, groups or splits."""
    if columns.task:
        return _refuse_textless(columns, _fixed(columns, task, form), task)
    given = {
        "text": list(dict.fromkeys(choose.resolve(columns, name, "--text") for name in reading.text)),
        "pair": [choose.resolve(columns, reading.pair, "--pair")] if reading.pair else [],
        "label": choose.resolve_several(columns, reading.label, "--label") if reading.label else [],
        "target": [choose.resolve(columns, reading.target, "--target")] if reading.target else [],
    }
    jobs: dict[int, str] = {}
    for job, at in ((job, at) for job, chosen in given.items() for at in chosen):
        if jobs.setdefault(at, job) != job:
            both = f"{flag(jobs[at])} and {flag(job)}"
            raise FedloomError(f"{both} both name column {columns.reference(at)!r}. Change one of them.")
    for job in given:
        if not given[job] and prefer.get(job):
            given[job] = choose.recall_job(columns, job, prefer[job], jobs)
            jobs |= dict.fromkeys(given[job], job)

    # A column called "text" or "label" keeps that job even if it also names the clients or the groups.
    plain = {at for at, name in enumerate(columns.names) if name_key(name) in ("text", "label")}
    known = _Known(given["text"], given["label"], given["target"], (taken - plain) | set(jobs))
    roles = _refuse_textless(columns, _infer(columns, known, task, form), task)
    if form and TASKS[form] == "lm" and roles.kind != form:
        raise _lacking(columns, "lm")

    answer = "target" if roles.kind in ("target", "completion") else "label"
    guessed = {
        job: chosen
        for job, chosen in (("text", roles.text), (answer, roles.answer))
        if not set(chosen) <= jobs.keys() | plain and roles.kind != "chat" and len(columns.names) > 1
    }
    notes = []
    if task is None and roles.kind != "classes":
        notes.append(f"Took the task to be {TASKS[roles.kind]}, from the columns. To choose, give --task.")
    if guessed:
        choices = " and ".join(f"column {choose.references(columns, at)} as the {job}" for job, at in guessed.items())
        notes.append(f"Took {choices}. To choose, give {' and '.join(map(flag, guessed))}.")
    return replace(roles, pair=next(iter(given["pair"]), None), notes=notes + roles.notes)


def source_columns(columns: Columns, taken: Collection[int]) -> list[int]:
    """The columns whose names say that something is written from them."""
    free = [at for at in choose.free(columns, taken) if choose.is_writing(columns, at)]
    return next(filter(None, (_named(columns, source, free) for source, _ in COMPLETIONS + TARGETS)), [])


def _refuse_textless(columns: Columns, roles: Roles, task: TaskName | None) -> Roles:
    """A file that lost its text column is not one to model, unless the user says so."""
    if task is None and roles.kind == "text" and choose.holds_no_text(columns, roles.text[0]):
        raise FedloomError(
            f"{columns.source} seems to hold numbers or labels, and no text. Add the texts as a column, "
            "or give --task lm to learn it as it is."
        )
    return roles


def _fixed(columns: Columns, task: TaskName | None, form: Form | None) -> Roles:
    kind = str(columns.reading["format"])
    if task not in (None, "lm", columns.task) or form in ("chat", "completion"):
        what = f"plain text, in {kind}" if columns.task == "lm" else f"in the format {kind}"
        raise FedloomError(
            f"{columns.source} is {what}, but this task needs {_NEEDS[task or 'lm']} for each text. "
            f"Give a file that has them, or --task {columns.task}. If it is a table, give --separator."
        )
    notes = [] if task else [f"Took the task to be {columns.task}, from the format. To choose, give --task."]
    if "lm" in (task, columns.task):
        return Roles("text", [0], notes=notes)
    if columns.task == "classify":
        return Roles("classes", [0], [1])
    return Roles("offsets" if kind == "brat" else "tokens", [0], [1], notes=notes)


def _infer(columns: Columns, known: _Known, task: TaskName | None, form: Form | None) -> Roles:
    free = choose.free(columns, known.taken)
    is_labelled = bool(known.label) or any(rank(columns.names[at], LABEL_NAMES) == 0 for at in free)
    if task == "lm" or (task is None and not is_labelled):
        chats = [at for at in chat_columns(columns) if at in known.text + known.target or not known.text]
        if chats and form in (None, "chat"):
            return _chat(columns, chats)
    if task in (None, "tag") and (roles := _tagged(columns, known, free, task == "tag")):
        return roles
    if task == "tag":
        raise _lacking(columns, task)
    if known.target:
        return _with_text(columns, known, "completion" if task == "lm" else "target", known.target)
    if form != "text" and (task in ("seq2seq", "lm") or (task is None and not is_labelled)):
        if roles := _paired(columns, known, free, task, form):
            return roles
        if task == "seq2seq":
            return _two_texts(columns, known, free)
    if task == "lm":
        return _with_text(columns, known, "text", [])

    roles = _with_text(columns, known, "classes", known.label, may_be_pair=True)
    if known.label:
        return roles
    candidates = choose.label_candidates(columns, known.taken | set(roles.text))
    others = [at for at in range(len(columns.names)) if at not in known.taken and at not in roles.text]
    if task is None and not candidates and all(choose.is_incidental(columns, at) for at in others):
        return replace(roles, kind="text")
    if task is None and len(candidates) == 1 and _names_many_people(columns, candidates[0]):
        name = columns.reference(candidates[0])
        note = f"Column {name!r} names many people. Give --client-column {name} or, to classify by it, --label {name}."
        return replace(roles, kind="text", notes=[*roles.notes, note])
    return replace(roles, answer=[choose.only_label(columns, candidates)])


def _with_text(columns: Columns, known: _Known, kind: Kind, answer: list[int], may_be_pair: bool = False) -> Roles:
    if known.text:
        return Roles(kind, known.text, answer)
    if kind in ("target", "completion") and (text := source_columns(columns, known.taken | set(answer))):
        return Roles(kind, text, answer)
    at, notes = choose.infer_text(columns, known.taken | set(answer), may_be_pair)
    return Roles(kind, [at], answer, notes=notes)


def _chat(columns: Columns, chats: list[int]) -> Roles:
    named = {name_key(columns.names[at]): at for at in chats}
    if "messages" not in named and {"prompt", "completion"} <= named.keys():
        return Roles("chat", [named["prompt"]], [named["completion"]])
    if "messages" not in named and len(chats) > 1:
        raise FedloomError(
            f"Columns {choose.references(columns, chats)} of {columns.source} each hold messages. Name one with --text."
        )
    return Roles("chat", [named.get("messages", chats[0])])


def _tagged(columns: Columns, known: _Known, free: list[int], is_expected: bool) -> Roles | None:
    named = [at for at in free if rank(columns.names[at], LABEL_NAMES) == 0]
    named = [at for at in named if any(cell not in ("", "[]") for cell in columns.cells[at])]
    order = sorted(free, key=lambda at: [*TAG_NAMES, name_key(columns.names[at])].index(name_key(columns.names[at])))
    candidates = known.label[:1] or (named if named and not is_expected else order)
    lists = [at for at in free if name_key(columns.names[at]) in TOKEN_NAMES]
    lists += [at for at in free if at not in lists and (at in columns.nested or choose.is_sentences(columns.cells[at]))]
    found: list[tuple[int, int | None]] = []  # a column of spans, or of tags and then their tokens
    for at in candidates:
        if holds_spans(columns, at):
            found.append((at, None))
            continue
        is_meant = is_expected and (bool(known.label) or name_key(columns.names[at]) in TAG_NAMES)
        fitting = (tokens for tokens in known.text[:1] or lists if holds_tags(columns, tokens, at, is_meant))
        is_words = name_key(columns.names[at]) in TOKEN_NAMES or any(at == tokens for _, tokens in found)
        if not is_words and (tokens := next(fitting, None)) is not None:
            found.append((at, tokens))
    if not found and is_expected:
        # No row of a small test file need have an entity.
        found = [(at, None) for at in candidates if set(columns.cells[at]) - {""} == {"[]"}]
    if not found:
        return None
    (at, words_at), *others = found
    notes = (
        [f"Column {columns.reference(others[0][0])!r} holds tags too. To learn those, give --label."] if others else []
    )
    if words_at is not None:
        return Roles("tokens", [words_at], [at], notes=notes)
    if len(known.text) > 1:
        raise FedloomError(f"The spans of {columns.source} count characters of one column. Give --text once.")
    roles = _with_text(columns, known, "offsets", [at])
    if roles.text[0] in columns.nested:
        raise FedloomError(
            f"{columns.source} has spans and a list of tokens, so its offsets may count tokens or characters. "
            "Give a tag for each token, or name the running text with --text."
        )
    return replace(roles, notes=roles.notes + notes)


def _paired(columns: Columns, known: _Known, free: list[int], task: TaskName | None, form: Form | None) -> Roles | None:
    """A source and a target whose names say so."""
    has_classes = any(
        rank(columns.names[at], LABEL_NAMES) is not None
        and at not in columns.nested
        and not choose.is_writing(columns, at)
        for at in free
    )
    usual = COMPLETIONS + TARGETS
    if (task is None and has_classes) or (task == "lm" and form is None):
        usual = COMPLETIONS + (TARGETS[:1] if task else ())
    for source, target in usual:
        text, answer = _named(columns, source, free + known.text), _named(columns, target, free)[:1]
        if not text or not answer or answer[0] in text or (task is None and not set(known.text) <= set(text)):
            continue
        is_prompt = (source, target) in COMPLETIONS
        if task or is_prompt or choose.is_writing(columns, answer[0]):
            return Roles(
                "completion" if task == "lm" or (is_prompt and not task) else "target", known.text or text, answer
            )
    return None


def _named(columns: Columns, names: tuple[str, ...], among: list[int]) -> list[int]:
    """The column with the first of these names. An instruction brings its input with it."""
    by_name = {"_".join(words(columns.names[at])): at for at in reversed(among)}
    name = next((name for name in names if name in by_name), None)
    following = ("input", "context") if name == "instruction" else ()
    return [by_name[each] for each in (name, *following) if each in by_name]


def _two_texts(columns: Columns, known: _Known, free: list[int]) -> Roles:
    """With --task seq2seq and only two columns of text, the first is the source."""
    texts = [at for at in free if choose.has_prose(columns, at) and (len(free) < 3 or choose.is_writing(columns, at))]
    if len(texts) != (1 if known.text else 2):
        raise _lacking(columns, "seq2seq")
    return Roles("target", known.text or texts[:1], texts[-1:])


def _names_many_people(columns: Columns, at: int) -> bool:
    return bool(PEOPLE.intersection(words(columns.names[at]))) and len(set(columns.cells[at])) > _MANY_PEOPLE


def _lacking(columns: Columns, task: TaskName) -> FedloomError:
    option = "--label" if task == "tag" else "--target"
    layouts = " Tags are a list as long as the list of tokens, and spans are [start, end, type]." * (task == "tag")
    return FedloomError(
        f"Cannot tell which column of {columns.source} holds {_NEEDS[task]}. {choose.offer(columns, option)}{layouts}"
    )
