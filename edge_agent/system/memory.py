"""Measures and reduces the agent's memory use, and enforces `--max-memory-mb` during training."""

import contextlib
import ctypes
import math
import resource
from collections.abc import Iterator
from pathlib import Path

_RESERVED_MB = 4
"""The memory reserved for the main thread, which must keep communicating with the broker."""
_M_ARENA_MAX = -8


class MemoryLimit:
    def __init__(self, limit_mb: int | None) -> None:
        self._limit_mb = limit_mb

    def get_stop_reason(self) -> str | None:
        return (
            self.describe_shortage() if self._limit_mb and read_resident_mb() + _RESERVED_MB > self._limit_mb else None
        )

    def describe_shortage(self) -> str:
        limit_text = f"its limit of {self._limit_mb} MB" if self._limit_mb else "it has"
        return f"it needs more memory than {limit_text}; lower [training] batch_size, or give it --max-weights"

    @contextlib.contextmanager
    def enforce_limit(self) -> Iterator[None]:
        """Make the kernel refuse an allocation beyond the limit, since a check after the step would be too late."""
        mapped_mb = _read_proc_field_mb(Path("/proc/self/status"), "VmData") if self._limit_mb else None
        if self._limit_mb is None or mapped_mb is None:
            yield
            return
        previous_limits = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        # RLIMIT_DATA also counts mapped memory that is not resident, so the limit is set relative to current use.
        limit_bytes = int((mapped_mb + max(_RESERVED_MB, self._limit_mb - read_resident_mb())) * 1e6)
        resource.setrlimit(
            resource.RLIMIT_DATA, (limit_bytes if soft == resource.RLIM_INFINITY else min(limit_bytes, soft), hard)
        )
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, previous_limits)


def use_single_malloc_arena() -> None:
    """Stop glibc from giving each thread a separate heap, whose freed memory other threads cannot reuse."""
    with contextlib.suppress(AttributeError, OSError):  # Other C libraries have no such call.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def get_memory_limit_bytes(limit_mb: int | None) -> float:
    """Return the smaller of `limit_mb` and the physical memory, in bytes."""
    return 1e6 * min(limit_mb or math.inf, _read_proc_field_mb(Path("/proc/meminfo"), "MemTotal") or math.inf)


def read_resident_mb() -> float:
    return _read_proc_field_mb(Path("/proc/self/status"), "VmRSS") or 0.0


def read_available_mb() -> float | None:
    return _read_proc_field_mb(Path("/proc/meminfo"), "MemAvailable")


def _read_proc_field_mb(path: Path, key: str) -> float | None:
    """Return the field `key` of the /proc file `path` in MB, or None if it is unavailable."""
    with contextlib.suppress(OSError):
        for line in path.read_text().splitlines():
            if line.startswith(f"{key}:"):
                return int(line.split()[1]) * 1024 / 1e6
    return None
