"""Tests that the managed loopback broker rejects other local users."""

import psutil
import pytest

from fleet_protocol.events import Connected, Disconnected
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from tests.support.processes import BROKER_PROGRAMS, start_broker, wait_for_event


@pytest.mark.parametrize("program", BROKER_PROGRAMS)
def test_loopback_broker_requires_password_and_hides_it_from_command_line(program, tmp_path, children):
    broker, endpoint = start_broker(program, tmp_path, children, url=None)
    config = endpoint.create_device_access("pi")
    device = MqttConnection(config, "pi", ["here"])
    wait_for_event(device, lambda event: event == Connected())
    for invalid_login in (
        {"username": None, "password": None},
        {"password": None},
        {"password": config.password[::-1]},
    ):
        unauthorised_client = MqttConnection(
            config.model_copy(update=invalid_login), "pi" if program == "mosquitto" else "stranger", ["#"]
        )
        result = wait_for_event(
            unauthorised_client, lambda event: not isinstance(event, Disconnected) or "refused" in event.reason
        )
        assert "Not authorized" in result.reason
    device.publish("here", b"still on the first connection")
    assert wait_for_event(device, lambda event: True) == MqttMessage("here", b"still on the first connection")
    assert config.password not in " ".join(psutil.Process(broker._process.pid).cmdline())
