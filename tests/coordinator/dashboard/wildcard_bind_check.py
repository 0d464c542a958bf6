"""Serve a dashboard on the wildcard address. Run this only in an isolated network namespace."""

import logging
import subprocess
import sys
from pathlib import Path

from coordinator.config.dashboard_settings import DEFAULT_PORT, DashboardSettings
from coordinator.dashboard.lifecycle import serve_dashboard
from coordinator.workspace.project_workspace import Workspace
from tests.support.stored_runs import send_http_request

if __name__ == "__main__":
    project, workspace = map(Path, sys.argv[1:])
    logging.basicConfig(level=logging.INFO)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    tokens = set()
    for _ in range(2):
        with serve_dashboard(DashboardSettings(address="0.0.0.0"), workspace, Workspace(project).open_run):
            token = (workspace / "dashboard-token").read_text().strip()
            tokens.add(token)
            assert send_http_request(DEFAULT_PORT, "/metrics").status == 401
            assert send_http_request(DEFAULT_PORT, "/metrics", Authorization=f"Bearer {token}").status == 200
    assert len(tokens) == 1
    with serve_dashboard(DashboardSettings(address="192.0.2.1"), workspace, Workspace(project).open_run) as app:
        assert app is None
