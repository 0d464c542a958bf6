"""Tests the dashboard of `covey emulate --engine compose` with the fake engine."""

import json
import re
import signal

import pytest

from tests.support.processes import build_set_arguments, needs_mosquitto, wait_until
from tests.support.stored_runs import send_http_request


@pytest.mark.full
@needs_mosquitto
def test_only_host_process_serves_dashboard(digits, engine, start):
    settings = build_set_arguments(fleet__devices=2, stop__accuracy="", stop__versions="", dashboard__port=0)
    process = start("emulate", digits, "--engine", "compose", *settings)
    port = int(wait_until(lambda: re.search(r"dashboard at http://127.0.0.1:(\d+)", process.log.read_text()))[1])
    wait_until(lambda: json.loads(send_http_request(port, "/run.json?wait=1").body)["run"]["updates"], timeout_s=180)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert process.log.read_text().count("dashboard at") == 1
