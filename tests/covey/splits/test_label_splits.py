"""Tests of the label and quantity splits, and of their settings."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from coordinator.config.split_settings import SplitSettings
from covey import CoveyError
from model_runtime.data import Samples
from tests.covey.splits.synthetic_datasets import (
    BALANCED_DATASET,
    MNIST_CLASS_SIZES,
    count_classes_per_device,
    make_dataset,
    split_into_shards,
)

KINDS = [
    {"kind": "iid"},
    {"kind": "dirichlet"},
    {"kind": "dirichlet", "alpha": 1e-6},
    {"kind": "shards"},
    {"kind": "classes", "classes_per_device": 1},
    {"kind": "classes", "classes_per_device": 2},
    {"kind": "mix", "mix": [[0.25, 1], [0.75, 2]]},
    {"kind": "dominant"},
    {"kind": "quantity"},
    {"kind": "quantity", "alpha": 1e-6},
]
parametrize_kinds = pytest.mark.parametrize(
    "settings", KINDS, ids=lambda settings: "-".join(map(str, settings.values()))
)
class_sizes = st.lists(st.integers(2, 60), min_size=2, max_size=6)
seeds = st.integers(0, 2**32 - 1)


@parametrize_kinds
@given(class_sizes, st.integers(1, 30), seeds)
def test_shards_are_disjoint_and_non_empty(settings, sizes, device_count, seed):
    try:
        shards = split_into_shards(make_dataset(sizes), device_count, seed, **settings)
    except CoveyError:
        assert device_count > sum(sizes) or settings["kind"] not in ("iid", "dirichlet", "quantity")
        reject()
    rows = np.concatenate([shard.load_samples().x.ravel() for shard in shards])
    assert len(shards) == device_count and min(map(len, shards)) > 0
    assert len(set(rows)) == len(rows) == sum(map(len, shards))
    assert len(rows) == sum(sizes) or settings["kind"] == "dominant"


@parametrize_kinds
@given(class_sizes, st.integers(6, 30), st.integers(2, 100), seeds)
def test_samples_per_device_is_met_for_any_pool_size(settings, sizes, device_count, samples_per_device, seed):
    lengths = list(
        map(
            len,
            split_into_shards(
                make_dataset(sizes), device_count, seed, samples_per_device=samples_per_device, **settings
            ),
        )
    )
    assert sum(lengths) == device_count * samples_per_device and min(lengths) > 0
    assert set(lengths) == {samples_per_device} or settings["kind"] == "quantity"


@parametrize_kinds
def test_seed_determines_split(settings):
    def get_row_indices(seed):
        return [shard.row_indices.tolist() for shard in split_into_shards(make_dataset([50] * 4), 8, seed, **settings)]

    assert get_row_indices(1) == get_row_indices(1) != get_row_indices(2)


def test_iid_split_preserves_class_proportions():
    assert (count_classes_per_device(BALANCED_DATASET, 100, kind="iid") == 60).all()


def test_shard_split_gives_two_shards_of_300():
    counts = count_classes_per_device(BALANCED_DATASET, 100, kind="shards")
    assert set(counts.ravel()) == {0, 300, 600} and set(counts.sum(axis=1)) == {600}


def test_shard_may_span_two_classes():
    counts = count_classes_per_device(make_dataset(MNIST_CLASS_SIZES), 200, kind="shards", shards_per_device=1)
    assert np.bincount((counts > 0).sum(axis=1)).tolist() == [0, 191, 9]  # No class ends on a multiple of 300.


@pytest.mark.parametrize("class_count", [1, 2])
def test_class_split_divides_classes_equally(class_count):
    for row in count_classes_per_device(BALANCED_DATASET, 10, kind="classes", classes_per_device=class_count):
        assert row[row > 0].tolist() == [6000 // class_count] * class_count


def test_mix_split_rounds_by_largest_remainder():
    counts = count_classes_per_device(BALANCED_DATASET, 10, kind="mix", mix=[[0.14, 1], [0.27, 2], [0.59, 5]])
    assert (counts > 0).sum(axis=1).tolist() == [1] + [2] * 3 + [5] * 6  # 1.4, 2.7 and 5.9 devices
    assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


def test_dominant_class_has_480_of_600_samples():
    counts = count_classes_per_device(BALANCED_DATASET, 100, kind="dominant")
    assert (np.sort(counts) == [13] * 6 + [14] * 3 + [480]).all()
    assert np.bincount(counts.argmax(axis=1)).tolist() == [10] * 10


def test_rarest_class_limits_device_size_without_reuse():
    pool = make_dataset(MNIST_CLASS_SIZES)
    # Ten devices' samples must fit in the rarest class, which has 5421.
    assert set(count_classes_per_device(pool, 100, kind="dominant").sum(axis=1)) == {542}
    assert set(count_classes_per_device(pool, 100, kind="dominant", samples_per_device=600).max(axis=1)) == {480}


@pytest.mark.parametrize("alpha", [0.1, 0.5, 5])
def test_class_proportions_have_dirichlet_variance(alpha):
    shares = count_classes_per_device(BALANCED_DATASET, 1000, alpha=alpha, samples_per_device=2000) / 2000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.1)


def test_lower_alpha_increases_largest_class_share():
    fleets = (count_classes_per_device(BALANCED_DATASET, 100, alpha=alpha) for alpha in (0.01, 0.5, 100))
    low_alpha_share, medium_alpha_share, high_alpha_share = (
        (counts.max(axis=1) / counts.sum(axis=1)).mean() for counts in fleets
    )
    assert low_alpha_share > 0.8 > medium_alpha_share > 0.15 > high_alpha_share


def test_low_alpha_keeps_device_sizes_bounded():
    counts = count_classes_per_device(BALANCED_DATASET, 100, alpha=0.01)
    assert counts.sum(axis=1).min() == 10
    assert (counts.sum(axis=1) - counts.max(axis=1) < 600).all()  # A device is below the mean before its last class.


def test_quantity_skew_varies_sizes_and_not_labels():
    counts = count_classes_per_device(BALANCED_DATASET, 20, kind="quantity", alpha=0.2)
    sizes = counts.sum(axis=1)
    assert sizes.min() >= 10 and sizes.max() > 3 * sizes.mean()
    assert counts[sizes.argmax()] / sizes.max() == pytest.approx(0.1, abs=0.01)


def test_reuse_is_uniform_without_duplicates_on_a_device():
    shards = split_into_shards(make_dataset([70] * 10), 35, kind="iid", samples_per_device=300)
    assert all(len(set(shard.row_indices)) == 300 for shard in shards)
    assert set(np.bincount(np.concatenate([shard.row_indices for shard in shards]))) == {15}  # 35 * 300 / 700


def test_large_fleet_allocates_only_row_indices():
    tracemalloc.start()
    shards = split_into_shards(BALANCED_DATASET, 10_000, samples_per_device=600, shared=0.1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(shards) == 10_000 and peak_bytes < 2 * 10_000 * 600 * 4


@pytest.mark.parametrize("y", [np.linspace(0, 1, 40), np.arange(40), np.ones((40, 3)), np.repeat([-1, 1], 20)])
def test_non_class_targets_are_split_iid(y):
    pool = Samples(np.zeros((40, 1)), y)
    assert list(map(len, split_into_shards(pool, 4))) == [10] * 4
    with pytest.raises(CoveyError, match="needs class labels"):
        split_into_shards(pool, 4, kind="dirichlet")


@pytest.mark.parametrize(
    ("device_count", "settings", "error_pattern"),
    [
        (101, {}, "too few for 101 devices.*samples_per_device"),
        (8, {"kind": "classes", "classes_per_device": 1}, "only 8 of the 10 classes.*more devices"),
        (8, {"kind": "classes", "classes_per_device": 11}, "11 classes of only 10"),
        (60, {"kind": "classes"}, "too few samples"),
        (60, {"kind": "shards"}, "120 shards"),
        (2, {"concept_shift": "labels", "groups": 3}, "cannot form 3 groups"),
        (20, {"concept_shift": "labels", "groups": 11}, "only 10 classes"),
        (2, {"concept_shift": "rotation"}, "square images"),
        (2, {"shared": 0.01}, "Raise .split. shared"),
        (1000, {"samples_per_device": 1_000_000}, "memory"),
    ],
)
def test_infeasible_split_is_rejected(device_count, settings, error_pattern):
    with pytest.raises(CoveyError, match=error_pattern):
        split_into_shards(make_dataset([10] * 10), device_count, **settings)


@pytest.mark.parametrize(
    ("settings", "error_pattern"),
    [
        ({"kind": "iid", "shards_per_device": 3}, 'only with kind = "shards"'),
        ({"column": "writer"}, 'only with kind = "natural"'),
        ({"kind": "natural"}, "needs column"),
        ({"kind": "natural", "column": 0, "samples_per_device": 5}, "Remove samples_per_device"),
        ({"kind": "mix"}, "needs pairs"),
        ({"kind": "mix", "mix": [[0.05, 1], [0.1, 2], [0.3, 3]]}, "add up to 0.45"),
        ({"groups": 3}, "without concept_shift"),
        ({"warm_up_epochs": 1}, "without shared"),
        ({"concept_shift": "rotation", "groups": 5}, "only 4 rotations"),
    ],
)
def test_unused_or_incomplete_options_are_rejected(settings, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        SplitSettings(**settings)


@parametrize_kinds
def test_settings_round_trip_through_json(settings):
    assert SplitSettings(**SplitSettings(**settings).model_dump(mode="json")) == SplitSettings(**settings)


def test_splits_package_imports_no_slow_library():
    code = "import sys, covey.splits, covey.cli.data; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"matplotlib", "scipy", "sklearn", "torch"}.isdisjoint(module_names)
