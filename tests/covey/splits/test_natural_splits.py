"""Tests of splitting by a device ID column."""

import numpy as np
import pytest

from covey import CoveyError
from model_runtime.readers import read_samples
from tests.covey.splits.synthetic_datasets import split_into_shards


def write_and_read_pool(path, **arrays):
    np.savez(path, x=np.array([[0, 7], [1, 2.5], [2, 7], [3, 7]]), y=[0, 1, 0, 1], **arrays)
    return read_samples(path)


def split_rows_by_device(pool, column):
    shards = split_into_shards(pool, 99, kind="natural", column=column)
    return {shard.name: shard.load_samples().x[:, 0].tolist() for shard in shards}


@pytest.mark.parametrize(
    ("writers", "names"),
    [
        (["zoë", "../al"], ["zoë", "../al"]),
        ([b"b", b"a"], ["b", "a"]),
        ([12, 3], ["12", "3"]),
        ([1.0, 0.5], ["1", "0.5"]),
    ],
)
def test_each_distinct_array_value_is_a_device(tmp_path, writers, names):
    pool = write_and_read_pool(tmp_path / "train.npz", writer=np.array(writers)[[0, 1, 1, 0]])
    assert split_rows_by_device(pool, "writer") == {names[0]: [0, 3], names[1]: [1, 2]}


def test_column_of_x_can_hold_device_ids(tmp_path):
    assert split_rows_by_device(write_and_read_pool(tmp_path / "train.npz"), 1) == {"2.5": [1], "7": [0, 2, 3]}


def test_device_id_may_span_files(tmp_path):
    write_and_read_pool(tmp_path / "a.npz", writer=["al", "al", "al", "bo"])
    write_and_read_pool(tmp_path / "b.npz", writer=["bo", "cyd", "cyd", "cyd"])
    assert split_rows_by_device(read_samples(tmp_path), "writer") == {"al": [0, 1, 2], "bo": [3, 0], "cyd": [1, 2, 3]}


def test_shared_set_leaves_no_device_empty(tmp_path):
    writers = np.minimum(np.arange(100), 20)  # Writers 0 to 19 have one sample each.
    np.savez(tmp_path / "train.npz", x=np.zeros((100, 1)), y=np.arange(100) % 2, writer=writers)
    pool = read_samples(tmp_path / "train.npz")
    assert len(split_into_shards(pool, 1, kind="natural", column="writer", shared=1)) == 21


@pytest.mark.parametrize(
    ("column", "error_pattern"),
    [
        ("author", "no array 'author', only .*objects"),
        ("objects", r"astype\(str\)"),
        ("short", "each of the 4 samples"),
        ("gaps", "NaN"),
        (2, "no column 2"),
    ],
)
def test_invalid_column_is_rejected(tmp_path, column, error_pattern):
    pool = write_and_read_pool(
        tmp_path / "train.npz", objects=np.array(list("abcd"), object), short=[1], gaps=[1, 1, 2, np.nan]
    )
    with pytest.raises(CoveyError, match=error_pattern):
        split_rows_by_device(pool, column)
