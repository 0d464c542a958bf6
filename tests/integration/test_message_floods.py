"""Tests a real broker and coordinator with a device that floods them, and with a device that never reads."""

import contextlib
import itertools
import re

import psutil
import pytest

import covey
from fleet_protocol import frames, keys
from fleet_protocol.bundle import DeviceBundle
from fleet_protocol.events import Connected
from fleet_protocol.messages import Envelope, JobPhase, StatusMessage
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from fleet_protocol.topics import TopicScheme
from fleet_protocol.transfer import CHUNK_BYTES, Chunk
from tests.support.processes import (
    BROKER_PROGRAMS,
    build_set_arguments,
    needs_mosquitto,
    start_broker,
    wait_for_event,
    wait_until,
)


def open_connection(access, client_id, subscription):
    connection = MqttConnection(access, client_id, [subscription])
    wait_for_event(connection, lambda event: event == Connected())
    return connection


def read_rss_mib(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


def build_flood_packets(topic, private_key):
    """Return seven signed status messages, each from a different session, and one unrequested chunk."""
    flood_frames = []
    for index in range(7):
        status = StatusMessage(sample_count=index, phase=JobPhase.IDLE, data_config_id="c" * 12)
        flood_frames.append(Envelope(session_id=f"{index:012x}", messages=(status,)))
    flood_frames.append(Chunk("0" * 64, 0, bytes(CHUNK_BYTES)))
    signing_key = keys.load_signing_key(private_key)
    return [frames.encode_frame(frame, topic, signing_key) for frame in flood_frames]


@needs_mosquitto
def test_run_finishes_with_bounded_memory_during_flood(digits, start, tmp_path):
    def enroll_device(name):
        return covey.enroll(digits, name, tmp_path / name, overrides={"broker.address": "127.0.0.1"})

    def start_agent(bundle_path):
        start("run", bundle_path, "--data", digits / "train.npz", "--stay", program="covey-agent")

    flooder_bundle = DeviceBundle.read(enroll_device("flooder"))
    early_bundle_path = enroll_device("early")
    options = build_set_arguments(
        broker__address="127.0.0.1",
        stop__accuracy="",
        stop__versions=40,
        fleet__wait_for=2,
        method__name="fedbuff",
        method__buffer_size=2,
    )
    coordinator = start("run", digits, *options)
    start_agent(early_bundle_path)
    wait_until(lambda: "early joined" in coordinator.log.read_text())
    (broker,) = (child for child in psutil.Process(coordinator.pid).children() if child.name() == "mosquitto")
    initial_rss_mib = read_rss_mib(coordinator.pid)
    peak_rss_mib = {coordinator.pid: 0, broker.pid: 0}

    topics = TopicScheme(flooder_bundle.project)
    uplink_topic = topics.get_uplink_topic("flooder")
    connection = open_connection(flooder_bundle.broker, "flooder", topics.get_downlink_topic("flooder"))
    packets = itertools.cycle(build_flood_packets(uplink_topic, flooder_bundle.private_key))

    def flood_until(condition):
        def send_burst_and_check():
            for packet in itertools.islice(packets, 4000):
                connection.publish(uplink_topic, packet)
                connection.poll(0)
            with contextlib.suppress(psutil.NoSuchProcess):
                for pid, peak in peak_rss_mib.items():
                    peak_rss_mib[pid] = max(peak, read_rss_mib(pid))
            return condition()

        wait_until(send_burst_and_check)

    flood_until(lambda: "being limited" in coordinator.log.read_text())
    start_agent(enroll_device("late"))
    flood_until(lambda: coordinator.poll() is not None)
    assert peak_rss_mib[coordinator.pid] < initial_rss_mib + 50
    assert peak_rss_mib[broker.pid] < 100
    assert coordinator.returncode == 0
    assert covey.status(digits).stopped_by == "versions"
    assert re.findall(r"(\S+) is being limited", coordinator.log.read_text()) == ["flooder"]


@needs_mosquitto
@pytest.mark.full
def test_broker_queue_is_bounded_for_device_that_never_reads(tmp_path, children):
    broker, endpoint = start_broker("mosquitto", tmp_path, children)
    stalled_receiver = open_connection(endpoint.create_device_access("stalled"), "stalled", "stalled")
    sender = open_connection(endpoint.create_device_access("sender"), "sender", "sender")
    for _ in range(128):  # The total is 512 MiB, twice the broker's queue limit.
        for topic in ["stalled"] * 64 + ["sender"]:
            sender.publish(topic, bytes(CHUNK_BYTES))
        wait_for_event(sender, lambda event: isinstance(event, MqttMessage))
    assert read_rss_mib(broker._process.pid) < 300
    stalled_receiver.close()


@pytest.mark.parametrize("program", BROKER_PROGRAMS)
def test_subscriptions_can_exclude_and_restore_one_sender(program, tmp_path, children):
    _, endpoint = start_broker(program, tmp_path, children)
    connection = open_connection(endpoint.create_coordinator_access(), "coordinator", "up/+")

    def echo_both_topics():
        connection.publish("up/blocked", b"x")
        connection.publish("up/allowed", b"x")
        received_topics = []
        while "up/allowed" not in received_topics:
            received_topics += [message.topic for message in connection.poll(1)]
        return received_topics + [message.topic for message in connection.poll(0.2)]

    def list_delivered_topics(subscription):
        connection.set_subscriptions([subscription])
        echo_both_topics()  # After one round trip, the broker has applied the subscription.
        return echo_both_topics()

    assert list_delivered_topics("up/allowed") == ["up/allowed"]
    assert list_delivered_topics("up/+") == ["up/blocked", "up/allowed"]


@needs_mosquitto
def test_backlog_of_one_topic_does_not_block_other_topics(tmp_path, children):
    broker, endpoint = start_broker("mosquitto", tmp_path, children)
    broker_process = psutil.Process(broker._process.pid)
    connection = open_connection(endpoint.create_coordinator_access(), "coordinator", "+")
    broker_process.suspend()
    for topic in ["bulk"] * 2200 + ["other"]:  # The total of 137 MiB exceeds the backlog limit for all topics.
        connection.publish(topic, bytes(CHUNK_BYTES))
    broker_process.resume()
    received_topics = []

    def record_topic(message):
        received_topics.append(message.topic)
        return message.topic == "other"

    wait_for_event(connection, record_topic)
    assert len(received_topics) < 512  # This allows for one topic's limit of 16 MiB, plus the socket buffers.
