"""Control who may reach the dashboard: only its own page, and only with the token that the server printed."""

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
_PUBLIC_PATHS = frozenset({"/", "/app.js", "/app.css", "/icon.svg"})
_SECURITY_HEADERS = {
    # Charts set styles on their own elements. Nothing else is inline, and nothing comes from elsewhere.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class AccessControl:
    """Middleware that checks each request's Host header, Origin header and token."""

    host: str  # the address that the server listens on
    token: str

    async def __call__(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Return the refusal of a request or else its response, with the security headers."""
        response = self._refusal(request)
        if response is None:
            response = await call_next(request)
        response.headers.update(_SECURITY_HEADERS)
        return response

    def _refusal(self, request: Request) -> Response | None:
        host_header = request.headers.get("host", "").lower()
        if not self._is_allowed_host(_without_port(host_header)):
            return PlainTextResponse("The dashboard does not go by that name. Use the address that it printed.", 403)

        origin = request.headers.get("origin")
        if origin is not None and origin not in (f"http://{host_header}", f"https://{host_header}"):
            return PlainTextResponse("The dashboard answers only its own page.", 403)

        needs_token = request.scope["path"] not in _PUBLIC_PATHS
        if needs_token and not self._has_token(request):
            return PlainTextResponse("The dashboard needs its token. Open the whole address that it printed.", 401)
        return None

    def _is_allowed_host(self, name: str) -> bool:
        """Guard against DNS rebinding: a foreign name can be pointed at this machine, and an IP address cannot."""
        if _is_loopback(name):
            return True
        if _is_loopback(self.host):
            return False
        if _parse_ip_address(name) is not None:
            return True
        return name in (self.host.lower(), socket.gethostname().lower())

    def _has_token(self, request: Request) -> bool:
        offered = request.headers.get(TOKEN_HEADER, "")
        return secrets.compare_digest(offered.encode(errors="replace"), self.token.encode())


def _without_port(host_header: str) -> str:
    if host_header.startswith("["):  # an IPv6 address
        return host_header[1:].partition("]")[0]
    return host_header.partition(":")[0]


def _is_loopback(host: str) -> bool:
    if host == "localhost":
        return True
    address = _parse_ip_address(host)
    return address is not None and address.is_loopback


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
