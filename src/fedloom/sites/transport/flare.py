"""Calls from a site to the server, over NVIDIA FLARE's cell network: mutual TLS on one port.

A site registers no handler, so the server can do nothing there but answer its calls.
"""

import ipaddress
import json
import logging
import secrets
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, MessagePropKey, ReturnCode
from nvflare.fuel.f3.drivers.aio_context import AioContext
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.stats_pool import StatsPoolManager

from fedloom.errors import FedloomError
from fedloom.sites.pki.kit import CERTIFICATE, ROOT, SERVER, TLS_KEY, Kit

Header = dict[str, Any]
Response = tuple[Header, bytes]
Call = Callable[[Header, bytes], Response]

VERSION = version("fedloom")  # a site and its server must have the same
_CHANNEL, _TOPIC = "fedloom", "call"
_TIMEOUT = 60  # seconds, for a part to pass a slow line


class Unreachable(Exception):
    """A call got no answer."""


@contextmanager
def listening(
    kit: Kit, answer: Callable[[str, str, Header, bytes], Response], hung_up: Callable[[str], None]
) -> Iterator[None]:
    """`answer` is told the certificate that called, and the line, which is new with each start of a site."""
    host, port = "127.0.0.1" if kit.card.host == "localhost" else "0.0.0.0", kit.card.port
    with suppress(ValueError):
        host = kit.card.host if ipaddress.ip_address(kit.card.host).is_loopback else host
    try:  # FLARE would try again in silence
        socket.create_server((host, port)).close()
    except OSError as error:
        raise FedloomError(f"Cannot listen on port {port}: {error.strerror}. Stop what is using it.") from None

    def handle(request: Any) -> Any:
        caller, line = request.get_prop(MessagePropKey.COMMON_NAME), request.get_prop(MessagePropKey.ENDPOINT).name
        return _message(*answer(caller, line, *_said(request)))

    def only_ours(message: Any) -> Any:
        """No site may reach another through the server."""
        return None if message.get_header(MessageHeaderKey.DESTINATION) == SERVER else Message()

    with _cell(kit, SERVER, f"{host}:{port}", "server") as cell:
        cell.register_request_cb(_CHANNEL, _TOPIC, handle)
        cell.add_incoming_filter("*", "*", only_ours)
        cell.set_cell_disconnected_cb(lambda agent: hung_up(agent.get_fqcn()))
        cell.start()
        yield


@contextmanager
def connect(kit: Kit) -> Iterator[Call]:
    """FLARE connects, and connects again, in the background."""
    line = f"{kit.card.sites[kit.card.name].identity}.{secrets.token_hex(4)}"

    def call(words: Header, data: bytes) -> Response:
        reply = cell.send_request(_CHANNEL, _TOPIC, SERVER, _message(words, data), timeout=_TIMEOUT, optional=True)
        if not reply or reply.get_header(MessageHeaderKey.RETURN_CODE) != ReturnCode.OK:
            raise Unreachable
        return _said(reply)

    def give_up(agent: object) -> None:
        for waiter in list(cell.waiters.values()):  # they would wait out their time
            waiter.set()

    with _cell(kit, line, kit.address, "client") as cell:
        cell.set_cell_disconnected_cb(give_up)
        cell.start()
        yield call


def probe_tls(kit: Kit) -> str | None:
    """Why the server cannot be reached yet, if it cannot. FLARE would not say that it is another federation's."""
    context = ssl.create_default_context(cafile=kit.path / ROOT)
    context.check_hostname = False  # FLARE holds the certificate to the name `server`
    context.load_cert_chain(kit.path / CERTIFICATE, kit.path / TLS_KEY)
    try:
        with socket.create_connection((kit.card.host, kit.card.port), 10) as plain:
            context.wrap_socket(plain).close()
    except ssl.SSLCertVerificationError as error:
        raise FedloomError(
            f"The server at {kit.address} is not of the federation that made {kit.path}, or its certificate has run "
            f"out ({error.verify_message}). Ask the coordinator for a kit."
        ) from None
    except OSError as error:
        return str(error.strerror or error)
    return None


@contextmanager
def _cell(kit: Kit, name: str, address: str, role: str) -> Iterator[Any]:
    files = {"ca_cert": ROOT, f"{role}_cert": CERTIFICATE, f"{role}_key": TLS_KEY}
    credentials = {key: str(kit.path / file) for key, file in files.items()} | {"connection_security": "mtls"}
    for library in ("nvflare", "aiohttp"):  # each retry and lost connection would be an error on the terminal
        logging.getLogger(library).addHandler(logging.NullHandler())
    cell = CoreCell(name, f"https://{address}", secure=True, credentials=credentials)
    try:
        yield cell
    finally:
        cell.stop()
        AioContext.close_global_context()
        # FLARE expects one cell in a process's life.
        del CoreCell.ALL_CELLS[name]
        StatsPoolManager.pools.clear()


def _message(words: Header, data: bytes) -> Any:
    return Message(payload=json.dumps(words).encode() + b"\n" + data)


def _said(message: Any) -> Response:
    words, _, data = bytes(message.payload).partition(b"\n")
    return dict(json.loads(words)), data
