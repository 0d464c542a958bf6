"""The default method's timed rounds, its update weights, and the moving average that it uses as the served model."""

import numpy as np
import pytest

from coordinator.state.builtin_keys import REJOIN_ROUND_KEY
from tests.support.fixed_step_fleet import FixedStepTimeFleet
from tests.support.method_harness import AggregatorHarness
from tests.support.quadratic_model import make_samples_with_optimum


def create_fleet(settings=None, **step_s):
    """Return a fleet with one device for each keyword of `step_s`, whose value is its step duration in seconds."""
    fleet = FixedStepTimeFleet({"fleet": {"wait_for": len(step_s)}} | (settings or {}))
    for name, seconds in step_s.items():
        fleet.add_device(name, make_samples_with_optimum(1.0), seconds)
    return fleet


def test_jobs_are_sized_so_that_all_devices_report_each_round():
    fleet = create_fleet(fast=0.05, medium=0.1, slow=0.25).run(duration_s=30)
    step_counts = {name: fleet.get_sent_jobs(name)[-1].plan.steps for name in fleet.agents}
    assert step_counts == {"fast": 20, "medium": 10, "slow": 4}
    assert {fleet.get_device(name).staleness for name in fleet.agents} == {0}
    assert fleet.core.state.version == pytest.approx(30, abs=2)


def test_round_does_not_wait_for_slow_device_and_late_update_counts():
    fleet = create_fleet(fast=0.05, very_slow=10).run(duration_s=200)
    assert fleet.core.state.version > 190
    assert fleet.get_device("very_slow").update_count >= 8
    assert fleet.get_device("very_slow").staleness >= 19


def test_unresponsive_device_delays_round_by_at_most_grace_period():
    fleet = create_fleet(a=0.05, b=0.05).run(duration_s=10.1)
    initial_version = fleet.core.state.version
    fleet.disconnect_device("b", send_last_will=False)
    assert fleet.run(duration_s=10).core.state.version - initial_version >= 9


def test_slowed_device_stops_at_deadline_with_partial_update():
    fleet = create_fleet(a=0.05, b=0.05).run(duration_s=10)
    fleet.step_s["b"] = 0.2
    device = fleet.run(duration_s=2).get_device("b")
    assert (device.early_stop_reason, device.staleness) == ("its deadline came", 0)


def test_reconnected_fast_device_does_not_wait_for_slow_device():
    fleet = create_fleet(fast=0.05, slow=1.5).run(duration_s=10)
    fleet.disconnect_device("fast")
    fleet.run(duration_s=5).reconnect_device("fast")
    initial_count = fleet.get_device("fast").update_count
    assert fleet.run(duration_s=10).get_device("fast").update_count - initial_count >= 6


def test_weights_do_not_overshoot_when_one_job_converges():
    fleet = create_fleet({"training": {"learning_rate": 0.5}}, a=0.05)
    while fleet.process_next_event(deadline=30):
        assert abs(fleet.weights[0] - 1) <= (0.5 if fleet.core.state.version else 1)


def test_configured_step_count_is_kept():
    fleet = create_fleet({"training": {"steps": 100}}, a=0.05, b=0.055, c=0.5).run(duration_s=120)
    plans = [job.plan for name in "abc" for job in fleet.get_sent_jobs(name)]
    assert {(plan.steps, plan.deadline_s) for plan in plans} == {(100, None)}
    assert (fleet.get_device("a").staleness, fleet.get_device("b").staleness) == (0, 0)
    assert fleet.get_device("a").update_count >= 20
    assert fleet.get_device("c").update_count == 2


def test_new_device_trains_after_all_others_disconnect():
    fleet = create_fleet(a=0.05).run(duration_s=5.5)
    fleet.disconnect_device("a", send_last_will=False)
    fleet.run(duration_s=3).add_device("b", make_samples_with_optimum(1.0))
    assert fleet.run(duration_s=5).get_device("b").update_count >= 3


def test_concurrency_is_limited_and_every_device_trains():
    fleet = create_fleet({"method": {"concurrency": 5}}, **{f"pi-{index}": 0.05 for index in range(20)})
    while fleet.process_next_event(deadline=40):
        assert len(fleet.core.fleet.training) <= 5
    assert min(device.update_count for device in fleet.core.fleet.devices.values()) > 0


@pytest.mark.parametrize(("exponent", "expected"), [(1, 0.5), (0, 0.2)])
def test_short_job_exponent_controls_weight_of_slow_device(exponent, expected):
    fleet = FixedStepTimeFleet({"method": {"short_job_exponent": exponent}, "training": {"learning_rate": 0.002}})
    fleet.add_device("fast", make_samples_with_optimum(0.0), 0.05)
    fleet.add_device("slow", make_samples_with_optimum(1.0), 0.2)
    assert fleet.run(duration_s=200).weights == pytest.approx([expected], abs=0.02)  # The jobs have 5 and 20 steps.


@pytest.mark.parametrize("device_count", [1, 2, 30])
def test_momentum_is_stable_when_every_job_converges(device_count):
    fleet = FixedStepTimeFleet({"training": {"learning_rate": 0.9, "schedule": "constant"}})
    for index in range(device_count):
        fleet.add_device(f"pi-{index}", make_samples_with_optimum(1.0), 0.05 * (1 + index % 3))
    assert fleet.run(duration_s=60).weights == pytest.approx([1], abs=0.002)


def test_served_average_excludes_untrained_version():
    fleet = create_fleet({"stop": {"versions": 3}}, a=0.05)
    weight_by_version = {}
    while not fleet.core.state.stop_reason and fleet.process_next_event():
        weight_by_version[fleet.core.state.version] = fleet.weights[0]
    expected = np.average([weight_by_version[1], weight_by_version[2], weight_by_version[3]], weights=[1, 2, 3])
    assert fleet.last_checkpoint.arrays["served"] == pytest.approx([expected])


def test_served_average_decays_faster_after_device_rejoins():
    harness = AggregatorHarness("default")
    mixing_factors = []
    harness.run.version = 100
    harness.run.builtin_notes[REJOIN_ROUND_KEY] = 50
    for round_count in (50, 65, 80):
        harness.run.rounds = round_count
        mixing_factors.append(harness.recipe.serve(np.zeros(1), np.ones(1), harness.run)[0])
    assert mixing_factors == pytest.approx([0.15 * 1.5, 0.15 * 1.375, 0.15])
