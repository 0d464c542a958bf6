"""The measurements that a suite yields, and the JSON document that stores them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import BaseModel

COVEY = "Covey"
"""The column that a `Comparison` compares with its baseline."""


class Comparison(BaseModel, frozen=True):
    """How a row's `COVEY` column is compared with its `baseline` column, and the target for the medians."""

    baseline: str
    higher_is_better: bool = False
    min_ratio: float | None = None
    max_value: float | None = None


@dataclass(frozen=True)
class Measurement:
    """One value for each of some columns of a row. `math.inf` means that a threshold was never reached."""

    label: str
    values: Mapping[str, float]
    table: str = ""
    comparison: Comparison | None = None


class Row(BaseModel):
    """All values measured for `label`, by column, in the order of the seeds. `None` stands for `math.inf`."""

    label: str
    values: dict[str, list[float | None]]
    table: str = ""
    comparison: Comparison | None = None


class SuiteResult(BaseModel):
    suite: str
    command: str
    date: str
    commit: str
    machine: str
    versions: dict[str, str]
    seeds: list[int] = []
    case_patterns: list[str] = []
    """The values of `--case`. If there are none, every case was run."""
    failures: list[str] = []
    rows: list[Row] = []


def merge_measurements(measurements: Iterable[Measurement]) -> list[Row]:
    """Return one row for each table and label, in order of first appearance."""
    rows: dict[tuple[str, str], Row] = {}
    for measurement in measurements:
        empty_row = Row(label=measurement.label, values={}, table=measurement.table, comparison=measurement.comparison)
        row = rows.setdefault((measurement.table, measurement.label), empty_row)
        for column, value in measurement.values.items():
            if math.isnan(value):
                raise ValueError(f"Column {column!r} of row {row.label!r} is NaN; expected a number or math.inf.")
            row.values.setdefault(column, []).append(None if value == math.inf else float(value))
    return list(rows.values())
