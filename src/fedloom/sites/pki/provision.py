"""Make a federation's kits, and add, remove and renew its members. All is checked before anything is written."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError, quoted_list
from fedloom.runs.files import wrap_io_errors
from fedloom.sites.pki.authority import AUTHORITY, REQUEST, Authority, SigningRequest, make_keys, public_key_of
from fedloom.sites.pki.kit import CARD, POLICY, SERVER, read, store
from fedloom.sites.site.policy import TEMPLATE

_PORT = 8002


@dataclass(frozen=True)
class Changes:
    server: str | None
    sites: list[str]
    add: list[str]
    remove: list[str]
    renew: list[str]
    sign: list[Path]
    request: str | None
    days: int


def provision_kits(out: Path, changes: Changes) -> dict[str, Any]:
    if changes.request is not None:
        return _request(out, changes.request, changes)
    if not 1 <= changes.days <= 3650:
        raise FedloomError(f"--days cannot be {changes.days}. Give 1 to 3650.")
    requests = [read(SigningRequest, file) for file in changes.sign]
    for each in requests:
        public_key_of(each)
    made = [*changes.sites, *changes.add]
    new = [*made, *(each.name for each in requests)]
    if (out / AUTHORITY / CARD).exists():
        authority = _changed(out, changes, new)
    else:
        _check_names(new, [])
        authority = _founded(out, changes, new)
    for name in changes.remove:
        del authority.card.sites[name]
    for name in changes.renew:
        authority.renew(name, changes.days)
    for name in made:
        authority.sign(_furnished(out / name, name), changes.days)
    for each in requests:
        authority.sign(each, changes.days)
    authority.publish()
    card = authority.card
    return {"kits": str(out), "federation": card.federation, "server": f"{card.host}:{card.port}"} | {
        "sites": list(card.sites),
        "added": new,
        "removed": changes.remove,
        "renewed": changes.renew,
    }


def _request(out: Path, name: str, changes: Changes) -> dict[str, Any]:
    if any((changes.server, changes.sites, changes.add, changes.remove, changes.renew, changes.sign)):
        raise FedloomError("--request is for a site, and the other options are for the coordinator. Give only --out.")
    _check_names([name], [])
    _check_empty(out)
    store(out / REQUEST, _furnished(out, name))
    return {"site": name, "request": str(out / REQUEST)}


def _furnished(kit: Path, name: str) -> SigningRequest:
    request = make_keys(kit, name)
    store(kit / POLICY, TEMPLATE.encode())
    return request


def _founded(out: Path, changes: Changes, new: list[str]) -> Authority:
    if changes.remove or changes.renew or changes.add:
        raise FedloomError(f"{out} holds no federation. Give --out the folder that the first `provision` wrote.")
    if not changes.server or not new:
        raise FedloomError("A federation needs --server HOST, and its sites in --sites a,b,c or --sign FILE.")
    address = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9._-]*)(?::([0-9]{1,5}))?", changes.server)
    if not address or not 0 < (port := int(address[2] or _PORT)) < 2**16 or address[1] in ("0", "0.0.0.0"):
        raise FedloomError(
            f"--server cannot be {changes.server!r}. Give the name or IPv4 address by which the sites reach the "
            f"server, and its port if that is not {_PORT}, as in fl.example.org:443."
        )
    _check_empty(out)
    authority = Authority.found(out, address[1], port)
    authority.sign(make_keys(out / SERVER, SERVER), changes.days)
    return authority


def _changed(out: Path, changes: Changes, new: list[str]) -> Authority:
    authority = Authority.open(out)
    members = authority.card.sites
    if changes.server or changes.sites or not (new or changes.remove or changes.renew):
        raise FedloomError(
            f"{out} already holds a federation, of {quoted_list(members)}. Change it with --add, --remove, --renew or "
            "--sign, or give --out another folder."
        )
    for option, names, known in (("--remove", changes.remove, members), ("--renew", changes.renew, [*members, SERVER])):
        if unknown := [
            name for name in names if name not in known or Counter(changes.remove + changes.renew)[name] > 1
        ]:
            raise FedloomError(f"{option} names {unknown[0]!r}. Name each once, from {quoted_list(known, 20)}.")
    _check_names(new, list(members))
    for name in new:
        if (out / name).exists():
            raise FedloomError(f"{out / name} is the kit of a site that was removed. Move it away first.")
    return authority


def _check_names(new: list[str], members: list[str]) -> None:
    taken = Counter(name.casefold() for name in (*new, *members, SERVER, AUTHORITY))
    for name in new:
        if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > 60:
            raise FedloomError(f"A site cannot be named {name!r}. Use up to 60 letters, digits, dots and dashes.")
        if taken[name.casefold()] > 1:
            raise FedloomError(f"The name {name!r} is taken. Give each site its own, and not server or authority.")


def _check_empty(out: Path) -> None:
    with wrap_io_errors(out):
        if out.exists() and any(out.iterdir()):
            raise FedloomError(f"{out} already holds other files. Give --out a new or empty folder.")
