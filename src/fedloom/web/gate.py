"""Who may reach the dashboard. Another site's page in the same browser may not, and nor may a stranger on the net."""

import ipaddress
import secrets
import socket
from dataclasses import dataclass

from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

_HEADERS = {
    # Charts set styles on their own elements. Nothing else is inline, and nothing comes from elsewhere.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


@dataclass(frozen=True)
class Gate:
    host: str  # that it listens on
    token: str | None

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
        if not self.token:
            return None
        cookie = "fedloom-" + "".join(filter(str.isalnum, host))  # browsers share cookies between ports
        if self._is_token(request.query_params.get("token", "")):
            response = RedirectResponse("/", 303)
            response.set_cookie(cookie, self.token, httponly=True, samesite="lax")
            return response
        if not self._is_token(request.cookies.get(cookie, "")):
            return PlainTextResponse("The dashboard needs its token. Open the whole address that it printed.", 401)
        return None

    def _knows(self, name: str) -> bool:
        """A foreign name may have been pointed at this machine, which cannot be done to an address."""
        if is_loopback(name) or is_loopback(self.host):
            return is_loopback(name)
        return _address(name) is not None or name in (self.host.lower(), socket.gethostname().lower())

    def _is_token(self, offered: str) -> bool:
        return secrets.compare_digest(offered.encode(errors="replace"), str(self.token).encode())


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
