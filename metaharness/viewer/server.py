"""`view`: the pages, on loopback."""

import logging
import webbrowser
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from metaharness.errors import InputError
from metaharness.evaluation.folder import RUNS
from metaharness.report.runs import whole_run
from metaharness.viewer.pages import page
from metaharness.viewer.site import Site

PORT = 7575
HOSTS = "127.0.0.1", "localhost", "[::1]"  # with any port, so that an SSH tunnel works


def view(runs: str | Path = RUNS, *, port: int | None = None, browser: bool = False) -> None:
    """Serve a run, or a folder of runs, until interrupted."""
    with open_server(runs, port) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        logging.getLogger("metaharness").info(f"Showing {runs} at {url} until Ctrl-C.")
        if browser:
            webbrowser.open(url)
        with suppress(KeyboardInterrupt):
            server.serve_forever()


def open_server(runs: str | Path, port: int | None) -> ThreadingHTTPServer:
    """By default on the usual port, or on any if that is taken."""
    site = Site(whole_run(runs))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            host = self.headers.get("Host", "")
            if host not in HOSTS and host.rpartition(":")[0] not in HOSTS:
                self._send(403, "This page is only for its own machine.")
            elif self.path == "/":
                self._send(200, site.shell())
            # Another site's page cannot send this header, so it cannot cause a look at test.
            elif self.path.startswith("/page/") and self.headers.get("X-Requested-With"):
                self._send(200, page(site, self.path.removeprefix("/page/")))
            else:
                self._send(404, "There is nothing here.")

        def _send(self, status: int, text: str) -> None:
            body = text.encode(errors="replace")
            self.send_response(status)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Frame-Options", "DENY")
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    for number in (PORT, 0) if port is None else (port,):
        with suppress(OSError, OverflowError):
            return ThreadingHTTPServer(("127.0.0.1", number), Handler)
    raise InputError(f"Port {port} cannot be used. Choose another --port, or none.")
