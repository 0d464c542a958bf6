"""Plays a fleet's timeline in real time, and detects an emulation that cannot progress."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

from coordinator.state.summary import RunSummary
from covey.fleet.cast import Cast
from covey.fleet.progress_checks import check_run_can_progress
from covey.fleet.timeline import StepTriggeredEvents, TimelineEvent, generate_timeline

logger = logging.getLogger("covey")


class TimelinePlayer(AbstractContextManager["TimelinePlayer"]):
    def __init__(self, fleet: Cast, apply_event: Callable[[TimelineEvent], None]) -> None:
        """`apply_event` is called from worker threads."""
        self._fleet = fleet
        self._apply_event = apply_event
        self._timeline_executor = ThreadPoolExecutor(1, "timeline")
        self._playback: Future[None] | None = None
        self._step_events = StepTriggeredEvents(fleet.devices)
        self._step_event_executor = ThreadPoolExecutor(1, "step-events")
        self._step_event_futures: list[Future[None]] = []
        self._stop_requested = threading.Event()

    def __exit__(self, *_: object) -> None:
        self._stop_requested.set()
        self._timeline_executor.shutdown()
        self._step_event_executor.shutdown(cancel_futures=True)

    def handle_summary(self, summary: RunSummary) -> None:
        """Apply due events and check progress. The timeline starts at the first `summary` with a running clock."""
        if self._playback is None and summary.seconds:
            self._playback = self._timeline_executor.submit(self._play_timeline, time.monotonic() - summary.seconds)
        elif self._playback is not None and self._playback.done():
            self._playback.result()
        due_events = self._step_events.pop_due_events(summary.steps, summary.seconds)
        self._step_event_futures += [
            self._step_event_executor.submit(self._log_and_apply_event, event) for event in due_events
        ]
        while self._step_event_futures and self._step_event_futures[0].done():
            self._step_event_futures.pop(0).result()
        check_run_can_progress(self._fleet, summary)

    def _play_timeline(self, first_job_at: float) -> None:
        for event in generate_timeline(self._fleet.devices, self._fleet.settings.seed):
            if self._stop_requested.wait(min(threading.TIMEOUT_MAX, first_job_at + event.time_s - time.monotonic())):
                return
            self._log_and_apply_event(event)

    def _log_and_apply_event(self, event: TimelineEvent) -> None:
        logger.info("timeline event: %s %s", event.device.name, event.kind.value)
        self._apply_event(event)
