"""Tests the detection of sliding windows that are stored as arrays."""

import numpy as np
import pytest

from model_runtime.holdout import has_windows
from model_runtime.readers import read_samples


def make_windows(log, length, stride):
    return np.lib.stride_tricks.sliding_window_view(log, length, axis=0)[::stride]


@pytest.mark.parametrize("stride", [1, 5, 16, 24])
@pytest.mark.parametrize("layout", ["time_last", "time_first", "one_channel", "coarse"])
@pytest.mark.parametrize("retained_fraction", [1, 0.7])
def test_shuffled_windows_share_no_row_across_the_split(tmp_path, stride, layout, retained_fraction):
    rng = np.random.default_rng(stride)
    log = rng.normal(size=(20_000, 1 if layout == "one_channel" else 3)).astype(np.float32)
    x = make_windows(log.round() if layout == "coarse" else log, 32, stride)
    x = x.swapaxes(1, 2) if layout == "time_first" else x
    permutation = rng.permutation(len(x))[: int(retained_fraction * len(x))]
    npz_indices, npy_indices = np.array_split(permutation, 2)
    # The target is the window's first row.
    np.savez(tmp_path / "a.npz", x=x[npz_indices], y=npz_indices * stride)
    np.save(tmp_path / "b.x.npy", x[npy_indices])
    np.save(tmp_path / "b.y.npy", npy_indices * stride)
    training, held_out = read_samples(tmp_path).split_held_out(0.2)
    training_rows, held_out_rows = (np.asarray(part.y)[:, None] + np.arange(32) for part in (training, held_out))
    assert not np.isin(held_out_rows, training_rows).any()
    assert len(held_out) > 0.05 * len(permutation)
    assert len(training) > 0.55 * len(permutation)


@pytest.mark.parametrize("kind", ["floats", "binary", "one_hot", "sparse", "margins", "padded", "copies"])
def test_ordinary_samples_are_not_windows(kind):
    rng = np.random.default_rng(0)
    x = {
        "floats": lambda: rng.normal(size=(3000, 3, 32)),
        "binary": lambda: rng.integers(2, size=(3000, 40)),
        "one_hot": lambda: np.eye(10)[rng.integers(10, size=(3000, 6))].reshape(3000, 60),
        "sparse": lambda: rng.random((3000, 300)) < 0.02,
        "margins": lambda: np.pad(rng.integers(256, size=(3000, 10, 10)), [(0, 0), (9, 9), (9, 9)]),
        "padded": lambda: rng.zipf(1.5, (3000, 40)) % 500 * (np.arange(40) < rng.integers(40, size=(3000, 1))),
        "copies": lambda: np.tile(rng.normal(size=(30, 20)), (100, 1)),
    }[kind]()
    assert not has_windows(x)
