"""Splits of a pool in which some samples have an ignored label."""

import numpy as np
import pytest

from coordinator.config.split_settings import SplitSettings
from covey.splits import split_dataset
from model_runtime.data import Samples

pytestmark = pytest.mark.parametrize("ignored_label", [-100, 255])


def split_labels(ignored_label, **settings):
    """Return each device's labels for 400 samples of four classes and 400 unlabelled samples."""
    labels = np.where(np.arange(800) < 400, np.arange(800) % 4, ignored_label)
    result = split_dataset(Samples(np.zeros((800, 1)), labels), 4, SplitSettings(**settings), seed=0)
    return [shard.get_targets() for shard in result.shards]


def test_unlabelled_samples_are_distributed_evenly(ignored_label):
    assert [(labels == ignored_label).sum() for labels in split_labels(ignored_label, kind="dirichlet")] == [100] * 4


def test_concept_shift_does_not_permute_the_ignored_label(ignored_label):
    devices = split_labels(ignored_label, kind="iid", concept_shift="labels", groups=4)
    assert [np.unique(labels, return_counts=True)[1].max() for labels in devices] == [100] * 4
    assert [(labels == ignored_label).sum() for labels in devices] == [100] * 4


def test_shared_set_has_no_unlabelled_samples(ignored_label):
    assert sum((labels == ignored_label).sum() for labels in split_labels(ignored_label, shared=0.1)) == 400
