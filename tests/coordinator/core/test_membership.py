"""Device departure, the fast restart, and the aggregation of partial jobs and partial models.

A fast restart resets the learning-rate schedule, and boosts the update weight of a new or returning device.
"""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.methods.learning_rate_schedules import CosineDecay, InverseTimeDecay
from coordinator.methods.recipe import ClientUpdate
from coordinator.methods.registry import PRESETS
from coordinator.methods.weighting import NewDeviceBoost
from coordinator.state.checkpoint import Checkpoint
from coordinator.state.fleet import Device, Fleet
from tests.support.fixed_step_fleet import FixedStepTimeFleet
from tests.support.quadratic_model import make_quadratic_spec, make_samples_with_optimum

NO_STATISTICS = np.zeros(0, np.float32)


def create_aggregator(method, sample_counts, weight_count=1, **options):
    fleet = Fleet(
        Device(name=str(index), sample_count=count, is_online=True) for index, count in enumerate(sample_counts)
    )
    checkpoint = Checkpoint.from_initial_weights("0" * 12, np.zeros(weight_count, np.float32))
    return Aggregator(
        PRESETS[method](**options).recipe(), make_quadratic_spec(weight_count), fleet, checkpoint, batch_size=1, seed=0
    )


def add_update(aggregator, device_index, delta, step_count=10, offset=0):
    sample_count = aggregator.run.fleet.devices[str(device_index)].sample_count
    update = ClientUpdate(
        str(device_index), aggregator.run.version, 0, step_count, 10, sample_count, 0.0, np.float32(delta), offset
    )
    assert aggregator.add_update(update, NO_STATISTICS) is None


def create_two_device_fleet(settings=None):
    """Return a fleet of two initial devices, which complete one round a second."""
    fleet = FixedStepTimeFleet({"fleet": {"wait_for": 2}} | (settings or {}))
    for name in ("steady", "roaming"):
        fleet.add_device(name, make_samples_with_optimum(1.0))
    return fleet


def get_learning_rate(fleet):
    return fleet.get_sent_jobs("steady")[-1].plan.learning_rate


def disconnect_temporarily(fleet, duration_s):
    fleet.disconnect_device("roaming")
    fleet.run(duration_s).reconnect_device("roaming")
    return fleet.run(duration_s=0.1)


@pytest.mark.parametrize(
    ("scheme", "expected_weight"), [("A", 3 * 0.5), ("B", 0.5 + 0.3 * 0.4), ("C", 0.5 + 2 * 0.3 * 0.4)]
)
def test_scheme_weights_partial_job(scheme, expected_weight):
    aggregator = create_aggregator("flexible", [50, 30, 20], scheme=scheme)
    add_update(aggregator, 0, [1])
    add_update(aggregator, 1, [0.4], step_count=5)
    aggregator.step_if_ready()
    assert aggregator.run.weights == pytest.approx([expected_weight])


@pytest.mark.parametrize(("scheme", "expected_weight"), [("A", 0), ("B", 1 / 6), ("C", 0.5)])
def test_only_scheme_c_is_unbiased_under_deadline(scheme, expected_weight):
    training = {"steps": 10, "learning_rate": 0.004, "deadline_seconds": 1, "schedule": "constant"}
    fleet = FixedStepTimeFleet({"method": {"name": "flexible", "scheme": scheme}, "training": training})
    fleet.add_device("fast", make_samples_with_optimum(0.0), 0.1)
    fleet.add_device("slow", make_samples_with_optimum(1.0), 0.5)
    assert fleet.run(duration_s=300).weights == pytest.approx([expected_weight], abs=0.01)


@pytest.mark.parametrize("method", ["fedavg", "flexible", "fedbuff"])
def test_tensor_is_averaged_over_devices_that_trained_it(method):
    aggregator = create_aggregator(
        method, [10, 10], weight_count=2, **{"buffer_size": 2} if method == "fedbuff" else {}
    )
    add_update(aggregator, 0, [4, 4])
    add_update(aggregator, 1, [0, 2], offset=1)
    aggregator.step_if_ready()
    assert list(aggregator.run.weights) == [4, 3]


def test_update_is_clipped_after_scaling_by_reported_steps():
    aggregator = create_aggregator("flexible", [10] * 4)
    for device_index in range(3):
        add_update(aggregator, device_index, [1])
    add_update(aggregator, 3, [5], step_count=1)
    aggregator.step_if_ready()
    # Without clipping, the second term would be 10 * 5 * 0.25.
    assert aggregator.run.weights == pytest.approx([0.75 + 10 * 0.25])


def test_schedules_halve_rate_at_half_life():
    def make_run(rounds, restarted_at=0):
        return SimpleNamespace(rounds=rounds, restarted_at=restarted_at, builtin_notes={"age_at_restart": restarted_at})

    assert [InverseTimeDecay(10)(make_run(rounds)) for rounds in (0, 10, 30)] == [1, 0.5, 0.25]
    assert [CosineDecay(10, min_factor=0)(make_run(rounds)) for rounds in (0, 10, 20, 99)] == pytest.approx(
        [1, 0.5, 0, 0]
    )
    assert InverseTimeDecay(10)(make_run(90, restarted_at=90)) == 1
    assert [InverseTimeDecay(10, restart_warmup_rounds=10)(make_run(rounds, 90)) for rounds in (90, 100)] == [0.1, 0.5]


@pytest.mark.parametrize("missed_rounds", [30, 1000])
def test_boost_decays_and_is_bounded_by_missed_rounds(missed_rounds):
    def iter_boost_weights(boost):
        device = Device(name="pi", sample_count=1, builtin_notes={"missed_rounds": missed_rounds})
        for device.updates_since_boost in range(5000):
            yield boost(SimpleNamespace(device="pi"), SimpleNamespace(fleet=Fleet([device])))

    assert list(iter_boost_weights(NewDeviceBoost()))[:3] == pytest.approx([3, 1.5, 1 + 2 / 9])
    weights = iter_boost_weights(NewDeviceBoost(initial_extra_weight=4, decay_update_count=20))
    assert math.fsum(weight - 1 for weight in weights) < min(missed_rounds, 84)


def test_only_late_device_gets_fast_restart():
    fleet = create_two_device_fleet().run(duration_s=5)
    fleet.add_device("early", make_samples_with_optimum(1.0))
    previous_learning_rate = get_learning_rate(fleet.run(duration_s=200))
    assert [device.updates_since_boost for device in fleet.core.fleet.devices.values()] == [None] * 3
    fleet.add_device("new", make_samples_with_optimum(1.0))
    assert get_learning_rate(fleet.run(duration_s=20)) > 2 * previous_learning_rate
    assert fleet.get_device("new").updates_since_boost == fleet.get_device("new").update_count


def test_short_disconnection_causes_no_restart():
    fleet = create_two_device_fleet().run(duration_s=100)
    fleet.disconnect_device("roaming")
    assert fleet.run(duration_s=55).get_device("roaming").state == "absent"
    assert len(fleet.core.fleet.member_sample_counts) == 2
    fleet.reconnect_device("roaming")
    fleet.run(duration_s=5)
    assert fleet.get_device("roaming").updates_since_boost is None
    assert fleet.last_checkpoint.state.schedule_restart_round == 0


def test_return_after_exclusion_causes_fast_restart():
    fleet = create_two_device_fleet().run(duration_s=100)
    fleet.disconnect_device("roaming")
    assert fleet.run(duration_s=200).get_device("roaming").state == "departed"
    assert list(fleet.core.fleet.member_sample_counts) == ["steady"]
    # The exclusion also restarted the learning-rate schedule.
    assert get_learning_rate(fleet) == pytest.approx(0.05 / (1 + 140 / 120), rel=0.02)
    fleet.reconnect_device("roaming")
    assert get_learning_rate(fleet.run(duration_s=20)) == pytest.approx(0.05 / (1 + 20 / 120), rel=0.02)
    assert 0 < fleet.get_device("roaming").updates_since_boost <= 21
    assert "roaming is back, and gets a fast restart" in fleet.log_messages


def test_no_device_departs_while_no_rounds_pass():
    fleet = create_two_device_fleet().run(duration_s=100)
    for name in ("steady", "roaming"):
        fleet.disconnect_device(name)
    assert {device.state for device in fleet.run(duration_s=1000).core.fleet.devices.values()} == {"absent"}


def test_flapping_device_gets_one_boost():
    fleet = create_two_device_fleet().run(duration_s=20)
    for _ in range(3):
        disconnect_temporarily(fleet, 70).run(duration_s=2)
    assert sum("fast restart" in message for message in fleet.log_messages) == 1


@pytest.mark.parametrize(
    ("policy", "stop_s", "is_excluded"),
    [("keep", 900, False), ("exclude", 170, True), ("rule", 900, True), ("rule", 170, False)],
)
def test_departure_policy_decides_exclusion(policy, stop_s, is_excluded):
    fleet = FixedStepTimeFleet(
        {"membership": {"on_departure": policy}, "stop": {"seconds": stop_s}, "training": {"learning_rate": 1e-6}}
    )
    fleet.add_device("steady", make_samples_with_optimum(0.0))
    fleet.add_device("roaming", make_samples_with_optimum(2.0))
    fleet.run(duration_s=100).disconnect_device("roaming")
    # The device departs in round 160 with a loss of 2, so "rule" excludes it only if sqrt(2 * 160) = 18 rounds remain.
    device = fleet.run(duration_s=65).get_device("roaming")
    assert device.has_departed
    assert device.is_excluded == is_excluded
    assert (fleet.last_checkpoint.state.schedule_restart_round > 0) == is_excluded


def test_membership_and_schedule_survive_restart(tmp_path):
    fleet = FixedStepTimeFleet({}, run_directory=tmp_path)
    for name in ("steady", "roaming"):
        fleet.add_device(name, make_samples_with_optimum(1.0))
    fleet.run(duration_s=20).disconnect_device("roaming")
    previous_learning_rate = get_learning_rate(fleet.run(duration_s=130))
    fleet.restart_coordinator()
    assert get_learning_rate(fleet.run(duration_s=3)) == pytest.approx(previous_learning_rate, rel=0.05)
    fleet.reconnect_device("roaming")
    assert fleet.run(duration_s=3).get_device("roaming").updates_since_boost is not None
