"""What an option names: a client, or a researcher's own code."""

import importlib
import re
import sys
from collections.abc import Collection, Iterable
from functools import reduce
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError, listing, suggestion


def find_clients(option: str, wanted: Iterable[str], clients: Collection[str]) -> list[str]:
    """Clients by name. One that was dealt from a file also goes by its number, so that 3 is client-03."""
    numbered = {found[1]: name for name in clients if (found := re.fullmatch(r"client-0*(\d+)", name))}
    names, wanted = [], list(wanted)
    for whole in {",".join(wanted), ", ".join(wanted)}.intersection(clients):  # one name that holds a comma
        return [whole]
    for each in wanted:
        if each not in clients and each.lstrip("0") not in numbered:
            raise FedloomError(
                f"{option} names the client {each!r}, but the clients are {listing(clients)}."
                + (suggestion(each, clients) or " Name one of these.")
            )
        names.append(each if each in clients else numbered[each.lstrip("0")])
    return list(dict.fromkeys(names))


def load_plugin(option: str, spec: str) -> Any:
    """The object at `module:Name`. The module is an installed one, or lies in the working folder."""
    module, _, name = spec.partition(":")
    paths = list(sys.path)
    sys.path.append(str(Path.cwd()))
    try:
        return reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:  # importing runs the user's own code
        raise FedloomError(
            f"{option} cannot load {spec}: {type(error).__name__}: {str(error).rstrip('.')}. "
            f"Put {module}.py in the working folder or on PYTHONPATH, with {name} defined at its top level."
        ) from error
    finally:
        sys.path[:] = paths


def plugin_file(option: str, spec: str) -> str | None:
    load_plugin(option, spec)
    return getattr(sys.modules[spec.partition(":")[0]], "__file__", None)
