"""Reconcile clients that annotate differently.

--tag-map renames a client's entity types, and --unannotated names the types that a client never marked.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from fedloom.corpus import Form, Tagged
from fedloom.data.labels.vocabulary import count_labels, match_spellings, respell
from fedloom.errors import FedloomError, quoted_list, suggestion

EVERYONE = ""  # the client of a --tag-map that names none
Renames = dict[str, dict[str, str]]  # client → old type → new type


def parse_renames(entries: Iterable[str]) -> Renames:
    """Parse the values of --tag-map, each `[CLIENT:]OLD=NEW,...`."""
    renames: Renames = {}
    for entry in entries:
        client = entry.partition("=")[0].rpartition(":")[0]
        items = entry.removeprefix(f"{client}:") if client else entry
        client_renames = renames.setdefault(client.strip(), {})
        for item in items.split(","):
            old, _, new = map(str.strip, item.partition("="))
            if not old or not new or "=" in new or old == "O":
                raise FedloomError(
                    f"--tag-map cannot be {entry!r}. Write it as in north:PERSON=PER,DATE=O, with types and not O "
                    "before each =, and with no client to rename everyone's."
                )
            if client_renames.get(old, new) != new:
                raise FedloomError(f"--tag-map gives {old!r} two new names. Keep one.")
            client_renames[old] = new
    return renames


def apply_renames(form: Form, answers: list[Any], row_clients: Sequence[str], renames: Renames) -> list[Any]:
    """Rename each row's types by its client's map, and by everyone's where that has no entry."""
    if not renames:
        return answers
    types = count_labels(form, answers)
    common_changes = _type_changes(form, types, renames.get(EVERYONE, {}))
    changes = {
        client: common_changes | _type_changes(form, types, renames.get(client, {})) for client in set(row_clients)
    }
    return [respell(form, answer, changes[client]) for answer, client in zip(answers, row_clients, strict=True)]


def _type_changes(form: Form, types: Iterable[str], client_renames: Mapping[str, str]) -> dict[str, str | None]:
    """Return the new name of each type, as the data spells it, that one map renames. None drops the type."""
    changes: dict[str, str | None] = {}
    for name, old in match_spellings(types, list(client_renames)).items():
        if old is None:
            continue
        new = client_renames[old]
        is_dropped = new == "O" and form == "spans"
        changes[name] = None if is_dropped else new
    return changes


def check_types_exist(renames: Renames, types: Collection[str]) -> None:
    """Raise unless every type that --tag-map renames is in the data."""
    old_types = [old for client_renames in renames.values() for old in client_renames]
    for old, spelling in match_spellings(old_types, list(types)).items():
        if spelling is None:
            remedy = suggestion(old, types) or " Name one of these, without B- or I-."
            raise FedloomError(
                f"--tag-map renames {old!r}, but the data has only {quoted_list(sorted(types), 20)}.{remedy}"
            )


def parse_unannotated(entries: Iterable[str], names: Sequence[str]) -> dict[str, frozenset[str]]:
    """Parse the values of --unannotated, each `CLIENT:TYPE,...`, into each client's types as `names` spells them."""
    unannotated: dict[str, frozenset[str]] = {}
    for entry in entries:
        client, _, type_list = map(str.strip, entry.rpartition(":"))
        if not client or not type_list:
            raise FedloomError(f"--unannotated cannot be {entry!r}. Name a client and its types, as in north:DATE,AGE.")
        given_types = map(str.strip, type_list.split(","))
        for given, spelling in match_spellings(given_types, names).items():
            if spelling is None:
                remedy = suggestion(given, names) or " Name one of these."
                raise FedloomError(
                    f"--unannotated names the type {given!r}, but the types, after any --tag-map, are "
                    f"{quoted_list(names, 20)}.{remedy}"
                )
            unannotated[client] = unannotated.get(client, frozenset()) | {spelling}
    return unannotated


def mark_unannotated(
    answers: Sequence[Tagged], row_clients: Sequence[str], unannotated: Mapping[str, frozenset[str]]
) -> list[Tagged]:
    """Return the answers, each with the types that its client never marked."""
    return [
        Tagged(answer.starts, answer.ends, answer.tags, unannotated[client]) if client in unannotated else answer
        for answer, client in zip(answers, row_clients, strict=True)
    ]
