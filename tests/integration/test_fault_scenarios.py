"""Tests the scenarios of docs/reference/faults.md that no unit test covers."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

import covey
from coordinator.core.events import DeviceFrameReceived, SendToDevice
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.server.transport import CoordinatorTransport
from fleet_protocol import frames, keys
from fleet_protocol.bundle import DeviceBundle
from fleet_protocol.events import Connected, Disconnected
from fleet_protocol.messages import Envelope, Job, JobPhase, StatusMessage
from fleet_protocol.mqtt_connection import KEEPALIVE_S, MqttConnection, MqttMessage
from fleet_protocol.topics import TopicScheme
from tests.support.memory_fleet import MemoryFleet
from tests.support.processes import (
    BIN_DIRECTORY,
    build_set_arguments,
    needs_mosquitto,
    start_broker,
    wait_for_event,
    wait_until,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
NO_STOP_OPTIONS = build_set_arguments(stop__accuracy="", stop__versions="", stop__seconds="")
END_MARKER = b"end of messages"
TELEMETRY_PROBE_SOURCE = """
import os, sys
def print_variable_on_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(print_variable_on_import)
import edge_agent.service, model_runtime.sessions, onnxruntime
"""


def count_accepted_updates(agent):
    return agent.log.read_text().count("accepted")


def receive_until_end_marker(connection):
    """Return the messages that `connection` receives before `END_MARKER`."""
    messages = []

    def record_message(message):
        messages.append(message)
        return message.payload == END_MARKER

    wait_for_event(connection, record_message)
    return messages[:-1]


@pytest.mark.full
def test_default_method_beats_fedavg_and_uses_slow_devices(digits):
    overrides = {
        "fleet.group": [{"count": 8}, {"name": "slow", "count": 2, "slowdown": 10}],
        "fleet.step_seconds": 0.01,
        "stop.accuracy": 0.95,
        "stop.versions": 2000,
    }
    default_summary = covey.simulate(digits, overrides=overrides | {"method.name": "default"})
    fedavg_summary = covey.simulate(digits, overrides=overrides | {"method.name": "fedavg"})
    assert default_summary.stopped_by == fedavg_summary.stopped_by == "accuracy"
    assert default_summary.seconds < fedavg_summary.seconds
    slow_devices = [device for device in default_summary.devices if device.name.startswith("slow")]
    assert [device.updates > 0 for device in slow_devices] == [True, True]


@needs_mosquitto
def test_only_selected_devices_receive_job_despite_similar_names(tmp_path, children):
    names = ["0", "00", "1", "10", "pi", "PI", "pi.1", "pi-1", "up", "z" * 63]
    _, endpoint = start_broker("mosquitto", tmp_path, children)
    identity = ProjectIdentity(tmp_path)
    topics = TopicScheme(identity.project_id)
    core = MemoryFleet({"method": {"name": "fedavg", "fraction": 0.3}, "fleet": {"wait_for": 10}}).core
    transport = CoordinatorTransport(identity, endpoint.create_coordinator_access())
    wait_for_event(transport.connection, lambda event: event == Connected())
    session_ids = {name: keys.generate_id() for name in names}

    def connect_device(name):
        identity.enroll_device(name, endpoint.create_device_access(name), tmp_path / "bundle")
        signing_key = keys.load_signing_key(DeviceBundle.read(tmp_path / "bundle").private_key)
        connection = MqttConnection(endpoint.create_device_access(name), name, [topics.get_downlink_topic(name)])
        wait_for_event(connection, lambda event: event == Connected())
        status = StatusMessage(sample_count=1, phase=JobPhase.IDLE)
        envelope = Envelope(session_id=session_ids[name], messages=(status,))
        uplink_topic = topics.get_uplink_topic(name)
        connection.publish(uplink_topic, frames.encode_frame(envelope, uplink_topic, signing_key))
        return connection

    def poll_selected_devices():
        for event, _ in transport.poll_events(0.05):
            if isinstance(event, DeviceFrameReceived):
                for action in core.handle_event(event, 0):
                    if isinstance(action, SendToDevice):
                        transport.send_frame(action.device_name, action.frame)
        return core.fleet.training

    connections = {name: connect_device(name) for name in names}
    selected_names = set(wait_until(poll_selected_devices))
    job_recipients = []
    for name, connection in connections.items():
        transport.connection.publish(topics.get_downlink_topic(name), END_MARKER)
        for mqtt_message in receive_until_end_marker(connection):
            frame = frames.decode_frame(mqtt_message.payload, mqtt_message.topic, identity.signing_key.public_key())
            if isinstance(frame, Envelope):
                assert frame.session_id == session_ids[name]
                job_recipients += [name for message in frame.messages if isinstance(message, Job)]
    assert len(selected_names) == 3
    assert sorted(job_recipients) == sorted(selected_names)


@needs_mosquitto
@pytest.mark.full
def test_connection_reports_suspended_broker_and_reconnects(tmp_path, children, monkeypatch):
    monkeypatch.setattr("fleet_protocol.mqtt_connection.KEEPALIVE_S", 1)
    broker, endpoint = start_broker("mosquitto", tmp_path, children)
    broker_process = psutil.Process(broker._process.pid)
    connection = MqttConnection(endpoint.create_device_access("pi"), "pi", ["echo"])
    wait_for_event(connection, lambda event: event == Connected())
    broker_process.suspend()
    try:
        # One PINGREQ times out, and then two CONNECT packets do.
        for _ in range(3):
            assert isinstance(wait_for_event(connection, lambda event: True), Disconnected)
    finally:
        broker_process.resume()
    wait_for_event(connection, lambda event: event == Connected())
    connection.publish("echo", b"hello")
    assert wait_for_event(connection, lambda event: isinstance(event, MqttMessage)).payload == b"hello"


@pytest.mark.full
def test_agent_reconnects_while_previous_connection_is_open(digits, start, tmp_path):
    bundle_path = covey.enroll(digits, "pi", tmp_path / "pi.bundle")
    coordinator = start("run", digits, *NO_STOP_OPTIONS)
    arguments = ["run", bundle_path, "--data", digits / "train.npz", "--stay"]
    first_agent = start(*arguments, "--state", tmp_path / "first", program="covey-agent")
    wait_until(lambda: count_accepted_updates(first_agent))
    # A suspended process leaves its socket open, as a board that loses power does.
    first_agent.send_signal(signal.SIGSTOP)
    second_agent = start(*arguments, "--state", tmp_path / "second", program="covey-agent")
    wait_until(lambda: count_accepted_updates(second_agent))
    first_agent.kill()
    assert "has gone silent" not in coordinator.log.read_text()
    assert "no connection" not in second_agent.log.read_text()
    assert [device.name for device in covey.status(digits).devices] == ["pi"]


@needs_mosquitto
@pytest.mark.full
@pytest.mark.timeout(600)
def test_default_keepalive_holds_connection_while_training_and_idle(digits, start, tmp_path):
    bundle_path = covey.enroll(digits, "pi", tmp_path / "pi.bundle", overrides={"broker.address": "127.0.0.1"})
    coordinator = start("run", digits, *NO_STOP_OPTIONS, *build_set_arguments(broker__address="127.0.0.1"))
    options = ["--data", digits / "train.npz", "--stay", "--step-seconds", 0.02]
    agent = start("run", bundle_path, *options, program="covey-agent")
    wait_until(lambda: count_accepted_updates(agent))
    for submit_command in (covey.resume, covey.pause):
        submit_command(digits)
        time.sleep(1.6 * KEEPALIVE_S)  # A broker disconnects a client that is silent for 1.5 keepalive intervals.
    accepted_count = count_accepted_updates(agent)
    covey.resume(digits)
    wait_until(lambda: count_accepted_updates(agent) > accepted_count)
    assert "connect" not in agent.log.read_text().partition("connected to")[2]
    for unexpected_text in ("lost the broker", "is back", "being limited"):
        assert unexpected_text not in coordinator.log.read_text()


@pytest.fixture(scope="module")
def batch_norm_project(tmp_path_factory):
    project = covey.init(tmp_path_factory.mktemp("batch-norm"), "digits")
    model_path = project / "model.py"
    model_path.write_text(model_path.read_text().replace("nn.ReLU()", "nn.BatchNorm1d(64), nn.ReLU()"))
    return project


@pytest.mark.full
@pytest.mark.parametrize("upload", ["exact", "quantised", "top-k"])
@pytest.mark.parametrize(
    ("method", "optimiser"),
    [("default", "sgd"), ("default", "adam"), ("fedavgm", "sgd"), ("fedadam", "sgd"), ("fadas", "sgd")],
)
def test_running_variances_stay_non_negative(batch_norm_project, method, optimiser, upload, tmp_path):
    overrides = {"method.name": method, "training.optimiser": optimiser, "compression.upload": upload}
    summary = covey.simulate(batch_norm_project, overrides=overrides | {"stop.accuracy": None, "stop.versions": 30})
    state_dict = safetensors.numpy.load_file(covey.export(batch_norm_project, tmp_path / "model.safetensors"))
    (variances,) = (tensor for name, tensor in state_dict.items() if name.endswith("running_var"))
    assert (variances >= 0).all()
    assert (variances != 1).any()
    assert summary.refused == 0
    assert np.isfinite(summary.loss)
    assert summary.accuracy > 0.5


def test_telemetry_is_disabled_before_onnxruntime_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    assert subprocess.check_output([sys.executable, "-c", TELEMETRY_PROBE_SOURCE], text=True) == "1\n"


def parse_snmp_counters(text):
    """Return the counters of /proc/net/snmp, in which rows of names and values alternate, by keys like `Ip:Name`."""
    rows = [line.split() for line in text.splitlines()]
    return {
        names[0] + name: int(value)
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names[1:], values[1:], strict=True)
    }


@pytest.mark.full
def test_demo_attempts_no_external_connection(tmp_path, monkeypatch):
    if subprocess.run(["unshare", "--net", "sh", "-c", "ip link"], capture_output=True).returncode:
        pytest.skip("needs permission to create a network namespace, and iproute2")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = 'ip link set lo up && "$0" demo --set fleet.devices=2 >&2 && cat /proc/net/snmp'
    command = ["unshare", "--net", "sh", "-c", script, BIN_DIRECTORY / "covey"]
    counters = parse_snmp_counters(subprocess.check_output(command, cwd=tmp_path, text=True))
    # The kernel counts each attempt to reach an address without a route, and each datagram, such as a DNS query.
    assert counters["Ip:OutNoRoutes"] == 0
    assert counters["Udp:OutDatagrams"] == 0
    assert counters["Tcp:PassiveOpens"] >= 3


def test_every_test_cited_in_fault_table_exists():
    lines = (REPOSITORY_ROOT / "docs/reference/faults.md").read_text().splitlines()
    rows = [line for line in lines if line.startswith("| ")][1:]
    assert rows
    for row in rows:
        citations = re.findall(r"`([\w/]+\.py)::(\w+)`", row)
        assert citations, row
        assert len(citations) == row.count("::"), row
        for path, test_name in citations:
            assert f"\ndef {test_name}(" in (REPOSITORY_ROOT / "tests" / path).read_text(), row
