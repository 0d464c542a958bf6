"""The agent of the released commit, taken from the repository's history, against the current coordinator."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import covey
from tests.compatibility import internals
from tests.compatibility.fleet import (
    PLAIN_AGENT_OPTIONS,
    PLAIN_DEVICES,
    PRIVATE_DEVICES,
    PRIVATE_RELEASE_COUNT,
    FixtureFleet,
    list_accepted_jobs,
    wait_for_success,
)
from tests.compatibility.stored_data import get_devices, get_state, read_run

pytestmark = pytest.mark.full

RELEASED_COMMIT = "61f7325340c6df3d9a132dc538d832e686a75d65"
REPOSITORY = Path(__file__).parents[2]
PACKAGES = ["edge_agent", "fleet_protocol", "model_runtime"]
VERIFIED_MESSAGE = "all modules came from the released commit"
# An editable install would supply any module that the extracted commit lacks, so the check covers all that were loaded.
LAUNCHER = f"""
import sys

source_directory = sys.argv.pop(1)
sys.path.insert(0, source_directory)
from edge_agent.cli import main

main(prog_name="covey-agent", standalone_mode=False)
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in {[*PACKAGES, "coordinator", "covey"]}:
        assert module.__file__.startswith(source_directory), module.__file__
print({VERIFIED_MESSAGE!r}, file=sys.stderr)
"""


@pytest.fixture(scope="module")
def released_agent(tmp_path_factory):
    """The arguments that start the released `covey-agent`."""
    git = ["git", "-C", REPOSITORY]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", RELEASED_COMMIT]).returncode:
        pytest.skip(f"needs commit {RELEASED_COMMIT[:7]} in this clone's history")
    source_directory = tmp_path_factory.mktemp("released")
    content = subprocess.check_output([*git, "archive", RELEASED_COMMIT, *PACKAGES])
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(source_directory, filter="data")
    return [sys.executable, "-c", LAUNCHER, source_directory]


def wait_for_released_agent(agent):
    wait_for_success(agent)
    assert VERIFIED_MESSAGE in agent.log_path.read_text()


def assert_agent_serves_exported_model(directory, released_agent):
    sample_path = directory / "samples.npz"
    features = np.arange(12, dtype=np.float32).reshape(3, 4) % 5
    np.savez(sample_path, x=features)
    arguments = [*released_agent, "predict", directory / "alpha.bundle", "--data", sample_path, "--json"]
    document = json.loads(subprocess.check_output(arguments, cwd=directory))
    session = onnxruntime.InferenceSession(covey.export(directory / "project", directory / "model.onnx"))
    assert document["version"] == covey.status(directory / "project").served_version
    outputs = [prediction["output"] for prediction in document["predictions"]]
    np.testing.assert_allclose(outputs, session.run(["output"], {"x": features})[0], rtol=1e-4, atol=1e-4)


def test_released_agent_trains_a_new_run_and_serves_its_model(plain, released_agent):
    # The current code makes the identity, the bundle, the graphs and the data config.
    shutil.rmtree(plain / "project/.covey")
    shutil.rmtree(plain / "alpha.bundle.state")
    covey.enroll(plain / "project", "alpha", plain / "alpha.bundle", replace=True)
    with internals.create_process_group() as process_group:
        fleet = FixtureFleet(plain, process_group)
        coordinator = fleet.start_coordinator("stop.versions=10", "fleet.wait_for=1")
        agent = fleet.start_agent("alpha", *PLAIN_AGENT_OPTIONS, program=released_agent)
        wait_for_released_agent(agent)
        wait_for_success(coordinator)
    summary = covey.status(fleet.project)
    assert summary.stopped_by == "versions"
    assert summary.refused == 0
    assert summary.updates == len(list_accepted_jobs(agent)) >= 10
    assert summary.held_out.samples > 0
    assert_agent_serves_exported_model(plain, released_agent)


def test_released_agents_continue_the_stored_run(plain, released_agent):
    stored = read_run(plain / "project")
    with internals.create_process_group() as process_group:
        fleet = FixtureFleet(plain, process_group)
        coordinator = fleet.start_coordinator(f"stop.seconds={get_state(stored)['seconds'] + 12}")
        agents = [fleet.start_agent(name, *PLAIN_AGENT_OPTIONS, program=released_agent) for name in PLAIN_DEVICES]
        for agent in agents:
            wait_for_released_agent(agent)
        wait_for_success(coordinator)
    accepted_jobs = [list_accepted_jobs(agent) for agent in agents]
    assert accepted_jobs[0][0] == get_devices(stored)["alpha"]["job"]["id"]["number"]
    assert all(len(numbers) > 1 for numbers in accepted_jobs)
    assert covey.status(fleet.project).refused == 0
    assert covey.status(fleet.project).served_version > get_state(stored)["version"]
    assert_agent_serves_exported_model(plain, released_agent)


def test_released_agents_finish_the_private_run(private, released_agent):
    with internals.create_process_group() as process_group:
        fleet = FixtureFleet(private, process_group)
        coordinator = fleet.start_coordinator()
        fleet.start_keyholder()
        agents = [fleet.start_agent(name, program=released_agent) for name in PRIVATE_DEVICES]
        for agent in agents:
            wait_for_released_agent(agent)
        wait_for_success(coordinator)
    summary = covey.status(fleet.project)
    assert summary.stopped_by == "budget"
    assert summary.versions == PRIVATE_RELEASE_COUNT
    assert summary.refused == 0
