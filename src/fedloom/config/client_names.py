"""Find the clients that an option names."""

import re
from collections.abc import Collection, Iterable

from fedloom.errors import FedloomError, quoted_list, suggestion


def find_clients(option: str, wanted: Iterable[str], clients: Collection[str]) -> list[str]:
    """Return the clients that an option names. Those of a partition also go by number, so that 3 is client-03."""
    wanted = list(wanted)
    for whole in (",".join(wanted), ", ".join(wanted)):
        if whole in clients:  # one name that holds a comma
            return [whole]
    by_number = {}
    for name in clients:
        numbered = re.fullmatch(r"client-0*(\d+)", name)
        if numbered:
            by_number[numbered[1]] = name
    names = []
    for name in wanted:
        if name in clients:
            names.append(name)
        elif name.lstrip("0") in by_number:
            names.append(by_number[name.lstrip("0")])
        else:
            raise _unknown_client_error(option, name, clients)
    return list(dict.fromkeys(names))


def check_clients(option: str, wanted: Iterable[str], clients: Collection[str]) -> None:
    """Raise unless every name that an option gives is exactly a client's."""
    for name in wanted:
        if name not in clients:
            raise _unknown_client_error(option, name, clients)


def _unknown_client_error(option: str, name: str, clients: Collection[str]) -> FedloomError:
    remedy = suggestion(name, clients) or " Name one of these."
    return FedloomError(f"{option} names the client {name!r}, but the clients are {quoted_list(clients)}.{remedy}")
