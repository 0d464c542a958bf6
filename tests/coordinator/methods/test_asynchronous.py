"""The asynchronous methods, checked against values derived by hand."""

import pytest

from coordinator.methods.pisces import compute_utility, find_outlier_indices
from fleet_protocol.plans import TrainingPlan
from tests.support.method_harness import (
    AggregatorHarness,
    collect_sent_jobs,
    create_quadratic_fleet,
    measure_mean_weight,
)

SLOW_DEVICES_WITH_DISTINCT_OPTIMUM = [(0, 1), (0, 1), (1, 4), (1, 4)]


@pytest.mark.parametrize(("staleness", "expected"), [(0, 0.1), (10, 0.1), (40, 0.1 / 40)])
def test_delay_adaptive_step_is_constant_up_to_concurrency(staleness, expected):
    harness = AggregatorHarness("delay-adaptive", sample_counts=[1] * 10)
    harness.add_update(0, 1, staleness=staleness)
    assert harness.apply_server_step() == pytest.approx([expected])


@pytest.mark.parametrize(("staleness", "expected"), [(0, 0.001), (1, 0.001), (8, 0.001 / 8)])
def test_fadas_first_step_is_rate_over_staleness(staleness, expected):
    harness = AggregatorHarness("fadas", server_rate=0.001, grace=1)
    harness.add_update(0, 1, staleness=staleness)
    assert harness.apply_server_step() == pytest.approx([expected])


def test_fadas_keeps_maximum_second_moment():
    harness = AggregatorHarness("fadas", server_rate=1, beta1=0, beta2=0)
    for delta in (4, 1):
        harness.add_update(0, delta)
        harness.apply_server_step()
    assert harness.run.weights == pytest.approx([4 / 4 + 1 / 4])


def create_ca2fl_with_cache(*deltas):
    """Return a harness whose cache holds one of `deltas` for each device, and its current weights."""
    harness = AggregatorHarness("ca2fl", sample_counts=[1] * len(deltas), buffer_size=2)
    for device_index, delta in enumerate(deltas):
        harness.add_update(device_index, delta)
        harness.aggregator.step_if_ready()
    return harness, harness.run.weights


def test_ca2fl_corrects_cache_from_before_buffer():
    harness, previous_weights = create_ca2fl_with_cache(1, 2, 3, 6)
    harness.add_update(0, 2)
    harness.add_update(1, 4)
    assert harness.apply_server_step() - previous_weights == pytest.approx([3 + (1 + 2) / 2])


def test_ca2fl_drops_excluded_device_from_cache():
    harness, previous_weights = create_ca2fl_with_cache(1, 2, 3, 6)
    harness.devices[3].is_excluded = True
    harness.run.fleet.file(harness.devices[3])
    harness.add_update(0, 1)
    harness.add_update(1, 2)
    # Neither delta differs from its cached one.
    assert harness.apply_server_step() - previous_weights == pytest.approx([(1 + 2 + 3) / 3])
    assert "cache/3" not in harness.run.tables


def test_ca2fl_scales_cache_by_learning_rate_and_completed_steps():
    harness, previous_weights = create_ca2fl_with_cache(1, 2, 3, 6)
    harness.add_update(0, 0.5, learning_rate=0.5)
    harness.add_update(1, 0.5, learning_rate=0.5, step_count=1, steps_asked=2)
    # After scaling, neither delta differs from its cached one.
    assert harness.apply_server_step() - previous_weights == pytest.approx([0.5 * (1 + 2 + 3 + 6) / 4])


def test_ca2fl_averages_each_weight_over_devices_that_train_it():
    harness = AggregatorHarness("ca2fl", sample_counts=(1, 1), initial_weights=[0, 0])
    for expected in ([2, 3], [4, 6]):
        harness.add_update(0, [2, 2])
        harness.add_update(1, [0, 4], offset=1)
        assert harness.apply_server_step() == pytest.approx(expected)


@pytest.mark.parametrize(("interval_s", "expected"), [(0, [0.5 * 1.25, 0.5 * 4 * 1.25]), (1.5, [0.5, 0.5 * 3])])
def test_fedfix_weights_by_job_duration(interval_s, expected):
    harness = AggregatorHarness("fedfix", sample_counts=(5, 5), interval_seconds=interval_s)
    harness.devices[1].job_s = 4
    harness.add_update(0, 1, seconds=1)
    harness.add_update(1, 1, seconds=4)
    assert [entry.weight for entry in harness.run.buffer] == pytest.approx(expected)


def test_fedfix_steps_at_fixed_intervals_without_waiting():
    fleet = create_quadratic_fleet({"name": "fedfix", "interval_seconds": 1.5}, [(0, 1), (1, 100)]).run(duration_s=15.2)
    assert fleet.core.state.version == 10
    assert [job.version for job in collect_sent_jobs(fleet).values()] == [0, *range(11)]


@pytest.mark.parametrize(
    "method",
    [
        {"name": "ca2fl", "buffer_size": 2},
        {"name": "fedfix"},
        {"name": "fedfix", "interval_seconds": 1.5},
        {"name": "fedfix", "interval_seconds": 0},
    ],
    ids=str,
)
def test_slow_devices_keep_their_weight(method):
    fleet = create_quadratic_fleet(method, SLOW_DEVICES_WITH_DISTINCT_OPTIMUM, step_count=1, learning_rate=0.02)
    fleet.run(duration_s=900 if len(method) == 1 else 400)
    assert measure_mean_weight(fleet, 40) == pytest.approx(0.5, abs=0.02)  # Equal update weights would give 0.2.


def plan_second_fedcompass_job(step_s):
    """Plan a job that is due in 30 s, then one for a device whose steps take `step_s`.

    Return the step count of the second job, and the device names of each arrival group.
    """
    harness = AggregatorHarness("fedcompass", sample_counts=(1, 1))
    for device, device_step_s in zip(harness.devices, (0.3, step_s), strict=True):
        device.step_s = device_step_s
        step_count = harness.recipe.steps(device, harness.run)
        harness.recipe.local(TrainingPlan(steps=step_count, batch_size=1, learning_rate=1), device, harness.run)
    return step_count, [group["devices"] for group in harness.run.builtin_notes["arrival_groups"]]


def test_fedcompass_fits_job_to_existing_group():
    assert plan_second_fedcompass_job(step_s=0.5) == (60, [["0", "1"]])


def test_fedcompass_opens_new_group_if_job_would_be_too_short():
    # 15 steps would be too few. The first group closes at 45 s, and its next job could end 100 * 0.3 s later.
    assert plan_second_fedcompass_job(step_s=2) == (75 // 2, [["0"], ["1"]])


def test_fedcompass_applies_group_at_its_deadline():
    harness = AggregatorHarness("fedcompass", sample_counts=(1, 1, 1))
    harness.run.builtin_notes["arrival_groups"] = [
        {"due_at": 30, "closes_at": 45, "fastest_step_s": 1, "devices": ["0", "1"]}
    ]
    harness.mark_training(1)
    harness.devices[0].update_count = 2
    harness.add_update(0, 1, staleness=3)
    assert not harness.aggregator.step_if_ready()
    assert [device.name for device in harness.recipe.select(harness.run)] == ["2"]
    harness.run.run_state.elapsed_s = harness.run.wake_at
    assert harness.run.seconds == 45
    assert harness.apply_server_step() == pytest.approx([0.9 / 4**0.5 / 3])


def test_pisces_utility_is_rms_loss_discounted_by_mean_staleness():
    harness = AggregatorHarness("pisces", sample_counts=(100,))
    for staleness in (9, 1, 2, 3, 4, 5):
        harness.add_update(0, 0, staleness=staleness, loss=2, loss_rms=((1 + 9) / 2) ** 0.5)
    assert compute_utility(harness.devices[0], 0.5) == pytest.approx(111.803, abs=1e-3)  # 100 * sqrt(5) / sqrt(3 + 1)


def test_pisces_selects_devices_with_highest_utility():
    harness = AggregatorHarness("pisces", sample_counts=(10, 10, 40, 10), concurrency=3)
    for device, loss in zip(harness.devices, (9, 1, 1, 2), strict=True):
        device.update_count = 1
        device.builtin_notes["loss_rms"] = loss
    harness.mark_training(0)
    assert [device.name for device in harness.recipe.select(harness.run)] == ["2", "3"]


def test_pisces_explores_every_device_within_concurrency():
    devices = [(1, 1 + index / 10) for index in range(12)]
    fleet = create_quadratic_fleet({"name": "pisces", "concurrency": 3}, devices)
    while fleet.now < 40:
        fleet.process_next_event()
        assert len(fleet.core.fleet.training) <= 3
    assert all(device.update_count for device in fleet.core.fleet.devices.values())


def test_pisces_interval_depends_only_on_training_devices():
    harness = AggregatorHarness("pisces", sample_counts=(1, 1, 100, 300), staleness_bound=4)
    harness.mark_training(0, job_duration_s=10)
    harness.mark_training(1, job_duration_s=60)
    harness.add_update(2, 1, seconds=600)
    harness.add_update(3, 2, staleness=3)
    assert not harness.aggregator.step_if_ready()
    harness.run.run_state.elapsed_s = harness.run.wake_at
    assert harness.run.seconds == 60 / 4
    assert harness.apply_server_step() == pytest.approx([0.25 * 1 + 0.75 * 2 / 4**0.5])


def test_pisces_keeps_staleness_within_bound():
    fleet = create_quadratic_fleet({"name": "pisces", "staleness_bound": 3}, [(1, 1), (1, 1.3), (1, 1.7), (1, 20)])
    fleet.run(duration_s=90)
    assert fleet.core.fleet.devices["3"].staleness <= 3


def test_only_value_far_from_every_cluster_is_outlier():
    assert find_outlier_indices([1.0, 1.1, 1.2, 1.3, 5.0], 0.5, 2) == [4]
    assert find_outlier_indices([1.0, 1.1, 1.2, 1.65, 2.1], 0.5, 4) == [4]  # 1.65 is a border point.


@pytest.mark.parametrize(
    ("losses", "update_count", "blocked_names"),
    [((5.0, 1.0, 1.1, 1.2), 3, ["0"]), ((5.0, 1.0, 1.1, 1.2), 0, []), ((1, 3, 5, 7), 3, [])],
    ids=["an outlier", "a new device", "no cluster"],
)
def test_pisces_charges_one_credit_for_each_outlier(losses, update_count, blocked_names):
    harness = AggregatorHarness("pisces", sample_counts=[1] * 4, concurrency=4, credits=2)
    for expected in ([], blocked_names):
        for index, loss in enumerate(losses):
            harness.devices[index].update_count = update_count
            harness.add_update(index, 0, loss=loss)
        selected_names = {device.name for device in harness.recipe.select(harness.run)}
        assert sorted(set("0123") - selected_names) == expected
