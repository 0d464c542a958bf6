"""The synchronous methods, checked against values derived by hand."""

from collections import Counter

import pytest

from tests.support.method_harness import AggregatorHarness, create_quadratic_fleet


@pytest.mark.parametrize(("method", "expected"), [({"name": "fedprox", "proximal": 1}, 0.18), ("fedavg", 0.19)])
def test_proximal_term_shortens_local_steps(method, expected):
    fleet = create_quadratic_fleet(
        method, [(1, 1)], step_count=2, learning_rate=0.1, settings_overrides={"stop": {"versions": 1}}
    )
    assert fleet.run().weights == pytest.approx([expected])  # 0.1, then 0.1 * (0.9 - proximal * 0.1) more


@pytest.mark.parametrize(("method", "second_moment"), [("fedadam", 0.0099 + 0.000025), ("fedyogi", 0.01 - 0.000025)])
def test_adam_and_yogi_differ_only_in_second_moment_decay(method, second_moment):
    harness = AggregatorHarness(method, server_rate=0.1)
    harness.add_update(0, 1)
    first_step = 0.1 * 0.1 / (0.1 + 0.001)
    assert harness.apply_server_step() == pytest.approx([first_step])
    harness.add_update(0, 0.05)
    assert harness.apply_server_step() == pytest.approx(
        [first_step + 0.1 * (0.09 + 0.005) / (second_moment**0.5 + 0.001)]
    )


@pytest.mark.parametrize(("method", "expected"), [("fednova", 6 * (1 / 10 + 0.4 / 2) / 2), ("fedavg", 0.7)])
def test_fednova_averages_per_step(method, expected):
    harness = AggregatorHarness(method, sample_counts=(5, 5))
    harness.add_update(0, 1, step_count=10)
    harness.add_update(1, 0.4, step_count=2)
    assert harness.apply_server_step() == pytest.approx([expected])


def test_fednova_accounts_for_local_momentum():
    harness = AggregatorHarness("fednova", sample_counts=(5, 5))
    harness.add_update(0, 2.5, step_count=2, momentum=0.5)  # Two gradients of 1 give a delta of 1 + 1.5.
    harness.add_update(1, 3, step_count=1, momentum=0.5)
    assert harness.apply_server_step() == pytest.approx([(2.5 + 1) / 2 * (1 + 3) / 2])


def test_scheme_one_samples_in_proportion_to_sample_count():
    harness = AggregatorHarness("fedavg", sample_counts=(100, 300), sampling="I")
    draws = Counter()
    for _ in range(1000):
        draws.update({device.name: device.builtin_notes["draws"] for device in harness.recipe.select(harness.run)})
    assert draws.total() == 2000
    assert draws["1"] == pytest.approx(1500, abs=60)  # The tolerance is three standard deviations.


def test_scheme_one_weights_by_draw_count():
    harness = AggregatorHarness("fedavg", sample_counts=(100, 300), sampling="I")
    for device_index, draw_count, delta in ((0, 2, 3), (1, 1, 6)):
        harness.devices[device_index].builtin_notes["draws"] = draw_count
        harness.add_update(device_index, delta)
    assert harness.apply_server_step() == pytest.approx([(3 + 3 + 6) / 3])


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "fednova"])
def test_scheme_two_scales_by_fraction_of_all_samples(method):
    harness = AggregatorHarness(method, sample_counts=(100, 100, 200, 600), sampling="II", fraction=0.5)
    harness.add_update(0, 1)
    harness.add_update(3, 2)
    assert harness.apply_server_step() == pytest.approx([4 / 2 * (0.1 * 1 + 0.6 * 2)])
