"""Sends readiness, status and watchdog notifications to systemd."""

import contextlib
import os
import socket
import threading
import time

WATCHDOG_INTERVAL_S = 5.0

_LOOP_TIMEOUT_S = 180.0
"""This timeout exceeds the time for which a DNS lookup and a TLS handshake can block the event loop."""


def notify_systemd(message: str) -> None:
    """Send `message` to `$NOTIFY_SOCKET`, if that is set. Never block or raise: systemd handles a missed message."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(message.encode(errors="replace"), f"\0{address[1:]}" if address[0] == "@" else address)


class SystemdWatchdog:
    """Sends keep-alives while the event loop runs. It uses a thread, because connecting blocks the loop."""

    def __init__(self) -> None:
        self._closed = threading.Event()
        self.record_loop_iteration()
        if "NOTIFY_SOCKET" in os.environ:
            threading.Thread(target=self._send_keepalives, name="watchdog", daemon=True).start()

    def record_loop_iteration(self) -> None:
        self._last_iteration_at = time.monotonic()

    def close(self) -> None:
        self._closed.set()

    def _send_keepalives(self) -> None:
        while not self._closed.is_set():
            if time.monotonic() - self._last_iteration_at < _LOOP_TIMEOUT_S:
                notify_systemd("WATCHDOG=1")
            self._closed.wait(WATCHDOG_INTERVAL_S)
