"""Parse and apply the values of --label-map and --tag-map, each `[CLIENT:]OLD=NEW,...`.

A label may hold the very characters that separate those parts, so a value is read by the labels that the data has.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from fedloom.config import flag
from fedloom.corpus import Form
from fedloom.data.labels.normalize import label_key
from fedloom.data.labels.vocabulary import count_labels, match_spellings, respell
from fedloom.errors import FedloomError, quoted_list, suggestion

EVERYONE = ""  # the client of a map that names none
Renames = dict[str, dict[str, str]]  # client → old label → new label

_EXAMPLES = {
    "label_map": "north:0=negative,1=positive,",
    "tag_map": "north:PERSON=PER,DATE=O, with types and not O before each =, and",
}


def map_option(form: Form) -> str:
    """Return the option that renames the labels of this form."""
    if form in ("spans", "words"):
        return "tag_map"
    return "label_map"


def escape(name: str) -> str:
    """Return a label as it is written in a map."""
    return re.sub(r"[,:=]", r"\\\g<0>", name)


def parse_renames(form: Form, entries: Iterable[str], labels: Iterable[str]) -> Renames:
    """Return the renames that the entries give. `labels` are those of the data."""
    option = map_option(form)
    keys = set(map(label_key, labels))
    renames: Renames = {}
    for entry in entries:
        client, items = _split_client(entry, keys)
        client_renames = renames.setdefault(client, {})
        for item in _split_items(items, keys):
            old, new = _split_rename(item, keys)
            is_ambiguous = bool(_places(",", new) and _places("=", new))
            if not old or not new or is_ambiguous or (option == "tag_map" and old == "O"):
                raise FedloomError(
                    f"{flag(option)} cannot be {entry!r}. Write it as in {_EXAMPLES[option]} with no client to rename "
                    "everyone's. A backslash before a comma, a colon or = makes it part of a name."
                )
            old = _unescape(old)
            new = _unescape(new)
            if client_renames.setdefault(old, new) != new:
                raise FedloomError(f"{flag(option)} gives {old!r} two new names. Keep one.")
    return renames


def _places(separator: str, text: str) -> list[int]:
    """Return where a separator stands with no backslash before it."""
    return [match.start() for match in re.finditer(rf"(?<!\\){separator}", text)]


def _unescape(name: str) -> str:
    return re.sub(r"\\([,:=])", r"\1", name)


def _known_label_end(text: str, keys: Collection[str]) -> int | None:
    """Return the place of the = that ends the longest label of the data at the start of `text`, if one is there."""
    ends = [place for place in _places("=", text) if label_key(_unescape(text[:place])) in keys]
    return max(ends, default=None)


def _split_client(entry: str, keys: Collection[str]) -> tuple[str, str]:
    """Return an entry's client, and the rest of it."""
    if _known_label_end(entry, keys) is not None:
        return EVERYONE, entry
    colons = [place for place in _places(":", entry) if _known_label_end(entry[place + 1 :], keys) is not None]
    if not colons:  # the data lacks the label
        first_equals = min(_places("=", entry), default=len(entry))
        colons = _places(":", entry[:first_equals])[-1:]
    if not colons:
        return EVERYONE, entry
    return _unescape(entry[: colons[0]]).strip(), entry[colons[0] + 1 :]


def _split_items(text: str, keys: Collection[str]) -> list[str]:
    """Return each OLD=NEW in `text`. Commas separate them only if an = stands in every part."""
    items = re.split(r"(?<!\\),", text)
    label_end = _known_label_end(text, keys) or 0
    label_has_comma = label_end > len(items[0])
    if label_has_comma or not all(_places("=", item) for item in items):
        return [text]
    return items


def _split_rename(item: str, keys: Collection[str]) -> tuple[str, str]:
    end = _known_label_end(item, keys)
    if end is None:
        end = min(_places("=", item), default=len(item))
    return item[:end].strip(), item[end + 1 :].strip()


def check_labels_exist(form: Form, renames: Renames, labels: Collection[str]) -> None:
    """Raise unless every label that is renamed is in the data."""
    option = map_option(form)
    old_labels = [old for client_renames in renames.values() for old in client_renames]
    for old, spelling in match_spellings(old_labels, list(labels)).items():
        if spelling is not None:
            continue
        remedy = " Name one of these, without B- or I-." if option == "tag_map" else " Name one of these."
        raise FedloomError(
            f"{flag(option)} renames {old!r}, but the data has only {quoted_list(sorted(labels), 20)}."
            f"{suggestion(old, labels) or remedy}"
        )


def apply_renames(form: Form, answers: list[Any], row_clients: Sequence[str], renames: Renames) -> list[Any]:
    """Rename each row's labels by its client's map, and by everyone's where that has no entry."""
    if not renames:
        return answers
    labels = count_labels(form, answers)
    common_changes = _changes(form, labels, renames.get(EVERYONE, {}))
    changes = {client: common_changes | _changes(form, labels, renames.get(client, {})) for client in set(row_clients)}
    return [respell(form, answer, changes[client]) for answer, client in zip(answers, row_clients, strict=True)]


def rename_one_file(
    form: Form, answers: list[Any], run_entries: Sequence[str], owner: str, own_entries: Sequence[str]
) -> list[Any]:
    """Rename the labels of a file to score: by its own map, and by the run's for `owner` or for everyone.

    The file may lack a label that a map names.
    """
    labels = count_labels(form, answers)
    if not labels:
        return answers
    own = parse_renames(form, own_entries, labels)
    if own.keys() - {EVERYONE}:
        raise FedloomError(f"{flag(map_option(form))} names a client, and one file is scored. Leave the client out.")
    renames = parse_renames(form, run_entries, labels)
    renames[owner] = renames.get(owner, {}) | own.get(EVERYONE, {})
    return apply_renames(form, answers, [owner] * len(answers), renames)


def _changes(form: Form, labels: Collection[str], client_renames: Mapping[str, str]) -> dict[str, str | None]:
    """Return the new name of each label, as the data spells it, that one map renames. None drops an entity type."""
    changes: dict[str, str | None] = {}
    for name, old in match_spellings(labels, list(client_renames)).items():
        is_another_label = old != name and old in labels  # such as the code "A" beside "a"
        if old is None or is_another_label:
            continue
        new = client_renames[old]
        is_dropped = new == "O" and form == "spans"
        changes[name] = None if is_dropped else new
    return changes
