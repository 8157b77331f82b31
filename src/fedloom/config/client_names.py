"""Find the clients that an option names."""

import re
from collections.abc import Collection, Iterable

from fedloom.errors import FedloomError, quoted_list, suggestion


def find_clients(option: str, wanted: Iterable[str], clients: Collection[str]) -> list[str]:
    """Clients by name. One that was dealt from a file also goes by its number, so that 3 is client-03."""
    numbered = {found[1]: name for name in clients if (found := re.fullmatch(r"client-0*(\d+)", name))}
    names, wanted = [], list(wanted)
    for whole in {",".join(wanted), ", ".join(wanted)}.intersection(clients):  # one name that holds a comma
        return [whole]
    for each in wanted:
        if each not in clients and each.lstrip("0") not in numbered:
            raise FedloomError(
                f"{option} names the client {each!r}, but the clients are {quoted_list(clients)}."
                + (suggestion(each, clients) or " Name one of these.")
            )
        names.append(each if each in clients else numbered[each.lstrip("0")])
    return list(dict.fromkeys(names))
