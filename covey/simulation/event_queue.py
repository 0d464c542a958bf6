"""Provides the virtual clock of a simulation, and the timers that run on it."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any


class EventQueue:
    """Runs callbacks in order of virtual time. Callbacks that are due at the same time run in insertion order."""

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence_numbers = itertools.count()

    @property
    def next_due_at(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def schedule_at(self, due_at: float, callback: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._heap, (max(due_at, self.now), next(self._sequence_numbers), callback, arguments))

    def schedule_after(self, delay_s: float, callback: Callable[..., None], *arguments: Any) -> None:
        self.schedule_at(self.now + delay_s, callback, *arguments)

    def run_next_event(self) -> None:
        self.now, _, callback, arguments = heapq.heappop(self._heap)
        callback(*arguments)


class VirtualTimer:
    """Calls `on_expiry` at the earliest time that it has been armed for since it last expired."""

    def __init__(self, event_queue: EventQueue, on_expiry: Callable[[], None]) -> None:
        self._event_queue = event_queue
        self._on_expiry = on_expiry
        self._due_at = math.inf

    def arm(self, due_at: float) -> None:
        if due_at < self._due_at:
            self._due_at = due_at
            self._event_queue.schedule_at(due_at, self._expire_if_due)

    def _expire_if_due(self) -> None:
        if self._event_queue.now >= self._due_at:
            self._due_at = math.inf
            self._on_expiry()
