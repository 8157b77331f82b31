"""Open the dashboard in a browser, without showing its token to the machine's other accounts."""

import html
import os
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloom.runs.files import wrap_io_errors

_REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0;url={address}">
<title>fedloom</title>
<a href="{address}">Open the dashboard</a>
"""


def has_desktop() -> bool:
    """Return whether a graphical browser can open. A text browser would take over the terminal."""
    return sys.platform != "linux" or any(name in os.environ for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))


@contextmanager
def opened_in_browser(address: str) -> Iterator[None]:
    """Open a browser on a private file that redirects to `address`, and delete the file on leaving.

    Every account can read a process's arguments, so the browser is not given the address itself. Jupyter does the same.
    """
    with wrap_io_errors(Path(tempfile.gettempdir())):
        descriptor, name = tempfile.mkstemp(prefix="fedloom-", suffix=".html")
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(_REDIRECT.format(address=html.escape(address)))
    redirect = Path(name)
    try:
        threading.Thread(target=webbrowser.open, args=[redirect.as_uri()], daemon=True).start()
        yield
    finally:
        redirect.unlink(missing_ok=True)
