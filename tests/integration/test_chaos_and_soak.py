"""Real processes and Mosquitto, under random kills and over long runs."""

import pytest

import covey
from scripts.benchmarks.harness import BROKER, COORDINATOR, FleetHarness
from scripts.benchmarks.recovery.chaos import MAX_GAP_POINTS, run_chaos
from scripts.benchmarks.recovery.soak import compute_peaks, run_soak
from tests.support.processes import needs_fashion_mnist, needs_mosquitto

pytestmark = needs_mosquitto


@needs_fashion_mnist
@pytest.mark.parametrize("kill_count", [8, pytest.param(100, marks=[pytest.mark.full, pytest.mark.timeout(1800)])])
def test_run_with_random_kills_ends_within_one_point_of_baseline(kill_count, tmp_path, children):
    harness = FleetHarness(covey.init(tmp_path / "project", "fashion-mnist"), tmp_path, children)
    result = run_chaos(harness, kill_count, seed=0)
    assert result.violations == []
    assert result.kill_counts.total() == kill_count
    assert {BROKER, COORDINATOR} < result.kill_counts.keys()
    assert result.baseline_run.accuracy > 0.8
    assert abs(result.gap_points) <= MAX_GAP_POINTS


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_memory_and_disk_do_not_grow_over_ten_thousand_updates_with_churn(digits, tmp_path, children):
    readings = run_soak(FleetHarness(digits, tmp_path, children), 10_000)
    warm_peaks_mb = compute_peaks(readings, quarter=2)
    final_peaks_mb = compute_peaks(readings, quarter=4)
    growth_mb = {resource: final_peaks_mb[resource] - warm_peaks_mb[resource] for resource in warm_peaks_mb}
    # A leak of 200 bytes in each of the 5,000 updates between the two quarters would reach 1 MB.
    assert max(growth_mb.values()) <= 1, growth_mb
