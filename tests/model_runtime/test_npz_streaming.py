"""Tests a large `.npz` on a device, which is read from disk one batch at a time."""

import numpy as np
import psutil
import pytest

from model_runtime.data import DataError
from model_runtime.layout import Layout
from model_runtime.lazy_array import LazyArray
from model_runtime.readers import DataSource, lazy_npz, read_samples
from model_runtime.readers.files import DataChangedError

X = np.arange(24.0).reshape(6, 2, 2)
Y = np.arange(6) % 3


@pytest.fixture
def npz_path(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_npz, "MIN_LAZY_ARRAY_BYTES", 1)
    monkeypatch.setattr(lazy_npz, "_VALIDATION_CHUNK_BYTES", 128)
    np.savez(tmp_path / "a.npz", y=Y, x=X)
    return tmp_path / "a.npz"


def read_with_data_source(path):
    return DataSource(path, Layout()).read()


@pytest.mark.parametrize(
    ("save", "x", "is_lazy"),
    [
        (np.savez, X, True),
        (np.savez, X.astype(">i2"), True),
        (np.savez, X[:, 0, 0].copy(), True),
        (np.savez, np.asfortranarray(X), False),
        (np.savez_compressed, X, False),
    ],
)
def test_lazy_read_matches_in_memory_rows_and_split(npz_path, save, x, is_lazy):
    save(npz_path, y=Y, x=x)
    samples = read_with_data_source(npz_path)
    in_memory = read_samples(npz_path)
    assert isinstance(samples.x, LazyArray) == is_lazy
    assert isinstance(in_memory.x, np.ndarray)
    assert np.array_equal(samples.x[[5, 0, 5]], x[[5, 0, 5]])
    assert np.array_equal(samples.y, Y)
    for actual, expected in zip(samples.split_held_out(0.4), in_memory.split_held_out(0.4), strict=True):
        assert np.array_equal(actual.x[:], expected.x)


def test_crc_is_verified_on_first_read(npz_path):
    npz_path.write_bytes(npz_path.read_bytes().replace(X[5, 1].tobytes(), X[0, 0].tobytes()))
    with pytest.raises(DataError, match="Bad CRC"):
        read_with_data_source(npz_path)


def test_nan_in_last_row_is_detected_on_first_read(npz_path):
    np.savez(npz_path, x=np.where(X == 21, np.nan, X), y=Y)
    with pytest.raises(DataError, match="NaN or infinite value in row 5"):
        read_with_data_source(npz_path)


def test_object_array_is_rejected(npz_path):
    np.savez(npz_path, x=X.astype(object), y=Y)
    with pytest.raises(DataError, match="cannot be read"):
        read_with_data_source(npz_path)


def test_replaced_file_stays_readable_until_samples_are_released(npz_path):
    samples = read_with_data_source(npz_path)
    np.savez(npz_path.with_name("new.npz"), x=-X, y=Y)
    npz_path.with_name("new.npz").replace(npz_path)
    assert np.array_equal(samples.x[:], X)
    descriptor_count = psutil.Process().num_fds()
    del samples
    assert psutil.Process().num_fds() == descriptor_count - 1


def test_overwritten_file_raises_until_source_is_read_again(npz_path):
    source = DataSource(npz_path, Layout())
    samples = source.read()
    np.savez(npz_path, x=X[:1], y=Y[:1])
    with pytest.raises(DataChangedError):
        samples.x[0]
    assert len(source.read()) == 1
