"""Tests that a line truncated by a power failure is skipped and counted, and that a complete line is read."""

import pytest

from model_runtime.layout import Layout
from model_runtime.readers import read_samples
from tests.support.data_files import write_backdated_file

VALUE_LAYOUT = Layout(columns=("v",))
PRESSURES = ["1013.2", "1013.25", "1014", "1012.5"] * 5
ONE_TRUNCATED_LINE = {"half-written lines": 1}


def read_cells(tmp_path, cells, layout=VALUE_LAYOUT, ending=""):
    """Read a stable table whose last column `v` contains `cells`."""
    rows = [f"{index},{cell}" for index, cell in enumerate(cells)]
    return read_samples(write_backdated_file(tmp_path / "log.csv", "\n".join(["t,v", *rows]) + ending), layout)


@pytest.mark.parametrize(
    ("preceding_cells", "last_cell"),
    [
        (PRESSURES, "10"),
        (PRESSURES, "1013"),
        (PRESSURES, "1013."),
        (PRESSURES, "1013.2"),
        (["1013", "1014"], "101"),
        (["998", "999"], "100"),
        (["3", "12", "7"], "1"),
        (["-1013", "-1014"], "-10"),
        (["007", "012"], "00"),
        (["1.25e-10", "1.5e-10"], "1.25e-1"),
        (["1.2345678912e-05", "2.2345678912e-05"], "1.2345678912"),
    ],
)
def test_last_number_that_could_be_a_prefix_is_skipped(tmp_path, preceding_cells, last_cell):
    samples = read_cells(tmp_path, [*preceding_cells, last_cell])
    assert (len(samples), samples.skipped) == (len(preceding_cells), ONE_TRUNCATED_LINE)


@pytest.mark.parametrize(
    ("preceding_cells", "last_cell", "expected"),
    [
        (PRESSURES, "1013.75", 1013.75),
        (PRESSURES, "10.25", 10.25),
        (["5.1", "4.9"], "0.3", 0.3),
        (["1013", "1014"], "998", 998),
        (["0", "1", "9"], "1", 1),
        (["3", "12", "7"], "2", 2),
        (["3", "12", "7"], "0", 0),
        (["5", "4"], "3", 3),
        (["0.12345678901234568", "0.5"], "0.123456789012", 0.123456789012),
        (["false", "true"], "true", 1),
    ],
)
def test_last_number_that_cannot_be_a_prefix_is_kept(tmp_path, preceding_cells, last_cell, expected):
    samples = read_cells(tmp_path, [*preceding_cells, last_cell])
    assert (samples.x[-1, 0], samples.skipped) == (pytest.approx(expected), {})


def test_last_label_that_begins_a_recent_label_is_skipped(tmp_path):
    layout = Layout(columns=("t",), label="v", classes=("walk", "walk fast"))
    samples = read_cells(tmp_path, ["walk", "walk fast", "walk"], layout)
    assert (samples.y.tolist(), samples.skipped) == ([0, 1], ONE_TRUNCATED_LINE)


def test_line_break_makes_an_ambiguous_last_number_complete(tmp_path):
    assert read_cells(tmp_path, [*PRESSURES, "1013"], ending="\n").x[-1, 0] == 1013


@pytest.mark.parametrize("following_cells", [[], PRESSURES])
def test_truncated_number_followed_by_a_line_break_is_skipped(tmp_path, following_cells):
    samples = read_cells(tmp_path, [*PRESSURES, "10", *following_cells], ending="\n")
    assert (samples.x.min(), samples.skipped) == (1012.5, ONE_TRUNCATED_LINE)


def test_no_window_crosses_a_truncated_line(tmp_path):
    samples = read_cells(tmp_path, [*PRESSURES, "10", *PRESSURES], VALUE_LAYOUT.copy_with(window=20, stride=1), "\n")
    assert len(samples) == 2


@pytest.mark.parametrize("cells", [[*PRESSURES, "20", *PRESSURES], ["1", *["10"] * 12, "1", "10"]])
def test_outlier_or_recurring_value_is_kept(tmp_path, cells):
    assert len(read_cells(tmp_path, cells, ending="\n")) == len(cells)


def test_frequent_isolated_prefix_is_kept(tmp_path):
    link_speeds = [*["100"] * 12, "10"] * 3
    assert len(read_cells(tmp_path, link_speeds, ending="\n")) == len(link_speeds)


@pytest.mark.parametrize(
    ("baseline", "spikes"), [(["150", "180.5"], ["2400", "1162.5", "1900"]), (["1", "1"], ["11", "11", "11"])]
)
def test_spike_among_other_spikes_is_not_a_concatenation(tmp_path, baseline, spikes):
    cells = [cell for spike in spikes for cell in (*baseline * 6, spike)]
    samples = read_samples(write_backdated_file(tmp_path / "log.csv", "\n".join(["v", *cells, ""])), VALUE_LAYOUT)
    assert (len(samples), samples.skipped) == (len(cells), {})


def test_truncated_decimals_before_a_repeated_header_are_skipped(tmp_path):
    samples = read_samples(
        write_backdated_file(tmp_path / "log.csv", "t,v\n" + "1,0.75\n" * 10 + "1,0.\nt,v\n1,0.75\n"), VALUE_LAYOUT
    )
    assert (samples.x[:, 0].tolist(), samples.skipped) == ([0.75] * 11, ONE_TRUNCATED_LINE)


@pytest.mark.parametrize(
    ("row", "truncated_line", "skipped"),
    [("1,{}\n", "1,10", {"damaged lines": 1}), ("{},1\n", "10", ONE_TRUNCATED_LINE)],
)
def test_truncated_line_continued_by_the_next_row_is_skipped(tmp_path, row, truncated_line, skipped):
    rows = "".join(map(row.format, PRESSURES))
    header = row.replace("1", "t").format("v")
    samples = read_samples(
        write_backdated_file(tmp_path / "log.csv", header + rows + truncated_line + rows), VALUE_LAYOUT
    )
    assert (samples.x.min(), samples.x.max(), samples.skipped) == (1012.5, 1014, skipped)
