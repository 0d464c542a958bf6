"""Computes exponentially growing delays between retries."""

import random

_MAX_EXPONENT = 64
_INITIAL_RECONNECT_DELAY_S = 0.1
_MAX_RECONNECT_DELAY_S = 4.0


def compute_backoff_s(retry_count: int, initial_s: float, max_s: float, factor: float = 2.0) -> float:
    """Return `initial_s * factor**retry_count`, limited to `max_s`."""
    return min(max_s, initial_s * factor ** min(retry_count, _MAX_EXPONENT))


class ReconnectBackoff:
    """Adds jitter to each delay, so that devices do not all reconnect to a restarted broker at the same time."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._retry_count = 0

    def compute_next_delay_s(self, connected_duration_s: float = 0.0) -> float:
        # Only a stable connection resets the delay, or two agents with one bundle would evict each other in a loop.
        if connected_duration_s > _MAX_RECONNECT_DELAY_S:
            self._retry_count = 0
        delay_s = compute_backoff_s(self._retry_count, _INITIAL_RECONNECT_DELAY_S, _MAX_RECONNECT_DELAY_S, factor=1.5)
        self._retry_count += 1
        return delay_s * self._rng.uniform(0.5, 1.0)
