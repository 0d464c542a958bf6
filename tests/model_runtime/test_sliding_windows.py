"""Tests reading a log as sliding windows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_runtime.data import DataError, NoDataError
from model_runtime.layout import Layout
from model_runtime.readers import read_samples
from tests.support.data_files import TABLE_LAYOUT, make_csv_log, make_csv_rows, write_backdated_file

WINDOW_LAYOUT = TABLE_LAYOUT.copy_with(window=3, stride=2)
TIMESTAMP_LAYOUT = Layout(columns=("a",), time="t", window=2, stride=1)


def get_window_rows(samples):
    return np.asarray(samples.x)[:, 0].tolist()


def write_timestamped_log(path, times):
    return write_backdated_file(
        path / "log.csv", "t;a\n" + "".join(f"{time};{row}\n" for row, time in enumerate(times))
    )


def test_window_shape_is_columns_by_rows(tmp_path):
    samples = read_samples(write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 6)), WINDOW_LAYOUT)
    assert samples.x[[1, 0]].tolist() == [[[2, 3, 4], [2.5, 3.5, 4.5]], [[0, 1, 2], [0.5, 1.5, 2.5]]]


def test_no_window_crosses_a_file_a_dropped_row_or_a_change_of_label(tmp_path):
    write_backdated_file(
        tmp_path / "1.csv", make_csv_log(0, 4) + "4,,walk\n" + make_csv_rows(5, 9) + make_csv_rows(9, 12, "run")
    )
    write_backdated_file(tmp_path / "2.csv", make_csv_log(12, 14, "run"))
    samples = read_samples(tmp_path, WINDOW_LAYOUT)
    assert get_window_rows(samples) == [[0, 1, 2], [5, 6, 7], [9, 10, 11]]
    assert samples.y.tolist() == [0, 0, 1]
    assert samples.skipped == {"missing cells": 1, "rows in too short a run": 2}


def test_window_label_last_uses_label_of_last_row(tmp_path):
    path = write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 4) + make_csv_rows(4, 5, "run"))
    assert read_samples(path, WINDOW_LAYOUT.copy_with(window_label="last")).y.tolist() == [0, 1]


@pytest.mark.parametrize(
    "times",
    [
        [0, 1, 2, 9, 10],
        [7, 8, 9, 0, 1],
        ["0,1", "0,2", "0,3", "0,9", "1"],
        [1700000000000, 1700000000020, 1700000000041, 1700000000200, 1700000000220],
        [
            f"2024-{time}"
            for time in ("01-31T23:59:59Z", "02-01T00:00:00Z", "02-01T00:00:01Z", "02-02", "02-02 00:00:01")
        ],
        [f"2024-03-31 {time}" for time in ("01:58+01:00", "01:59+01:00", "03:00+02:00", "04:00+0200", "02:01Z")],
        ["31.01.2024 23:59", "1.2.2024 0:00", "01.02.2024 00:01", "02.02.2024 00:02", "02.02.2024 00:03"],
        ["11:59:59,5 AM", "12:00:00 PM", "12:00:00.5 PM", "1:00:00 PM", "13:00:00.5"],
    ],
)
def test_no_window_crosses_a_gap_in_time(tmp_path, times):
    assert get_window_rows(read_samples(write_timestamped_log(tmp_path, times), TIMESTAMP_LAYOUT)) == [
        [0, 1],
        [1, 2],
        [3, 4],
    ]


def test_gap_seconds_is_converted_with_time_unit(tmp_path):
    path = write_timestamped_log(tmp_path, [0, 100, 300, 400])
    assert len(read_samples(path, TIMESTAMP_LAYOUT)) == 3
    assert get_window_rows(read_samples(path, TIMESTAMP_LAYOUT.copy_with(gap_seconds=0.1, time_unit="ms"))) == [
        [0, 1],
        [2, 3],
    ]
    with pytest.raises(NoDataError, match=r"4 rows, but no 2 consecutive rows.*3 gaps in time"):
        read_samples(path, TIMESTAMP_LAYOUT.copy_with(gap_seconds=0.1))


def test_ambiguous_date_requires_time_format(tmp_path):
    path = write_timestamped_log(tmp_path, ["01/02/2024 10:00", "01/02/2024 10:01"])
    with pytest.raises(DataError, match=r"line 2, column 't'.*time_format"):
        read_samples(path, TIMESTAMP_LAYOUT)
    assert len(read_samples(path, TIMESTAMP_LAYOUT.copy_with(time_format="%d/%m/%Y %H:%M"))) == 1


@given(runs=st.lists(st.integers(1, 12), min_size=1, max_size=6), window=st.integers(1, 6), stride=st.integers(1, 7))
def test_windows_start_at_stride_offsets_within_each_run(tmp_path_factory, runs, window, stride):
    runs = [window, *runs]
    times = [100 * run_index + row for run_index, length in enumerate(runs) for row in range(length)]
    layout = TIMESTAMP_LAYOUT.copy_with(window=window, stride=stride, gap_seconds=1)
    samples = read_samples(write_timestamped_log(tmp_path_factory.mktemp("runs"), times), layout)
    starts = [
        sum(runs[:run_index]) + row
        for run_index, length in enumerate(runs)
        for row in range(0, length - window + 1, stride)
    ]
    assert get_window_rows(samples) == [list(range(start, start + window)) for start in starts]
    assert samples.y is samples.x
