"""Tests recovery from messages that a real Mosquitto drops, and from the loss of the managed broker's files."""

import getpass
import shutil
import signal

import pytest
from paho.mqtt import publish

import covey
from coordinator.broker import find_free_port
from coordinator.provisioning.identity import ProjectIdentity
from fleet_protocol import frames, keys
from fleet_protocol.bundle import DeviceBundle
from fleet_protocol.events import Connected
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from fleet_protocol.topics import TopicScheme
from fleet_protocol.transfer import CHUNK_BYTES, Chunk
from scripts.benchmarks.harness import BROKER, ENDLESS
from tests.support.file_corruption import delete_file, zero_file
from tests.support.processes import (
    BROKER_PROGRAMS,
    get_first_connection_event,
    needs_mosquitto,
    start_broker,
    wait_for_event,
    wait_until,
)


def zero_all_files(directory):
    for path in directory.iterdir():
        zero_file(path)


def delete_all_files(directory):
    for path in directory.iterdir():
        delete_file(path)


DIRECTORY_CORRUPTIONS = [zero_all_files, delete_all_files, shutil.rmtree]


@needs_mosquitto
@pytest.mark.full
def test_job_and_chunks_dropped_from_full_broker_queue_are_resent(harness):
    harness.start_broker("max_queued_messages 10")
    harness.start_coordinator(ENDLESS)
    covey.pause(harness.project)
    harness.start_agent("pi")
    harness.wait_for_status(lambda run: run.devices and run.devices[0].samples)
    bundle = DeviceBundle.read(harness.work_directory / "pi.bundle")
    topics = TopicScheme(bundle.project)
    verification_key = keys.load_verification_key(bundle.coordinator_key)
    observer = MqttConnection(bundle.broker, "observer", [topics.get_downlink_topic("pi"), "echo"])
    wait_for_event(observer, lambda event: event == Connected())

    def publish_and_check_overflow():
        # The socket buffers absorb several megabytes before the broker queues anything.
        for topic in [topics.broadcast_topic] * 16 + ["echo"]:
            observer.publish(topic, bytes(CHUNK_BYTES))
        wait_for_event(observer, lambda event: isinstance(event, MqttMessage) and event.topic == "echo")
        return f"being dropped for client {bundle.project}-pi" in harness.read_log(BROKER)

    def is_chunk(message):
        return isinstance(frames.decode_frame(message.payload, message.topic, verification_key), Chunk)

    harness.processes["pi"].send_signal(signal.SIGSTOP)
    harness.wait_until(publish_and_check_overflow)
    covey.resume(harness.project)
    wait_for_event(observer, is_chunk)
    observer.close()
    harness.processes["pi"].send_signal(signal.SIGCONT)
    harness.wait_until(lambda: "job 1 accepted" in harness.read_log("pi"))
    assert covey.status(harness.project).refused == 0
    assert harness.read_log("pi").count("connected to") == 1


@needs_mosquitto
def test_persistent_broker_stores_nothing_for_offline_device(harness):
    port = harness.start_broker("persistence true", "queue_qos0_messages true", f"user {getpass.getuser()}")
    for name in ("offline", "online"):
        harness.start_agent(name)
    harness.start_coordinator(ENDLESS)
    harness.wait_until(lambda: "accepted" in harness.read_log("offline"))
    harness.kill("offline")
    harness.wait_for_updates(covey.status(harness.project).updates + 20)
    control_payload = b"a retained message that the broker must store"
    publish.single("control", control_payload, qos=1, retain=True, hostname="127.0.0.1", port=port)
    assert harness.stop(BROKER) == 0

    broker_database = (harness.work_directory / "mosquitto.db").read_bytes()
    assert control_payload in broker_database
    # Every topic and client ID of a project contains the project ID.
    project_id = DeviceBundle.read(harness.work_directory / "offline.bundle").project
    assert project_id.encode() not in broker_database


@pytest.mark.parametrize("program", BROKER_PROGRAMS)
def test_managed_broker_restarts_after_losing_its_files(program, tmp_path, children):
    broker, endpoint = start_broker(program, tmp_path, children, url=None)
    for corrupt_directory in DIRECTORY_CORRUPTIONS:
        corrupt_directory(tmp_path / "broker")
        broker._process.kill()
        broker._process.wait()
        broker.supervise_process()
        connection = MqttConnection(endpoint.create_coordinator_access(), "probe", ["#"])
        wait_for_event(connection, lambda event: event == Connected())
        connection.close()


@needs_mosquitto
@pytest.mark.parametrize("corrupt_directory", DIRECTORY_CORRUPTIONS)
def test_managed_broker_enforces_revocation_after_losing_its_files(corrupt_directory, tmp_path, children):
    broker, endpoint = start_broker("mosquitto", tmp_path, children, address="127.0.0.1", port=find_free_port())
    revoked_access = endpoint.create_device_access("stolen")
    valid_access = endpoint.create_device_access("enrolled")
    registry = ProjectIdentity(tmp_path).registry
    registry.record_revocation("stolen", revoked_access.tls_credentials.certificate.encode())
    corrupt_directory(tmp_path / "broker")
    broker.apply_revocations(registry.list_revocations())

    def accepts_valid_device():
        broker.supervise_process()
        return get_first_connection_event(valid_access) == Connected()

    wait_until(accepts_valid_device, timeout_s=10)
    assert "revoked" in get_first_connection_event(revoked_access).reason
