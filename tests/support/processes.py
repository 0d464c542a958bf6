"""Helpers for tests that run the installed commands."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from coordinator.broker import ManagedBroker, find_free_port
from coordinator.broker.mosquitto import find_mosquitto
from coordinator.config.broker_settings import BrokerSettings
from coordinator.provisioning.identity import ProjectIdentity
from fleet_protocol.mqtt_connection import MqttConnection

BIN_DIRECTORY = Path(sys.executable).parent
LIBRARY_DIRECTORY = Path(psutil.__file__).parents[1]
"""The directory of the third-party libraries. Putting it on `PYTHONPATH` does not activate an editable install."""
DROP_DAC_OVERRIDE_PREFIX = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
"""A command prefix under which file modes apply even to root."""

needs_mosquitto = pytest.mark.skipif(not find_mosquitto(), reason="needs the Debian package mosquitto")
needs_fashion_mnist = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs the Debian package dataset-fashion-mnist"
)
BROKER_PROGRAMS = [pytest.param("mosquitto", marks=needs_mosquitto), "amqtt"]


def start_broker(program, directory, process_group, **settings):
    """Start a managed broker, and return it with its endpoint.

    Without `address` the broker accepts anonymous clients, so it can act as a user's own broker. With `url=None` it
    requires a password.
    """
    identity = ProjectIdentity(directory)
    if "address" not in settings:
        port = settings.setdefault("port", find_free_port())
        settings.setdefault("url", f"mqtt://127.0.0.1:{port}")
    endpoint = identity.create_endpoint(BrokerSettings(program=program, **settings))
    return ManagedBroker(endpoint, directory / "broker", process_group, identity.registry), endpoint


def build_set_arguments(**settings):
    """Return `--set` arguments for `settings`. For example, `stop__versions=3` becomes `--set stop.versions=3`."""
    return [
        argument for name, value in settings.items() for argument in ("--set", f"{name.replace('__', '.')}={value}")
    ]


def run_command(*arguments, program="covey", **options):
    return subprocess.run(
        [BIN_DIRECTORY / program, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )


def run_json_command(*arguments):
    result = run_command(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def run_failing_command(*arguments, program="covey"):
    """Run a command that must fail with a one-line error and no traceback, and return the error message."""
    result = run_command(*arguments, program=program)
    assert result.returncode == 1, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    message = result.stderr.partition("Error: ")[2].strip()
    assert message and "\n" not in message, result.stderr
    return message


def wait_until(condition, timeout_s=90):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_s} s"
        time.sleep(0.05)
    return result


def wait_for_event(connection, predicate, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        for event in connection.poll(0.05):
            if predicate(event):
                return event
    pytest.fail(f"no matching event arrived within {timeout_s} s")


def get_first_connection_event(access):
    connection = MqttConnection(access, "probe", ["#"])
    try:
        return wait_for_event(connection, lambda event: True)
    finally:
        connection.close()


def filter_running_processes(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]
