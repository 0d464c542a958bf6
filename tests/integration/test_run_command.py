"""Tests `covey enroll`, `covey run` and `covey-agent run` as separate processes, as on a real fleet."""

import json
import signal
import stat

import numpy as np
import psutil
import pytest

import covey
from coordinator.broker import find_free_port
from fleet_protocol import keys
from tests.support.processes import build_set_arguments, run_failing_command, run_json_command, start_broker, wait_until

NO_STOP_OPTIONS = build_set_arguments(stop__accuracy="", stop__versions="")


def wait_for_status(project, condition):
    def poll_status():
        try:
            summary = covey.status(project)
        except covey.CoveyError:
            return None
        return summary if condition(summary) else None

    return wait_until(poll_status)


@pytest.fixture
def start_agent(digits, tmp_path, start):
    def enroll_and_start(name, *options):
        bundle_path = tmp_path / f"{name}.bundle"
        if not bundle_path.exists():
            run_json_command("enroll", digits, name, "-o", bundle_path)
        return start("run", bundle_path, "--data", digits / "train.npz", *options, program="covey-agent")

    return enroll_and_start


@pytest.fixture
def unreachable_broker_url():
    return f"mqtt://127.0.0.1:{find_free_port()}"


def test_device_enrolled_during_run_trains_without_torch_and_exits_at_end(digits, start, start_agent):
    coordinator = start("run", digits, *NO_STOP_OPTIONS, *build_set_arguments(stop__seconds=4))
    wait_for_status(digits, lambda run: run.running)
    agent = start_agent("kitchen.pi-4")
    wait_for_status(digits, lambda run: run.updates)
    for process in (agent, coordinator):
        assert not any("torch" in mapping.path for mapping in psutil.Process(process.pid).memory_maps())
    assert coordinator.wait(60) == 0
    assert agent.wait(60) == 0
    assert covey.status(digits).accuracy > 0.9


def test_bundle_and_identity_are_readable_only_by_owner(digits, tmp_path):
    run_json_command("enroll", digits, "pi", "-o", tmp_path / "pi.bundle")
    for path in (tmp_path / "pi.bundle", digits / ".covey/identity.json"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_killed_coordinator_resumes_and_devices_reconnect(digits, start, start_agent):
    coordinator = start("run", digits, *NO_STOP_OPTIONS)
    agents = [start_agent(name, "--stay") for name in ("a", "b")]
    wait_for_status(digits, lambda run: len(run.devices) == 2 and run.versions > 20)
    for command in ("run", "emulate"):
        assert "Another coordinator is already running" in run_failing_command(command, digits)
    coordinator.kill()
    coordinator.wait()
    killed = covey.status(digits)

    # Attempts to resume with another method or model fail, and leave the run intact.
    assert "method has changed" in run_failing_command("run", digits, *build_set_arguments(method__name="fedavg"))
    model_source = (digits / "model.py").read_text()
    (digits / "model.py").write_text(model_source.replace("64, 10", "64, 11"))
    assert "model.py has changed" in run_failing_command("run", digits)
    (digits / "model.py").write_text(model_source)

    def have_all_devices_trained_again(run):
        return all(new.updates > old.updates for new, old in zip(run.devices, killed.devices, strict=True))

    coordinator = start("run", digits, *NO_STOP_OPTIONS)
    wait_for_status(digits, have_all_devices_trained_again)
    coordinator.send_signal(signal.SIGINT)
    assert coordinator.wait(30) == 0
    resumed = covey.status(digits)
    assert (resumed.run, resumed.refused) == (1, 0)
    assert resumed.versions > killed.versions
    assert resumed.seconds > killed.seconds
    for device, agent in zip(resumed.devices, agents, strict=True):
        # The acknowledgement of the last update may have been lost when the coordinator stopped.
        assert device.updates - agent.log.read_text().count("accepted") in (0, 1)

    # The same agents join a new run, which does not modify the first.
    second_run = run_json_command("run", digits, "--fresh", *build_set_arguments(stop__versions=3, fleet__wait_for=2))
    assert (second_run["run"], second_run["versions"]) == (2, 3)
    assert covey.status(digits, run=1) == resumed


def test_killed_agent_rejoins_after_restart(digits, start, start_agent):
    start("run", digits, *NO_STOP_OPTIONS)
    agent = start_agent("pi", "--stay")
    wait_for_status(digits, lambda run: run.updates)
    agent.kill()
    update_count = wait_for_status(digits, lambda run: run.devices[0].state == "absent").updates
    start_agent("pi")
    assert wait_for_status(digits, lambda run: run.updates > update_count).refused == 0


def test_agent_handles_messages_during_long_job(digits, start, start_agent):
    coordinator = start("run", digits, *NO_STOP_OPTIONS, *build_set_arguments(training__steps=10**9))
    agent = start_agent("pi", "--stay")
    wait_for_status(digits, lambda run: run.devices and run.devices[0].state == "training")
    coordinator.terminate()
    coordinator.wait()
    # Only an agent that reads messages while it trains can accept the new run's job.
    assert run_json_command("run", digits, "--fresh", *build_set_arguments(stop__versions=1))["updates"] == 1
    agent.terminate()
    assert agent.wait(30) == 0


def test_device_with_wrong_key_is_reported_and_gets_no_job(digits, start, start_agent, tmp_path):
    bundle_path = covey.enroll(digits, "pi", tmp_path / "pi.bundle")
    bundle = json.loads(bundle_path.read_text())
    bundle_path.write_text(json.dumps(bundle | {"private_key": keys.generate_private_key()}))
    coordinator = start("run", digits)
    start_agent("pi", "--stay")
    wait_until(lambda: "dropped a message from pi: the signature is invalid" in coordinator.log.read_text())
    assert covey.status(digits).devices == []


def test_incompatible_data_is_reported_with_details_only_on_device(digits, start, tmp_path):
    data_path = tmp_path / "wrong.npz"
    np.savez(data_path, x=np.zeros((20, 1, 8, 8)), y=np.tile(np.arange(7, 12), 4))
    bundle_path = covey.enroll(digits, "pi", tmp_path / "pi.bundle")
    start("run", digits)
    wait_for_status(digits, lambda run: run.running)
    assert "labels from 7 to 11" in run_failing_command("run", bundle_path, "--data", data_path, program="covey-agent")
    (device,) = wait_for_status(digits, lambda run: run.devices and run.devices[0].problem).devices
    assert "does not fit the model" in device.problem
    assert "7 to 11" not in device.problem
    assert data_path.name not in device.problem


def test_emulate_uses_external_broker(digits, tmp_path, children):
    _, endpoint = start_broker("auto", tmp_path, children)
    options = build_set_arguments(broker__url=f"mqtt://localhost:{endpoint.port}", fleet__devices=2, stop__versions=5)
    assert run_json_command("emulate", digits, *options)["versions"] == 5


def test_coordinator_error_names_unreachable_broker(digits, unreachable_broker_url):
    message = run_failing_command("run", digits, *build_set_arguments(broker__url=unreachable_broker_url))
    assert f"Cannot reach the broker at {unreachable_broker_url}" in message


def test_agent_error_names_unreachable_broker(digits, unreachable_broker_url, tmp_path):
    bundle_path = covey.enroll(digits, "pi", tmp_path / "pi.bundle", overrides={"broker.url": unreachable_broker_url})
    message = run_failing_command("run", bundle_path, "--data", digits / "train.npz", program="covey-agent")
    assert unreachable_broker_url in message
