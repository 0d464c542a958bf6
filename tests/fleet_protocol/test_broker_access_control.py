"""Tests the TLS and the topic permissions of the managed Mosquitto."""

import socket
import ssl
import stat
from datetime import datetime, timezone

import psutil
import pytest
from cryptography import x509

import covey
from coordinator.broker import CertificateAuthority
from fleet_protocol.bundle import BrokerConnectionConfig, DeviceBundle
from fleet_protocol.events import Connected, Disconnected
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from fleet_protocol.topics import TopicScheme
from tests.support.processes import needs_mosquitto, start_broker, wait_for_event, wait_until

pytestmark = needs_mosquitto


@pytest.fixture
def endpoint(tmp_path, children):
    return start_broker("auto", tmp_path, children, address="127.0.0.1")[1]


def open_connection(config, topic, client_id="same-for-all"):
    connection = MqttConnection(config, client_id, [topic])
    assert wait_for_event(connection, lambda event: True) == Connected()
    return connection


def wait_for_message(connection):
    return wait_for_event(connection, lambda event: isinstance(event, MqttMessage))


def test_device_reads_only_its_downlink_and_broadcast(endpoint):
    topics = TopicScheme(endpoint.project_id)
    coordinator = open_connection(endpoint.create_coordinator_access(), topics.uplink_wildcard)
    attacker, other = (open_connection(endpoint.create_device_access(name), "#") for name in ("attacker", "other"))
    other.publish(topics.get_uplink_topic("other"), b"an update")
    assert wait_for_message(coordinator) == MqttMessage(topics.get_uplink_topic("other"), b"an update")
    for topic in (topics.get_downlink_topic("other"), topics.get_downlink_topic("attacker")):
        coordinator.publish(topic, b"a job")
    assert wait_for_message(attacker).topic == topics.get_downlink_topic("attacker")
    coordinator.publish(topics.broadcast_topic, b"a broadcast")
    assert wait_for_message(attacker).topic == topics.broadcast_topic
    # All clients requested the same client ID, and none has evicted another.
    assert wait_for_message(other).topic == topics.get_downlink_topic("other")


def test_device_publishes_only_to_its_uplink(endpoint):
    topics = TopicScheme(endpoint.project_id)
    for topic in (
        topics.get_uplink_topic("other"),
        topics.get_downlink_topic("other"),
        topics.get_downlink_topic("pi"),
        topics.broadcast_topic,
    ):
        connection = open_connection(endpoint.create_device_access("pi"), topics.get_downlink_topic("pi"))
        connection.publish(topic, b"forged")
        assert "Not authorized" in wait_for_event(connection, lambda event: isinstance(event, Disconnected)).reason


def test_client_without_project_certificate_is_rejected(endpoint):
    valid_config = endpoint.create_device_access("pi")
    foreign_credentials = CertificateAuthority.generate().issue_credentials("pi")
    mixed_credentials = foreign_credentials.model_copy(
        update={"ca_certificate": valid_config.tls_credentials.ca_certificate}
    )
    for config in (
        valid_config.model_copy(update={"tls_credentials": mixed_credentials}),
        valid_config.model_copy(update={"tls_credentials": foreign_credentials}),
        BrokerConnectionConfig(url=valid_config.url.replace("mqtts", "mqtt")),
    ):
        assert isinstance(wait_for_event(MqttConnection(config, "pi", ["#"]), lambda event: True), Disconnected)
    anonymous = ssl.create_default_context(cadata=valid_config.tls_credentials.ca_certificate)
    with (
        pytest.raises((ssl.SSLError, ConnectionError)),
        anonymous.wrap_socket(
            socket.create_connection((valid_config.host, valid_config.port)), server_hostname=valid_config.host
        ) as stream,
    ):
        stream.recv(1)


def test_certificates_pass_strict_verification_and_are_valid_from_1970(endpoint):
    config = endpoint.create_device_access("pi")
    context = config.create_tls_context()
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(socket.create_connection((config.host, config.port)), server_hostname=config.host) as tls:
        certificate = x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))
    assert certificate.not_valid_before_utc == datetime(1970, 1, 1, tzinfo=timezone.utc)


def test_fleet_trains_over_mutual_tls_without_exposing_secrets(tmp_path, start):
    project = covey.init(tmp_path / "project", overrides={"broker.address": "localhost"})
    path = covey.enroll(project, "pi", project / "pi.bundle")
    bundle = DeviceBundle.read(path)
    coordinator = start("run", project)
    wait_until(lambda: "mqtts://localhost" in coordinator.log.read_text())
    processes = [psutil.Process(coordinator.pid), *psutil.Process(coordinator.pid).children()]
    (broker,) = (process for process in processes if process.name() == "mosquitto")
    assert broker.uids().effective != 0
    assert {connection.laddr.ip for connection in broker.net_connections()} == {"127.0.0.1"}
    agent = start("run", path, "--data", project / "train.npz", program="covey-agent")
    assert (coordinator.wait(90), agent.wait(30)) == (0, 0)
    assert covey.status(project).stopped_by == "accuracy"
    key_files = [file for file in project.rglob("*") if file.is_file() and b"PRIVATE KEY" in file.read_bytes()]
    assert {file.name for file in key_files} == {"pi.bundle", "identity.json", "identity.json.copy", "broker.key"}
    assert {stat.S_IMODE(file.stat().st_mode) for file in key_files} == {0o600}
    logs = coordinator.log.read_text() + agent.log.read_text()
    assert bundle.private_key not in logs and "PRIVATE KEY" not in logs
