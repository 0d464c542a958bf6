"""Defines the fixtures that the container tests share."""

import pytest

from tests.covey.containers.fake_engine import FakeContainerEngine


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Make a fake engine, which runs services as local processes, the only engine on the PATH."""
    fake_engine = FakeContainerEngine(tmp_path / "engine")
    monkeypatch.setenv("PATH", fake_engine.search_path)
    yield fake_engine
    fake_engine.run("test-down")
