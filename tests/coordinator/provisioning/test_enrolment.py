"""Tests enrolment, revocation and certificate renewal, mostly against a real Mosquitto."""

import re
import signal
import time

import pytest

import covey
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.workspace.project_workspace import Workspace
from covey import enrolment
from edge_agent.provisioning.credentials import load_effective_bundle
from fleet_protocol import frames, keys, tls
from fleet_protocol.bundle import DeviceBundle, read_bundle
from fleet_protocol.errors import ProtocolError
from fleet_protocol.events import Connected, Disconnected
from fleet_protocol.messages import Envelope, Job, JobId, JobPhase, StatusMessage
from fleet_protocol.mqtt_connection import MqttConnection
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.provisioning_messages import EnrollRequest
from fleet_protocol.topics import TOKEN_PREFIX, TopicScheme
from fleet_protocol.transfer import Blob
from tests.support.processes import (
    get_first_connection_event,
    needs_mosquitto,
    run_command,
    run_failing_command,
    run_json_command,
    wait_for_event,
    wait_until,
)


@needs_mosquitto
def test_devices_enrol_with_distinct_keys_until_token_is_exhausted(harness):
    path = harness.directory / "fleet.bundle"
    run_json_command("enroll", harness.project, "till", "--fleet", "--uses", 3, "-o", path)
    coordinator = harness.start_coordinator()
    original_bundle_bytes = path.read_bytes()
    agents = [harness.start_agent(path, "--stay", state=f"board-{index}") for index in range(3)]
    for agent in agents:
        harness.wait_for_log(agent, "accepted")
    device_bundles = [load_effective_bundle(path, harness.directory / f"board-{index}.state") for index in range(3)]
    assert {bundle.device for bundle in device_bundles} == {
        device.name for device in covey.status(harness.project).devices
    }
    assert len({bundle.private_key for bundle in device_bundles}) == 3 and re.fullmatch(
        "till-[0-9a-f]{6}", device_bundles[0].device
    )
    project_bytes = b"".join(
        file.read_bytes() for file in harness.project.rglob("*") if file.is_file() and "runs" not in file.parts
    )
    assert device_bundles[0].private_key.encode() not in project_bytes and path.read_bytes() == original_bundle_bytes

    extra_agent = harness.start_agent(path, state="late")
    assert extra_agent.wait(60) == 1 and "limit of 3 uses" in extra_agent.log.read_text()
    assert len(ProjectIdentity(harness.project / ".covey").registry.list_names()) == 3
    assert "rejected an enrolment request" in coordinator.log.read_text()

    # A restarted agent keeps its identity, even if one copy of its credentials is corrupt.
    agents[0].terminate()
    agents[0].wait(30)
    (harness.directory / "board-0.state/credentials.v1").write_bytes(b"\0" * 100)
    harness.wait_for_log(harness.start_agent(path, state="board-0"), f"{device_bundles[0].device} has ")
    assert b"private_key" in (harness.directory / "board-0.state/credentials.v1").read_bytes()


@needs_mosquitto
def test_revocation_disconnects_only_the_revoked_device(harness):
    bundles = [harness.enroll(name) for name in ("stolen", "honest")]
    coordinator = harness.start_coordinator()
    stolen_agent, honest_agent = (harness.start_agent(bundle, "--stay") for bundle in bundles)
    harness.wait_for_training(stolen_agent)
    harness.wait_for_training(honest_agent)
    assert run_json_command("revoke", harness.project, "stolen")["devices"] == ["stolen"]
    harness.wait_for_log(stolen_agent, "certificate revoked")
    wait_until(lambda: harness.get_device("stolen").problem == "it has been revoked")
    update_count = harness.get_device("stolen").updates
    harness.wait_for_training(honest_agent)
    assert harness.get_device("stolen").updates == update_count and harness.get_device("stolen").state == "departed"
    assert (
        honest_agent.log.read_text().count("connected to") == 1 and "lost the broker" not in coordinator.log.read_text()
    )

    # The name can be enrolled again and then replaced, and its earlier bundles stay revoked.
    first_bundle = DeviceBundle.read(bundles[0])
    second_bundle = DeviceBundle.read(harness.enroll("stolen", replace=True))
    stolen_agent.terminate()
    successor_agent = harness.start_agent(bundles[0], "--stay", state="successor")
    harness.wait_for_training(successor_agent)
    successor_agent.terminate()
    third_bundle_path = harness.enroll("stolen", replace=True)
    harness.wait_for_training(harness.start_agent(third_bundle_path, "--stay", state="replacement"))
    assert [
        "revoked" in get_first_connection_event(old_bundle.broker).reason
        for old_bundle in (first_bundle, second_bundle)
    ] == [True, True]


@needs_mosquitto
def test_device_or_token_cannot_impersonate_another_device(harness):
    attacker, other = (DeviceBundle.read(harness.enroll(name)) for name in ("attacker", "other"))
    fleet_bundle = read_bundle(covey.enroll_fleet(harness.project, "till", harness.directory / "fleet.bundle"))
    coordinator = harness.start_coordinator()
    topics = TopicScheme(attacker.project)

    def publish_status(config, name, key):
        connection = MqttConnection(config, "probe", ["#"])
        assert wait_for_event(connection, lambda event: True) == Connected()
        status = Envelope(session_id="0" * 12, messages=(StatusMessage(sample_count=9, phase=JobPhase.IDLE),))
        connection.publish(
            topics.get_uplink_topic(name),
            frames.encode_frame(status, topics.get_uplink_topic(name), keys.load_signing_key(key)),
        )
        return connection

    time.sleep(0.5)
    connection = publish_status(attacker.broker, "other", attacker.private_key)
    assert "Not authorized" in wait_for_event(connection, lambda event: isinstance(event, Disconnected)).reason
    publish_status(fleet_bundle.broker, TOKEN_PREFIX + fleet_bundle.token, fleet_bundle.private_key).close()
    # This simulates a broker that does not enforce the ACL.
    publish_status(other.broker, "other", attacker.private_key).close()
    harness.wait_for_log(coordinator, "dropped a message from other: the signature is invalid")
    assert covey.status(harness.project).devices == []


@needs_mosquitto
def test_certificate_is_renewed_before_expiry_and_survives_restart(harness):
    path = harness.enroll("pi", overrides={"broker.certificate_days": 3})
    old_bundle = DeviceBundle.read(path)
    coordinator = harness.start_coordinator()
    # A command that holds the registry lock delays the renewal, but not the run.
    with ProjectIdentity(harness.project / ".covey").registry.acquire_lock():
        agent = harness.start_agent(path)
        harness.wait_for_training(agent)
        agent.terminate()
        agent.wait(30)
    agent = harness.start_agent(path, "--stay")
    harness.wait_for_log(agent, "has a renewed certificate")
    new_bundle = load_effective_bundle(path, harness.directory / "pi.state")
    assert new_bundle.broker.tls_credentials.private_key == old_bundle.broker.tls_credentials.private_key
    assert new_bundle.broker.tls_credentials.certificate != old_bundle.broker.tls_credentials.certificate
    agent.terminate()
    agent.wait(30)
    harness.wait_for_training(harness.start_agent(path))
    assert coordinator.log.read_text().count("renewed the certificate") == 1
    covey.revoke(harness.project, "pi")
    wait_until(
        lambda: all(
            isinstance(get_first_connection_event(bundle.broker), Disconnected) for bundle in (old_bundle, new_bundle)
        )
    )


def create_enroll_request():
    return EnrollRequest(
        public_key=keys.derive_public_key(keys.generate_private_key()),
        tls_public_key=tls.derive_tls_public_key(tls.generate_tls_key()),
    )


@pytest.fixture
def redeem_token(harness):
    def redeem_token(bundle, request):
        identity, endpoint = enrolment.load_identity_and_endpoint(harness.project, None)
        return identity.token_store.redeem_token(
            identity.token_store.find_token(read_bundle(bundle).token), request, endpoint
        )

    return redeem_token


def test_repeated_enrolment_request_does_not_consume_token(harness, redeem_token):
    bundle = covey.enroll_fleet(harness.project, "till", harness.directory / "b", uses=1)
    request = create_enroll_request()
    assert redeem_token(bundle, request) == redeem_token(bundle, request)
    with pytest.raises(ProtocolError, match="limit of 1 uses"):
        redeem_token(bundle, request.model_copy(update={"tls_public_key": create_enroll_request().tls_public_key}))


def test_expired_token_enrols_no_device(harness, redeem_token):
    with pytest.raises(ProtocolError, match="expired"):
        redeem_token(
            covey.enroll_fleet(harness.project, "till", harness.directory / "a", days=1e-9), create_enroll_request()
        )
    assert ProjectIdentity(harness.project / ".covey").registry.list_names() == []


def test_invalid_tls_key_does_not_consume_token(harness, redeem_token):
    bundle = covey.enroll_fleet(harness.project, "till", harness.directory / "b", uses=1)
    with pytest.raises(ProtocolError, match="P-256"):
        redeem_token(bundle, create_enroll_request().model_copy(update={"tls_public_key": "not a key"}))
    assert ProjectIdentity(harness.project / ".covey").registry.list_names() == []
    assert redeem_token(bundle, create_enroll_request()).certificate


def test_revoked_device_cannot_enrol_again_with_its_token(harness, redeem_token):
    bundle = covey.enroll_fleet(harness.project, "till", harness.directory / "b")
    requests = [create_enroll_request() for _ in range(3)]
    names = [redeem_token(bundle, request).device_name for request in requests]
    assert covey.revoke(harness.project, names[0], keep_token=True).tokens == []
    with pytest.raises(ProtocolError, match="revoked"):
        redeem_token(bundle, requests[0])
    assert "No more boards can join as till-" in run_command("revoke", harness.project, names[1]).stdout
    with pytest.raises(ProtocolError, match="token has been revoked"):
        redeem_token(bundle, create_enroll_request())
    assert ProjectIdentity(harness.project / ".covey").registry.list_names() == [names[2]]


def test_revoking_misspelt_name_suggests_closest(harness):
    harness.enroll("kitchen")
    assert "Did you mean kitchen?" in run_failing_command("revoke", harness.project, "kitchn")


def test_revoking_fleet_prefix_requires_token_option(harness):
    covey.enroll_fleet(harness.project, "till", harness.directory / "b")
    with pytest.raises(covey.CoveyError, match="add --token"):
        covey.revoke(harness.project, "till")
    assert covey.revoke(harness.project, "till", token=True).tokens == ["till"]


def test_revoking_path_instead_of_name_is_rejected(harness):
    with pytest.raises(covey.CoveyError, match=r"'\.\./identity'"):
        covey.revoke(harness.project, "../identity")


@pytest.mark.parametrize(
    ("prefix", "options", "expected_error"),
    [("a b", {}, "not a valid prefix"), ("till", {"uses": 0}, "uses is 0"), ("till", {"days": 0}, "days is 0")],
)
def test_invalid_token_option_is_rejected(harness, prefix, options, expected_error):
    with pytest.raises(covey.CoveyError, match=expected_error):
        covey.enroll_fleet(harness.project, prefix, harness.directory / "b", **options)


def test_broker_address_is_set_once_and_preserves_existing_settings(digits, monkeypatch):
    monkeypatch.setattr(enrolment, "detect_network_address", lambda: "192.0.2.7")
    monkeypatch.setattr(enrolment.socket, "gethostname", lambda: "Desk.example")
    original_text = (digits / "covey.toml").read_text()
    assert enrolment.ensure_broker_address(digits, dry_run=True) == "192.0.2.7"
    assert (digits / "covey.toml").read_text() == original_text
    assert [enrolment.ensure_broker_address(digits) for _ in range(2)] == ["192.0.2.7", None]
    assert (digits / "covey.toml").read_text().startswith(original_text)
    addresses = DeviceBundle.read(covey.enroll(digits, "pi", digits / "b")).broker.split_by_url()
    assert [address.host for address in addresses] == ["192.0.2.7", "desk.local"]


@needs_mosquitto
def test_agent_ignores_forged_job_from_broker(harness):
    path = harness.enroll("pi")
    bundle = DeviceBundle.read(path)
    coordinator = harness.start_coordinator()
    topics = TopicScheme(bundle.project)
    covey.pause(harness.project)
    agent = harness.start_agent(path, "--stay")
    wait_until(lambda: covey.status(harness.project).devices)
    coordinator.send_signal(signal.SIGSTOP)
    # The broker's operator can publish to any topic, and knows the session ID.
    connection = MqttConnection(
        enrolment.load_identity_and_endpoint(harness.project, None)[1].create_coordinator_access(), "probe", ["#"]
    )
    assert wait_for_event(connection, lambda event: True) == Connected()
    with Workspace(harness.project).open_run() as store:
        session_id = store.read_devices()[0].session_id
        run_id = store.read_state().run_id
    blob = Blob.from_bytes(b"a forged model")
    plan = TrainingPlan(steps=1, batch_size=1, learning_rate=1)
    job = Job(id=JobId(run_id=run_id, number=1), version=1, graph=blob.ref, weights=blob.ref, plan=plan)
    for frame in (Envelope(session_id=session_id, messages=(job,)), *blob.get_chunks()):
        connection.publish(
            topics.get_downlink_topic("pi"),
            frames.encode_frame(frame, topics.get_downlink_topic("pi"), keys.load_signing_key(bundle.private_key)),
        )
    connection.close()
    harness.wait_for_log(agent, "dropped a message: the signature is invalid")
    assert not (harness.directory / "pi.state/graph.v1").exists()
    coordinator.send_signal(signal.SIGCONT)
    covey.resume(harness.project)
    harness.wait_for_training(agent)
