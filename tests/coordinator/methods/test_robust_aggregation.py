"""The median and the trimmed mean."""

import numpy as np
import pytest

from coordinator.methods import robust
from tests.support.method_harness import AggregatorHarness, create_quadratic_fleet


def compute_step(method, deltas, sample_counts=None, **options):
    harness = AggregatorHarness(method, sample_counts or [1] * len(deltas), np.zeros(np.size(deltas[0])), **options)
    for index, delta in enumerate(deltas):
        harness.add_update(index, delta)
    weights = harness.apply_server_step().tolist()
    assert not harness.run.tables
    return weights


def test_median_is_coordinate_wise_and_ignores_sample_counts():
    assert compute_step("median", [[1, 30], [2, -1e9], [1e9, 10]], sample_counts=[1, 1, 10**9]) == [2, 10]


def test_median_of_even_count_is_mean_of_middle_values():
    assert compute_step("median", [1, 2, 4, 1e9]) == [3]


@pytest.mark.parametrize(("trim", "expected"), [(0, 41 / 5), (0.1, 3), (0.2, 3), (0.3, 2), (0.5, 2)])
def test_trimmed_mean_rounds_trim_count_up(trim, expected):
    assert compute_step("trimmed-mean", [6, -8, 1, 40, 2], trim=trim) == pytest.approx([expected])


def test_two_updates_are_not_trimmed():
    assert compute_step("trimmed-mean", [1, 3]) == [2]


def test_device_is_ignored_for_weights_it_did_not_train():
    harness = AggregatorHarness("median", [1] * 3, [0, 0])
    harness.add_update(0, [4, 1])
    harness.add_update(1, [0, 2], offset=1)
    harness.add_update(2, [0, 9], offset=1)
    assert harness.apply_server_step().tolist() == [4, 2]


def test_chunked_sort_gives_same_median(monkeypatch):
    monkeypatch.setattr(robust, "_SORT_CHUNK_SIZE", 35)
    deltas = np.random.default_rng(0).normal(size=(5, 100)).astype(np.float32)
    assert compute_step("median", deltas) == np.median(deltas, 0).tolist()


@pytest.mark.parametrize("method", ["median", "trimmed-mean"])
def test_spilled_buffer_rejects_outlier_device(method, tmp_path, monkeypatch):
    monkeypatch.setattr("coordinator.state.spillable_vector.MAX_IN_MEMORY_BYTES", 0)
    fleet = create_quadratic_fleet(
        method, [(1, 1), (1, 1.2), (1, 1.4), (1, 1.6), (-1000, 1.8)], learning_rate=0.5, run_directory=tmp_path
    )
    vectors = fleet.run(duration_s=1.5).last_checkpoint.per_device_vectors.values()
    assert [vector.is_spilled for vector in vectors] == [True] * 3
    assert fleet.run(duration_s=5).weights == pytest.approx([1], abs=0.001)
    fleet.store.__exit__()
