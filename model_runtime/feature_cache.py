"""Caches a frozen backbone's output for each sample, within a memory limit."""

from collections import OrderedDict

_ENTRY_OVERHEAD_BYTES = 400
"""Python's memory overhead per entry, rounded up."""
_ADMISSION_INTERVAL = 8


class FeatureCache:
    """An LRU cache that, when full, admits only one in `_ADMISSION_INTERVAL` new entries.

    Admitting every entry would evict each sample just before the next epoch needs it. Admitting none would retain
    deleted data.
    """

    def __init__(self, output_bytes: int, limit_bytes: int) -> None:
        self._entry_bytes = output_bytes + _ENTRY_OVERHEAD_BYTES
        self._outputs: OrderedDict[bytes, bytes] = OrderedDict()
        self._insert_attempt_count = 0
        self.resize(limit_bytes)

    def __len__(self) -> int:
        return len(self._outputs)

    @property
    def size_bytes(self) -> int:
        return len(self) * self._entry_bytes

    def resize(self, limit_bytes: int) -> None:
        self.capacity = max(0, limit_bytes // self._entry_bytes)
        while len(self) > self.capacity:
            self._outputs.popitem(last=False)

    def get(self, key: bytes) -> bytes | None:
        if key not in self._outputs:
            return None
        self._outputs.move_to_end(key)
        return self._outputs[key]

    def try_insert(self, key: bytes, output: bytes) -> None:
        if len(self) >= self.capacity and key not in self._outputs:
            self._insert_attempt_count += 1
            if self._insert_attempt_count % _ADMISSION_INTERVAL or not self.capacity:
                return
            self._outputs.popitem(last=False)
        self._outputs[key] = output
