"""Tests of per-device distribution shifts and of the shared set."""

import pickle

import numpy as np
import pytest

from coordinator.config.split_settings import SplitSettings
from covey import CoveyError
from covey.splits import split_dataset
from model_runtime.data import Samples
from tests.covey.splits.synthetic_datasets import make_dataset, split_into_shards


def test_noise_increases_linearly_across_devices():
    pool = Samples(np.full((500, 400), 255, np.uint8), np.arange(500) % 2)
    inputs = [shard.load_samples().x for shard in split_into_shards(pool, 5, kind="iid", noise=8)]
    assert [x.std() for x in inputs] == pytest.approx([0, 2, 4, 6, 8], rel=0.02)
    assert [x.mean() for x in inputs] == pytest.approx([255] * 5, abs=0.2)


@pytest.mark.parametrize("shape", [(4,), (2, 2), (1, 2, 2), (2, 2, 1)])
def test_each_group_rotates_images_by_another_90_degrees(shape):
    pool = Samples(np.tile([1, 2, 3, 4], 40).reshape(40, *shape), np.arange(40) % 2)
    expected_by_group = {0: [1, 2, 3, 4], 1: [2, 4, 1, 3], 2: [4, 3, 2, 1], 3: [3, 1, 4, 2]}
    shards = split_into_shards(pool, 8, kind="iid", concept_shift="rotation", groups=4)
    assert sorted(shard.shift.concept_group for shard in shards) == [0, 0, 1, 1, 2, 2, 3, 3]
    for shard in shards:
        samples = shard.load_samples()
        assert samples.x.shape == (5, *shape) and (samples.y == pool.y[shard.row_indices]).all()
        assert samples.x[0].ravel().tolist() == expected_by_group[shard.shift.concept_group]


def test_label_mappings_differ_between_groups_for_every_class():
    pool = make_dataset([20] * 5)
    test_set = Samples(np.zeros((6, 1)), np.arange(6))
    shards = split_into_shards(pool, 6, concept_shift="labels", groups=3)
    labels_by_group = {shard.shift.concept_group: shard.shift.apply(test_set).y for shard in shards}
    assert labels_by_group[0].tolist() == [0, 1, 2, 3, 4, 5]
    assert all(sorted(y) == [0, 1, 2, 3, 4, 5] for y in labels_by_group.values())
    assert all(len({y[label] for y in labels_by_group.values()}) == 3 for label in range(5))
    for shard in shards:
        samples = shard.load_samples()
        assert (samples.y == labels_by_group[shard.shift.concept_group][pool.y[samples.x.ravel()]]).all()


def test_shifts_do_not_change_row_assignment():
    unshifted = split_into_shards(make_dataset([20] * 5), 5, kind="shards")
    shifted = split_into_shards(make_dataset([20] * 5), 5, kind="shards", noise=1, concept_shift="labels")
    assert [shard.row_indices.tolist() for shard in unshifted] == [shard.row_indices.tolist() for shard in shifted]


def test_shard_samples_are_deterministic_across_pickling():
    shard = split_into_shards(make_dataset([50] * 4), 4, noise=1, concept_shift="labels", shared=0.2)[-1]
    first = shard.load_samples()
    for reloaded in (shard.load_samples(), pickle.loads(pickle.dumps(shard)).load_samples()):
        assert len(reloaded) == len(shard) and (reloaded.x == first.x).all() and (reloaded.y == first.y).all()


def test_devices_get_random_halves_of_a_balanced_shared_set():
    settings = SplitSettings(kind="classes", classes_per_device=1, shared=0.1, shared_per_device=0.5)
    dataset = split_dataset(make_dataset([1000, 1200] * 5), 10, settings, 0)
    shared = set(dataset.shared_samples.x.ravel())
    assert np.bincount(dataset.shared_samples.y).tolist() == [100] * 10  # A tenth of the 10,000 that the devices own.
    assert sum(len(shard.row_indices) for shard in dataset.shards) == 10_000
    subsets = {frozenset(shard.load_samples().x.ravel()) & shared for shard in dataset.shards}
    assert len(subsets) == 10 and set(map(len, subsets)) == {500}
    assert all(shared.isdisjoint(shard.row_indices) for shard in dataset.shards)


def test_shared_set_may_not_exhaust_a_class():
    with pytest.raises(CoveyError, match="none of class 1"):
        split_into_shards(make_dataset([500, 5]), 2, shared=0.1)
