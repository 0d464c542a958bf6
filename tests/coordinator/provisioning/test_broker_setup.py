"""Tests external brokers set up by `covey broker-config`, broker address changes, and devices with a wrong clock."""

import shutil
import signal
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

import covey
from coordinator.broker import CertificateAuthority, find_free_port
from coordinator.broker.endpoint import can_listen
from coordinator.broker.mosquitto import chown_to_broker_user, find_mosquitto
from fleet_protocol.bundle import DeviceBundle
from fleet_protocol.events import Disconnected
from fleet_protocol.mqtt_connection import MqttConnection
from tests.support.processes import (
    BIN_DIRECTORY,
    needs_mosquitto,
    run_command,
    run_json_command,
    wait_for_event,
    wait_until,
)

pytestmark = needs_mosquitto
needs_faketime = pytest.mark.skipif(not shutil.which("faketime"), reason="needs the Debian package faketime")

PASSWORD = 'it\'s a "$ecret" #1 '


@pytest.fixture
def start_external_broker(harness, children):
    def start_external_broker(scheme, prepare=lambda directory: None, **settings):
        port = find_free_port()
        directory = harness.directory / "broker"
        changes = {f"broker.{name}": value for name, value in settings.items()}
        harness.update_settings({"broker.address": None, "broker.url": f"{scheme}://127.0.0.1:{port}", **changes})
        run_json_command("broker-config", harness.project, "-o", directory)
        prepare(directory)
        chown_to_broker_user(directory, directory.iterdir())
        process = children.start_process([find_mosquitto(), "-c", "mosquitto.conf"], directory / "log")
        wait_until(lambda: process.poll() is not None or not can_listen("127.0.0.1", port))
        assert process.poll() is None, (directory / "log").read_text()
        return process

    return start_external_broker


def test_external_websocket_broker_applies_revocation(harness, start_external_broker):
    broker = start_external_broker("wss")
    bundle = harness.enroll("pi")
    harness.start_coordinator()
    agent = harness.start_agent(bundle)
    harness.wait_for_training(agent)
    assert "apply `covey broker-config` again" in run_command("revoke", harness.project, "pi").stdout
    wait_until(lambda: harness.get_device("pi").problem == "it has been revoked")
    requirements = covey.broker_config(harness.project, harness.directory / "broker")
    assert [file.name for file in requirements.files] == ["acl", "revoked.pem"]
    broker.send_signal(signal.SIGHUP)

    def is_device_rejected():
        connection = MqttConnection(DeviceBundle.read(bundle).broker, "probe", ["#"])
        topic = requirements.device_rights.publish[0]
        if not isinstance(wait_for_event(connection, lambda event: True), Disconnected):
            connection.publish(topic.replace("NAME", "pi"), b"still here")
            return any(isinstance(event, Disconnected) for _ in range(5) for event in connection.poll(0.1))
        return True

    wait_until(is_device_rejected)


def test_broker_passwords_work_and_are_not_logged_or_stored(harness, start_external_broker):
    def write_password_file(directory):
        (directory / "passwords").touch()
        for user, password in (("server", "server password"), ("boards", PASSWORD)):
            subprocess.run(["mosquitto_passwd", "-b", directory / "passwords", user, password], check=True)

    (harness.project / "server.txt").write_text("server password\n")
    (harness.project / "boards.txt").write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    logins = {"login": "server", "device_login": "boards"}
    start_external_broker(
        "mqtts",
        write_password_file,
        **{key: {"username": user, "password_file": f"{user}.txt"} for key, user in logins.items()},
    )
    fleet_bundle_path = covey.enroll_fleet(harness.project, "till", harness.directory / "fleet.bundle")
    coordinator = harness.start_coordinator()
    agent = harness.start_agent(fleet_bundle_path)
    harness.wait_for_training(agent)
    output_text = coordinator.log.read_text() + agent.log.read_text() + covey.broker_config(harness.project).to_text()
    database_bytes = b"".join(file.read_bytes() for file in harness.project.glob(".covey/runs/*/run.db*"))
    assert (
        "$ecret" not in output_text
        and b"$ecret" not in database_bytes
        and "server password" not in fleet_bundle_path.read_text()
    )

    wrong_password_bundle = DeviceBundle.read(
        harness.enroll("pi", overrides={"broker.device_login.password_file": "server.txt"})
    )
    assert (
        "Not authorized"
        in wait_for_event(MqttConnection(wrong_password_bundle.broker, "pi", ["#"]), lambda event: True).reason
    )
    with pytest.raises(covey.CoveyError, match=r"\[broker.device_login\]"):
        harness.enroll("other", overrides={"broker.device_login": None})


def issue_dated_certificate(authority, start_days, end_days, host="127.0.0.1"):
    """Return a server certificate and key, valid from `start_days` to `end_days` from now.

    Unlike Covey's own certificates, this one is not backdated.
    """
    credentials = authority.issue_credentials("broker", [host])
    template = x509.load_pem_x509_certificate(credentials.certificate.encode())
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        template.issuer, template.subject, template.public_key(), 1, extensions=[*template.extensions]
    )
    builder = builder.not_valid_before(now + timedelta(start_days)).not_valid_after(now + timedelta(end_days))
    signed = builder.sign(serialization.load_pem_private_key(authority.key.encode(), None), hashes.SHA256())
    return {
        "broker.pem": signed.public_bytes(serialization.Encoding.PEM).decode(),
        "broker.key": credentials.private_key,
    }


def create_file_writer(files):
    return lambda directory: [(directory / name).write_text(text) for name, text in files.items()]


def start_agent_in_1970(harness, children, bundle, clock_path):
    """Start an agent whose clock is read from the file `clock_path`, so that the test can change the time."""
    clock_path.write_text("@1970-01-01 00:00:30")
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
    faketime_variables = [
        f"LD_PRELOAD={library}",
        f"FAKETIME_TIMESTAMP_FILE={clock_path}",
        "FAKETIME_NO_CACHE=1",
        "TZ=UTC",
    ]
    arguments = ["run", bundle, "--data", harness.project / "train.npz", "--step-seconds", "0.02"]
    log_path = harness.directory / "1970.log"
    process = children.start_process(
        ["env", *faketime_variables, "FAKETIME_DONT_FAKE_MONOTONIC=1", BIN_DIRECTORY / "covey-agent", *arguments],
        log_path,
    )
    process.log = log_path
    return process


@needs_faketime
@pytest.mark.parametrize("is_managed", [True, False])
def test_device_with_1970_clock_trains_through_clock_jump(harness, start_external_broker, children, is_managed):
    if not is_managed:
        external_authority = CertificateAuthority.generate()
        (harness.project / "ca.pem").write_text(f"Our authority, by Zo\u00eb\n{external_authority.certificate}")
        start_external_broker(
            "mqtts", create_file_writer(issue_dated_certificate(external_authority, -1, 90)), ca_file="ca.pem"
        )
    bundle = harness.enroll("pi")
    clock_path = harness.directory / "clock"
    harness.start_coordinator()
    agent = start_agent_in_1970(harness, children, bundle, clock_path)
    harness.wait_for_training(agent)
    assert agent.log.read_text().startswith("00:0")
    clock_path.with_suffix(".new").write_text("+0")
    clock_path.with_suffix(".new").replace(clock_path)
    harness.wait_for_training(agent)
    assert agent.log.read_text().count("connected to") == 1


@pytest.mark.parametrize(
    ("days", "host", "is_trusted", "expected_reason"),
    [
        ((-90, -1), "127.0.0.1", True, "expired"),
        ((-1, 90), "other.example", True, "mismatch"),
        ((-1, 90), "127.0.0.1", False, "verify failed"),
    ],
)
def test_wrong_clock_does_not_disable_certificate_verification(
    harness, start_external_broker, monkeypatch, days, host, is_trusted, expected_reason
):
    external_authority = CertificateAuthority.generate()
    (harness.project / "ca.pem").write_text(
        (external_authority if is_trusted else CertificateAuthority.generate()).certificate
    )
    start_external_broker(
        "mqtts", create_file_writer(issue_dated_certificate(external_authority, *days, host)), ca_file="ca.pem"
    )
    config = DeviceBundle.read(harness.enroll("pi")).broker
    monkeypatch.setattr(time, "time", lambda: 30.0)
    assert expected_reason in wait_for_event(MqttConnection(config, "pi", ["#"]), lambda event: True).reason


def test_devices_follow_broker_address_change_without_new_bundle(harness):
    bundle = harness.enroll("pi")
    port = find_free_port()
    harness.update_settings({"broker.fallbacks": [f"mqtts://127.0.0.2:{port}"]})
    coordinator = harness.start_coordinator()
    agent = harness.start_agent(bundle, "--stay")
    harness.wait_for_training(agent)
    for process in (coordinator, agent):
        process.terminate()
        process.wait(30)
    harness.update_settings({"broker.address": "127.0.0.2", "broker.port": port, "broker.fallbacks": None})
    harness.start_coordinator()
    agent = harness.start_agent(bundle, "--stay")
    harness.wait_for_log(agent, f"connected to mqtts://127.0.0.2:{port}")
    harness.wait_for_training(agent)
    # A device that missed the address update is given the URL with --broker.
    harness.wait_for_training(
        harness.start_agent(
            bundle.rename(harness.directory / "b"), "--broker", f"mqtts://127.0.0.2:{port}", state="new"
        )
    )


def test_printed_broker_config_contains_no_private_key(harness):
    result = run_command(
        "broker-config", harness.project, "--set", "broker.address=", "--set", "broker.url=wss://b.example"
    )
    assert "BEGIN CERTIFICATE" in result.stdout and "protocol websockets" in result.stdout
    assert "PRIVATE" not in result.stdout


def test_existing_mosquitto_config_is_not_overwritten(harness):
    (harness.directory / "mosquitto.conf").write_text("mine")
    with pytest.raises(covey.CoveyError, match="not this project's"):
        covey.broker_config(harness.project, harness.directory)
    assert (harness.directory / "mosquitto.conf").read_text() == "mine"


def test_broker_certificate_is_reissued_for_new_host(harness):
    for host in ("old.example", "new.example"):
        covey.broker_config(
            harness.project,
            harness.directory / "b",
            overrides={"broker.address": None, "broker.url": f"mqtts://{host}"},
        )
    extensions = x509.load_pem_x509_certificate((harness.directory / "b/broker.pem").read_bytes()).extensions
    assert x509.DNSName("new.example") in extensions.get_extension_for_class(x509.SubjectAlternativeName).value


def test_fleet_trains_with_certificates_from_external_authority(harness, start_external_broker):
    external_authority = CertificateAuthority.generate()
    for name in ("server", "pi"):
        credentials = external_authority.issue_credentials(name)
        (harness.project / f"{name}.pem").write_text(credentials.private_key + credentials.certificate)
    logins = {"login": "server.pem", "device_login": "pi.pem"}
    files = {setting: {"certificate_file": file, "key_file": file} for setting, file in logins.items()}
    start_external_broker(
        "mqtts", create_file_writer({"clients-authority.pem": external_authority.certificate}), **files
    )
    bundle = harness.enroll("pi")
    harness.start_coordinator()
    harness.wait_for_training(harness.start_agent(bundle))
