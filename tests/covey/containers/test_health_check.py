"""Tests the health checks. `test_compose_supervisor.py` tests the coordinator's check on a running fleet."""

import os
import subprocess
import sys
import time

import pytest

from edge_agent.health import HEALTH_FILE_ENV_VAR, HeartbeatFile, get_health_error
from fleet_protocol.errors import CoveyError


def test_agent_is_healthy_only_while_connected_with_recent_heartbeat(tmp_path):
    path = tmp_path / "health"
    heartbeat = HeartbeatFile(path)
    heartbeat.update_file(is_connected=True)
    assert get_health_error(path) is None
    os.utime(path, (0, time.time() - 60))
    assert "60 s" in get_health_error(path)
    heartbeat.update_file(is_connected=False)
    assert "not connected" in get_health_error(path)


def test_heartbeat_writes_are_throttled(tmp_path):
    path = tmp_path / "health"
    heartbeat = HeartbeatFile(path)
    heartbeat.update_file(is_connected=True)
    os.utime(path, (0, 0))
    heartbeat.update_file(is_connected=True)
    assert path.stat().st_mtime == 0


def test_unwritable_health_file_is_rejected(tmp_path):
    with pytest.raises(CoveyError, match="--health-file"):
        HeartbeatFile(tmp_path / "missing" / "health").update_file(is_connected=True)


@pytest.mark.parametrize("module", ["edge_agent.health", "covey.containers.health"])
def test_check_fails_without_service_and_avoids_slow_imports(module, tmp_path):
    environment = os.environ | {HEALTH_FILE_ENV_VAR: str(tmp_path / "health")}
    command = [sys.executable, "-I", "-X", "importtime", "-m", module]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert not any(library in result.stderr for library in ("numpy", "pydantic", "cryptography"))
