"""Route dashboard requests. Each response is built on demand and then cached."""

import gzip
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from http import HTTPStatus

from coordinator.dashboard import access_control, html_page
from coordinator.dashboard.csv_tables import CSV_TABLES, render_csv
from coordinator.dashboard.http_server import CONNECTION_TIMEOUT_S, HttpRequest, HttpResponse
from coordinator.dashboard.run_records import RunRecords
from coordinator.dashboard.snapshot import build_dashboard_snapshot
from coordinator.storage.run_store import RunStore
from fleet_protocol.errors import CoveyError

_MIN_CACHE_TTL_S = 1.0
_CACHE_TTL_FACTOR = 30
"""A response is cached for this multiple of the CPU time that building it took, because training shares the CPU."""
_MAX_LONG_POLL_S = CONNECTION_TIMEOUT_S / 2
_CLIENT_GRACE_S = 1.0
_SNAPSHOT_PATH = "/run.json"
_METRICS_PATH = "/metrics"
_PATHS = ("/", _SNAPSHOT_PATH, _METRICS_PATH, *(f"/{table_name}.csv" for table_name in CSV_TABLES))


@dataclass(frozen=True)
class _CachedResponse:
    uncompressed: HttpResponse
    compressed: HttpResponse
    expires_at: float


class DashboardApp:
    def __init__(self, open_store: Callable[[], RunStore], token: str | None) -> None:
        self.elapsed_s = 0.0
        """The run clock in seconds. The server loop keeps it up to date."""
        self._open_store = open_store
        self._token = token
        self._cache: dict[str, _CachedResponse] = {}
        self._build_lock = threading.Lock()
        self._run_finished = threading.Event()
        self._clients_active_until = -math.inf

    @property
    def has_active_clients(self) -> bool:
        return time.monotonic() < self._clients_active_until

    def mark_run_finished(self) -> None:
        """Clear the cache and wake long-polling clients, so that they get the run's final state immediately."""
        self._cache = {}
        self._run_finished.set()

    def handle_request(self, request: HttpRequest) -> HttpResponse:
        if error_response := self._check_access(request):
            return error_response
        if request.path not in _PATHS:
            return _build_text_response(
                HTTPStatus.NOT_FOUND, f"There is no such page. Choose from: {', '.join(_PATHS)}."
            )
        if request.path == _SNAPSHOT_PATH and "wait" in request.query:
            self._wait_for_long_poll(request.query["wait"])
        try:
            cached = self._get_cached_response(request.path)
        except CoveyError as error:
            return _build_text_response(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        return cached.compressed if "gzip" in request.headers.get("Accept-Encoding", "") else cached.uncompressed

    def _check_access(self, request: HttpRequest) -> HttpResponse | None:
        if self._token is None:
            if access_control.is_loopback_host_header(request.headers.get("Host", "")):
                return None
            message = "This dashboard accepts only localhost or 127.0.0.1. For other hosts, set [dashboard] address."
            return _build_text_response(HTTPStatus.FORBIDDEN, message)
        if access_control.has_valid_token(
            self._token, request.headers.get("Authorization", ""), request.query.get("token", "")
        ):
            return None
        message = f"Add ?token=TOKEN to the URL, with the token in the project's .covey/{access_control.TOKEN_FILE}."
        return replace(_build_text_response(HTTPStatus.UNAUTHORIZED, message), headers={"WWW-Authenticate": "Bearer"})

    def _wait_for_long_poll(self, seconds: str) -> None:
        """Block for `seconds`, or longer while the cached snapshot is valid. Return early if the run ends."""
        cached = self._cache.get(_SNAPSHOT_PATH)
        wait_s = min(float(seconds) if seconds.isdecimal() else 0.0, _MAX_LONG_POLL_S)
        if wait_s and cached:
            wait_s = min(max(wait_s, cached.expires_at - time.monotonic()), _MAX_LONG_POLL_S)
        self._clients_active_until = max(self._clients_active_until, time.monotonic() + wait_s + _CLIENT_GRACE_S)
        self._run_finished.wait(wait_s)

    def _get_cached_response(self, path: str) -> _CachedResponse:
        with self._build_lock:
            # If the run ends during the build, the stale response is stored in the discarded dictionary.
            cache = self._cache
            if path not in cache or time.monotonic() >= cache[path].expires_at:
                start_cpu_s = time.thread_time()
                uncompressed = self._build_response(path)
                compressed = replace(
                    uncompressed,
                    body=gzip.compress(uncompressed.body, 2),
                    headers=uncompressed.headers | {"Content-Encoding": "gzip"},
                )
                ttl_s = max(_MIN_CACHE_TTL_S, _CACHE_TTL_FACTOR * (time.thread_time() - start_cpu_s))
                cache[path] = _CachedResponse(uncompressed, compressed, time.monotonic() + ttl_s)
            return cache[path]

    def _build_response(self, path: str) -> HttpResponse:
        if path == "/":
            policy = f"{html_page.build_content_security_policy(is_live=True)}; frame-ancestors 'none'"
            return HttpResponse(
                html_page.render_page(), "text/html; charset=utf-8", headers={"Content-Security-Policy": policy}
            )
        with self._open_store() as store:
            records = RunRecords.from_store(
                store,
                is_running=not self._run_finished.is_set(),
                elapsed_s=self.elapsed_s,
                include_history=path != _METRICS_PATH,
            )
        if path == _SNAPSHOT_PATH:
            return HttpResponse(
                html_page.serialize_json(build_dashboard_snapshot(records)).encode(), "application/json"
            )
        if path == _METRICS_PATH:
            # The import is deferred because most runs are never scraped.
            from coordinator.dashboard.prometheus_metrics import render_prometheus_metrics

            return HttpResponse(render_prometheus_metrics(records), "text/plain; version=0.0.4; charset=utf-8")
        table_name = path.removeprefix("/").removesuffix(".csv")
        headers = {"Content-Disposition": f'attachment; filename="run-{records.summary.run}-{table_name}.csv"'}
        return HttpResponse(render_csv(table_name, records), "text/csv; charset=utf-8", headers=headers)


def _build_text_response(status: HTTPStatus, text: str) -> HttpResponse:
    return HttpResponse(f"{text}\n".encode(errors="replace"), status=status)
