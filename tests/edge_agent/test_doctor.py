"""Tests `covey-agent doctor` against real brokers."""

import json
import socket

import numpy as np
import pytest

from coordinator.broker import CertificateAuthority, find_free_port
from coordinator.provisioning.identity import ProjectIdentity
from edge_agent.doctor.broker_checks import check_broker_and_certificate
from edge_agent.doctor.report import DiagnosticResult
from fleet_protocol.bundle import BrokerConnectionConfig, DeviceBundle
from fleet_protocol.errors import CoveyError
from fleet_protocol.events import Connected
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from fleet_protocol.topics import TopicScheme
from tests.edge_agent.fake_sysfs import RASPBERRY_PI_SYSFS, SIGILL_MODULE_SOURCE, VOLTAGE_ALARM_PATH, write_sysfs
from tests.support.processes import (
    BROKER_PROGRAMS,
    needs_mosquitto,
    run_command,
    start_broker,
    wait_for_event,
)


def run_doctor(bundle, data, *options):
    result = run_command("doctor", bundle, "--data", data, "--json", *options, program="covey-agent")
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["healthy"] else 1)
    assert all(check["remedy"] for check in report["checks"] if check["verdict"] in ("fault", "warning"))
    return {check["check"]: check for check in report["checks"]}


def get_check_names(verdict, checks):
    return {name for name, check in checks.items() if check["verdict"] == verdict}


def run_broker_checks(access):
    return {result.check: result for result in check_broker_and_certificate(access, is_clock_set=True)}


@pytest.fixture
def tls_broker(tmp_path, children):
    return start_broker("auto", tmp_path, children, address="127.0.0.1")[1]


@needs_mosquitto
def test_healthy_device_passes_without_evicting_its_agent(tls_broker, digits, tmp_path):
    bundle = tmp_path / "pi.bundle"
    topics = TopicScheme(tls_broker.project_id)
    ProjectIdentity(tmp_path).enroll_device("pi", tls_broker.create_device_access("pi"), bundle)
    agent = MqttConnection(DeviceBundle.read(bundle).broker, "pi", [topics.get_downlink_topic("pi")])
    coordinator = MqttConnection(tls_broker.create_coordinator_access(), "coordinator", [topics.uplink_wildcard])
    assert [wait_for_event(connection, lambda event: True) for connection in (agent, coordinator)] == [Connected()] * 2
    checks = run_doctor(bundle, digits / "train.npz", "--sysfs", write_sysfs(RASPBERRY_PI_SYSFS, tmp_path), "--no-gpu")
    assert get_check_names("ok", checks) >= {
        "architecture",
        "runtime",
        "clock",
        "broker",
        "certificate",
        "data",
        "memory",
    }
    assert "Raspberry Pi 4" in checks["architecture"]["detail"]
    assert "onnxruntime-cpu" in checks["runtime"]["detail"]
    coordinator.publish(topics.get_downlink_topic("pi"), b"a job")
    assert wait_for_event(agent, lambda event: True) == MqttMessage(topics.get_downlink_topic("pi"), b"a job")
    assert not (tmp_path / "pi.bundle.state").exists()


@needs_mosquitto
def test_doctor_distinguishes_tls_failures(tls_broker):
    access = tls_broker.create_device_access("pi")
    foreign_credentials = CertificateAuthority.generate().issue_credentials("pi")

    def check_with_credentials(**changes):
        credentials = foreign_credentials.model_copy(update=changes)
        return run_broker_checks(access.model_copy(update={"tls_credentials": credentials}))

    rejected = check_with_credentials(ca_certificate=access.tls_credentials.ca_certificate)
    assert (rejected["broker"].verdict, rejected["certificate"].verdict) == ("ok", "fault")
    assert "is not trusted" in check_with_credentials()["broker"].detail
    assert "corrupt" in check_with_credentials(private_key="invalid")["certificate"].detail


@pytest.mark.parametrize("program", BROKER_PROGRAMS)
def test_reachable_fallback_address_is_found(program, tmp_path, children):
    url = start_broker(program, tmp_path, children)[1].create_device_access("pi").url
    unreachable_url = f"mqtt://127.0.0.1:{find_free_port()}"
    result = run_broker_checks(BrokerConnectionConfig(url=unreachable_url, fallback_urls=(url,)))["broker"]
    assert (result.verdict, result.detail) == ("ok", f"{url} answers")


def test_doctor_sends_nothing_over_plain_tcp():
    with socket.create_server(("127.0.0.1", 0)) as server:
        results = run_broker_checks(BrokerConnectionConfig(url=f"mqtt://127.0.0.1:{server.getsockname()[1]}"))
        with server.accept()[0] as connection:
            assert connection.recv(1) == b""
    assert results["broker"].verdict == "ok"


def test_remedy_is_error_hint():
    result = DiagnosticResult.from_error("data", CoveyError("a. b.csv is empty.", hint="Add rows. Then retry."))
    assert (result.detail, result.remedy) == ("a. b.csv is empty", "Add rows. Then retry.")


def test_expiring_certificate_warns_and_expired_certificate_fails():
    def check_certificate(days):
        access = BrokerConnectionConfig(
            url=f"mqtts://127.0.0.1:{find_free_port()}",
            tls_credentials=CertificateAuthority.generate().issue_credentials("pi", validity_days=days),
        )
        return run_broker_checks(access)["certificate"]

    assert [check_certificate(days).verdict for days in (300, 3, -3)] == ["ok", "warning", "fault"]


def test_all_failures_are_reported_together(unreachable_bundle, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.full((4, 2), np.nan), y=np.zeros(4))
    sysfs = write_sysfs(RASPBERRY_PI_SYSFS | {VOLTAGE_ALARM_PATH: "1\n"}, tmp_path)
    (tmp_path / "run/systemd/timesync").mkdir(parents=True)
    options = [
        "--max-memory-mb",
        20,
        "--hours",
        "22:00-06:00",
        "--sysfs",
        sysfs,
        "--state",
        unreachable_bundle / "state",
    ]
    checks = run_doctor(unreachable_bundle, tmp_path / "data.npz", "--no-gpu", *options)
    assert get_check_names("fault", checks) == {"clock", "broker", "data", "memory", "state"}
    assert "NaN" in checks["data"]["detail"]
    assert "power supply" in checks["sensors"]["remedy"]


def test_doctor_reports_crashing_runtime_and_missing_bundle(shadow_module, tmp_path):
    shadow_module("numpy", SIGILL_MODULE_SOURCE)
    result = run_command("doctor", tmp_path / "absent", "--data", tmp_path, program="covey-agent")
    assert (result.returncode, result.stderr) == (1, "")
    assert "illegal instruction" in result.stdout
    assert "covey enroll" in result.stdout
