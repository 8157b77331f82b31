"""Who may reach the dashboard: only its own page, and only with the token that the server printed."""

import ipaddress
import secrets
import socket
from dataclasses import dataclass

from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

# The token comes in a header, and never in a cookie: a browser sends a host's cookies to all of its ports.
TOKEN_HEADER = "Fedloom-Token"
# The page's own code, which is the same for every user and tells nothing of a run.
_PUBLIC = frozenset({"/", "/app.js", "/app.css", "/icon.svg"})
_HEADERS = {
    # Charts set styles on their own elements. Nothing else is inline, and nothing comes from elsewhere.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


@dataclass(frozen=True)
class AccessControl:
    host: str  # that it listens on
    token: str

    async def __call__(self, request: Request, go_on: RequestResponseEndpoint) -> Response:
        response = self._turn_away(request) or await go_on(request)
        response.headers.update(_HEADERS)
        return response

    def _turn_away(self, request: Request) -> Response | None:
        host = request.headers.get("host", "").lower()
        if not self._knows(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
            return PlainTextResponse("The dashboard does not go by that name. Use the address that it printed.", 403)
        if request.headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return PlainTextResponse("The dashboard answers only its own page.", 403)
        if request.scope["path"] not in _PUBLIC and not self._is_token(request.headers.get(TOKEN_HEADER, "")):
            return PlainTextResponse("The dashboard needs its token. Open the whole address that it printed.", 401)
        return None

    def _knows(self, name: str) -> bool:
        """A foreign name may have been pointed at this machine, which cannot be done to an address."""
        if _is_loopback(name) or _is_loopback(self.host):
            return _is_loopback(name)
        return _address(name) is not None or name in (self.host.lower(), socket.gethostname().lower())

    def _is_token(self, offered: str) -> bool:
        return secrets.compare_digest(offered.encode(errors="replace"), self.token.encode())


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
