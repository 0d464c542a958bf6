"""Tests which run a command acts on when a simulation is newer than the real fleet's run."""

import shutil

import pytest

import covey
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from fleet_protocol.filesystem import acquire_directory_lock
from scripts.benchmarks.harness import COORDINATOR, ENDLESS, FleetHarness
from tests.support.processes import run_command, run_failing_command, run_json_command


@pytest.fixture(scope="module")
def template(digits_template, tmp_path_factory):
    """Return a project whose run 1 is an interrupted real run, and whose run 2 is a simulation."""
    directory = tmp_path_factory.mktemp("selection")
    project = shutil.copytree(digits_template, directory / "project")
    with ProcessGroup() as process_group:
        harness = FleetHarness(project, directory, process_group)
        harness.start_coordinator(ENDLESS)
        harness.start_agent("pi")
        harness.wait_for_status(lambda summary: summary.served_version)
        assert harness.stop(COORDINATOR) == 0
    covey.export(project, directory / "fleet.safetensors")
    covey.simulate(project, overrides={"stop.versions": 2})
    return project


@pytest.fixture
def project(template, tmp_path):
    return shutil.copytree(template, tmp_path / "project")


def test_export_writes_fleet_model(template, tmp_path):
    output = covey.export(template, tmp_path / "model.safetensors")
    assert output.read_bytes() == (template.parent / "fleet.safetensors").read_bytes()


@pytest.mark.parametrize("arguments", ["status", "export", "report", "pause", "resume", "rollback", "rollback --list"])
def test_command_prints_that_it_used_fleet_run(arguments, project, tmp_path):
    result = run_command(*arguments.split(), project, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "run 1 (fleet" in (result.stdout + result.stderr).lower()


def test_run_option_selects_simulation(project):
    summary = run_json_command("rollback", project, "--run", 2)
    assert (summary["run"], summary["kind"]) == (2, "simulated")
    assert covey.status(project).run == 1


def test_pause_names_other_live_run(project):
    with acquire_directory_lock(Workspace(project).list_runs()[2], "run 2 is locked"):
        assert "pass --run 2" in run_failing_command("pause", project)
    assert not covey.status(project).paused
