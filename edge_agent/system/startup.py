"""Waits for the agent's prerequisites at start-up. With `--stay` it retries, since a restart would not help."""

import importlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from edge_agent.config.options import AgentOptions
from edge_agent.system.runtime_probe import RuntimeCapabilities, RuntimeProbe
from edge_agent.system.systemd import WATCHDOG_INTERVAL_S, notify_systemd
from fleet_protocol.backoff import compute_backoff_s
from fleet_protocol.errors import CoveyError
from fleet_protocol.log_deduplicator import LogDeduplicator

logger = logging.getLogger("covey.agent")

_T = TypeVar("_T")
_MAX_PROBE_RETRY_DELAY_S = 600.0
_PRELOADED_MODULES = (
    "fleet_protocol.mqtt_connection",
    "fleet_protocol.frames",
    "edge_agent.provisioning.client",
    "edge_agent.provisioning.enrolment",
)
"""The slowest imports that do not load NumPy, and so can run concurrently with the runtime probe."""


def retry_with_backoff(operation: Callable[[], _T], *, retry_forever: bool, max_delay_s: float = 15.0) -> _T:
    """Return `operation()`. If `retry_forever`, retry on `CoveyError`, doubling the delay from 1 s to `max_delay_s`."""
    error_log = LogDeduplicator(capacity=1, evict_oldest=True)
    retry_count = 0
    while True:
        try:
            result = operation()
        except CoveyError as error:
            if not retry_forever:
                raise
            if error_log.log_once(logger, f"{error} Waiting for that."):
                notify_systemd(f"STATUS={' '.join(str(error).split())}")
        else:
            if retry_count:
                notify_systemd("STATUS=")
            return result
        retry_at = time.monotonic() + compute_backoff_s(retry_count, 1.0, max_delay_s)
        retry_count += 1
        while (remaining_s := retry_at - time.monotonic()) > 0:
            notify_systemd("WATCHDOG=1")
            time.sleep(min(remaining_s, WATCHDOG_INTERVAL_S))


def verify_runtime(options: AgentOptions) -> AgentOptions:
    """Return `options` with `gpu` set only if a GPU works. Call this before anything imports NumPy."""

    def run_probe() -> RuntimeCapabilities:
        return RuntimeProbe(options).wait_for_result(
            concurrent_task=lambda: list(map(importlib.import_module, _PRELOADED_MODULES))
        )

    runtime = retry_with_backoff(run_probe, retry_forever=options.stay, max_delay_s=_MAX_PROBE_RETRY_DELAY_S)
    if runtime.gpu_error:
        logger.warning("%s; training on the CPU instead", runtime.gpu_error)
    return replace(options, gpu=runtime.has_gpu)
