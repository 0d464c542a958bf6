"""Starts child processes that cannot outlive their parent, even if the parent receives SIGKILL."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

_TERMINATION_TIMEOUT_S = 3
# The watchdog is the process group leader. It terminates the group when its standard input closes, which also happens
# if the parent process is killed.
_WATCHDOG_SCRIPT = f'trap "" TERM; read -r _; kill -TERM 0; sleep {_TERMINATION_TIMEOUT_S}; kill -KILL 0'


class ProcessGroup(AbstractContextManager["ProcessGroup"]):
    """Runs child processes in a separate process group, and stops them on exit.

    The terminal's Ctrl-C does not reach that group, so the parent controls the order of shutdown.
    """

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def __exit__(self, *_: object) -> None:
        try:
            stop_processes(self._processes)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()

    def start_process(
        self, command: Sequence[str], log_path: Path, stdin: int = subprocess.DEVNULL
    ) -> subprocess.Popen[bytes]:
        """Start `command`, with its standard output and standard error written to `log_path`.

        The working directory is that of `log_path`, so that no module of the user's can shadow one of Covey's.
        """
        log_path.write_bytes(b"")
        with log_path.open("ab") as log_file:
            child = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=log_file,
                stderr=log_file,
                cwd=log_path.parent,
                process_group=self._watchdog.pid,
            )
        self._processes = [*(other for other in self._processes if other.poll() is None), child]
        return child


def stop_processes(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Send SIGTERM to `processes`, and SIGKILL to those that still run after `_TERMINATION_TIMEOUT_S`."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _TERMINATION_TIMEOUT_S
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def read_last_log_line(log_path: Path) -> str:
    """Return a sentence for an error message that quotes the last line of a child process's log."""
    lines = log_path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return f"Its log, {log_path}, ends: {lines[-1][:600]}" if lines else f"Its log, {log_path}, is empty."
