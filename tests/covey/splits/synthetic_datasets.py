"""Synthetic datasets whose splits can be derived by hand."""

import numpy as np

from coordinator.config.split_settings import SplitSettings
from covey.splits import split_dataset
from model_runtime.data import Samples

MNIST_CLASS_SIZES = [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]


def make_dataset(class_sizes):
    """Return a shuffled dataset in which each sample's x is its row index."""
    y = np.random.default_rng(0).permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    return Samples(np.arange(len(y))[:, None], y)


BALANCED_DATASET = make_dataset([6000] * 10)


def split_into_shards(dataset, device_count, seed=0, **settings):
    return split_dataset(dataset, device_count, SplitSettings(**settings), seed).shards


def count_classes_per_device(dataset, device_count, **settings):
    """Return the sample counts, with one row per device and one column per class."""
    shards = split_into_shards(dataset, device_count, **settings)
    return np.array([np.bincount(shard.load_samples().y, minlength=dataset.y.max() + 1) for shard in shards])
