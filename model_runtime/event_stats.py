"""Statistics of a data log's events. An event is a maximal sequence of consecutive rows with the same label."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from model_runtime.layout import Layout
from model_runtime.names import format_name_list


@dataclass(frozen=True)
class EventStats:
    """The statistics of the events of one class. Lengths are in rows."""

    event_count: int
    max_length: int
    row_count: int
    short_row_count: int
    """The number of rows in events that are shorter than `[data] window`."""

    def __add__(self, other: "EventStats") -> "EventStats":
        return EventStats(
            event_count=self.event_count + other.event_count,
            max_length=max(self.max_length, other.max_length),
            row_count=self.row_count + other.row_count,
            short_row_count=self.short_row_count + other.short_row_count,
        )


def merge_event_stats(stats_by_log: Iterable[Mapping[int, EventStats]]) -> dict[int, EventStats]:
    merged: dict[int, EventStats] = {}
    for stats_by_label in stats_by_log:
        for label, stats in stats_by_label.items():
            merged[label] = merged[label] + stats if label in merged else stats
    return merged


def describe_classes_without_windows(stats_by_class: Mapping[int, EventStats], source: str, layout: Layout) -> str:
    names = {label: layout.classes[label] if layout.classes else str(label) for label in stats_by_class}
    details = format_name_list(
        f"{names[label]} (longest event: {stats.max_length} rows)" for label, stats in stats_by_class.items()
    )
    if layout.window_label == "last":
        hint = "Lower [data] stride or window"
    else:
        max_window = min(stats.max_length for stats in stats_by_class.values())
        hint = f"Lower [data] window (--window of `covey init`) to {max_window}"
    if layout.classes:
        hint += ", or exclude the class by moving it from [data] classes to ignore_labels"
    return f"With a window of {layout.window} rows, {source} gives no sample of {details}. {hint}."
