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
from fedloom.sites.pki.kit import CERTIFICATE, ROOT_CERTIFICATE, SERVER, TLS_KEY, Kit

Header = dict[str, Any]
Response = tuple[Header, bytes]
Call = Callable[[Header, bytes], Response]

VERSION = version("fedloom")  # a site and its server must have the same
_CHANNEL, _TOPIC = "fedloom", "call"
_TIMEOUT_SECONDS = 60  # for a part to pass a slow connection


class Unreachable(Exception):
    """A call got no answer."""


@contextmanager
def listening(
    kit: Kit, answer: Callable[[str, str, Header, bytes], Response], on_disconnect: Callable[[str], None]
) -> Iterator[None]:
    """Listen for calls. `answer` gets the caller's common name, and a connection id that is new at each start."""
    host, port = "127.0.0.1" if kit.info.host == "localhost" else "0.0.0.0", kit.info.port
    with suppress(ValueError):
        host = kit.info.host if ipaddress.ip_address(kit.info.host).is_loopback else host
    try:  # FLARE would try again in silence
        socket.create_server((host, port)).close()
    except OSError as error:
        raise FedloomError(f"Cannot listen on port {port}: {error.strerror}. Stop what is using it.") from None

    def handle(request: Any) -> Any:
        caller, connection_id = (
            request.get_prop(MessagePropKey.COMMON_NAME),
            request.get_prop(MessagePropKey.ENDPOINT).name,
        )
        return _encode(*answer(caller, connection_id, *_decode(request)))

    def drop_unless_for_server(message: Any) -> Any:
        """Drop a message for another site, since no site may reach another through the server."""
        return None if message.get_header(MessageHeaderKey.DESTINATION) == SERVER else Message()

    with _cell(kit, SERVER, f"{host}:{port}", "server") as cell:
        cell.register_request_cb(_CHANNEL, _TOPIC, handle)
        cell.add_incoming_filter("*", "*", drop_unless_for_server)
        cell.set_cell_disconnected_cb(lambda agent: on_disconnect(agent.get_fqcn()))
        cell.start()
        yield


@contextmanager
def connect(kit: Kit) -> Iterator[Call]:
    """Yield a function that calls the server. FLARE connects, and reconnects, in the background."""
    connection_id = f"{kit.info.sites[kit.info.name].identity}.{secrets.token_hex(4)}"

    def call(header: Header, data: bytes) -> Response:
        reply = cell.send_request(
            _CHANNEL, _TOPIC, SERVER, _encode(header, data), timeout=_TIMEOUT_SECONDS, optional=True
        )
        if not reply or reply.get_header(MessageHeaderKey.RETURN_CODE) != ReturnCode.OK:
            raise Unreachable
        return _decode(reply)

    def cancel_calls(agent: object) -> None:
        for waiter in list(cell.waiters.values()):  # they would wait out their time
            waiter.set()

    with _cell(kit, connection_id, kit.address, "client") as cell:
        cell.set_cell_disconnected_cb(cancel_calls)
        cell.start()
        yield call


def probe_tls(kit: Kit) -> str | None:
    """Return why the server cannot be reached, or None. Raise if it is another federation's, which FLARE hides."""
    context = ssl.create_default_context(cafile=kit.path / ROOT_CERTIFICATE)
    context.check_hostname = False  # FLARE holds the certificate to the name `server`
    context.load_cert_chain(kit.path / CERTIFICATE, kit.path / TLS_KEY)
    try:
        with socket.create_connection((kit.info.host, kit.info.port), 10) as plain:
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
    files = {"ca_cert": ROOT_CERTIFICATE, f"{role}_cert": CERTIFICATE, f"{role}_key": TLS_KEY}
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


def _encode(header: Header, data: bytes) -> Any:
    return Message(payload=json.dumps(header).encode() + b"\n" + data)


def _decode(message: Any) -> Response:
    header, _, data = bytes(message.payload).partition(b"\n")
    return dict(json.loads(header)), data
