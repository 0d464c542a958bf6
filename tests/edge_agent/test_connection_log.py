"""Tests how the agent reports connection failures."""

import logging

import pytest

from edge_agent.status_log import ConnectionStatusLog
from fleet_protocol.errors import CoveyError
from fleet_protocol.events import Disconnected

URL = "mqtt://127.0.0.1:1883"


def test_first_connection_times_out_after_six_seconds_per_address():
    status_log = ConnectionStatusLog(address_count=2, now=0, retry_forever=False)
    status_log.handle_disconnected(URL, Disconnected("it hung up"), 11.9)
    with pytest.raises(CoveyError, match="Cannot reach the broker"):
        status_log.handle_disconnected(URL, Disconnected("it hung up"), 12)


def test_outage_is_logged_once_and_only_unauthorized_warns_between_runs(caplog):
    caplog.set_level(logging.INFO)
    status_log = ConnectionStatusLog(address_count=1, now=0, retry_forever=True)
    for status_log.is_between_runs in (False, True):
        status_log.handle_coordinator_message()
        for event in (Disconnected("it hung up"), Disconnected("refused", is_unauthorized=True)) * 2:
            status_log.handle_disconnected(URL, event, 100)
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING", "INFO", "WARNING"]
