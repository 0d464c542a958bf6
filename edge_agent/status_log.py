"""Logs changes in the status of the connection and the dataset, and raises the errors that must stop the agent."""

import logging
import math
from pathlib import Path

from edge_agent.core.events import DatasetLoaded
from edge_agent.data.dataset_watcher import DatasetWatcher, has_non_array_files
from edge_agent.system.systemd import notify_systemd
from fleet_protocol.errors import CoveyError
from fleet_protocol.events import Disconnected
from fleet_protocol.log_deduplicator import LogDeduplicator
from fleet_protocol.reasons import Reason, decode_reason
from model_runtime.data import NoDataError

logger = logging.getLogger("covey.agent")

_FIRST_CONNECTION_TIMEOUT_S = 6.0
"""The timeout for each of the broker's addresses."""
_RESPONSE_TIMEOUT_S = 10.0
_MAX_DEDUPLICATED_LINES = 32
_SIGNIFICANT_SIZE_RATIO = 1.1


class ConnectionStatusLog:
    def __init__(self, address_count: int, now: float, *, retry_forever: bool) -> None:
        self.is_between_runs = False
        """A coordinator stops its broker at the end of a run, so a disconnection is then expected."""
        self._connection_deadline = None if retry_forever else now + _FIRST_CONNECTION_TIMEOUT_S * address_count
        self._response_deadline = math.inf
        self._log_lines = LogDeduplicator(_MAX_DEDUPLICATED_LINES)
        """Each line is logged once until the coordinator next responds, to limit writes to the board's storage."""

    def handle_connected(self, url: str, now: float, *, is_idle: bool) -> None:
        self._connection_deadline = None
        if is_idle:
            self._response_deadline = now + _RESPONSE_TIMEOUT_S
        self._log_lines.log_once(logger, f"connected to {url}", logging.INFO)

    def handle_disconnected(self, url: str, event: Disconnected, now: float) -> None:
        """Log the failure. Without `retry_forever`, raise `CoveyError` once the first connection has timed out."""
        if self._connection_deadline is None:
            self._response_deadline = math.inf
            hint = "is this device revoked? It " if event.is_unauthorized else ""
            text = f"no connection to {url} ({event.reason}); {hint}will keep trying"
            self._log_connection_problem(text, always_warn=event.is_unauthorized)
        elif now >= self._connection_deadline:
            raise CoveyError(
                f"Cannot reach the broker at {url} ({event.reason}).",
                hint="Start `covey run` first and check the address in the bundle, or pass --stay to keep trying.",
            )

    def handle_coordinator_message(self) -> None:
        self._response_deadline = math.inf
        self._log_lines.clear()

    def check_response_timeout(self, now: float) -> None:
        if now >= self._response_deadline:
            self._log_connection_problem(
                "no coordinator answers: is `covey run` running, and is this bundle its latest?"
            )

    def _log_connection_problem(self, text: str, *, always_warn: bool = False) -> None:
        is_expected = self.is_between_runs and not always_warn
        self._log_lines.log_once(logger, text, logging.INFO if is_expected else logging.WARNING)


class DatasetStatusLog:
    def __init__(self, dataset_watcher: DatasetWatcher, device_name: str, era: int = 0, *, retry_forever: bool) -> None:
        self._dataset_watcher = dataset_watcher
        self._device_name = device_name
        self._logged_era = era
        self._retry_forever = retry_forever
        self._logged_sample_count = 0
        self._logged_skip_reasons = set[str]()
        self._logged_error = ""

    def check_initial_dataset(self, data_path: Path) -> None:
        """Report a load error, unless the run's data configuration, which has yet to arrive, could resolve it."""
        error = self._dataset_watcher.load_error
        if (
            error is None
            or has_non_array_files(data_path)
            or (self._dataset_watcher.data_config_bytes and data_path.exists())
        ):
            return
        if isinstance(error, NoDataError) and data_path.is_dir():
            logger.warning("%s holds no data yet", data_path)
        elif self._retry_forever:
            self.report_load_error()
        else:
            raise error

    def log_dataset_status(self, dataset_status: DatasetLoaded) -> None:
        """Log only significant changes, not each appended row, to limit writes to the board's storage."""
        if dataset_status.is_consent_missing:
            logger.warning(
                "taking no jobs: %s. Start the agent with that, if you agree to reveal it.",
                dataset_status.unavailable_reason,
            )
        if decode_reason(dataset_status.unavailable_reason) is Reason.TOO_FEW_SAMPLES:
            logger.warning("taking no jobs: %s. Waiting for more data.", dataset_status.unavailable_reason)
        if dataset_status.era > self._logged_era:
            logger.info("%s's data has been mostly replaced; its era %d begins", self._device_name, dataset_status.era)
            self._logged_era = dataset_status.era
        if not dataset_status.sample_count or not dataset_status.dataset_stats:
            return
        held_out_count = dataset_status.dataset_stats.held_out
        skipped = dataset_status.dataset_stats.skipped
        is_similar_size = (
            1 / _SIGNIFICANT_SIZE_RATIO
            < self._logged_sample_count / dataset_status.sample_count
            < _SIGNIFICANT_SIZE_RATIO
        )
        if self._logged_error or not is_similar_size or skipped.keys() - self._logged_skip_reasons:
            details = f"; {held_out_count} more held out" if held_out_count else ""
            details += "".join(f"; {reason}: {count}" for reason, count in skipped.items())
            logger.info("%s has %d samples%s", self._device_name, dataset_status.sample_count, details)
            for warning in self._dataset_watcher.dataset.warnings:
                logger.warning("%s", warning)
            self._logged_sample_count = dataset_status.sample_count
            self._logged_skip_reasons |= skipped.keys()
        if self._logged_error:
            notify_systemd("STATUS=")
        self._logged_error = ""

    def report_load_error(self) -> None:
        """Log a new load error. Raise it instead if the data exists, has never loaded, and `retry_forever` is off."""
        if (error := self._dataset_watcher.load_error) is None or str(error) == self._logged_error:
            return
        if not (self._retry_forever or self._dataset_watcher.has_ever_loaded or isinstance(error, NoDataError)):
            raise error
        self._logged_error = str(error)
        logger.warning("%s Waiting for that.", error)
        notify_systemd(f"STATUS={' '.join(self._logged_error.split())}")
