"""Merging measurements into rows, and rendering them."""

import math
import re

import pytest

from scripts.benchmarks.paths import PAGE_FILE, RESULTS_DIRECTORY
from scripts.benchmarks.registry import SUITES
from scripts.benchmarks.results import COVEY, Comparison, Measurement, Row, SuiteResult, merge_measurements
from scripts.benchmarks.tables import compute_ratio, format_cell, format_target, render_page, render_table


def create_row(covey_values, baseline_values, **comparison):
    values = {COVEY: covey_values, "Flower": baseline_values}
    return Row(label="Seconds", values=values, comparison=Comparison(baseline="Flower", **comparison))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([9, 1, 2], "2 (1 to 9)"),
        ([1, 2], "1.5 (1 to 2)"),
        ([86.61, 86.62], "86.6"),
        ([12345.6], "12,346"),
        ([0.001234], "0.00123"),
        ([5, math.inf, 7], "7 (5 to never)"),
        ([5, math.inf, math.inf], "never (5 to never)"),
    ],
)
def test_cell_shows_median_and_range(values, expected):
    assert format_cell(values) == expected


@pytest.mark.parametrize(("higher_is_better", "expected"), [(False, 8 / 2), (True, 2 / 8)])
def test_ratio_of_medians_exceeds_one_where_covey_is_better(higher_is_better, expected):
    assert compute_ratio(create_row([1, 2, 30], [7, 8, 100], higher_is_better=higher_is_better)) == expected


@pytest.mark.parametrize(
    ("baseline_values", "target", "expected"),
    [
        ([6], {"min_ratio": 3}, "3x: met"),
        ([5.9], {"min_ratio": 3}, "3x: **missed**"),
        ([], {"min_ratio": 3}, "3x"),
        ([], {"max_value": 2}, "at most 2: met"),
        ([], {"max_value": 0}, "at most 0: **missed**"),
    ],
)
def test_target_is_checked_against_medians(baseline_values, target, expected):
    assert format_target(create_row([1, 2, 30], baseline_values, **target)) == expected


def test_table_merges_seeds_and_leaves_unmeasured_cells_empty():
    measurements = [
        Measurement("fedavg", {"Seconds": 30}),
        Measurement("default", {"Seconds": 3, "MB": 5}),
        Measurement("fedavg", {"Seconds": 50}),
    ]
    assert render_table("Method", merge_measurements(measurements)).splitlines() == [
        "| Method | Seconds | MB |",
        "| --- | --- | --- |",
        "| fedavg | 40 (30 to 50) |  |",
        "| default | 3 | 5 |",
    ]


def test_nan_is_rejected():
    with pytest.raises(ValueError, match="'Seconds' of row 'fedavg'"):
        merge_measurements([Measurement("fedavg", {"Seconds": math.nan})])


def test_page_blocks_are_replaced_from_json(tmp_path):
    rows = merge_measurements([Measurement("fedavg", {"Seconds": math.inf})])
    result = SuiteResult(
        suite="a", command="run a", date="2027-01-08", commit="abc", machine="Pi", versions={"torch": "2"}, rows=rows
    )
    (tmp_path / "a.json").write_text(result.model_dump_json())
    blocks = [f"<!-- benchmark: {suite} -->\nstale\n<!-- end -->" for suite in "ab"]
    page = render_page("\nmethod\n".join(blocks), tmp_path)
    first_block, second_block = page.split("\nmethod\n")
    assert "stale" not in page
    assert "| fedavg | never |" in first_block
    assert "`run a`, on 2027-01-08 at commit abc. Pi. torch 2." in first_block
    assert "`scripts/benchmark b`: not measured." in second_block


def test_committed_page_matches_committed_results():
    page = PAGE_FILE.read_text()
    assert page == render_page(page, RESULTS_DIRECTORY), "Run `scripts/benchmark render`."


def test_page_has_one_block_for_each_suite():
    assert sorted(re.findall(r"<!-- benchmark: (\S+) -->", PAGE_FILE.read_text())) == sorted(SUITES)
