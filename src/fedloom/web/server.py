"""The dashboard's routes, and the server that holds them."""

import gc
import json
import os
import secrets
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from threadpoolctl import threadpool_limits

from fedloom.errors import FedloomError
from fedloom.reporting.format import format_bytes
from fedloom.runs.files import make_private_folder, open_private, wrap_io_errors
from fedloom.web import endpoints
from fedloom.web.access import AccessControl
from fedloom.web.browser import has_desktop, opened_in_browser
from fedloom.web.run_store import RunStore
from fedloom.web.static_report import STATIC, report_page


def create_app(runs: Path, gate: AccessControl) -> Starlette:
    shelf = RunStore(Path(os.path.realpath(runs)))
    asked = endpoints.Endpoints(shelf)

    def report(run: str) -> endpoints.Answer:
        return {"page": report_page(shelf.run(str(run)).path, with_rows=False)}

    answerers = {name: getattr(asked, name) for name in endpoints.NAMES} | {"report": report}

    async def ask(request: Request) -> Response:
        try:
            answerer, arguments = answerers[request.path_params["question"]], dict(await request.json())
        except (KeyError, ValueError, TypeError):
            raise FedloomError("That is not a request of this fedloom's page. Load the page again.") from None
        return await run_in_threadpool(lambda: _json(answerer(**arguments)))

    async def upload(request: Request) -> Response:
        shelf.check_upload(name := request.query_params.get("name", ""))
        with wrap_io_errors(shelf.uploads):
            make_private_folder(shelf.uploads)
            with tempfile.TemporaryDirectory(prefix=".", dir=shelf.uploads) as aside:
                received = Path(aside, "received")
                with open_private(received, "xb") as file:
                    async for chunk in request.stream():
                        if file.tell() + len(chunk) > endpoints.UPLOAD_LIMIT:
                            limit = format_bytes(endpoints.UPLOAD_LIMIT)
                            raise FedloomError(f"An upload may have {limit}. Copy larger files into {shelf.uploads}.")
                        file.write(chunk)
                return _json({"path": str(await run_in_threadpool(shelf.keep_upload, received, name))})

    def refuse(request: Request, error: Exception) -> Response:
        # A refusal is an answer like any other, which a view shows in its own place.
        return _json({"refusal": error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)})

    return Starlette(
        routes=[
            Route("/_/upload", upload, methods=["POST"]),
            Route("/_/{question}", ask, methods=["POST"], max_body_size=10**6),
            Mount("/", StaticFiles(directory=STATIC, html=True)),
        ],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=gate)],
        exception_handlers={FedloomError: refuse, ValidationError: refuse},
    )


def serve(runs: Path, host: str, port: int, open_browser: bool, on_ready: Callable[[str], None]) -> None:
    """Serve the dashboard until Ctrl-C. `on_ready` is given the page's address, with its token."""
    if (runs / "run.json").exists() or runs.is_file():
        raise FedloomError(f"--runs is the folder that holds runs, and {runs} is not. Give {runs.absolute().parent}.")
    token = secrets.token_urlsafe(24)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise FedloomError(f"Cannot listen on {host}, port {port}: {cause}. Give another --port or --host.") from None
    with listener, ExitStack() as stack:
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        app = create_app(runs, AccessControl(host, token))
        address = f"http://{name}:{listener.getsockname()[1]}/?token={token}"
        on_ready(address)
        if open_browser and has_desktop():
            stack.enter_context(opened_in_browser(address))
        # An access log would hold the token, which is in the address of the first request.
        settings = uvicorn.Config(
            app, log_config=None, access_log=False, proxy_headers=False, timeout_graceful_shutdown=2
        )
        gc.set_threshold(50_000)  # a large run is a million small objects, which each collection would scan again
        with threadpool_limits(1, "blas"):  # NumPy's idle threads spin, and take the browser's core
            uvicorn.Server(settings).run([listener])


def _json(answer: object) -> Response:
    return Response(json.dumps(answer, allow_nan=False), media_type="application/json")
