"""Plots a skew report: each device's class distribution, sample count and EMD."""

import io
import warnings

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from covey.splits.skew_report import METRIC_TITLES, DeviceSkew, SkewReport
from model_runtime.data import Array

_MAX_NAMED_DEVICE_COUNT = 40
_MAX_COLUMN_COUNT = 500
_MAX_ANNOTATED_GRID_SIZE = 16
_MAX_NAME_LENGTH = 20
_BAR_COLOUR = "#3b7dba"


def render_skew_plot(report: SkewReport) -> bytes:
    """Return the plot of `report` as PNG data."""
    # The user's matplotlib style could require TeX, and a device name may contain glyphs that the font lacks.
    with matplotlib.style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        buffer = io.BytesIO()
        _build_figure(report).savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def _build_figure(report: SkewReport) -> Figure:
    has_classes = report.emd is not None
    show_names = len(report.devices) <= _MAX_NAMED_DEVICE_COUNT
    devices = report.devices if show_names else sorted(report.devices, key=_get_sort_key)
    figure = Figure((9, 6.5 if has_classes else 3.5), layout="constrained")
    heights = [4, 1, 1] if has_classes else [1]
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    if has_classes:
        _draw_classes(figure, panels[0], np.array([device.class_counts for device in devices]))
        _draw_bars(panels[1], "EMD", np.array([device.emd for device in devices]), y_max=2)
    _draw_bars(panels[-1], "samples", np.array([device.samples for device in devices]))
    if show_names:
        names = [_truncate_name(device.name) for device in devices]
        panels[-1].set_xticks(np.arange(len(names)) + 0.5, names, rotation=45, ha="right", parse_math=False)
    else:
        sort_description = "main class and its share" if has_classes else "size"
        averaging_note = "; adjacent devices are averaged" if len(devices) > _MAX_COLUMN_COUNT else ""
        panels[-1].set_xlabel(f"devices, in order of {sort_description}{averaging_note}")
    values = ((title, getattr(report, name)) for name, title in METRIC_TITLES.items())
    panels[0].set_title("     ".join(f"{title} {value:.3g}" for title, value in values if value is not None), size=10)
    figure.suptitle(report.headline, weight="bold")
    return figure


def _get_sort_key(device: DeviceSkew) -> tuple[float, ...]:
    """Return a key that sorts similar devices together, so that the pattern of a large fleet stays visible."""
    if device.class_counts is None:
        return (-device.samples,)
    counts = np.array(device.class_counts)
    main_class, *second_class = np.argsort(-counts, kind="stable")[:2].tolist()
    return (main_class, -round(counts[main_class] / counts.sum(), 1), *second_class)


def _draw_classes(figure: Figure, axes: Axes, counts: Array) -> None:
    device_count, class_count = counts.shape
    shares = counts / counts.sum(axis=1, keepdims=True)
    # The square root keeps a rare class visibly different from a missing one.
    norm = PowerNorm(0.5, 0, 1)
    image = axes.imshow(
        _downsample(shares).T,
        "Blues",
        norm,
        aspect="auto",
        extent=(0, device_count, class_count - 0.5, -0.5),
        interpolation="none",
    )
    figure.colorbar(image, ax=axes, label="share of the device's labels", pad=0.02, ticks=[0, 0.1, 0.25, 0.5, 1])
    axes.set_ylabel("class")
    axes.yaxis.set_major_locator(MaxNLocator(_MAX_ANNOTATED_GRID_SIZE, integer=True))
    if max(device_count, class_count) <= _MAX_ANNOTATED_GRID_SIZE:
        for device, label in np.argwhere(counts).tolist():
            colour = "white" if shares[device, label] > 0.35 else "black"
            axes.text(device + 0.5, label, str(counts[device, label]), ha="center", va="center", size=8, color=colour)


def _draw_bars(axes: Axes, label: str, values: Array, y_max: float | None = None) -> None:
    if len(values) <= _MAX_NAMED_DEVICE_COUNT:
        axes.bar(np.arange(len(values)) + 0.5, values, color=_BAR_COLOUR)
    else:
        heights = _downsample(values)
        axes.stairs(heights, np.linspace(0, len(values), len(heights) + 1), fill=True, color=_BAR_COLOUR)
    axes.set(ylabel=label, xlim=(0, len(values)), ylim=(0, y_max))
    axes.spines[["top", "right"]].set_visible(False)


def _downsample(values: Array) -> Array:
    """Average adjacent rows of `values`, so that at most `_MAX_COLUMN_COUNT` remain."""
    edges = np.linspace(0, len(values), min(len(values), _MAX_COLUMN_COUNT) + 1).round().astype(int)
    return np.array([group.mean(axis=0) for group in np.split(values, edges[1:-1])])


def _truncate_name(name: str) -> str:
    half = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
