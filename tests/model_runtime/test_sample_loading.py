"""Tests reading `.npz` files, and validating samples against a model."""

import contextlib
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_runtime.data import DataError, Samples
from model_runtime.readers import read_samples
from model_runtime.spec import DataSpec

DATA_SPEC = DataSpec(input_shape=(1, 2, 3), input_type="float32", target_shape=(), target_type="int64", class_count=3)
X = np.arange(24, dtype=np.uint8).reshape(4, 1, 2, 3)
Y = np.array([0, 1, 2, 1])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X, Y),
        (X[:, 0], Y[:, None]),
        (np.asfortranarray(X), Y.astype(np.uint8)),
        (X.astype(">f8"), Y.astype(np.float32)),
        (X.astype(np.float16), Y.astype(">i2")),
    ],
)
def test_batch_does_not_depend_on_stored_dtype_or_order(tmp_path, save, x, y):
    save(tmp_path / "data.npz", x=x, y=y, notes=np.array(["other arrays are ignored"]))
    samples = read_samples(tmp_path / "data.npz")
    samples.validate(DATA_SPEC)
    inputs, labels = samples.get_batch(slice(None), DATA_SPEC)
    assert (inputs.dtype, labels.dtype) == (np.float32, np.int64)
    assert np.array_equal(inputs, X)
    assert np.array_equal(labels, Y)


def test_directory_concatenates_its_visible_files(tmp_path):
    np.savez(tmp_path / "monday.npz", x=X[:1], y=Y[:1])
    np.savez(tmp_path / "tuesday.npz", x=X[1:], y=Y[1:])
    (tmp_path / "._monday.npz").write_bytes(b"left by macOS")
    assert np.array_equal(read_samples(tmp_path).x, X)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": X, "labels": Y}, "contains images, labels; expected x and y"),
        ({"x": X, "y": Y[:3]}, "4 rows of x but 3 of y"),
        ({"x": X[:0], "y": Y[:0]}, r"holds no samples: x has shape \(0, 1, 2, 3\)"),
        ({"x": X, "y": np.array(list("abca"))}, "type <U1"),
        ({"x": X, "y": Y.astype(object)}, "cannot be read"),
        ({"x": np.where(X == 13, np.nan, X), "y": Y}, "NaN or infinite value in row 2"),
        ({"x": X * 1e300, "y": Y}, "NaN or infinite value in row 0"),
    ],
)
def test_invalid_npz_error_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(DataError, match=message):
        read_samples(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X.reshape(4, 3, 2), Y, r"shape \(3, 2\), but the model expects \(1, 2, 3\)"),
        (X, Y + 1, "labels from 1 to 3, but the model expects 0 to 2"),
        (X, Y - 1, "labels from -1 to 1"),
        (X, Y / 2, "fractions"),
        (X, np.eye(3)[Y], r"y has shape \(3,\)"),
    ],
)
def test_samples_that_do_not_match_data_spec_are_rejected(x, y, message):
    with pytest.raises(DataError, match=message):
        Samples(x, y).validate(DATA_SPEC)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@given(position=st.floats(0, 1, exclude_max=True), byte=st.none() | st.integers(0, 255))
def test_corrupt_npz_gives_original_values_or_data_error(tmp_path_factory, save, position, byte):
    buffer = io.BytesIO()
    save(buffer, x=X, y=Y)
    content = bytearray(buffer.getvalue())
    path = tmp_path_factory.mktemp("corrupt") / "data.npz"
    index = int(position * len(content))
    content[index:] = b"" if byte is None else bytes([byte]) + content[index + 1 :]
    path.write_bytes(content)
    with contextlib.suppress(DataError):
        samples = read_samples(path)
        assert np.array_equal(samples.x, X)
        assert np.array_equal(samples.y, Y)
