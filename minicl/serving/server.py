"""Run the application with the standard library's WSGI server."""

import ipaddress
import socket
import threading
from contextlib import closing
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from ..core.messages import MiniclError, log, warn
from .app import App

SPARE_THREADS = 256  # for requests that are still arriving, or are being refused


class Handler(WSGIRequestHandler):
    disable_nagle_algorithm = True

    def setup(self) -> None:
        self.request.settimeout(self.server.application.limits.timeout)  # type: ignore[attr-defined]
        super().setup()

    def get_environ(self) -> dict[str, Any]:
        return super().get_environ() | {"minicl.socket": self.connection}

    def log_message(self, *arguments: Any) -> None:
        """The application logs each request, without any text that a client chose."""


class Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, app: App) -> None:
        host, port = app.limits.host, app.limits.port
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.most_threads = app.limits.max_requests + SPARE_THREADS
        try:
            super().__init__((host, port), Handler)
        except OSError as error:
            raise MiniclError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        self.set_app(app)
        if not app.key and not ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback:
            warn(f"Anyone who can reach {host} can use the model. Set MINICL_API_KEY.")
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_port}/v1"

    def verify_request(self, *arguments: Any) -> bool:
        return threading.active_count() < self.most_threads

    def handle_error(self, *arguments: Any) -> None:
        """Only a silent or a broken connection gets here, since the application catches its own."""


def serve(run: str, **options: Any) -> None:
    """Serve a run until the process is stopped. `options` are those of `App`."""
    with closing(App(run, **options)) as app, Server(app) as server:
        log.info(f"Serving {run} at {server.url}")
        server.serve_forever()
