"""A read-only HTTP server with a bounded thread count and connection duration."""

import contextlib
import errno
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

logger = logging.getLogger("covey")

MAX_CONNECTION_COUNT = 48
CONNECTION_TIMEOUT_S = 30.0
_PORT_SEARCH_COUNT = 20
_DEFAULT_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class HttpRequest:
    path: str
    query: dict[str, str]
    headers: Message


@dataclass(frozen=True)
class HttpResponse:
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK
    headers: dict[str, str] = field(default_factory=dict)


class DashboardHttpServer(socketserver.ThreadingTCPServer):
    """A threaded server that starts on construction. `HTTPServer` is avoided because it does a DNS lookup at start."""

    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = MAX_CONNECTION_COUNT

    def __init__(self, address: str, port: int, request_callback: Callable[[HttpRequest], HttpResponse]) -> None:
        self.request_callback = request_callback
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._opened_at: dict[socket.socket, float] = {}
        self._lock = threading.Lock()
        super().__init__((address, port), _DashboardRequestHandler)
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, name="dashboard", daemon=True).start()

    @classmethod
    def bind_first_free_port(
        cls, address: str, first_port: int, request_callback: Callable[[HttpRequest], HttpResponse]
    ) -> DashboardHttpServer:
        """Bind the first free port from `first_port` up, so that a second concurrent run also has a stable port."""
        for port in range(first_port, min(first_port + _PORT_SEARCH_COUNT, 65_536)):
            try:
                return cls(address, port, request_callback)
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise
        return cls(address, 0, request_callback)

    def stop(self) -> None:
        # This wakes the listening thread, which would otherwise block for the rest of its 0.5 s poll interval.
        _shut_down_socket(self.socket)
        self.shutdown()
        self.server_close()
        self._close_connections_older_than(0.0)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            if has_capacity := len(self._opened_at) < MAX_CONNECTION_COUNT:
                self._opened_at[request] = time.monotonic()
        return has_capacity

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._opened_at.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        """Close expired connections. A socket timeout would not catch a client that sends occasional bytes."""
        self._close_connections_older_than(CONNECTION_TIMEOUT_S)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.warning("the dashboard failed to answer a request", exc_info=True)

    def _close_connections_older_than(self, max_age_s: float) -> None:
        with self._lock:
            for connection, opened_at in self._opened_at.items():
                if time.monotonic() - opened_at >= max_age_s:
                    _shut_down_socket(connection)


class _DashboardRequestHandler(BaseHTTPRequestHandler):
    server: DashboardHttpServer

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        response = self.server.request_callback(HttpRequest(path, dict(parse_qsl(query)), self.headers))
        self.send_response(response.status)
        content_headers = {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        for name, value in (_DEFAULT_HEADERS | content_headers | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "Covey"

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because a request line may contain the token."""


def _shut_down_socket(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
