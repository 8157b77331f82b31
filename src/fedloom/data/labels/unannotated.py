"""Parse and apply --unannotated, which names the entity types that a client never marked."""

from collections.abc import Iterable, Mapping, Sequence

from fedloom.corpus import Tagged
from fedloom.data.labels.vocabulary import match_spellings
from fedloom.errors import FedloomError, quoted_list, suggestion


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
