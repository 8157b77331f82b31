import shutil
import socket
import threading

import pytest
import uvicorn
from starlette.testclient import TestClient

import fedloom
from fedloom.web.access import TOKEN_HEADER, AccessControl
from fedloom.web.server import create_app

TOKEN = "right"


@pytest.fixture
def runs_folder(tmp_path, trained):
    """A runs folder that holds one run, `first`."""
    shutil.copytree(trained.path, tmp_path / "runs" / "first")
    return tmp_path / "runs"


@pytest.fixture
def post(runs_folder):
    app = create_app(runs_folder, AccessControl("127.0.0.1", TOKEN))
    client = TestClient(app, base_url="http://localhost", headers={TOKEN_HEADER: TOKEN})

    def post(endpoint, **arguments):
        return client.post(f"/_/{endpoint}", json=arguments).raise_for_status().json()

    post.client = client
    return post


@pytest.fixture
def train_run(runs_folder, quick):
    def train(name, data, **options):
        return fedloom.train(data, out=runs_folder / name, quiet=True, **quick | {"clients": 3, "rounds": 2} | options)

    return train


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, runs_folder):
    """On a server of its own. A console error, a dialog or a request to anywhere else fails the test."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, faults = f"http://127.0.0.1:{listener.getsockname()[1]}/", []
        server = uvicorn.Server(
            uvicorn.Config(create_app(runs_folder, AccessControl("127.0.0.1", TOKEN)), log_config=None)
        )
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        page = browser.new_page(base_url=address, viewport={"width": 1280, "height": 800})
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda each: each.url.startswith((address, "file:", "data:")) or faults.append(each.url))
        page.goto(f"?token={TOKEN}")  # the browser keeps it
        page.goto("about:blank")
        yield page
        page.close()
        server.should_exit = True
        thread.join()
    assert faults == []
