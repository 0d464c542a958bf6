"""Provides the fixtures of the agent's tests."""

import pytest

import covey
from coordinator.broker import find_free_port
from tests.integration.conftest import create_harness, create_paused_project, exported_digits, harness  # noqa: F401


@pytest.fixture
def unreachable_bundle(digits, tmp_path):
    """Return a bundle whose broker address has no listener."""
    return covey.enroll(
        digits, "pi", tmp_path / "pi.bundle", overrides={"broker.url": f"mqtt://127.0.0.1:{find_free_port()}"}
    )


@pytest.fixture
def shadow_module(tmp_path, monkeypatch):
    """Return a function that overrides an installed module with the given source, in the test's subprocesses."""
    module_directory = tmp_path / "shadow"
    module_directory.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(module_directory))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def write_module(name, source):
        (module_directory / f"{name}.py").write_text(source)
        return module_directory / f"{name}.py"

    return write_module
