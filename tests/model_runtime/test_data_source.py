"""Tests `DataSource`, custom readers and prediction inputs."""

import numpy as np
import pytest

from model_runtime.data import DataError, NoDataError
from model_runtime.layout import Layout
from model_runtime.readers import DataSource, convert_to_input_batch, files, list_data_files, read_inputs, read_samples
from tests.support.data_files import (
    TABLE_LAYOUT,
    append_to_file,
    backdate_file,
    make_csv_log,
    make_csv_rows,
    write_backdated_file,
)

READER_LAYOUT = Layout(reader="reader.py")
READER_SOURCE = """
import numpy as np

def read(path):
    if path.suffix != ".bin":
        return None
    with (path.parent / ".calls").open("a") as calls:
        print(path.name, file=calls)
    values = np.fromfile(path, np.uint8)
    return values.reshape(-1, 2), values[::2] % 2
"""


def test_source_raises_no_data_error_until_a_row_exists(tmp_path):
    directory = tmp_path / "logs"
    source = DataSource(directory, TABLE_LAYOUT)
    with pytest.raises(NoDataError):
        source.read()
    directory.mkdir()
    with pytest.raises(NoDataError):
        source.read()
    path = write_backdated_file(directory / "log.csv", make_csv_log(0, 0))
    with pytest.raises(NoDataError):
        source.read()
    append_to_file(path, make_csv_rows(0, 3))
    assert len(source.read()) == 3


def test_source_returns_same_object_when_file_becomes_stable(tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text(make_csv_log(0, 3))
    source = DataSource(tmp_path, TABLE_LAYOUT)
    samples = source.read()
    monkeypatch.setattr(files, "MIN_STABLE_AGE_S", 0)
    assert source.read() is samples


def test_source_reads_new_file_without_changing_earlier_samples(tmp_path):
    write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 3))
    source = DataSource(tmp_path, TABLE_LAYOUT)
    earlier_samples = source.read()
    write_backdated_file(tmp_path / "2024" / "old.TSV", make_csv_log(3, 5).replace(",", "\t"))
    assert source.read().x[:, 0].tolist() == [3, 4, 0, 1, 2]
    assert len(earlier_samples) == 3


@pytest.mark.parametrize("rows", [(5, 7), (5, 8), (5, 10)])
def test_rewritten_log_is_reread_from_start(tmp_path, rows):
    source = DataSource(write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 3)), TABLE_LAYOUT)
    source.read()
    write_backdated_file(tmp_path / "log.csv", make_csv_log(*rows))
    assert source.read().x[:, 0].tolist() == list(range(*rows))


@pytest.fixture
def mixed_directory(tmp_path):
    """Return a directory with a valid table, an invalid table, a file of another format and a README."""
    write_backdated_file(tmp_path / "good.csv", make_csv_log(0, 3))
    write_backdated_file(tmp_path / "bad.csv", "a,activity\n1,run\n")
    write_backdated_file(tmp_path / "old.csv.gz", "?")
    write_backdated_file(tmp_path / "README.md", "?")
    return tmp_path


def test_read_samples_raises_for_invalid_file(mixed_directory):
    with pytest.raises(DataError, match="has no column 'b c'"):
        read_samples(mixed_directory, TABLE_LAYOUT)


def test_source_skips_and_logs_invalid_file_until_it_is_corrected(mixed_directory, caplog):
    source = DataSource(mixed_directory, TABLE_LAYOUT)
    assert source.read().skipped == {"unreadable files": 1, "files of other kinds": 1}
    append_to_file(mixed_directory / "good.csv", make_csv_rows(3, 4))
    assert [error.summary for error in source.read().file_errors] == ["bad.csv has no column b c"]
    assert caplog.text.count("bad.csv") == 1
    write_backdated_file(mixed_directory / "bad.csv", make_csv_log(4, 5))
    assert len(source.read()) == 5
    assert not source.read().file_errors


def test_invalid_file_counts_as_incomplete_until_stable(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 2)), y=np.ones(2))
    (tmp_path / "b.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:100])
    source = DataSource(tmp_path, Layout())
    assert source.read().skipped == {"half-written files": 1}
    backdate_file(tmp_path / "b.npz")
    assert source.read().skipped == {"unreadable files": 1}


def test_table_requires_configured_columns(tmp_path):
    write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 3))
    for layout in (Layout(), Layout(label="activity")):
        with pytest.raises(DataError, match=r"Set \[data\] columns"):
            read_samples(tmp_path, layout)


def test_listing_includes_every_format_and_omits_hidden_files(tmp_path):
    names = ["a.npz", "b.x.npy", "c.csv.1", "cat/d.jpeg"]
    for name in [*names, ".e.csv", "f.txt", "~$c.csv"]:
        write_backdated_file(tmp_path / name, "")
    assert list_data_files(tmp_path) == [tmp_path / name for name in names]
    assert len(files.list_files(tmp_path)) == 5


def test_listing_stops_at_symlink_cycle(tmp_path):
    path = write_backdated_file(tmp_path / "cat" / "d.jpeg", "")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert list_data_files(tmp_path) == [path]
    assert list(files.list_files(tmp_path)) == [str(path)]


def test_custom_reader_gets_each_file_once_except_xy_arrays(tmp_path):
    write_backdated_file(tmp_path / "reader.py", READER_SOURCE)
    write_backdated_file(tmp_path / "data" / "a.bin", bytes([1, 2, 4, 5]))
    write_backdated_file(tmp_path / "data" / "notes.txt", "no samples")
    source = DataSource(tmp_path / "data", READER_LAYOUT, tmp_path)
    assert source.read().y.tolist() == [1, 0]
    write_backdated_file(tmp_path / "data" / "b.bin", bytes([7, 8]))
    np.savez(tmp_path / "data" / "c.npz", x=[[9, 9]], y=[0])
    assert source.read().x.tolist() == [[1, 2], [4, 5], [7, 8], [9, 9]]
    assert (tmp_path / "data" / ".calls").read_text().split() == ["a.bin", "b.bin"]
    write_backdated_file(tmp_path / "reader.py", READER_SOURCE.replace("% 2", "% 3"))
    assert source.read().y.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("code", "summary"),
    [
        (None, "it lacks the reader reader.py"),
        ("def load(path): ...", "reader.py has no function read"),
        ("import nothing_of_that_name", "reader.py, line 1, failed to load"),
        ("def read(path):\n    int(path.read_text())", "reader.py, line 2, failed on a.bin"),
        ("def read(path):\n    return [1, 2]", "reader.py did not return (x, y) for a.bin"),
        ("def read(path):\n    return [float('nan')], [1]", "a.bin: x is not finite in row 0"),
    ],
)
def test_custom_reader_error_summary_omits_data(tmp_path, code, summary):
    if code:
        write_backdated_file(tmp_path / "reader.py", code)
    with pytest.raises(DataError) as error_info:
        read_samples(write_backdated_file(tmp_path / "a.bin", "secret"), READER_LAYOUT, tmp_path)
    assert error_info.value.summary == summary


def test_custom_reader_is_loaded_only_from_code_directory(tmp_path, monkeypatch):
    write_backdated_file(tmp_path / "reader.py", READER_SOURCE)
    write_backdated_file(tmp_path / "a.bin", bytes(2))
    monkeypatch.chdir(tmp_path)
    for layout, code_directory in (
        (READER_LAYOUT, None),
        (Layout.model_construct(reader="../reader.py"), tmp_path / "code"),
    ):
        with pytest.raises(DataError, match="never sent to a device"):
            read_samples(tmp_path, layout, code_directory)
        (tmp_path / "code").mkdir(exist_ok=True)


@pytest.mark.parametrize("text", ["b c,a\n2,1\n\n,0\n4,3\n", "a,activity,b c\n1,,2\n\n0,run,\n3,swim,4\n"])
def test_inputs_ignore_labels_and_record_line_numbers(tmp_path, text):
    inputs = read_inputs(write_backdated_file(tmp_path / "log.csv", text), TABLE_LAYOUT)
    assert inputs.x.tolist() == [[1, 2], [3, 4]]
    assert inputs.skipped == {"missing cells": 1}
    assert list(inputs.source_locations) == ["log.csv:2", "log.csv:5"]


def test_inputs_are_read_from_windows_and_unlabelled_arrays(tmp_path):
    write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 3) + make_csv_rows(3, 6, "run"))
    np.save(tmp_path / "ready.npy", np.zeros((1, 2, 4)))
    inputs = read_inputs(tmp_path, TABLE_LAYOUT.copy_with(window=4))
    assert inputs.source_locations[:] == ["log.csv:5", "log.csv:7", "ready.npy[0]"]
    assert inputs.x.shape == (3, 2, 4)


def test_mapping_values_are_ordered_by_layout_columns():
    rows = [{"B_c": row, "A": f"{row},5", "other": None} for row in range(3)]
    assert convert_to_input_batch(rows[1], TABLE_LAYOUT).tolist() == [[1.5, 1]]
    assert convert_to_input_batch(rows, TABLE_LAYOUT.copy_with(window=2)).tolist() == [[[1.5, 2.5], [1, 2]]]


def test_array_input_is_not_copied():
    array = np.ones((1, 2))
    assert convert_to_input_batch(array, TABLE_LAYOUT) is array


@pytest.mark.parametrize(
    ("values", "layout", "message"),
    [
        ({"a": 1}, TABLE_LAYOUT, "no value for 'b c'"),
        ({"a": 1, "b c": None}, TABLE_LAYOUT, "finite number"),
        ({"a": 1, "A": 2, "b c": 3}, TABLE_LAYOUT, "twice"),
        ([{"a": 1, "b c": 2}], TABLE_LAYOUT.copy_with(window=2), "expected at least 2"),
        ({"a": 1}, Layout(), "Pass an array"),
        ([[1], [2, 3]], TABLE_LAYOUT, "one shape"),
        ([], TABLE_LAYOUT, "empty"),
    ],
)
def test_invalid_input_values_are_rejected(values, layout, message):
    with pytest.raises(DataError, match=message):
        convert_to_input_batch(values, layout)
