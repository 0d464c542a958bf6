"""Persists the largest number of samples that a device has had during a run.

The held-out fraction shrinks as the data grows. If it grew again when old data was deleted, the held-out set would
include trained samples.
"""

import contextlib
import json
from collections.abc import Callable

from model_runtime.holdout import MAX_HELD_OUT_COUNT

_HEADROOM = 1.1
"""The saved count is multiplied by this factor, so that a growing data log seldom causes a write."""


class PeakSampleCount:
    def __init__(self, saved_state: bytes = b"", save_state: Callable[[bytes], None] = lambda _: None) -> None:
        self.count = 0
        self._run_id: str | None = None
        self._save_state = save_state
        self._is_stored = bool(saved_state)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = json.loads(saved_state)
            self._run_id = record["run_id"]
            self.count = int(record["count"])

    def record_sample_count(self, sample_count: int) -> None:
        if sample_count > max(self.count, MAX_HELD_OUT_COUNT):
            self.count = int(_HEADROOM * sample_count)
            self._save_count()

    def begin_run(self, run_id: str, sample_count: int) -> bool:
        """Reset a peak count above `sample_count` that belongs to another run. Return whether there was one."""
        if run_id == self._run_id:
            return False
        is_stale = self._run_id is not None and self.count > _HEADROOM * sample_count
        self._run_id = run_id
        if is_stale:
            self.count = 0
        self._save_count()
        return is_stale

    def _save_count(self) -> None:
        if self.count or self._is_stored:
            self._save_state(json.dumps({"run_id": self._run_id, "count": self.count}).encode())
            self._is_stored = True
