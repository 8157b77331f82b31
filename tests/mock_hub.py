"""A model hub on loopback, with a cache folder of its own."""

import hashlib
import http.server
import json
import re
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import transformers
from huggingface_hub import constants, hf_api

NAME = "lab/tiny"


class Hub(http.server.ThreadingHTTPServer):
    """It holds one model. `fault` is None, an HTTP status, "drop" or "gated"."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache = cache
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.fault = None
        self.is_mirror = False  # whose 404 does not name the commit

    def publish(self, folder, ref="main"):
        """Make a folder's files a new commit, and return its hash."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.refs[ref] = commit
        return commit

    def snapshot(self, commit):
        return self.cache / f"models--{NAME.replace('/', '--')}" / "snapshots" / commit

    def stop(self):
        """Close the port, so that connections are refused."""
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.fault == "drop":
            return None
        if hub.fault == "gated":
            return self.refuse(401, "GatedRepo")
        if hub.fault:
            return self.answer(hub.fault)
        found = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(resolve|revision|tree)/([^/]+)(?:/(.+))?)?", path)
        if not found:
            return self.refuse(404, "RepoNotFound")
        action, revision, file = found.groups()
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if file is not None and file not in files:
            return self.refuse(404, "EntryNotFound", {} if hub.is_mirror else {"X-Repo-Commit": commit})
        if action == "resolve":
            return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": digest(files[file])})
        if action == "tree":
            listed = [{"type": "file", "path": n, "size": len(data), "oid": digest(data)} for n, data in files.items()]
        else:
            listed = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(listed).encode())

    do_HEAD = do_GET

    def refuse(self, status, code, headers=None):
        self.answer(status, headers={"X-Error-Code": code, **(headers or {})})

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(folder, monkeypatch):
    """Point this process and its children at a new hub. The libraries read their variables when they are imported."""
    hub = Hub(folder / "hub")
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    variables = {"HF_ENDPOINT": endpoint, "HF_HOME": folder, "HF_HUB_CACHE": hub.cache, "HF_HUB_OFFLINE": 0}
    for key, value in variables.items():
        monkeypatch.setenv(key, str(value))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
    without_waits = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})  # between the client's retries
    monkeypatch.setattr("huggingface_hub.utils._http.time", without_waits)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()
