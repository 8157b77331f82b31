"""Clients that annotate differently: --tag-map renames their types, and --unannotated names those they never marked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from fedloom.corpus import Form, Tagged
from fedloom.data.labels.vocabulary import count_names, match, respell
from fedloom.errors import FedloomError, quoted_list, suggestion

EVERYONE = ""
Renames = dict[str, dict[str, str]]  # client → old type → new type


def parse_renames(entries: Iterable[str]) -> Renames:
    renames: Renames = {}
    for entry in entries:
        client = entry.partition("=")[0].rpartition(":")[0]
        for item in entry[len(client) + bool(client) :].split(","):
            old, _, new = map(str.strip, item.partition("="))
            if not old or not new or "=" in new or old == "O":
                raise FedloomError(
                    f"--tag-map cannot be {entry!r}. Write it as in north:PERSON=PER,DATE=O, with types and not O "
                    "before each =, and with no client to rename everyone's."
                )
            if renames.setdefault(client.strip(), {}).setdefault(old, new) != new:
                raise FedloomError(f"--tag-map gives {old!r} two new names. Keep one.")
    return renames


def rename(form: Form, answers: list[Any], owners: Sequence[str], renames: Renames) -> list[Any]:
    """Apply each row's client's map, and everyone's where that is silent."""
    if not renames:
        return answers
    types = count_names(form, answers)

    def changes_of(client: str) -> dict[str, str | None]:
        given = renames.get(client, {})
        found = {name: given[old] for name, old in match(types, list(given)).items() if old is not None}
        return {name: None if new == "O" and form == "spans" else new for name, new in found.items()}

    changes = {owner: changes_of(EVERYONE) | changes_of(owner) for owner in set(owners)}
    return [respell(form, answer, changes[owner]) for answer, owner in zip(answers, owners, strict=True)]


def refuse_unknown_types(renames: Renames, types: Collection[str]) -> None:
    for old, found in match((old for given in renames.values() for old in given), list(types)).items():
        if found is None:
            raise FedloomError(
                f"--tag-map renames {old!r}, but the data has only {quoted_list(sorted(types), 20)}."
                + (suggestion(old, types) or " Name one of these, without B- or I-.")
            )


def check_clients(option: str, named: Iterable[str], clients: Collection[str]) -> None:
    for client in named:
        if client != EVERYONE and client not in clients:
            raise FedloomError(
                f"{option} names the client {client!r}, but the clients are {quoted_list(clients)}."
                + (suggestion(client, clients) or " Name one of these.")
            )


def parse_unannotated(entries: Iterable[str], names: Sequence[str]) -> dict[str, frozenset[str]]:
    types: dict[str, frozenset[str]] = {}
    for entry in entries:
        client, _, listed = map(str.strip, entry.rpartition(":"))
        if not client or not listed:
            raise FedloomError(f"--unannotated cannot be {entry!r}. Name a client and its types, as in north:DATE,AGE.")
        for given, name in match(map(str.strip, listed.split(",")), names).items():
            if name is None:
                raise FedloomError(
                    f"--unannotated names the type {given!r}, but the types, after any --tag-map, are "
                    f"{quoted_list(names, 20)}.{suggestion(given, names) or ' Name one of these.'}"
                )
            types[client] = types.get(client, frozenset()) | {name}
    return types


def mark_unannotated(
    answers: Sequence[Tagged], owners: Sequence[str], types: Mapping[str, frozenset[str]]
) -> list[Any]:
    return [
        Tagged(answer.starts, answer.ends, answer.tags, types[owner]) if owner in types else answer
        for answer, owner in zip(answers, owners, strict=True)
    ]
