"""Suppresses repeated log lines, in bounded memory."""

import logging


class LogDeduplicator:
    """Stores up to `capacity` distinct lines.

    When it is full, it suppresses every further line, which also bounds the log. With `evict_oldest` it evicts the
    oldest line instead.
    """

    def __init__(self, capacity: int, *, evict_oldest: bool = False) -> None:
        self._capacity = capacity
        self._evict_oldest = evict_oldest
        self._seen_lines: dict[str, None] = {}

    def try_add(self, line: str) -> bool:
        """Record `line`, and return whether it should be logged."""
        if line in self._seen_lines:
            return False
        if len(self._seen_lines) >= self._capacity:
            if not self._evict_oldest:
                return False
            del self._seen_lines[next(iter(self._seen_lines))]
        self._seen_lines[line] = None
        return True

    def log_once(self, logger: logging.Logger, line: str, level: int = logging.WARNING) -> bool:
        """Write `line` to `logger` unless it is suppressed, and return whether it was written."""
        if is_new := self.try_add(line):
            logger.log(level, "%s", line)
        return is_new

    def clear(self) -> None:
        self._seen_lines.clear()
