"""The installed commands continue the released code's runs, over a real broker."""

import shutil
from types import SimpleNamespace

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
    wait_for_accepted_jobs,
    wait_for_success,
)
from tests.compatibility.stored_data import (
    assert_preserved,
    extract_fixture,
    find_run_directory,
    get_devices,
    get_state,
    parse_container,
    read_json,
    read_privacy_ledger,
    read_run,
)


def read_exported_files(project):
    return {path.name: path.read_bytes() for path in (find_run_directory(project) / "model").iterdir()}


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    """The plain run, resumed until each agent has finished new jobs, and then again until a stop rule is met."""
    original = extract_fixture("plain", tmp_path_factory.mktemp("original"))
    directory = extract_fixture("plain", tmp_path_factory.mktemp("resumed"))
    stored = read_run(directory / "project")
    with internals.create_process_group() as process_group:
        fleet = FixtureFleet(directory, process_group)
        coordinator = fleet.start_coordinator()
        agents = {name: fleet.start_agent(name, *PLAIN_AGENT_OPTIONS) for name in PLAIN_DEVICES}
        for agent in agents.values():
            wait_for_accepted_jobs(agent, 3)
        coordinator.terminate()
        wait_for_success(coordinator)
        coordinator = fleet.start_coordinator(f"stop.versions={covey.status(fleet.project).versions + 1}")
        for process in (coordinator, *agents.values()):
            wait_for_success(process)
    current = read_run(fleet.project)
    return SimpleNamespace(original=original, directory=directory, stored=stored, current=current, agents=agents)


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    """The private run, resumed until its budget is spent."""
    original = extract_fixture("private", tmp_path_factory.mktemp("original"))
    directory = extract_fixture("private", tmp_path_factory.mktemp("resumed"))
    stored = read_run(directory / "project")
    with internals.create_process_group() as process_group:
        fleet = FixtureFleet(directory, process_group)
        coordinator = fleet.start_coordinator()
        fleet.start_keyholder()
        agents = {name: fleet.start_agent(name) for name in PRIVATE_DEVICES}
        wait_for_success(coordinator)
    current = read_run(fleet.project)
    return SimpleNamespace(original=original, directory=directory, stored=stored, current=current, agents=agents)


@pytest.fixture(params=["plain_run", "private_run"])
def run(request):
    return request.getfixturevalue(request.param)


def test_run_keeps_its_id_and_rollback_epoch(run):
    state = get_state(run.stored)
    assert_preserved({key: state[key] for key in ("token", "lineage", "scaling", "first_loss")}, get_state(run.current))


def test_stored_scores_and_events_are_not_overwritten(run):
    tables = {name: run.stored[name] for name in ("jobs", "absences", "temperatures", "traffic")}
    # Devices may still add their results to the last score.
    assert_preserved(tables | {"scores": run.stored["scores"][:-1]}, run.current)


def test_run_uses_its_stored_graphs(run):
    # A later exporter or torch may produce other graphs, so resuming must not depend on an export.
    assert read_exported_files(run.directory / "project") == read_exported_files(run.original / "project")
    assert not list(run.directory.glob("project/.covey/exports/*"))


def test_stored_method_memory_is_consumed_or_updated(run):
    stored_arrays = run.stored["run"][0]["files"]["arrays"]
    memory = {name: digest for name, digest in stored_arrays.items() if name.startswith("memory/")}
    assert memory
    assert not memory.items() & run.current["run"][0]["files"]["arrays"].items()


def test_job_numbers_are_not_reused(run):
    stored_device = get_devices(run.stored)["alpha"]
    first_unused_number = stored_device["jobs"] + (0 if stored_device["job"] else 1)
    numbers = list_accepted_jobs(run.agents["alpha"])
    assert numbers[0] == first_unused_number
    assert numbers == sorted(set(numbers))
    assert len(numbers) > 1


def test_plain_run_continues_from_its_stored_version(plain_run):
    stored_state = get_state(plain_run.stored)
    state = get_state(plain_run.current)
    assert state["stopped_by"] == "versions"
    assert state["served"]["version"] == state["version"] > stored_state["version"]
    assert state["served"]["updates"] > stored_state["updates"]
    assert state["served"]["seconds"] > stored_state["seconds"]


def test_upgraded_agents_report_no_score_in_their_stored_run(plain_run):
    stored_version = get_state(plain_run.stored)["version"]
    assert not [row for row in plain_run.current["scores"] if row["version"] > stored_version]
    assert "not scored until a new run" in str(get_devices(plain_run.current)["alpha"]["stock"])


def test_device_that_enrolled_by_token_keeps_its_name(plain_run):
    name = read_json(plain_run.original / "till.bundle.state/credentials.v1")["device"]
    assert get_devices(plain_run.current).keys() == get_devices(plain_run.stored).keys()
    assert get_devices(plain_run.current)[name]["updates"] > get_devices(plain_run.stored)[name]["updates"]


def test_agent_replaces_its_stored_served_model(plain_run):
    predictor = covey.Predictor(plain_run.directory / "alpha.bundle")
    assert predictor.version == get_state(plain_run.current)["served"]["version"]
    assert predictor.version > get_state(plain_run.stored)["version"]


def test_pending_update_is_counted_exactly_once(plain):
    state_directory = plain / "alpha.bundle.state"
    pending_update = parse_container((state_directory / "work.v1").read_bytes())["record"]
    stored_state = get_state(read_run(plain / "project"))
    # A paused run gives no jobs, so the pending update is the only one that can arrive.
    covey.pause(plain / "project")
    with internals.create_process_group() as process_group:
        fleet = FixtureFleet(plain, process_group)
        fleet.start_coordinator()
        for attempt in range(2):
            # Each agent starts from the stored state, as if the acknowledgement to the last one had been lost.
            copied_state = shutil.copytree(state_directory, plain / f"state-{attempt}")
            agent = fleet.start_agent("alpha", "--state", copied_state)
            assert wait_for_accepted_jobs(agent, 1) == [pending_update["job"]["id"]["number"]]
            agent.terminate()
            wait_for_success(agent)
    summary = covey.status(plain / "project")
    assert summary.updates == stored_state["updates"] + 1
    assert summary.steps == stored_state["steps"] + pending_update["steps"]


def test_private_run_releases_its_stored_buffer_and_stops_at_its_budget(private_run):
    # Each release costs each device one update. If the stored buffer were dropped, there would be one version fewer.
    summary = covey.status(private_run.directory / "project")
    assert summary.stopped_by == "budget"
    assert summary.versions == PRIVATE_RELEASE_COUNT
    assert summary.updates == PRIVATE_RELEASE_COUNT * len(PRIVATE_DEVICES)
    assert summary.epsilon == pytest.approx(summary.budget, rel=1e-3)


def test_project_ledger_adds_to_its_stored_spend(private_run):
    stored_spend = read_privacy_ledger(private_run.original / "project/.covey/privacy-ledger")
    stored_devices = get_devices(private_run.stored)
    expected = {
        name: stored_spend[name] / stored_devices[name]["updates"] * PRIVATE_RELEASE_COUNT for name in PRIVATE_DEVICES
    }
    assert_preserved(expected, read_privacy_ledger(private_run.directory / "project/.covey/privacy-ledger"))


@pytest.mark.parametrize("name", PRIVATE_DEVICES)
def test_device_ledger_adds_to_its_stored_spend(private_run, name):
    stored_ledger = read_privacy_ledger(private_run.original / f"{name}.bundle.state/ledger.v1")
    job_key = f"{get_state(private_run.stored)['token']}/{name}"
    cost_per_job = stored_ledger["spent"] / stored_ledger[job_key]
    expected = {"spent": cost_per_job * PRIVATE_RELEASE_COUNT, job_key: PRIVATE_RELEASE_COUNT}
    assert_preserved(expected, read_privacy_ledger(private_run.directory / f"{name}.bundle.state/ledger.v1"))
