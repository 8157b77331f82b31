"""The dashboard answers nobody without its token, and the token reaches nobody else."""

import html
import logging
import queue
import re
import stat
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlparse

import pytest
import uvicorn
from starlette.testclient import TestClient

from fedloom.web import endpoints
from fedloom.web.access import TOKEN_HEADER, AccessControl
from fedloom.web.server import create_app, serve


@pytest.mark.parametrize(("host", "name"), [("127.0.0.1", "localhost"), ("0.0.0.0", "192.0.2.1")])
def test_no_request_is_answered_without_the_token(runs_folder, host, name):
    client = TestClient(create_app(runs_folder, AccessControl(host, "right")), base_url=f"http://{name}")
    for route in [*endpoints.NAMES, "report", "upload?name=a.csv"]:
        for offered in (None, b"", b"wrong", b"righ", "é".encode()):
            headers = {} if offered is None else {TOKEN_HEADER: offered}
            assert client.post(f"/_/{route}", json={"run": "first"}, headers=headers).status_code == 401
    assert [path.name for path in runs_folder.iterdir()] == ["first"]
    assert "set-cookie" not in client.get("/?token=right").headers

    headers = {TOKEN_HEADER: "right"}
    assert client.post("/_/runs", json={}, headers=headers).json()["runs"][0]["name"] == "first"
    assert client.post("/_/runs", json={}, headers=headers | {"host": "elsewhere.example"}).status_code == 403


def test_each_start_prints_a_new_token_with_or_without_the_flag(cli, runs_folder, monkeypatch):
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    printed = [cli("ui", "--no-browser", *flags, runs=runs_folder, port=0)[1] for flags in ([], [], ["--token"])]
    tokens = {re.search(r"http://127\.0\.0\.1:\d+/\?token=(\S{32})\n", each)[1] for each in printed}
    assert len(tokens) == 3


@pytest.fixture
def dashboard(runs_folder, monkeypatch, caplog):
    """A real server. This gives the address that it prints, and the one that it hands to the browser."""
    printed = queue.Queue()
    opened = queue.Queue()
    servers = []
    run = uvicorn.Server.run

    def remember_and_run(server, sockets):
        servers.append(server)
        run(server, sockets)

    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setattr("webbrowser.open", opened.put)
    monkeypatch.setattr(uvicorn.Server, "run", remember_and_run)
    thread = threading.Thread(target=serve, args=[runs_folder, "127.0.0.1", 0, True, printed.put], daemon=True)
    thread.start()
    address = printed.get(timeout=60)
    redirect = opened.get(timeout=60)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).close()
    yield address, redirect
    servers[0].should_exit = True
    thread.join()
    assert not Path(urlparse(redirect).path).exists()


def test_the_token_is_in_a_private_file_and_in_no_argument_or_log(dashboard, caplog):
    address, redirect = dashboard
    token = address.partition("token=")[2]
    file = Path(urlparse(redirect).path)
    assert token not in redirect
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert html.escape(address) in file.read_text()
    logged = [record.getMessage() for record in caplog.get_records("setup")]
    assert logged
    assert not any(token in line for line in logged)


def test_a_browser_follows_the_file_and_tells_another_port_nothing(dashboard, browser):
    address, redirect = dashboard
    origin, _, token = address.partition("?token=")
    heard = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(f"{self.path} {self.headers}")
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with browser.new_context() as context, HTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.goto(origin)
        assert "needs its token" in page.get_by_role("alert").inner_text()

        page.goto(redirect, wait_until="commit")
        page.wait_for_selector(".card")
        assert page.url == f"{origin}#run=first"
        second_tab = context.new_page()
        second_tab.goto(page.url)
        second_tab.wait_for_selector(".card")

        threading.Thread(target=neighbour.serve_forever, daemon=True).start()
        elsewhere = f"http://127.0.0.1:{neighbour.server_port}/"
        page.evaluate("(address) => { location.href = address; }", elsewhere)
        page.wait_for_url(elsewhere)
        assert page.evaluate("[localStorage.length, document.cookie, document.referrer]") == [0, "", ""]
        context.close()
        neighbour.shutdown()
    assert heard
    assert not any(token in request for request in heard)
