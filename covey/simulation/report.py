"""Writes a method comparison as a Markdown table, a CSV file and a plot."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from coordinator.state.checkpoint import EVALUATION_COLUMNS, EvaluationRecord
from coordinator.state.forgetting import should_report_forgetting
from covey.simulation.comparison_results import MedianRange, MethodComparison, MethodResult
from fleet_protocol.csv_escaping import escape_csv_formula

_COST_GETTERS: dict[str, Callable[[EvaluationRecord], float]] = {
    "virtual seconds": lambda record: record.seconds,
    "megabytes, up and down": lambda record: (record.bytes_up + record.bytes_down) / 1e6,
}
_LINE_STYLES = ("-", "--", ":")
_EMPTY_CELL = "-"

MetricGetter = Callable[[EvaluationRecord], float | None]


def build_table_rows(comparison: MethodComparison) -> list[list[str]]:
    """Return the header and one row per method. A cell is the median over the seeds, with the range in brackets."""
    target_suffix = f" to {100 * comparison.mark:.4g}%" if comparison.mark else ""
    final_columns = _build_final_columns(comparison)
    rows = [["method", f"seconds{target_suffix}", f"MB{target_suffix}", "versions", "updates", *final_columns]]
    for row_index, result in enumerate(comparison.methods):
        counts = [_format_value(value_range.median, "{:.0f}") for value_range in (result.versions, result.updates)]
        costs = [_format_range(result.seconds, "{:.1f}"), _format_range(result.bytes, "{:.1f}", 1e6), *counts]
        rows.append([result.method, *costs, *(cells[row_index] for cells in final_columns.values())])
    return rows


def build_table_note(comparison: MethodComparison) -> str | None:
    if not any(result.personal_loss or result.personal_accuracy for result in comparison.methods):
        return None
    note = "Personal, global and worst tenth are on the devices' held-out samples."
    local_model_methods = [result.method for result in comparison.methods if result.own_models]
    if local_model_methods and comparison.mark and comparison.has_test_set:
        note += f" So is the mark for {', '.join(local_model_methods)}, with no global model to test."
    return note


def _has_accuracy(comparison: MethodComparison) -> bool:
    return any(result.accuracy.median is not None for result in comparison.methods)


def _build_final_columns(comparison: MethodComparison) -> dict[str, list[str]]:
    """Return the columns of final metrics by title, omitting those for which no method has a value."""
    methods = comparison.methods
    metric, template = ("accuracy", "{:.1%}") if _has_accuracy(comparison) else ("loss", "{:.4g}")

    def format_column(
        field: str, template: str, is_applicable: Callable[[MethodResult], bool] = bool, unit: float = 1
    ) -> list[str]:
        ranges = [getattr(result, field) if is_applicable(result) else None for result in methods]
        return [_format_range(value_range, template, unit) if value_range else _EMPTY_CELL for value_range in ranges]

    columns = {
        f"last {metric}": format_column(
            metric, template, lambda result: comparison.has_test_set and not result.own_models
        ),
        f"personal {metric}": format_column(f"personal_{metric}", template),
        f"global {metric}": format_column(f"global_{metric}", template),
        f"robust {metric}": format_column(f"robust_{metric}", template),
        "worst tenth": format_column("worst_tenth", "{:.1%}"),
    }
    if any(result.forgetting and should_report_forgetting(result.forgetting.high) for result in methods):
        columns["forgetting, points"] = format_column("forgetting", "{:.1f}", unit=0.01)
    return {title: column for title, column in columns.items() if set(column) != {_EMPTY_CELL}}


def write_comparison_report(comparison: MethodComparison, output_directory: Path) -> list[Path]:
    table_path = output_directory / "table.md"
    scores_path = output_directory / "scores.csv"
    plot_path = output_directory / "accuracy.png"
    header, *rows = build_table_rows(comparison)
    lines = [header, ["---"] * len(header), *rows]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    note = build_table_note(comparison)
    table_path.write_text(f"{text}\n{note}\n" if note else text, encoding="utf-8")
    with scores_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["method", "seed", *EVALUATION_COLUMNS])
        writer.writeheader()
        for trial in comparison.trials:
            name = escape_csv_formula(trial.method)
            writer.writerows({"method": name, "seed": trial.seed, **record.to_row()} for record in trial.scores)
    plot_comparison(comparison).savefig(plot_path, dpi=130)
    return [table_path, scores_path, plot_path]


def plot_comparison(comparison: MethodComparison, title: str | None = None) -> Figure:
    metric_getters = _build_metric_getters(comparison)
    figure = Figure(figsize=(10, 1.2 + 3.2 * len(metric_getters)), layout="constrained")
    grid = figure.subplots(len(metric_getters), len(_COST_GETTERS), sharey="row", squeeze=False)
    for panels, (name, get_metric) in zip(grid, metric_getters.items(), strict=True):
        for axes, (label, get_cost) in zip(panels, _COST_GETTERS.items(), strict=True):
            for method_index, result in enumerate(comparison.methods):
                if not (result.own_models and name.startswith("test")):
                    _draw_method(axes, comparison, result.method, method_index, get_cost, get_metric)
            axes.set(xscale="log", xlabel=label)
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            if comparison.mark:
                axes.axhline(comparison.mark, color="0.35", linewidth=0.8, linestyle=":")
        panels[0].set_ylabel(name)
        if _has_accuracy(comparison):
            panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    lines_by_label = {line.get_label(): line for axes in grid[:, 0] for line in axes.get_legend_handles_labels()[0]}
    legend = figure.legend(lines_by_label.values(), lines_by_label, loc="outside lower center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    seed_count = len(comparison.seeds)
    figure.suptitle(
        title or (f"Median and range of {seed_count} seeds" if seed_count > 1 else "One seed"), fontsize="medium"
    )
    return figure


def _build_metric_getters(comparison: MethodComparison) -> dict[str, MetricGetter]:
    """Return the metric that each row of panels plots, by its axis label."""
    metric = "accuracy" if _has_accuracy(comparison) else "loss"

    def get_held_out_metric(record: EvaluationRecord) -> float | None:
        values = (getattr(record, f"{scope}_{metric}") for scope in ("personal", "held_out"))
        return next((value for value in values if value is not None), None)

    metric_getters: dict[str, MetricGetter] = {}
    if comparison.has_test_set and not all(result.own_models for result in comparison.methods):
        metric_getters[f"test {metric}"] = lambda record: getattr(record, metric)
    if build_table_note(comparison):
        metric_getters[f"held-out {metric}, personal if any"] = get_held_out_metric
    return metric_getters or {f"held-out {metric}": get_held_out_metric}


def _draw_method(
    axes: Axes,
    comparison: MethodComparison,
    method: str,
    method_index: int,
    get_cost: Callable[[EvaluationRecord], float],
    get_metric: MetricGetter,
) -> None:
    trials = (trial for trial in comparison.trials if trial.method == method)
    points_by_trial = (
        [
            (get_cost(record), get_metric(record))
            for record in trial.scores
            if record.version and get_metric(record) is not None
        ]
        for trial in trials
    )
    curves = [np.array(points, float) for points in points_by_trial if points]
    if not curves:
        return
    # A shorter trial keeps its last score, up to the median of the trials' final costs.
    min_cost = max(1e-3, *(curve[0, 0] for curve in curves))
    max_cost = max(1e-3, np.median([curve[-1, 0] for curve in curves]))
    grid = np.geomspace(min_cost, max_cost, 300)
    values = [np.interp(grid, curve[:, 0], curve[:, 1]) for curve in curves]
    colour = f"C{method_index % 10}"
    style = _LINE_STYLES[method_index // 10 % len(_LINE_STYLES)]
    axes.fill_between(grid, np.min(values, 0), np.max(values, 0), color=colour, alpha=0.15, linewidth=0)
    # A curve of one point is invisible without a marker.
    marker = "o" if np.isclose(grid[0], grid[-1]) else ""
    axes.plot(grid, np.median(values, 0), style, color=colour, linewidth=1.6, marker=marker, label=method)


def _format_range(value_range: MedianRange, template: str, unit: float = 1) -> str:
    median, low, high = (
        _format_value(value, template, unit) for value in (value_range.median, value_range.low, value_range.high)
    )
    return median if low == high else f"{median} ({low} to {high})"


def _format_value(value: float | None, template: str, unit: float = 1) -> str:
    return "never" if value is None else template.format(value / unit)
