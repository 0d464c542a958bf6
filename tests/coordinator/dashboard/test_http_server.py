"""Tests the dashboard's access control, and that neither a stalled client nor an occupied port blocks a run."""

import gzip
import json
import logging
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from coordinator.config.dashboard_settings import DashboardSettings
from coordinator.dashboard import http_server as server_module
from coordinator.dashboard.access_control import load_or_create_token
from coordinator.dashboard.app import DashboardApp
from coordinator.dashboard.http_server import MAX_CONNECTION_COUNT, DashboardHttpServer
from coordinator.dashboard.lifecycle import serve_dashboard
from coordinator.project import Project
from coordinator.storage.recovery import open_backup
from fleet_protocol.errors import CoveyError
from tests.support.processes import wait_until
from tests.support.stored_runs import send_http_request

PATHS = ["/", "/run.json", "/metrics", "/metrics.csv", "/devices.csv"]
TOKEN = "t" * 32


def is_responding(port):
    with suppress(ConnectionError):
        return send_http_request(port, "/").status == 200


def test_loopback_dashboard_accepts_only_loopback_host_header(start_dashboard):
    port = start_dashboard().port
    for path in PATHS:
        for host in (f"127.0.0.1:{port}", "LOCALHOST:9000", "[::1]:80"):
            assert send_http_request(port, path, Host=host).status == 200
        for host in ("rebound.example", f"127.0.0.1.rebound.example:{port}", "localhost.example", "[", ""):
            response = send_http_request(port, path, Host=host)
            assert response.status == 403 and b"[dashboard] address" in response.body


def test_every_path_requires_token_in_query_or_bearer_header(start_dashboard):
    port = start_dashboard(TOKEN).port
    for path in PATHS:
        assert send_http_request(port, f"{path}?token={TOKEN}", Host="pi.lan").status == 200
        assert send_http_request(port, path, Authorization=f"Bearer {TOKEN}").status == 200
        for query in ("", "?token=", f"?token={TOKEN[:-1]}", "?token=%C3%A9%ff"):
            response = send_http_request(port, path + query)
            assert response.status == 401 and b"dashboard-token" in response.body
        assert send_http_request(port, path, Authorization="Bearer \xe9").status == 401


def test_token_file_is_private_and_reused(tmp_path):
    path = tmp_path / "token"
    token = load_or_create_token(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert load_or_create_token(path) == token


def test_world_readable_token_is_replaced(tmp_path):
    path = tmp_path / "token"
    token = load_or_create_token(path)
    path.chmod(0o644)
    assert load_or_create_token(path) != token
    assert path.stat().st_mode & 0o777 == 0o600


def test_corrupt_token_is_replaced(tmp_path):
    path = tmp_path / "token"
    path.touch(0o600)
    assert len(load_or_create_token(path)) == 32


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_write_method_is_rejected(start_dashboard, method):
    assert send_http_request(start_dashboard().port, "/", method).status == 501


@pytest.mark.parametrize("path", ["/run.db", "/../identity.json", "/page/main.js", "/x.csv"])
def test_files_are_not_served(start_dashboard, path):
    assert send_http_request(start_dashboard().port, path).status == 404


def test_head_response_has_no_body(start_dashboard):
    assert send_http_request(start_dashboard().port, "/", "HEAD").body == b""


def test_invalid_wait_parameter_is_ignored(start_dashboard):
    port = start_dashboard().port
    assert {send_http_request(port, f"/run.json?wait={wait}").status for wait in ("nan", "-1", "x")} == {200}


def test_page_has_strict_content_security_policy(start_dashboard):
    content_security_policy = send_http_request(start_dashboard().port, "/").headers["Content-Security-Policy"]
    assert (
        "default-src 'none'" in content_security_policy
        and "frame-ancestors 'none'" in content_security_policy
        and "unsafe" not in content_security_policy
    )


def test_response_is_compressed_on_request(start_dashboard):
    response = send_http_request(start_dashboard().port, "/run.json", Accept_Encoding="gzip")
    snapshot = json.loads(gzip.decompress(response.body))
    assert snapshot["run"]["running"]


def test_store_is_read_on_demand_and_response_is_cached(open_store, monkeypatch):
    monkeypatch.setattr("coordinator.dashboard.app._MIN_CACHE_TTL_S", 600)
    open_calls = []
    server = DashboardHttpServer(
        "127.0.0.1", 0, DashboardApp(lambda: open_calls.append(1) or open_store(), None).handle_request
    )
    send_http_request(server.port, "/")
    assert not open_calls
    assert len({send_http_request(server.port, "/run.json").body for _ in range(5)}) == 1 == len(open_calls)
    server.stop()


def test_backup_is_served_once_it_exists(injection_project, tmp_path):
    for directory, expected_status in ((tmp_path, 503), (injection_project / ".covey/runs/0001-fleet", 200)):
        server = DashboardHttpServer(
            "127.0.0.1", 0, DashboardApp(lambda directory=directory: open_backup(directory), None).handle_request
        )
        assert send_http_request(server.port, "/run.json").status == expected_status
        server.stop()


def test_stalled_connections_are_limited_and_time_out(start_dashboard, monkeypatch):
    port = start_dashboard().port
    with ExitStack() as clients:
        for _ in range(MAX_CONNECTION_COUNT):
            clients.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"GET / HT")
        assert not is_responding(port)
        monkeypatch.setattr(server_module, "CONNECTION_TIMEOUT_S", 1.0)
        assert wait_until(lambda: is_responding(port))


def test_occupied_port_falls_back_and_stalled_client_does_not_block_shutdown(open_store, tmp_path, caplog):
    caplog.set_level(logging.INFO, "covey")
    with socket.create_server(("127.0.0.1", 0)) as occupying_socket:
        settings = DashboardSettings(port=occupying_socket.getsockname()[1])
        with serve_dashboard(settings, tmp_path, open_store):
            port = int(re.search(r"dashboard at http://127.0.0.1:(\d+)/\n", caplog.text)[1])
            stalled_client = socket.create_connection(("127.0.0.1", port), timeout=20)
            assert port != settings.port and is_responding(port)
    with stalled_client:
        assert stalled_client.recv(1) == b""
    assert f"port {settings.port} is not free" in caplog.text and not list(tmp_path.iterdir())


def test_disabled_dashboard_is_not_served(open_store, tmp_path):
    with serve_dashboard(DashboardSettings(enabled=False), tmp_path, open_store) as app:
        assert app is None


def test_dashboard_address_must_be_ip_address(digits):
    with pytest.raises(CoveyError, match=r"dashboard\.address.*IP address"):
        Project.load(digits, {"dashboard.address": "http://pi.lan:80"})


def test_only_loopback_addresses_are_classified_as_loopback():
    assert DashboardSettings(address="localhost").is_loopback and DashboardSettings(address="::1").is_loopback
    assert not any(DashboardSettings(address=address).is_loopback for address in ("0.0.0.0", "::", "10.0.0.1"))


@pytest.mark.full
def test_non_loopback_dashboard_requires_token_and_does_not_log_it(injection_project, tmp_path):
    if subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace, and iproute2")
    command = [
        "unshare",
        "--net",
        sys.executable,
        "-m",
        "tests.coordinator.dashboard.wildcard_bind_check",
        injection_project,
        tmp_path,
    ]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
    assert ":8470/?token=TOKEN with the token in" in result.stderr
    assert (tmp_path / "dashboard-token").read_text().strip() not in result.stderr
    assert "no dashboard, since 192.0.2.1 cannot be used" in result.stderr
