"""Tests inferring a layout from sample data."""

import numpy as np
import pytest
from PIL import Image

from model_runtime.data import DataError
from model_runtime.layout import Layout
from model_runtime.readers import infer_layout, read_samples, survey
from model_runtime.readers.layout_inference import AmbiguousLabelError
from tests.support.data_files import TABLE_LAYOUT, make_csv_log, write_backdated_file


def write_table(path, row_count=40, **columns):
    rows = (";".join(str(format_cell(row)) for format_cell in columns.values()) for row in range(row_count))
    return write_backdated_file(
        path / "sample.csv", "Exported; by hand\n\n" + "\n".join([";".join(columns), *rows]) + "\n"
    )


def format_noisy_value(row):
    return f"{row * 7 % 11},5"


def test_columns_come_from_the_first_file_and_classes_from_all(tmp_path):
    first_path = write_backdated_file(
        tmp_path / "test.csv", "id,b,time,note,a,activity\n1,5,0.1,x,6,walk\n2,6,0.2,y,7,n/a\n"
    )
    write_backdated_file(tmp_path / "pi" / "log.csv", "a;b;ACTIVITY\n1;2;WALK\n1;2;None\n1;2;climb\n1;2;cli")
    layout = survey([tmp_path / "absent.csv", first_path, tmp_path / "pi"], Layout(label="activity"))
    assert layout == Layout(columns=("b", "a"), label="activity", classes=("climb", "None", "walk"))
    assert Layout.model_validate_json(layout.model_dump_json()) == layout == survey([first_path], layout)


def test_configured_fields_are_preserved(tmp_path):
    assert (
        survey([write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 3, "swim"))], TABLE_LAYOUT) == TABLE_LAYOUT
    )


def test_windowed_regression_infers_time_column_and_last_row_label(tmp_path):
    path = write_table(tmp_path, Timestamp=lambda row: row * 20, a=format_noisy_value, load=format_noisy_value)
    layout = survey([path], Layout(label="load", window=4))
    assert (layout.columns, layout.time, layout.classes, layout.window_label) == (("a",), "Timestamp", (), "last")


def test_images_determine_classes_size_and_mode(tmp_path):
    for name in ("one/10", "one/Cat", "two/cat", "two/9"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (20, 10)).save(tmp_path / name / "a.png")
    layout = survey([tmp_path / "one", tmp_path / "two"], Layout())
    assert layout == Layout(classes=("9", "10", "Cat"), image_size=(10, 20), image_mode="grey")
    Image.new("RGB", (640, 480)).save(tmp_path / "two" / "cat" / "b.jpg")
    assert infer_layout(tmp_path / "two") == Layout(classes=("9", "cat"), image_size=(64, 64), image_mode="rgb")
    assert infer_layout(tmp_path / "two", own_target=True).has_input_as_target


def test_arrays_take_precedence_over_tables(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1], y=[1])
    write_backdated_file(tmp_path / "notes.csv", make_csv_log(0, 3))
    assert infer_layout(tmp_path) == Layout()


def test_ids_counters_and_text_are_not_features(tmp_path, caplog):
    columns = {
        "": str,
        "userId": lambda row: row % 3,
        "tick": str,
        "T": format_noisy_value,
        "note": lambda row: f"n{row}",
    }
    path = write_table(
        tmp_path,
        **columns,
        fault=lambda row: "ERR" if row == 3 else format_noisy_value(row),
        kind=lambda row: "ab"[row % 2],
    )
    caplog.set_level("INFO")
    assert infer_layout(path) == Layout(columns=("T", "fault"), label="kind", classes=("a", "b"))
    assert all(name in caplog.text for name in ("'userId'", "'tick'", "'note'"))


@pytest.mark.parametrize(
    ("time", "time_format"),
    [(lambda row: row * 20, None), (lambda row: f"31/01/2024 {row // 60}:{row % 60:02d}", "%d/%m/%Y %H:%M")],
)
def test_log_with_long_label_runs_gets_windows(tmp_path, time, time_format):
    path = write_table(
        tmp_path, 600, time=time, x=format_noisy_value, y=format_noisy_value, state=lambda row: "ab"[row // 40 % 2]
    )
    layout = infer_layout(path)
    assert (layout.columns, layout.time, layout.time_format) == (("x", "y"), "time", time_format)
    assert read_samples(path, layout).x.shape[1:] == (2, 16)


def test_log_with_alternating_labels_gets_no_windows(tmp_path):
    layout = infer_layout(write_table(tmp_path, 600, time=str, a=format_noisy_value, label=lambda row: row % 2 * 2 - 1))
    assert (layout.columns, layout.window, layout.classes) == (("a",), None, ("-1", "1"))


def test_columns_that_pandas_numbered_are_features(tmp_path):
    path = write_backdated_file(tmp_path / "frame.csv", ",0,1,label\n0,0.5,0.25,1\n1,0.75,0.5,0\n")
    assert infer_layout(path) == Layout(columns=("0", "1"), label="label")


def test_ambiguous_label_error_lists_candidates(tmp_path):
    path = write_table(tmp_path, a=format_noisy_value, b=format_noisy_value)
    with pytest.raises(AmbiguousLabelError, match="--label: a, b"):
        infer_layout(path)


def test_missing_label_column_is_rejected(tmp_path):
    with pytest.raises(DataError, match="no column 'c'"):
        infer_layout(write_table(tmp_path, a=format_noisy_value, b=format_noisy_value), "c")


def test_configured_label_matches_column_in_any_case(tmp_path):
    assert infer_layout(write_table(tmp_path, a=format_noisy_value, b=format_noisy_value), "B") == Layout(
        columns=("a",), label="b"
    )


def test_own_target_makes_every_column_a_feature(tmp_path):
    assert infer_layout(write_table(tmp_path, a=format_noisy_value, b=format_noisy_value), own_target=True) == Layout(
        columns=("a", "b")
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("a.xlsx", "?", "Convert it"), ("a.csv", "a,label\n", "no rows"), ("a.csv", "1,2,a\n3,4,b\n", "no header")],
)
def test_unusable_sample_is_rejected(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        infer_layout(write_backdated_file(tmp_path / name, text))


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
@pytest.mark.parametrize(
    "text", ["Title\nheat \xb0C,label\n1,on\n2,off\n", "heat,label\n" + "1,on\n" * 99 + "2,\xd6l\n" * 2]
)
def test_feature_or_class_name_in_another_encoding_is_rejected(tmp_path, text, encoding):
    with pytest.raises(DataError, match="not UTF-8"):
        infer_layout(write_backdated_file(tmp_path / "log.csv", text.encode(encoding)))


def test_corrupt_label_is_not_a_class(tmp_path):
    path = write_backdated_file(tmp_path / "log.csv", b"a,label\n1,on\n2,o\xff\n3,off\n")
    assert infer_layout(path).classes == ("off", "on")


def test_column_name_may_contain_line_break(tmp_path):
    (path := tmp_path / "log.csv").write_text('"heat\n(C)","wind\n(m/s)",state\n1.5,2.5,on\n3.5,4.5,off\n')
    layout = survey([path], Layout(label="state"))
    assert layout.columns == ("heat (C)", "wind (m/s)")
    assert read_samples(path, layout).x[:].tolist() == [[1.5, 2.5], [3.5, 4.5]]


@pytest.mark.parametrize("header", ["# faults,a,b", "a,# faults,b"])
def test_label_name_may_start_with_comment_marker(tmp_path, header):
    path = write_backdated_file(tmp_path / "log.csv", f"{header}\n1,5,2\n4,3,9\n2,8,7\n")
    assert survey([path], Layout(label="# faults")).columns == ("a", "b")
    assert infer_layout(path, "# faults").columns == ("a", "b")
