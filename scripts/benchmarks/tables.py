"""Renders results as Markdown, for the terminal and for docs/benchmarks.md."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from scripts.benchmarks.results import COVEY, Row, SuiteResult

_SUITE_BLOCK = re.compile(r"(<!-- benchmark: (?P<suite>\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_number(value: float) -> str:
    """Return `value` with three significant digits, or as an integer from 100 upwards."""
    if value == math.inf:
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_cell(values: Sequence[float]) -> str:
    """Return the median of `values`, followed by their range unless both bounds format identically."""
    if not values:
        return ""
    median = format_number(statistics.median(values))
    minimum = format_number(min(values))
    maximum = format_number(max(values))
    return median if minimum == maximum else f"{median} ({minimum} to {maximum})"


def compute_ratio(row: Row) -> float | None:
    """Return the ratio of the medians, above 1 where Covey is better, or `None` if either is missing or zero."""
    if row.comparison is None:
        return None
    covey_median = _compute_median(row, COVEY)
    baseline_median = _compute_median(row, row.comparison.baseline)
    if not covey_median or not baseline_median:
        return None
    return covey_median / baseline_median if row.comparison.higher_is_better else baseline_median / covey_median


def format_target(row: Row) -> str:
    """Return the row's target, followed by whether it is met if the required values exist."""
    if row.comparison is None:
        return ""
    if row.comparison.min_ratio is not None:
        target = f"{row.comparison.min_ratio:g}x"
        ratio = compute_ratio(row)
        is_met = None if ratio is None else ratio >= row.comparison.min_ratio
    elif row.comparison.max_value is not None:
        target = f"at most {row.comparison.max_value:,g}"
        median = _compute_median(row, COVEY)
        is_met = None if median is None else median <= row.comparison.max_value
    else:
        return ""
    if is_met is None:
        return target
    return f"{target}: met" if is_met else f"{target}: **missed**"


def render_table(title: str, rows: Sequence[Row]) -> str:
    """Return a Markdown table with `title` above the labels. A column that is empty in every row is omitted."""
    columns = {
        name: [format_cell(_get_values(row, name)) for row in rows]
        for name in dict.fromkeys(name for row in rows for name in row.values)
    }
    columns["Ratio"] = ["" if ratio is None else f"{ratio:.2f}x" for ratio in map(compute_ratio, rows)]
    columns["Target"] = [format_target(row) for row in rows]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    labels = [row.label for row in rows]
    lines = [[title, *columns], ["---"] * (1 + len(columns)), *zip(labels, *columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def render_result(result: SuiteResult) -> str:
    """Return the tables of `result`, its failures, and a paragraph on how it was measured."""
    titles = dict.fromkeys(row.table for row in result.rows)
    blocks = [render_table(title, [row for row in result.rows if row.table == title]) for title in titles]
    blocks += [f"**Failed:** {failure}" for failure in result.failures]
    sentences = [f"`{result.command}`, on {result.date} at commit {result.commit}."]
    if result.seeds:
        sentences.append(f"Seeds: {', '.join(map(str, result.seeds))}.")
    sentences.append(f"{result.machine}.")
    sentences.append(", ".join(f"{name} {version}" for name, version in result.versions.items()) + ".")
    return "\n\n".join([*blocks, f"<sub>{' '.join(sentences)}</sub>"])


def render_page(page: str, results_directory: Path) -> str:
    """Return `page` with the text between each pair of markers regenerated from `results_directory`/SUITE.json."""

    def render_block(match: re.Match[str]) -> str:
        result_file = results_directory / f"{match['suite']}.json"
        if result_file.exists():
            content = render_result(SuiteResult.model_validate_json(result_file.read_bytes()))
        else:
            content = f"`scripts/benchmark {match['suite']}`: not measured."
        return f"{match[1]}\n{content}\n\n{match[3]}"

    return _SUITE_BLOCK.sub(render_block, page)


def _get_values(row: Row, column: str) -> list[float]:
    return [math.inf if value is None else value for value in row.values.get(column, [])]


def _compute_median(row: Row, column: str) -> float | None:
    values = _get_values(row, column)
    return statistics.median(values) if values else None
