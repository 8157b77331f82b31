"""Count, list and match labels, and respell answers as a label list spells them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedloom.corpus import Form, Tagged
from fedloom.data.labels.iob import make_tag, span_types
from fedloom.data.labels.normalize import label_key
from fedloom.data.load import Rows
from fedloom.errors import FedloomError, counted, quoted_list

# For each form that has labels, the function that lists those of one answer.
LABELS_OF_ANSWER: dict[Form, Callable[[Any], Sequence[str]]] = {
    "label": lambda label: (label,),
    "labels": lambda labels: labels,
    "spans": lambda tagged: span_types(tagged.tags),
    "words": lambda tagged: tagged.tags,
}
OPEN_FORMS = ("labels", "words")  # these have a long tail, so any new file holds labels that training lacks
_COUNTED_UNITS = {"label": "row", "labels": "label", "spans": "span", "words": "word"}


def count_labels(form: Form, answers: Iterable[Any]) -> Counter[str]:
    """Return how many rows, spans or words each label has."""
    if form not in LABELS_OF_ANSWER:
        return Counter()
    names_in = LABELS_OF_ANSWER[form]
    return Counter(name for answer in answers for name in names_in(answer))


def label_list(counts: Counter[str], file_labels: Iterable[Iterable[str]]) -> list[str]:
    """Return the counted labels in sorted order, with numbers first and by value.

    Spellings of one label become the commonest, unless one of `file_labels` has both, and so tells them apart.
    """
    ambiguous_keys: set[str] = set()
    for labels in file_labels:
        key_counts = Counter(map(label_key, labels))
        ambiguous_keys.update(key for key, count in key_counts.items() if count > 1)

    commonest_spelling: dict[str, str] = {}
    for label, _ in counts.most_common():
        key = label_key(label)
        if key in ambiguous_keys:
            key = label
        commonest_spelling.setdefault(key, label)
    return sorted(commonest_spelling.values(), key=_sort_key)


def _sort_key(label: str) -> tuple[int, int | str]:
    if label.removeprefix("-").isdecimal():
        return 0, int(label)
    return 1, label


def match_spellings(labels: Iterable[str], names: Sequence[str]) -> dict[str, str | None]:
    """Return each label's spelling in `names`, or None. An exact match comes before a loose one."""
    exact = set(names)
    loose = {label_key(name): name for name in names}
    return {label: label if label in exact else loose.get(label_key(label)) for label in labels}


def describe_labels(rows: Rows, counts: Counter[str], labels: list[str]) -> str:
    """Return the start of a sentence that says how often a file has these labels."""
    total = sum(counts[label] for label in labels)
    verb = "named" if rows.form == "labels" else "labelled"
    return f"{rows.source} has {counted(total, _COUNTED_UNITS[rows.form])} {verb} {quoted_list(labels)}"


def conform(
    rows: Rows, answers: list[Any], names: Sequence[str], known: str, remedy: str, may_drop: bool = False
) -> list[Any]:
    """Return the answers in the spelling of `names`.

    A label that `names` lacks is refused, in a message that calls the list `known` and ends with `remedy`.
    With `may_drop` it is left out and noted in `rows.notes`, unless that would leave no label at all.
    """
    counts = count_labels(rows.form, answers)
    spellings = match_spellings(counts, names)
    unknown = [label for label, spelling in spellings.items() if spelling is None]
    if unknown:
        description = describe_labels(rows, counts, unknown)
        if not may_drop or len(unknown) == len(spellings):
            raise FedloomError(f"{description}, but {known} has only {quoted_list(names)}. {remedy}")
        rows.notes.append(f"{description}, which {known} lacks. The scores leave them out.")
    changes = {label: spelling for label, spelling in spellings.items() if spelling != label}
    if not changes:
        return answers
    return [respell(rows.form, answer, changes) for answer in answers]


def respell(form: Form, answer: Any, changes: Mapping[str, str | None]) -> Any:
    """Return one answer with its labels renamed. A change to None drops a label, a span, or a tagged word."""
    if not any(name in changes for name in LABELS_OF_ANSWER[form](answer)):
        return answer
    if form == "label":
        return changes[answer]
    if form == "labels":
        labels = (changes.get(label, label) for label in answer)
        return tuple(dict.fromkeys(filter(None, labels)))
    if form == "spans":
        return _respell_spans(answer, changes)
    return _respell_words(answer, changes)


def _respell_spans(tagged: Tagged, changes: Mapping[str, str | None]) -> Tagged:
    tags = []
    for tag in tagged.tags:
        entity_type = changes.get(tag[2:], tag[2:])
        tags.append(make_tag(tag[0], entity_type) if entity_type else "O")
    return Tagged(tagged.starts, tagged.ends, tuple(tags), tagged.unannotated)


def _respell_words(tagged: Tagged, changes: Mapping[str, str | None]) -> Tagged:
    starts = []
    ends = []
    tags = []
    for start, end, tag in zip(tagged.starts, tagged.ends, tagged.tags, strict=True):
        new_tag = changes.get(tag, tag)
        if new_tag:
            starts.append(start)
            ends.append(end)
            tags.append(new_tag)
    return Tagged(starts, ends, tuple(tags), tagged.unannotated)


def strata(form: Form, answers: Sequence[Any], names: Sequence[str], num_client_rows: int) -> np.ndarray:
    """Return each row's stratum: the index in `names` of its rarest label, or `len(names)` if it has none.

    Rarity is counted in the first `num_client_rows` rows.
    """
    if form not in LABELS_OF_ANSWER:
        return np.zeros(len(answers), np.int64)
    names_in = LABELS_OF_ANSWER[form]
    no_label = len(names)
    counts = count_labels(form, answers[:num_client_rows])
    rarest_first = sorted(range(len(names)), key=lambda index: counts[names[index]])
    rank_of = {names[index]: rank for rank, index in enumerate(rarest_first)}
    row_ranks = (min(map(rank_of.__getitem__, names_in(answer)), default=no_label) for answer in answers)
    index_of_rank = np.array([*rarest_first, no_label], np.int64)
    return index_of_rank[np.fromiter(row_ranks, np.int64, len(answers))]
