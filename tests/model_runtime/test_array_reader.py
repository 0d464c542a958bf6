"""Tests reading `.npy` and `.npz` files, and indexing lazy arrays."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_runtime import lazy_array
from model_runtime.data import DataError
from model_runtime.layout import Layout
from model_runtime.readers import read_samples
from model_runtime.readers.files import DataChangedError
from tests.support.data_files import TABLE_LAYOUT, write_backdated_file

X = np.arange(24.0).reshape(6, 2, 2)
Y = np.arange(6) % 3


@pytest.mark.parametrize("names", [("x.npy", "y.npy"), ("monday.x.npy", "monday.y.npy"), ("a_X.npy", "a_y.npy")])
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">i2")])
def test_npy_pair_is_read_by_directory_or_file_name(tmp_path, names, x):
    np.save(tmp_path / names[0], x)
    np.save(tmp_path / names[1], Y)
    for path in (tmp_path, tmp_path / names[0]):
        samples = pickle.loads(pickle.dumps(read_samples(path)))
        assert np.array_equal(samples.x[[5, 0]], X[[5, 0]])
        assert np.array_equal(samples.y, Y)
        assert not samples.skipped


def test_file_larger_than_memory_is_read_without_heavy_imports(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (200_000, 100_000))  # A sparse file of 80 GB.
    np.save(tmp_path / "y.npy", np.zeros(200_000, np.uint8))
    program = """if True:
        import pathlib, sys
        from model_runtime.readers import read_samples
        training, held_out = read_samples(pathlib.Path(sys.argv[1])).split_held_out(0.2)
        assert not any(training.x[start::25_000].any() for start in range(50))
        assert not {"PIL", "pandas", "torch", "onnxruntime"} & set(sys.modules)
        print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])"""
    peak_kib = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, check=True).stdout
    (tmp_path / "x.npy").unlink()
    assert int(peak_kib) < 150 * 1024


def test_nan_in_lazy_npy_raises_when_its_row_is_read(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.where(X == 21, np.nan, X))
    np.save(tmp_path / "y.npy", Y)
    with pytest.raises(DataError, match="NaN or infinite value in row 5"):
        read_samples(tmp_path)
    monkeypatch.setattr(lazy_array, "_MAX_COPY_BYTES", 64)
    samples = read_samples(tmp_path)
    with pytest.raises(DataError, match="NaN or infinite value in row 5"):
        samples.x[[0, 5]]


def test_overwritten_npy_raises_data_changed_error(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    samples = read_samples(tmp_path)
    np.save(tmp_path / "x.npy", X[:1])
    with pytest.raises(DataChangedError):
        samples.x[5]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, None, "no targets file"),
        (X.astype(object), Y, "cannot be read as an .npy"),
        (X, Y.astype(str), "has type <U"),
        (X, Y[:2], "6 rows of x but 2 of y"),
    ],
)
def test_invalid_npy_pair_error_names_the_cause(tmp_path, x, y, message):
    np.save(tmp_path / "x.npy", x)
    if y is not None:
        np.save(tmp_path / "y.npy", y)
    with pytest.raises(DataError, match=message):
        read_samples(tmp_path)


@given(position=st.integers(0, 200), byte=st.none() | st.integers(0, 255))
def test_corrupt_npy_gives_finite_values_or_data_error(tmp_path_factory, position, byte):
    path = tmp_path_factory.mktemp("corrupt") / "x.npy"
    np.save(path, X)
    content = path.read_bytes()
    write_backdated_file(path, content[:position] + (b"" if byte is None else bytes([byte]) + content[position + 1 :]))
    try:
        assert np.isfinite(read_samples(path, Layout(own_target=True)).x[:]).all()
    except DataError as error:
        assert error.summary.startswith("x.npy")


@pytest.mark.parametrize(
    "layout", [TABLE_LAYOUT, TABLE_LAYOUT.copy_with(window=2), Layout(image_size=(2, 2), classes=("a", "b"))]
)
def test_npz_is_read_under_any_layout(tmp_path, layout):
    np.savez(tmp_path / "shard.npz", x=X, y=Y)
    assert np.array_equal(read_samples(tmp_path, layout).y, Y)


def test_npz_without_y_requires_input_as_target(tmp_path):
    np.savez(tmp_path / "shard.npz", x=X)
    with pytest.raises(DataError, match="own_target"):
        read_samples(tmp_path)
    for layout in (Layout(own_target=True), Layout(columns=("a", "b"), window=2), Layout(image_size=(2, 2))):
        samples = read_samples(tmp_path, layout)
        assert samples.y is samples.x


def test_tables_over_size_limit_are_rejected(tmp_path):
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(DataError, match="over 1 GiB"):
        read_samples(tmp_path, TABLE_LAYOUT)


def test_directory_over_file_count_limit_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "log.csv").touch()
    monkeypatch.setattr("model_runtime.readers.files.MAX_FILE_COUNT", 0)
    with pytest.raises(DataError, match="over 0 files"):
        read_samples(tmp_path, TABLE_LAYOUT)


INDICES = st.integers(-4, 3) | st.slices(4) | st.lists(st.integers(-4, 3)) | st.just(np.array([True, False] * 2))


@given(index=INDICES)
def test_lazy_array_indexing_matches_numpy(index):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_array, "_MAX_COPY_BYTES", 0)
        lazy = lazy_array.take_rows(
            lazy_array.delete_rows(lazy_array.concatenate_rows([X[:1], X[1:]]), np.array([0, 3])),
            np.array([3, 0, 1, 2]),
        )
        expected = X[[5, 1, 2, 4]]
        assert isinstance(lazy, lazy_array.LazyArray)
        assert (lazy.min(), lazy.max()) == (4, 23)
    assert np.array_equal(lazy[index], expected[index])
    assert np.array_equal(lazy[index, 1], expected[index, 1])
