"""Prints a skew report."""

import math
import sys

import numpy as np
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from covey.splits.skew_report import METRIC_TITLES, DeviceSkew, SkewReport

_MAX_ROW_COUNT = 20
_MAX_BAR_COUNT = 32
_BAR_CHARACTERS = "·▁▂▃▄▅▆▇█"
_METRIC_DESCRIPTIONS = {
    "emd": "labels; 0 to 2",
    "total_variation": "labels; 0 to 1",
    "wasserstein": "features; in the units of x",
    "gamma": "loss of one linear model, over one each",
    "weight_divergence": "one averaged round against central training",
}


def print_skew_report(report: SkewReport) -> None:
    console = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 120)
    # The rows span the whole fleet, because a split's devices vary with their index.
    indices = np.unique(np.linspace(0, len(report.devices) - 1, _MAX_ROW_COUNT).round().astype(int))
    shown_devices = [report.devices[index] for index in indices]
    console.print(Text(report.headline, "bold"), "", _build_device_table(shown_devices), sep="\n")
    if len(shown_devices) < len(report.devices):
        console.print(f"and {len(report.devices) - len(shown_devices):,} more", style="dim")
    console.print("", _build_metric_table(report), sep="\n")
    if report.subsample.samples < report.samples:
        console.print(
            f"Features and weights were measured on {report.subsample.samples:,} random samples from "
            f"{report.subsample.devices} devices.",
            style="dim",
        )
    if report.picture:
        console.print(f"\nWrote {report.picture}.", soft_wrap=True)


def _build_device_table(devices: list[DeviceSkew]) -> Table:
    table = Table(Column("device", overflow="fold"), Column("samples", justify="right"), box=None, pad_edge=False)
    if counts := devices[0].class_counts:
        table.add_column("EMD", justify="right")
        heading = " ".join(map(str, range(len(counts)))) if len(counts) <= 10 else f"classes 0 to {len(counts) - 1}"
        table.add_column(heading, no_wrap=True)
    for device in devices:
        cells: list[RenderableType] = [device.name, f"{device.samples:,}"]
        if device.class_counts:
            cells += [f"{device.emd:.2f}", Text(_format_sparkline(device.class_counts), "blue")]
        table.add_row(*cells)
    return table


def _format_sparkline(counts: list[int]) -> str:
    """Return one bar per class, or per range of classes, proportional to its share. A dot means no samples."""
    cells = np.add.reduceat(counts, range(0, len(counts), math.ceil(len(counts) / _MAX_BAR_COUNT)))
    separator = " " if len(cells) <= _MAX_BAR_COUNT // 2 else ""
    return separator.join(_BAR_CHARACTERS[math.ceil((len(_BAR_CHARACTERS) - 1) * cell / cells.sum())] for cell in cells)


def _build_metric_table(report: SkewReport) -> Table:
    value_columns = [Column(title, justify="right", no_wrap=True) for title in ("value", "if shuffled")]
    table = Table(Column("measure", no_wrap=True), *value_columns, Column("", style="dim"), box=None, pad_edge=False)
    for name, title in METRIC_TITLES.items():
        values = (getattr(metrics, name) for metrics in (report, report.if_shuffled))
        description = report.not_measured.get(name, _METRIC_DESCRIPTIONS[name])
        table.add_row(title, *("-" if value is None else f"{value:.3g}" for value in values), description)
    return table
