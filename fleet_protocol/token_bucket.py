"""A token bucket, which limits a rate while allowing bursts."""

import math


class TokenBucket:
    """Starts with `capacity` tokens, and regains `refill_per_s` tokens per second up to that capacity."""

    def __init__(self, capacity: float, refill_per_s: float) -> None:
        self.capacity = capacity
        self._refill_per_s = refill_per_s
        self._tokens = capacity
        self._refilled_at = -math.inf

    def try_consume(self, amount: float, now: float, reserve: float = 0.0) -> bool:
        """Remove `amount` tokens if at least `reserve` would remain, and return whether they were removed."""
        if self._tokens < self.capacity:
            self.add_tokens((now - self._refilled_at) * self._refill_per_s)
        self._refilled_at = now
        if self._tokens - amount < reserve:
            return False
        self._tokens -= amount
        return True

    def add_tokens(self, amount: float) -> None:
        self._tokens = min(self.capacity, self._tokens + amount)
