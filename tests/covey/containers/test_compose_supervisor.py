"""Tests `covey emulate --engine compose` with a fake engine that runs the services' commands on loopback."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import covey
from covey.emulation import write_fleet
from tests.covey.containers.fake_engine import FakeContainerEngine
from tests.support.processes import build_set_arguments, needs_mosquitto, run_command, run_json_command, wait_until

pytestmark = needs_mosquitto

FAULTY_GROUPS = """[
    {name = "steady"},
    {name = "crasher", crashes_at = [0.5], restart_seconds = 0.5},
    {name = "far", offline = [[0, 1000]], joins_at = 0.5},
    {name = "late", joins_at = 0.5, rate_mbit = 50, latency_ms = 5},
    {name = "leaver", leaves_at = 1.5},
]"""


def has_reported_updates(project):
    report = project / ".covey/compose/coordinator/report.json"
    return report.exists() and (json.loads(report.read_text())["summary"] or {}).get("updates")


def test_fleet_follows_timeline_until_interrupted(digits, engine, start, tmp_path):
    settings = build_set_arguments(
        fleet__group=FAULTY_GROUPS, fleet__devices="", fleet__step_seconds=0.01, stop__accuracy="", stop__seconds=""
    )
    process = start("emulate", digits, "--engine", "compose", *settings)
    wait_until(lambda: process.poll() is not None or has_reported_updates(digits))
    assert process.poll() is None, process.log.read_text()

    def get_update_counts():
        return {device.name: device.updates for device in covey.status(digits).devices}

    wait_until(lambda: get_update_counts().get("late-4") and engine.get_calls("stop"))
    before = get_update_counts()
    wait_until(lambda: get_update_counts()["crasher-2"] > before["crasher-2"])
    assert covey.status(digits).running
    health = {
        name: engine.is_healthy(engine.find_container(name)) for name in ("broker", "coordinator", "steady-1", "far-3")
    }
    assert health == {"broker": True, "coordinator": True, "steady-1": True, "far-3": False}
    assert engine.get_calls("kill") == [[engine.find_container("crasher-2")]]
    assert engine.get_calls("stop") == [["-t", "3", engine.find_container("leaver-5")]]
    assert {name.split("-", 4)[4] for name in engine.get_calls("start")[0][2:]} == {"steady-1", "crasher-2", "leaver-5"}

    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    output = process.log.read_text()
    assert output.count("crasher-2 crashes") == 1
    assert "Interrupted: accuracy" in output.splitlines()[-1]
    assert engine.list_containers() == []
    status = covey.status(digits)
    assert (status.kind, status.stopped_by) == ("emulated", "interrupted")
    assert "far-3" not in get_update_counts()
    assert covey.export(digits, tmp_path / "model.onnx").stat().st_size
    assert not (digits / ".covey/identity.json").exists()
    assert not (digits / ".covey/compose").exists()


@pytest.fixture(scope="module")
def finished_run(digits_template, tmp_path_factory):
    """Run one honest and one Byzantine device to completion, on an engine that cannot limit CPU use."""
    root = tmp_path_factory.mktemp("finished")
    project = shutil.copytree(digits_template, root / "my digits #1?")
    engine = FakeContainerEngine(root / "engine", info={"MemoryLimit": True, "CpuCfsQuota": False})
    settings = build_set_arguments(
        fleet__devices=2, fleet__misbehaves="many-samples", fleet__misbehaving_share=0.5, stop__versions=3
    )
    environment = os.environ | {"PATH": engine.search_path}
    try:
        result = run_command("emulate", project, "--engine", "compose", "--json", *settings, env=environment)
        assert result.returncode == 0, result.stderr
        yield SimpleNamespace(project=project, engine=engine, summary=json.loads(result.stdout), stderr=result.stderr)
    finally:
        engine.run("test-down")


def test_printed_summary_equals_stored_summary(finished_run):
    summary = finished_run.summary
    assert (summary["stopped_by"], summary["versions"], len(summary["devices"])) == ("versions", 3, 2)
    assert summary == run_json_command("status", finished_run.project)


def test_byzantine_device_inflates_its_sample_count(finished_run):
    inflated_count, honest_count = (device["samples"] for device in finished_run.summary["devices"])
    assert inflated_count / 100 + honest_count == len(np.load(finished_run.project / "train.npz")["y"])


def test_only_unsupported_resource_limit_causes_warning(finished_run):
    assert "[fleet] cpus is not applied" in finished_run.stderr
    assert "memory_mb" not in finished_run.stderr


def test_containers_are_removed_after_run(finished_run):
    assert finished_run.engine.list_containers() == []


@pytest.mark.full
def test_private_run_fails_when_too_few_devices_remain(digits, engine):
    groups = [{"count": 2}, {"leaves_at": 0.5}]
    private = {"method.name": "private", "method.buffer_size": 3, "privacy.epsilon": 50, "fleet.step_seconds": 0.05}
    no_stop_rules = {"stop.accuracy": None, "stop.versions": None, "stop.seconds": None}
    with pytest.raises(covey.CoveyError, match="3 different devices, and this fleet has 2 left"):
        covey.emulate(digits, engine="compose", overrides={"fleet.group": groups} | private | no_stop_rules)
    assert engine.list_containers() == []


@pytest.mark.full
def test_oom_killed_agent_fails_emulation(digits, engine):
    engine.configure(oom=True)

    def kill_agent(_summary):
        if not engine.get_calls("kill"):
            engine.run("kill", engine.find_container("device-1"))

    settings = {"fleet.devices": 1, "fleet.memory_mb": 128, "stop.accuracy": None}
    with pytest.raises(covey.CoveyError, match=r"The agent device-1 .* 128 MB\. Raise \[fleet\] memory_mb"):
        covey.emulate(digits, engine="compose", overrides=settings, watch=kill_agent)
    assert engine.list_containers() == []


@pytest.mark.full
def test_killed_agent_container_is_restarted(digits, engine, start):
    settings = build_set_arguments(fleet__devices=1, stop__accuracy="", stop__seconds="")
    process = start("emulate", digits, "--engine", "compose", *settings)
    wait_until(lambda: has_reported_updates(digits))
    engine.run("kill", engine.find_container("device-1"))
    wait_until(lambda: "restarting it" in process.log.read_text())
    update_count = covey.status(digits).updates
    wait_until(lambda: covey.status(digits).updates > update_count + 1)
    process.terminate()
    assert process.wait(60) == 0


@pytest.mark.full
def test_containers_are_removed_after_sigkill(digits, engine, start):
    process = start("emulate", digits, "--engine", "compose", *build_set_arguments(fleet__devices=1, stop__accuracy=""))
    wait_until(lambda: "started 1 agents" in process.log.read_text())
    assert len(engine.list_containers()) == 3
    process.kill()
    wait_until(lambda: not engine.list_containers())


@pytest.mark.full
def test_unsupervised_device_is_disconnected_until_it_joins(digits, engine):
    groups = [{"name": "steady"}, {"name": "never", "joins_at": 1000}, {"name": "late", "joins_at": 0.5}]
    settings = {"fleet.group": groups, "fleet.step_seconds": 0.01, "stop.accuracy": None}
    generated = write_fleet(digits, overrides=settings)
    engine.run(
        "compose", "-p", generated.name, "-f", generated.folder / "compose.yaml", "up", "--no-start", "--no-build"
    )
    engine.run("start", *engine.list_containers())
    wait_until(lambda: any(device.name == "late-3" and device.updates for device in covey.status(digits).devices))
    assert [device.name for device in covey.status(digits).devices] == ["late-3", "steady-1"]
    # The files of a running fleet must not be replaced.
    with pytest.raises(covey.CoveyError, match="Containers are still serving run 1"):
        write_fleet(digits)
    assert (generated.folder / "compose.yaml").exists()
