"""Fixtures that serve a stored run whose free-text fields contain injection strings."""

import pytest

from coordinator.dashboard.app import DashboardApp
from coordinator.dashboard.http_server import DashboardHttpServer
from coordinator.storage.run_store import RunStore
from tests.support.stored_runs import create_fleet_with_injection_strings


@pytest.fixture(scope="session")
def injection_project(tmp_path_factory):
    """Return the project directory."""
    project = tmp_path_factory.mktemp("awkward") / "<b>shop"
    with create_fleet_with_injection_strings(project).store:
        return project


@pytest.fixture
def open_store(injection_project):
    return lambda: RunStore(injection_project / ".covey/runs/0001-fleet")


@pytest.fixture
def start_dashboard(open_store):
    """Return a function that starts the run's dashboard on loopback, optionally with a token."""
    servers = []

    def start_dashboard(token=None, port=0):
        servers.append(DashboardHttpServer("127.0.0.1", port, DashboardApp(open_store, token).handle_request))
        return servers[-1]

    yield start_dashboard
    for server in servers:
        server.stop()
