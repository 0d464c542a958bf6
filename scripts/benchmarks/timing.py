"""Times calls and commands, and reads a process's memory use."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_MAX_REPEAT_COUNT = 5
_REPEAT_BUDGET_S = 2.0


def generate_repeats() -> Iterator[None]:
    """Yield up to five times, and stop early once 2 s have passed."""
    deadline = time.monotonic() + _REPEAT_BUDGET_S
    for _ in range(_MAX_REPEAT_COUNT):
        yield
        if time.monotonic() > deadline:
            return


def measure_cpu_s(function: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    started_at = clock()
    function()
    return clock() - started_at


def measure_call_ms(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the median CPU time of one call, over repeats of `call_count` calls each."""
    durations_s = [measure_cpu_s(lambda: [function() for _ in range(call_count)]) for _ in generate_repeats()]
    return 1000 * statistics.median(durations_s) / call_count


def measure_command_s(*command: object, set_up: Callable[[], object] | None = None) -> tuple[float, float]:
    """Return the median wall time and CPU time of `command` with its children. `set_up` precedes each repeat."""
    arguments = list(map(str, command))
    wall_times_s = []
    cpu_times_s = []
    for _ in generate_repeats():
        if set_up:
            set_up()
        started_at = time.monotonic()
        initial_cpu_s = _get_children_cpu_s()
        process = subprocess.run(arguments, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"{arguments} exited with {process.returncode}: {process.stdout}{process.stderr}")
        wall_times_s.append(time.monotonic() - started_at)
        cpu_times_s.append(_get_children_cpu_s() - initial_cpu_s)
    return statistics.median(wall_times_s), statistics.median(cpu_times_s)


def read_peak_rss_mib(pid: int) -> float:
    return _read_status_mib(pid, "VmHWM")


def read_rss_mib(pid: int) -> float:
    return _read_status_mib(pid, "VmRSS")


def _read_status_mib(pid: int, key: str) -> float:
    """Return the field `key` of /proc/PID/status, or 0 for a zombie process, which has no such field."""
    fields = Path(f"/proc/{pid}/status").read_text().partition(f"{key}:")[2].split()
    return int(fields[0]) / 1024 if fields else 0.0


def _get_children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system
