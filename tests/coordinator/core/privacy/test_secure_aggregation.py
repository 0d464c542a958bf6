"""How the method `private` buffers updates and releases their sum, with and without masking."""

import numpy as np
import pytest

from coordinator.core.events import RollBackModel
from coordinator.state.checkpoint import EvaluationRecord
from edge_agent.training.privacy_enforcer import PrivacyEnforcer
from fleet_protocol import keys, masking
from fleet_protocol.codecs import decode_update
from fleet_protocol.reasons import Reason, decode_reason
from model_runtime.spec import TensorSpec
from tests.support.method_harness import collect_sent_jobs
from tests.support.private_fleet import PRIVACY_BUDGET, PrivateFleet
from tests.support.quadratic_model import QuadraticTrainer, make_quadratic_spec, make_samples_with_optimum

MASKED = {"masking": True}
NO_MOMENTUM = {"method": {"momentum": 0}}
UNEQUAL_SPEED_DEVICES = [(0.3, 1), (0.3, 1.3), (0.3, 3.1), (0.3, 0.7), (0.3, 1.9)]
parametrize_masking = pytest.mark.parametrize("privacy", [{}, MASKED], ids=["plain", "masked"])


@parametrize_masking
def test_step_is_mean_of_clipped_updates_in_full_buffer(privacy):
    fleet = PrivateFleet(privacy | {"clip": 1}, [(1, 1), (-0.5, 1), (40, 5)], settings_overrides=NO_MOMENTUM).run(
        duration_s=4
    )
    assert (fleet.core.state.update_count, fleet.core.state.version) == (2, 0)
    assert fleet.run(duration_s=1.5).weights == pytest.approx([(0.5 - 0.25 + 1) / 3], abs=1e-5)
    assert [device.loss for device in fleet.core.fleet.devices.values()] == [None] * 3


@parametrize_masking
def test_staleness_weight_is_at_least_a_quarter(privacy):
    overrides = {"method": {"momentum": 0, "buffer_size": 3}}
    for job_duration_s, weight in ((1.5, 1 / 2), (30.5, 1 / 4)):
        fleet = PrivateFleet(privacy, [(0, 1), (0, 1), (0, 1), (2, job_duration_s)], settings_overrides=overrides)
        while not fleet.weights[0]:
            fleet.process_next_event()
        assert fleet.weights == pytest.approx([weight / 3], abs=1e-5)


@pytest.mark.parametrize("device_count", [6, 10])
def test_run_converges_without_oscillation_under_staleness(device_count):
    fleet = PrivateFleet(
        {},
        [(1, 1 + index / 200) for index in range(device_count)],
        settings_overrides={"training": {"learning_rate": 1}},
    )
    assert fleet.run(duration_s=30).weights == pytest.approx([1], abs=0.01)


def test_masked_and_unmasked_runs_give_the_same_model():
    devices = [
        (optimum, job_duration_s)
        for optimum, (_, job_duration_s) in zip((1, -2, 0.5, 3, 0), UNEQUAL_SPEED_DEVICES, strict=True)
    ]
    devices = [(optimum, job_duration_s + index / 997) for index, (optimum, job_duration_s) in enumerate(devices)]
    plain, masked = (
        PrivateFleet(privacy, devices, settings_overrides={"stop": {"versions": 40}}).run() for privacy in ({}, MASKED)
    )
    assert abs(plain.weights[0]) > 0.05
    assert masked.weights == pytest.approx(plain.weights, abs=5 * 4 / masking.FIXED_POINT_LEVEL_COUNT)


@pytest.mark.parametrize("seed", range(4))
def test_network_faults_and_restarts_lose_no_update(seed, tmp_path):
    fleet = PrivateFleet(
        MASKED,
        UNEQUAL_SPEED_DEVICES,
        drop_probability=0.15,
        duplicate_probability=0.2,
        max_delay_s=0.5,
        seed=seed,
        project_directory=tmp_path,
    )
    while fleet.run(duration_s=fleet.rng.uniform(0, 25)).core.state.version < 12:
        assert fleet.now < 5000
        fleet.rng.choice([fleet.restart_coordinator, fleet.restart_keyholder])()
    unreleased_count = sum(len(buffer["entries"]) for buffer in fleet.core.state.builtin_notes["buffers"])
    assert fleet.core.state.update_count == 3 * fleet.core.state.version + unreleased_count
    assert fleet.weights == pytest.approx([0.3], abs=0.1)
    assert not [text for text in fleet.log_messages if "dropped" in text or "refused" in text]


def test_update_of_disconnected_device_is_released_in_one_request():
    fleet = PrivateFleet(MASKED, [(1, 1), (1, 2), (1, 3), (1, 2.5)], settings_overrides=NO_MOMENTUM).run(duration_s=1.5)
    fleet.disconnect_device("a", send_last_will=False)
    fleet.disconnect_device("d", send_last_will=False)
    assert fleet.run(duration_s=1.6).weights == pytest.approx([0.5], abs=1e-4)
    assert (
        len(
            {
                message.unmask_request_ref
                for _, message in fleet.sent_messages
                if message.kind == "call" and message.unmask_request_ref
            }
        )
        == 1
    )
    assert fleet.core.state.update_count == 3


@parametrize_masking
def test_too_few_devices_stall_run_until_one_reconnects(privacy):
    fleet = PrivateFleet(privacy, UNEQUAL_SPEED_DEVICES[:3]).run(duration_s=10)
    fleet.disconnect_device("c")
    version = fleet.run(duration_s=5).core.state.version
    assert fleet.run(duration_s=300).core.state.version == version
    assert fleet.privacy_state.wait_reason == "a release needs 3 devices; 2 can take part"
    fleet.reconnect_device("c")
    assert fleet.run(duration_s=10).core.state.version > version and fleet.privacy_state.wait_reason is None


def test_offline_keyholder_stalls_releases_and_loses_no_update(tmp_path):
    fleet = PrivateFleet(
        MASKED, [(1, 1)] * 7, settings_overrides={"method": {"buffer_size": 3}}, project_directory=tmp_path
    )
    fleet.run(duration_s=0.5).is_keyholder_offline = True
    fleet.run(duration_s=30).restart_coordinator()
    assert (fleet.run(duration_s=30).core.state.update_count, fleet.core.state.version) == (7, 0)
    assert "the key holder does not answer" in fleet.privacy_state.wait_reason
    fleet.is_keyholder_offline = False
    while fleet.core.state.version < 2:
        fleet.process_next_event()
    assert fleet.core.state.update_count == 7


def test_unapproved_devices_are_reported_and_do_not_block_run():
    fleet = PrivateFleet(MASKED, [])
    approved = fleet.simulated_privacy.keyholder_store.load_policy().approved
    fleet.simulated_privacy.keyholder_store.withdraw_approval("d")
    fleet.simulated_privacy.keyholder_store.approve_devices({"e": "0" * 32})
    fleet.restart_keyholder()
    fleet.run(duration_s=3)
    for name in "abcde":
        fleet.add_device(name, make_samples_with_optimum(1))
    devices = fleet.run(duration_s=10).core.fleet.devices
    assert fleet.core.state.version >= 8
    assert (devices["d"].job_count, decode_reason(devices["d"].last_error)) == (0, Reason.UNAPPROVED)
    assert devices["e"].update_count == 0
    assert f"has not approved e {approved['e']}, but another fingerprint" in devices["e"].last_error
    fleet.simulated_privacy.keyholder_store.approve_devices({name: approved[name] for name in "de"})
    fleet.run(duration_s=40)
    assert all(devices[name].update_count and not devices[name].last_error for name in "de")


class MismatchedMaskEnforcer(PrivacyEnforcer):
    def protect_update(self, job, spec, base_weights, trained_weights):
        payload, _ = super().protect_update(job, spec, base_weights, trained_weights)
        _, unrelated_seed = super().protect_update(job, spec, base_weights, trained_weights)
        return payload, unrelated_seed


def test_wrong_mask_drops_buffer_and_does_not_affect_model():
    fleet = PrivateFleet(MASKED, [], weight_count=50)
    key = keys.generate_private_key()
    fleet.simulated_privacy.enforcers["c"] = MismatchedMaskEnforcer("c", key)
    fleet.simulated_privacy.keyholder_store.approve_devices(
        {"c": keys.compute_fingerprint(keys.derive_public_key(key))}
    )
    fleet.run(duration_s=3)
    for name in "abc":
        fleet.add_device(name, make_samples_with_optimum(1))
    assert fleet.run(duration_s=5).core.state.version == 0
    assert any("did not clip or mask" in text for text in fleet.log_messages)


@parametrize_masking
def test_run_converges_after_rollback(privacy):
    fleet = PrivateFleet(privacy, UNEQUAL_SPEED_DEVICES).run(duration_s=10.2)
    record = EvaluationRecord(version=0, seconds=0, updates=0, steps=0, bytes_up=0, bytes_down=0)
    fleet.deliver_to_coordinator(RollBackModel(np.full(1, 5, np.float32), record))
    assert fleet.run(duration_s=60).weights == pytest.approx([0.3], abs=0.01)


class FixedStatisticsTrainer(QuadraticTrainer):
    def compute_gradient(self, x, y, rng):
        self.weights[-2:] = -70, 5000
        return super().compute_gradient(x, y, rng)


class FixedStatisticsFleet(PrivateFleet):
    trainer_factory = FixedStatisticsTrainer


SPEC_WITH_STATISTICS = make_quadratic_spec(
    statistics=tuple(TensorSpec(name=f"norm.running_{name}", shape=(1,)) for name in ("mean", "var"))
)


@parametrize_masking
def test_statistics_converge_to_device_values_of_any_magnitude(privacy):
    fleet = FixedStatisticsFleet(privacy, UNEQUAL_SPEED_DEVICES, spec=SPEC_WITH_STATISTICS).run(duration_s=60)
    assert fleet.weights == pytest.approx([0.3, -70, 5000], rel=0.01)


@pytest.mark.parametrize("mode", [{}, MASKED, {"local": True}, MASKED | {"local": True}], ids=str)
def test_variances_stay_positive_and_finite_under_noise(mode):
    fleet = FixedStatisticsFleet(
        PRIVACY_BUDGET | {"epsilon": 0.01, "releases": 20} | mode, UNEQUAL_SPEED_DEVICES, spec=SPEC_WITH_STATISTICS
    )
    while not fleet.core.state.stop_reason:
        fleet.process_next_event()
        assert np.isfinite(fleet.weights).all() and fleet.weights[2] >= 0
    assert fleet.core.state.version >= 10 and fleet.weights[2] > 0


def test_clip_norm_includes_statistics():
    fleet = FixedStatisticsFleet(PRIVACY_BUDGET | {"clip": 2}, [(1000, 1)] * 3, spec=SPEC_WITH_STATISTICS).run(
        duration_s=0.5
    )
    job = collect_sent_jobs(fleet)["a", 1]
    trained_weights = np.array([1000, -70, 5000], np.float32)
    payload, _ = PrivacyEnforcer().protect_update(job, SPEC_WITH_STATISTICS, np.zeros(3, np.float32), trained_weights)
    assert 1.999 < np.linalg.norm(np.concatenate(decode_update(payload.data, [1], 2, None))) <= 2
