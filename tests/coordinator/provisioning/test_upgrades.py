"""Tests the rollout order, a device's validation of releases, and upgrades and rollbacks of real agents."""

import random
import shutil
import zipfile

import pytest

import covey
from coordinator.provisioning import release_key
from coordinator.provisioning.release_key import ReleaseKey
from coordinator.provisioning.rollout import Rollout
from covey.flashing.agent_wheel import build_agent_wheel
from edge_agent.provisioning.client import ProvisioningClient
from edge_agent.provisioning.credentials import CredentialStore
from edge_agent.provisioning.upgrade_manager import UpgradeManager
from fleet_protocol import keys
from fleet_protocol.bundle import DeviceBundle
from fleet_protocol.errors import ProtocolError
from fleet_protocol.provisioning_messages import AgentRelease, DeviceConfigUpdate, ProvisioningEnvelope, UpgradeState
from fleet_protocol.reasons import Reason, decode_reason
from fleet_protocol.transfer import Blob, Chunk
from tests.support.processes import needs_mosquitto, run_command, run_json_command

SESSION_ID = "0" * 12
SEQUENCE_NUMBER = 2**46
WHEEL = Blob.from_bytes(b"a wheel")


def build_patched_wheel(parent_directory, name, extra_source):
    """Build the agent's wheel with `extra_source` appended to edge_agent/service.py."""
    directory = parent_directory / name
    directory.mkdir()
    patched_path = directory / f"{name}.whl"
    with zipfile.ZipFile(build_agent_wheel(directory)) as source, zipfile.ZipFile(patched_path, "w") as target:
        for entry in source.namelist():
            suffix = extra_source.encode() if entry == "edge_agent/service.py" else b""
            target.writestr(entry, source.read(entry) + suffix)
    return patched_path


def create_rollout(sequence_number=1, canary_count=1):
    release = AgentRelease(project=SESSION_ID, sequence_number=sequence_number, version="1", wheel=WHEEL.ref)
    return Rollout(release=release, canary_count=canary_count)


@needs_mosquitto
def test_upgrade_reaches_fleet_and_broken_release_rolls_back_on_canary(harness):
    bundles = [harness.enroll(name, allow_upgrades=name != "plain") for name in ("a", "b", "plain")]
    # Move the release key, so that the coordinator cannot read it.
    key = shutil.move(
        release_key.get_default_key_path(DeviceBundle.read(bundles[0]).project), harness.directory / "key"
    )
    coordinator = harness.start_coordinator()
    agents = [harness.start_agent(bundle, "--stay") for bundle in bundles]
    for agent in agents:
        harness.wait_for_training(agent)

    valid_wheel = build_patched_wheel(
        harness.directory, "good", "import logging; logging.getLogger('covey').info('patched agent')"
    )
    run_json_command("sign", valid_wheel, "--key", key)
    report = run_json_command("upgrade", harness.project, valid_wheel, "--first", 1)
    statuses = {name: device["standing"] for name, device in report["devices"].items()}
    assert statuses == {"a": "upgraded", "b": "upgraded", "plain": "not allowed"}
    assert ["patched agent" in agent.log.read_text() for agent in agents] == [True, True, False]

    broken_wheel = build_patched_wheel(harness.directory, "broken", "raise SystemExit(3)")
    result = run_command("upgrade", harness.project, broken_wheel, "--key", key, "--first", 1)
    assert result.returncode == 1 and "rolled back (the new agent ended with status 3" in result.stdout
    (canary,) = (agent for agent in agents if "failed, so the previous agent" in agent.log.read_text())
    harness.wait_for_training(canary)
    assert "patched agent" in canary.log.read_text().rpartition("failed, so the previous agent")[2]
    assert "the rollout is halted" in coordinator.log.read_text()
    with pytest.raises(covey.CoveyError, match="older than the last"):
        covey.upgrade(harness.project, valid_wheel)

    # The upgrade survives a restart. If its wheel is corrupt, the installed agent runs instead.
    for is_corrupt, expected in ((False, "patched agent"), (True, "running the installed agent")):
        agents[0].terminate()
        assert agents[0].wait(30) == 0
        for wheel in harness.directory.glob("a.state/releases.v1/*.whl") if is_corrupt else ():
            wheel.write_bytes(b"")
        agents[0] = harness.start_agent(bundles[0], "--stay")
        harness.wait_for_training(agents[0])
        assert expected in agents[0].log.read_text()


@needs_mosquitto
@pytest.mark.full
@pytest.mark.timeout(600)
def test_upgrade_works_without_coordinator_and_hanging_release_rolls_back(harness):
    agent = harness.start_agent(harness.enroll("pi", allow_upgrades=True), "--stay")
    assert covey.upgrade(harness.project).devices["pi"].standing == "upgraded"
    report = covey.upgrade(
        harness.project, build_patched_wheel(harness.directory, "hanging", "import time; time.sleep(9999)")
    )
    assert decode_reason(report.devices["pi"].reason) is Reason.UPGRADE_TIMEOUT and agent.poll() is None


def test_invalid_key_or_wheel_is_rejected_before_rollout(harness):
    with pytest.raises(covey.CoveyError, match="--allow-upgrades"):
        covey.upgrade(harness.project)
    project_id = DeviceBundle.read(harness.enroll("pi", allow_upgrades=True)).project
    other_key_path = harness.directory / "other.key"
    other_key_path.write_text(
        ReleaseKey(project_id=project_id, private_key=keys.generate_private_key()).model_dump_json()
    )
    with pytest.raises(covey.CoveyError, match="not signed with this project's release key"):
        covey.upgrade(harness.project, key=other_key_path)
    with pytest.raises(covey.CoveyError, match="not a wheel"):
        covey.upgrade(harness.project, harness.project / "train.npz")
    assert not (harness.project / ".covey/upgrade").exists()


@pytest.fixture
def upgrade_target(harness):
    bundle = DeviceBundle.read(harness.enroll("pi", allow_upgrades=True))
    state_directory = harness.directory / "state"
    state_directory.mkdir()
    upgrade_manager = UpgradeManager(state_directory, bundle.release_key)
    upgrade_manager.ledger = upgrade_manager.ledger.model_copy(update={"newest_release_number": SEQUENCE_NUMBER - 1})
    key = ReleaseKey.read(release_key.get_default_key_path(bundle.project)).private_key

    def offer_release(release, wheel=WHEEL.data, session_id=SESSION_ID, upgrade_manager=upgrade_manager):
        client = ProvisioningClient(
            CredentialStore(bundle, state_directory),
            upgrade_manager,
            SESSION_ID,
            lambda envelope: None,
            lambda broker: None,
        )
        client.handle_frame(ProvisioningEnvelope(session_id=session_id, message=DeviceConfigUpdate(release=release)), 0)
        client.handle_frame(Chunk(release.wheel.digest, 0, wheel), 0)
        return client.has_staged_release

    return (
        offer_release,
        AgentRelease(project=bundle.project, sequence_number=SEQUENCE_NUMBER, version="2", wheel=WHEEL.ref),
        key,
        state_directory,
    )


def test_device_rejects_forged_release_from_coordinator(upgrade_target):
    offer_release, release, key, state_directory = upgrade_target
    signed = release.sign_with_key(key)
    for forged in (
        release,
        release.sign_with_key(keys.generate_private_key()),
        signed.model_copy(update={"wheel": Blob.from_bytes(b"a trojan").ref}),
        signed.model_copy(update={"sequence_number": SEQUENCE_NUMBER + 1}),
        release.model_copy(update={"project": "f" * 12}).sign_with_key(key),
        release.model_copy(update={"sequence_number": SEQUENCE_NUMBER - 2}).sign_with_key(key),
    ):
        with pytest.raises(ProtocolError, match="offers an upgrade"):
            offer_release(forged)
    with pytest.raises(ProtocolError, match="does not match its hash"):
        offer_release(signed, b"a worm!")
    with pytest.raises(ProtocolError, match="does not allow upgrades"):
        offer_release(signed, upgrade_manager=None)
    assert not offer_release(signed, session_id="1" * 12)
    assert list(state_directory.iterdir()) == []
    assert offer_release(signed)


@pytest.mark.parametrize("seed", range(20))
def test_rollout_waits_for_canaries_and_halts_after_failure(seed):
    rng = random.Random(seed)
    canary_count = 3
    rollout = create_rollout(canary_count=canary_count)
    stages = [
        UpgradeState(),
        UpgradeState(downloading_release=1),
        UpgradeState(candidate_release=1),
        UpgradeState(running_release=1),
        UpgradeState(failed_release=1),
    ]
    stage_by_device = dict.fromkeys(map(str, range(30)), 0)
    can_fail = seed % 2
    for _ in range(2000):
        name = rng.choice(list(stage_by_device))
        if rollout.record_report(name, stages[stage_by_device[name]], now=0):
            assert not rollout.list_devices_with_status("failed")
            stage_by_device[name] = 1
        elif stage_by_device[name] in (1, 2):
            has_failed = stage_by_device[name] == 2 and can_fail and rng.random() < 0.3
            stage_by_device[name] = 4 if has_failed else stage_by_device[name] + 1
        started_count = sum(stage > 0 for stage in stage_by_device.values())
        assert started_count <= canary_count or len(rollout.list_devices_with_status("upgraded")) >= canary_count
    assert not rollout.pending_device_names and (can_fail or len(rollout.list_devices_with_status("upgraded")) == 30)


@pytest.mark.parametrize(
    ("canary_state", "expected_offer"),
    [(UpgradeState(candidate_release=1), False), (UpgradeState(downloading_release=1), True)],
)
def test_silent_canary_frees_its_slot_only_while_downloading(canary_state, expected_offer):
    rollout = create_rollout()
    rollout.record_report("first", canary_state, now=0)
    assert not rollout.record_report("second", UpgradeState(), now=10)
    assert rollout.record_report("second", UpgradeState(), now=1000) == expected_offer


def test_release_is_not_offered_to_newer_device():
    rollout = create_rollout(sequence_number=5)
    assert not rollout.record_report("newer-device", UpgradeState(min_accepted_release=6), now=0)
    assert rollout.list_devices_with_status("newer") == ["newer-device"]


def test_rollout_stays_halted_after_failed_device_is_removed():
    rollout = create_rollout(sequence_number=5)
    rollout.record_report("first", UpgradeState(failed_release=5), now=0)
    del rollout.devices["first"]
    assert not rollout.record_report("second", UpgradeState(), now=0)


@needs_mosquitto
@pytest.mark.full
def test_release_that_crashes_on_job_is_rolled_back(harness):
    bundle = harness.enroll("pi", allow_upgrades=True)
    harness.update_settings({"training.steps": 1000})
    wheel = build_patched_wheel(
        harness.directory, "late", "ProvisioningClient.record_job_result = lambda *_, **__: __import__('os')._exit(4)"
    )
    coordinator = harness.start_coordinator()
    agent = harness.start_agent(bundle, "--stay")
    assert "status 4" in covey.upgrade(harness.project, wheel).devices["pi"].reason
    coordinator.terminate()
    coordinator.wait(30)

    # Without a run there is no job, so the upgrade succeeds. When jobs crash the agent, restart it as systemd would.
    assert covey.upgrade(harness.project, wheel).devices["pi"].standing == "upgraded"
    harness.update_settings({"training.steps": 5})
    coordinator = harness.start_coordinator()
    for _ in range(4):
        assert agent.wait(60) == 4
        agent = harness.start_agent(bundle, "--stay")
    harness.wait_for_training(agent)
    harness.wait_for_log(coordinator, "kept ending soon after its start")
