"""Serve the dashboard for the duration of a run. A dashboard failure never stops the run."""

import ipaddress
import logging
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from coordinator.config.dashboard_settings import DashboardSettings
from coordinator.dashboard.access_control import TOKEN_FILE, load_or_create_token
from coordinator.dashboard.app import DashboardApp
from coordinator.dashboard.http_server import DashboardHttpServer
from coordinator.storage.run_store import RunStore

logger = logging.getLogger("covey")

_SHUTDOWN_DELAY_S = 1.0
"""How long the server keeps running after the run ends, so that connected clients can fetch the final state."""


@contextmanager
def serve_dashboard(
    settings: DashboardSettings, workspace_directory: Path, open_store: Callable[[], RunStore]
) -> Iterator[DashboardApp | None]:
    app_and_server = _start_server(settings, workspace_directory / TOKEN_FILE, open_store) if settings.enabled else None
    if app_and_server is None:
        yield None
        return
    app, server = app_and_server
    try:
        yield app
    finally:
        has_clients = app.has_active_clients
        app.mark_run_finished()
        try:
            if has_clients:
                time.sleep(_SHUTDOWN_DELAY_S)
        finally:
            server.stop()


def _start_server(
    settings: DashboardSettings, token_path: Path, open_store: Callable[[], RunStore]
) -> tuple[DashboardApp, DashboardHttpServer] | None:
    try:
        token = None if settings.is_loopback else load_or_create_token(token_path)
        app = DashboardApp(open_store, token)
        server = DashboardHttpServer.bind_first_free_port(settings.address, settings.port, app.handle_request)
    except OSError as error:
        subject = error.filename or settings.address
        hint = "that file" if error.filename else "[dashboard] address"
        logger.warning("no dashboard, since %s cannot be used: %s. Check %s", subject, error.strerror, hint)
        return None
    if settings.port not in (0, server.port):
        level = logging.WARNING if "port" in settings.model_fields_set else logging.INFO
        logger.log(
            level, "port %d is not free for the dashboard; set [dashboard] port to choose another", settings.port
        )
    url = f"http://{_format_url_host(settings.address)}:{server.port}/"
    if token and sys.stdout.isatty() and sys.stderr.isatty():
        url += f"?token={token}"
    elif token:
        # Log files are stored and shared, so the token is printed only to a terminal.
        url += f"?token=TOKEN with the token in {token_path}"
    logger.info("dashboard at %s", url)
    return app, server


def _format_url_host(address: str) -> str:
    if ipaddress.ip_address(address).is_unspecified:
        return socket.gethostname()
    return f"[{address}]" if ":" in address else address
