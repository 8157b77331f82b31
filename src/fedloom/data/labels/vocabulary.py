"""One list of labels for all clients, and each file's answers spelt as that list spells them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedloom.corpus import Form, Tagged
from fedloom.data.labels.iob import tag_of, types_of
from fedloom.data.labels.normalize import label_key
from fedloom.data.load import Rows
from fedloom.errors import FedloomError, counted, quoted_list

NAMES_IN: dict[Form, Callable[[Any], Sequence[str]]] = {
    "label": lambda label: (label,),
    "labels": lambda labels: labels,
    "spans": lambda tagged: types_of(tagged.tags),
    "words": lambda tagged: tagged.tags,
}
OPEN_FORMS = ("labels", "words")  # these have a long tail, so any new file holds labels that training lacks
_UNITS = {"spans": "span", "words": "word"}


def count_names(form: Form, answers: Iterable[Any]) -> Counter[str]:
    """The rows, spans or words that each label has."""
    if form not in NAMES_IN:
        return Counter()
    names_in = NAMES_IN[form]
    return Counter(name for answer in answers for name in names_in(answer))


def label_list(learnable: Counter[str], files: Iterable[Iterable[str]]) -> list[str]:
    """Sorted, numbers by value. Files may spell a label differently, unless one file tells those spellings apart."""
    keys = (Counter(map(label_key, names)) for names in files)
    told_apart = {key for counts in keys for key, count in counts.items() if count > 1}
    names: dict[str, str] = {}
    for label, _ in learnable.most_common():
        names.setdefault(label if label_key(label) in told_apart else label_key(label), label)
    return sorted(names.values(), key=lambda name: (0, int(name)) if name.removeprefix("-").isdecimal() else (1, name))


def match(labels: Iterable[str], names: Sequence[str]) -> dict[str, str | None]:
    """Each label's spelling in `names`. One that matches exactly comes before one that matches loosely."""
    exact, loose = set(names), {label_key(name): name for name in names}
    return {label: label if label in exact else loose.get(label_key(label)) for label in labels}


def describe(rows: Rows, counts: Counter[str], labels: list[str]) -> str:
    unit = "label" if rows.form == "labels" else _UNITS.get(rows.form, "row")
    verb = "named" if rows.form == "labels" else "labelled"
    return f"{rows.source} has {counted(sum(counts[label] for label in labels), unit)} {verb} {quoted_list(labels)}"


def conform(
    rows: Rows, answers: list[Any], names: Sequence[str], known: str, remedy: str, may_drop: bool = False
) -> list[Any]:
    """The answers in the spelling of `names`. With `may_drop`, what `names` lacks is left out, and noted in `rows`."""
    counts = count_names(rows.form, answers)
    found = match(counts, names)
    if unknown := [label for label, name in found.items() if name is None]:
        if not may_drop or len(unknown) == len(found):
            raise FedloomError(
                f"{describe(rows, counts, unknown)}, but {known} has only {quoted_list(names)}. {remedy}"
            )
        rows.notes.append(f"{describe(rows, counts, unknown)}, which {known} lacks. The scores leave them out.")
    changes = {label: name for label, name in found.items() if name != label}
    return [respell(rows.form, answer, changes) for answer in answers] if changes else answers


def respell(form: Form, answer: Any, changes: Mapping[str, str | None]) -> Any:
    """One answer with its labels renamed. None drops a label, a span, or a tagged word."""
    if not any(name in changes for name in NAMES_IN[form](answer)):
        return answer
    if form == "label":
        return changes[answer]
    if form == "labels":
        return tuple(dict.fromkeys(filter(None, (changes.get(label, label) for label in answer))))
    if form == "spans":
        kinds = (changes.get(tag[2:], tag[2:]) for tag in answer.tags)
        tags = tuple(tag_of(tag[0], kind) if kind else "O" for tag, kind in zip(answer.tags, kinds, strict=True))
        return Tagged(answer.starts, answer.ends, tags, answer.unannotated)
    kept = [(at, name) for at, tag in enumerate(answer.tags) if (name := changes.get(tag, tag))]
    starts, ends = (tuple(edges[at] for at, _ in kept) for edges in (answer.starts, answer.ends))
    return Tagged(starts, ends, tuple(name for _, name in kept), answer.unannotated)


def strata(form: Form, answers: Sequence[Any], names: Sequence[str], training: int) -> np.ndarray:
    """Each row's rarest label in the first `training` rows, as a place in `names`. One past the end is none."""
    if form not in NAMES_IN:
        return np.zeros(len(answers), np.int64)
    counts, names_in = count_names(form, answers[:training]), NAMES_IN[form]
    order = [*sorted(range(len(names)), key=lambda place: counts[names[place]]), len(names)]
    rarity = {names[place]: rank for rank, place in enumerate(order[:-1])}.__getitem__
    ranks = (min(map(rarity, names_in(answer)), default=len(names)) for answer in answers)
    return np.array(order, np.int64)[np.fromiter(ranks, np.int64, len(answers))]
