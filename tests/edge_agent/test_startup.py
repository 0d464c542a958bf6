"""Tests the agent as a systemd service that is configured by its environment and lacks a runtime, data or a broker."""

import shutil
import socket
import uuid

import pytest

from edge_agent.system import systemd as systemd_module
from tests.edge_agent.fake_sysfs import SIGILL_MODULE_SOURCE
from tests.support.processes import run_command, run_failing_command, wait_until


@pytest.fixture
def systemd(monkeypatch):
    """Yield the socket that listens at $NOTIFY_SOCKET."""
    name = f"covey-test-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        yield listener


def wait_for_message(systemd, prefix):
    while not (text := systemd.recv(4096).decode()).startswith(prefix):
        pass
    return text


def discard_messages(systemd):
    systemd.setblocking(False)
    with pytest.raises(BlockingIOError):
        wait_for_message(systemd, "unmatched prefix")
    systemd.settimeout(60)


def test_service_sends_keepalives_while_waiting_for_runtime_and_data(
    unreachable_bundle, digits, tmp_path, start, shadow_module, systemd, monkeypatch
):
    bad_wheel = shadow_module("onnxruntime", SIGILL_MODULE_SOURCE)
    settings = {"BUNDLE": unreachable_bundle, "DATA": tmp_path / "data", "STATE": tmp_path / "state", "STAY": 1}
    for name, value in (settings | {"HOURS": "", "MAX_MEMORY_MB": 500}).items():
        monkeypatch.setenv(f"COVEY_{name}", str(value))
    agent = start("run", program="covey-agent")
    assert systemd.recv(4096) == b"READY=1"
    assert "onnxruntime crashes with an illegal instruction" in wait_for_message(systemd, "STATUS=")
    wait_for_message(systemd, "WATCHDOG=1")
    bad_wheel.unlink()
    wait_for_message(systemd, "STATUS=The data file")
    wait_for_message(systemd, "WATCHDOG=1")
    wait_for_message(systemd, "WATCHDOG=1")
    shutil.copy(digits / "train.npz", tmp_path / "complete").rename(tmp_path / "data")
    wait_until(lambda: "will keep trying" in agent.log.read_text())
    discard_messages(systemd)
    wait_for_message(systemd, "WATCHDOG=1")
    agent.terminate()
    assert agent.wait(60) == 0
    assert (tmp_path / "state").is_dir()
    assert [agent.log.read_text().count(text) for text in ("illegal instruction", "does not exist")] == [1, 1]


def test_waiting_agent_stops_cleanly(unreachable_bundle, tmp_path, start):
    agent = start("run", unreachable_bundle, "--data", tmp_path / "absent", "--stay", program="covey-agent")
    wait_until(lambda: "Waiting for that" in agent.log.read_text())
    agent.terminate()
    assert agent.wait(60) == 0
    assert "Traceback" not in agent.log.read_text()


@pytest.mark.parametrize(
    ("module", "source", "diagnosis"),
    [
        ("numpy", SIGILL_MODULE_SOURCE, "numpy crashes with an illegal instruction"),
        ("onnxruntime", "import ctypes\nctypes.string_at(0)", "onnxruntime crashes (Segmentation fault"),
        ("onnxruntime", "raise ImportError('compiled using NumPy 1.x')", "(ImportError: compiled using NumPy 1.x)"),
    ],
)
def test_runtime_crash_is_diagnosed(module, source, diagnosis, shadow_module, tmp_path):
    shadow_module(module, source)
    message = run_failing_command("run", tmp_path / "pi.bundle", "--data", tmp_path, program="covey-agent")
    assert diagnosis in message
    assert "Install" in message


def test_invalid_environment_value_names_its_option(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_HOURS", "10pm-6am")
    result = run_command("run", tmp_path / "pi.bundle", "--data", tmp_path, program="covey-agent")
    assert result.returncode == 2
    assert "--hours" in result.stderr
    assert "22:00-06:00" in result.stderr


def test_watchdog_sends_no_keepalive_while_loop_is_blocked(systemd, monkeypatch):
    monkeypatch.setattr(systemd_module, "WATCHDOG_INTERVAL_S", 0.01)
    monkeypatch.setattr(systemd_module, "_LOOP_TIMEOUT_S", 0)
    watchdog = systemd_module.SystemdWatchdog()
    systemd.settimeout(0.2)
    with pytest.raises(TimeoutError):
        systemd.recv(4096)
    monkeypatch.setattr(systemd_module, "_LOOP_TIMEOUT_S", 60)
    systemd.settimeout(60)
    assert systemd.recv(4096) == b"WATCHDOG=1"
    watchdog.close()
