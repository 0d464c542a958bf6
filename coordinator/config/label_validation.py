"""Rejects local data in which the layout would drop a class, so that training and evaluation would omit it."""

import json
import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from model_runtime.data import DataError, Samples
from model_runtime.event_stats import describe_classes_without_windows, merge_event_stats
from model_runtime.layout import Layout
from model_runtime.names import format_name_list

logger = logging.getLogger("covey")


def validate_labels(datasets: Iterable[Samples], layout: Layout, *, is_classifier: bool) -> None:
    """Raise `DataError` if a label in `datasets` is not a class, or if a class has rows but no window in any dataset.

    A window is one sample of `[data] window` consecutive rows. A class that has windows in only some of the `datasets`
    is logged.
    """
    unknown_labels: Counter[str] = Counter()
    unknown_sources = []
    windowless_by_source = {}
    windowed_classes: set[int] = set()
    for samples in datasets:
        if samples.unknown_label_counts:
            unknown_labels.update(samples.unknown_label_counts)
            unknown_sources.append(samples.source)
        if is_classifier and samples.event_stats:
            windowless_by_source[samples.source] = samples.find_classes_without_windows()
            windowed_classes |= samples.event_stats.keys() - windowless_by_source[samples.source].keys()
    if unknown_labels:
        raise _create_unknown_labels_error(unknown_labels, unknown_sources, layout)
    windowless = merge_event_stats(windowless_by_source.values())
    if dropped_classes := {label: stats for label, stats in windowless.items() if label not in windowed_classes}:
        sources = [
            source for source, classes in windowless_by_source.items() if classes.keys() & dropped_classes.keys()
        ]
        raise DataError(describe_classes_without_windows(dropped_classes, _format_sources(sources), layout))
    for source, classes in windowless_by_source.items():
        if classes:
            logger.warning("%s", describe_classes_without_windows(classes, Path(source).name, layout))


def _create_unknown_labels_error(counts: Counter[str], sources: list[str], layout: Layout) -> DataError:
    names = sorted(counts)
    details = format_name_list(f"{name} ({counts[name]:,})" for name in names)
    return DataError(
        f"{_format_sources(sources)} {'has' if len(sources) == 1 else 'have'} labels that are not in [data] classes, "
        f"so the model could never predict them: {details}. To learn them, set [data] classes = "
        f"{_format_toml([*layout.classes, *names])} and give the model's last layer "
        f"{len(layout.classes) + len(names)} outputs, or run `covey init --from-data` on data that has every class. "
        f"To leave them out, set [data] ignore_labels = {_format_toml([*layout.ignore_labels, *names])}."
    )


def _format_sources(sources: list[str]) -> str:
    return sources[0] if len(sources) == 1 else format_name_list(Path(source).name for source in sources)


def _format_toml(names: list[str]) -> str:
    return json.dumps(names, ensure_ascii=not "".join(names).isprintable())
