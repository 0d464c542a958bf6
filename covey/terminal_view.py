"""Displays a run: as a live view on a terminal, and as plain log lines on any other stream."""

import logging
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Column
from rich.text import Text

from coordinator.state.checkpoint import QuorumState
from coordinator.state.summary import DeviceSummary, RunSummary, SummaryCallback
from coordinator.state.unusable_labels import describe_unusable_labels
from covey.score_formatting import format_device_score, format_held_out_line, format_held_out_metrics, format_scores
from covey.terminal_tables import TableCell, build_table
from fleet_protocol.wire_types import sanitize_text

logger = logging.getLogger("covey")

_LOG_INTERVAL_S = 1.0
_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_STATE_STYLES = {"training": "green", "uploading": "cyan", "fetching": "cyan", "resting": "yellow", "absent": "red"}
_LINES_AROUND_TABLE = 10


@contextmanager
def show_progress(*, use_stderr: bool) -> Iterator[SummaryCallback]:
    """Display Covey's log within the context, and yield a callback that displays each summary."""
    stream = sys.stderr if use_stderr else sys.stdout
    if not stream.isatty():
        with _attach_log_handler(logging.StreamHandler(stream)):
            yield _ProgressLogger()
        return
    console = Console(file=stream, highlight=False)
    # Redirection would send the command's final JSON to the view's stream.
    with (
        Live(console=console, auto_refresh=False, redirect_stdout=False) as live,
        _attach_log_handler(_ConsoleLogHandler(console)),
    ):
        yield _LiveView(live)


def print_status(summary: RunSummary) -> None:
    console = _create_console()
    console.print(_render_summary(summary, len(summary.devices)), crop=False)
    if summary.held_out and summary.held_out.recalls and not summary.own_models:
        console.print("", _build_class_table(summary.held_out.recalls, summary.classes), sep="\n")
    if summary.kind == "fleet" and any(device.board for device in summary.devices):
        console.print("", _build_board_table(summary.devices), sep="\n", crop=False)


def print_table(rows: list[list[str]]) -> None:
    """Print `rows`, of which the first is the header."""
    columns = [Column(rows[0][0]), *(Column(title, justify="right") for title in rows[0][1:])]
    _create_console().print(build_table(columns, rows[1:]))


def format_final_summary(summary: RunSummary) -> str:
    stop_descriptions = {
        "accuracy": "Reached the target accuracy",
        "versions": "Published the last version",
        "seconds": "Ran out of time",
        "steps": "Trained the last step",
        "budget": "Spent the privacy budget",
        "interrupted": "Interrupted",
        "failed": "Failed",
    }
    resume_hint = " Run again to resume." if summary.stopped_by == "interrupted" and summary.kind == "fleet" else ""
    metrics = summary.held_out
    personal = ""
    if metrics and metrics.personal:
        personal = f"\nOn held-out samples: {format_held_out_metrics(metrics, has_local_models=summary.own_models)}."
    quorum_note = f" {_format_missing_quorum(summary.quorum)}" if summary.quorum else ""
    outcome = stop_descriptions[summary.stopped_by or "interrupted"]
    return f"{outcome}: {_format_progress(summary)}.{quorum_note}{resume_hint}{personal}"


def _format_missing_quorum(quorum: QuorumState) -> str:
    return f"Only {quorum.participant_count} of a quorum of {quorum.required_count} devices took part."


def _create_console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)


class _ProgressLogger:
    def __init__(self) -> None:
        self._shown_version = 0
        self._next_log_at = 0.0
        self._shown_missing_count = 0

    def __call__(self, summary: RunSummary) -> None:
        missing_count = summary.quorum.missing_count if summary.quorum and summary.waiting else 0
        if missing_count not in (0, self._shown_missing_count):
            logger.info("waiting: %s", summary.waiting)
        self._shown_missing_count = missing_count
        if summary.running and summary.served_version != self._shown_version and time.monotonic() >= self._next_log_at:
            self._shown_version = summary.served_version
            self._next_log_at = time.monotonic() + _LOG_INTERVAL_S
            text = _format_progress(summary)
            if summary.held_out and summary.held_out.personal:
                text += f"; {format_held_out_line(summary.held_out, has_local_models=summary.own_models)}"
            logger.info("%s", text)


class _LiveView:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._accuracy_history: deque[float] = deque(maxlen=40)
        self._shown_version = -1

    def __call__(self, summary: RunSummary) -> None:
        if summary.accuracy is not None and summary.served_version != self._shown_version:
            self._shown_version = summary.served_version
            self._accuracy_history.append(summary.accuracy)
        max_rows = max(3, self._live.console.height - _LINES_AROUND_TABLE)
        self._live.update(_render_summary(summary, max_rows, self._accuracy_history), refresh=True)


class _ConsoleLogHandler(logging.Handler):
    """Prints log records above the live view."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(Text(self.format(record), "yellow" if record.levelno >= logging.WARNING else "dim"))


@contextmanager
def _attach_log_handler(handler: logging.Handler) -> Iterator[None]:
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _format_progress(summary: RunSummary) -> str:
    parts = [
        *format_scores(summary),
        f"version {summary.versions}",
        f"{summary.updates} updates",
        f"{summary.seconds:.1f} s",
        *_format_privacy(summary),
    ]
    return ", ".join(parts)


def _format_privacy(summary: RunSummary) -> list[str]:
    parts = ["masked"] if summary.masked else []
    if summary.budget:
        parts.append(f"epsilon {summary.epsilon or 0:.3g} of {summary.budget:g} at delta {summary.delta:g}")
    return parts


def _render_summary(summary: RunSummary, max_rows: int, accuracy_history: Sequence[float] = ()) -> RenderableType:
    unfinished_statuses = {None: "running", "interrupted": "interrupted", "failed": "failed"}
    status = unfinished_statuses.get(summary.stopped_by, f"stopped by {summary.stopped_by}")
    if summary.paused:
        status += ", paused"
    refused = f", {summary.refused} refused" if summary.refused else ""
    sparkline = "".join(
        _SPARKLINE_BARS[min(len(_SPARKLINE_BARS) - 1, int(accuracy * len(_SPARKLINE_BARS)))]
        for accuracy in accuracy_history
    )
    lines: list[RenderableType] = [
        Text.assemble((f"Run {summary.run}", "bold"), f" ({summary.kind}, method {summary.method}): {status}"),
        Text.assemble((", ".join(format_scores(summary)) or "no score", "bold"), "  ", (sparkline, "green")),
        Text(
            f"version {summary.versions}, {summary.updates} updates{refused}, {summary.seconds:.1f} s, "
            f"{decimal(summary.bytes_up)} up, {decimal(summary.bytes_down)} down"
        ),
    ]
    if privacy := _format_privacy(summary):
        lines.append(Text(", ".join(privacy)))
    if summary.failure:
        resume_hint = " Once that is fixed, `covey run` resumes it." if summary.kind == "fleet" else ""
        lines.append(Text(f"cause: {summary.failure}{resume_hint}", "red"))
    if summary.waiting:
        lines.append(Text(f"waiting: {summary.waiting}", "yellow"))
    elif summary.quorum:
        lines.append(Text(_format_missing_quorum(summary.quorum), "yellow"))
    if summary.held_out:
        lines.append(Text(format_held_out_line(summary.held_out, has_local_models=summary.own_models)))
    if not summary.devices:
        return Group(*lines, Text("waiting for devices" if summary.running else "no device joined", "dim"))
    lines.append(_build_device_table(summary.devices, max_rows, has_local_models=summary.own_models))
    if len(summary.devices) > max_rows:
        state_counts = Counter(device.state for device in summary.devices)
        totals = ", ".join(f"{count} {state}" for state, count in state_counts.most_common())
        lines.append(Text(f"and {len(summary.devices) - max_rows} more; in all {totals}", "dim"))
    return Group(*lines)


def _build_device_table(devices: list[DeviceSummary], max_rows: int, *, has_local_models: bool) -> RenderableType:
    """If `devices` exceed `max_rows`, show those with errors first, and then the absent ones."""
    if len(devices) > max_rows:
        by_priority = sorted(devices, key=lambda device: (not _get_device_error(device), device.state != "absent"))
        devices = by_priority[:max_rows]
    columns = [Column("device", no_wrap=True), Column("state", min_width=9)]
    columns += [Column(title, justify="right") for title in ("samples", "updates", "staleness", "loss")]
    personal_scores = [format_device_score(device.score.personal if device.score else None) for device in devices]
    global_scores = [] if has_local_models else [format_device_score(device.score) for device in devices]
    optional_columns = {
        "group": ["" if device.group is None else str(device.group) for device in devices],
        "personal": personal_scores,
        "global" if any(personal_scores) else "held out": global_scores,
    }
    filled_columns = {title: cells for title, cells in optional_columns.items() if any(cells)}
    columns += [Column(title, justify="right") for title in filled_columns]
    rows: list[list[TableCell]] = [
        [
            device.name,
            (device.state, _STATE_STYLES.get(device.state, "dim")),
            str(device.samples),
            str(device.updates),
            "" if device.staleness is None else str(device.staleness),
            "" if device.loss is None else f"{device.loss:.3g}",
            *(cells[index] for cells in filled_columns.values()),
        ]
        for index, device in enumerate(devices)
    ]
    if any(map(_format_remark, devices)):
        columns.append(Column("remark"))
        rows = [[*row, (_format_remark(device), "yellow")] for row, device in zip(rows, devices, strict=True)]
    return build_table(columns, rows)


def _get_device_error(device: DeviceSummary) -> str | None:
    return device.unavailable or device.problem


def _format_remark(device: DeviceSummary) -> str:
    notice = _get_device_error(device) or (device.cut_short and f"stopped early: {device.cut_short}")
    skipped = [f"{kind}: {count}" for kind, count in device.stock.skipped.items()] if device.stock else []
    # `device.problem` includes this, but is not shown for an unavailable device.
    unusable_labels = device.unavailable and describe_unusable_labels(device.stock)
    return "; ".join(filter(None, [notice, unusable_labels, *skipped]))


def _build_class_table(recalls: Sequence[float | None], names: Sequence[str]) -> RenderableType:
    named_recalls = zip(names or map(str, range(len(recalls))), recalls, strict=False)
    cells = [[sanitize_text(name), "" if recall is None else f"{recall:.1%}"] for name, recall in named_recalls]
    return build_table([Column("class"), Column("held-out recall", justify="right")], cells)


def _build_board_table(devices: list[DeviceSummary]) -> RenderableType:
    cells: list[list[TableCell]] = []
    for device in devices:
        if board := device.board:
            flags = {"throttled": board.throttled, "undervoltage": board.undervoltage}
            warnings = [name for name, is_set in flags.items() if is_set]
            temperature = [] if board.temperature_c is None else [f"{board.temperature_c} C"]
            health = ", ".join(temperature + warnings), "yellow" if warnings else ""
            cells.append([device.name, board.model, board.version, board.backend, health])
    return build_table([Column("device", no_wrap=True), *map(Column, ("board", "agent", "backend", "health"))], cells)
