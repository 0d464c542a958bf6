"""Tests, in virtual time, that one device cannot overload the coordinator and that an honest one is never limited."""

import pytest

from coordinator.core.events import DeviceFrameReceived
from coordinator.server.ingress_filter import BLOCK_DURATION_S, UNENROLLED_SENDER, IngressFilter
from coordinator.server.rate_limiter import MESSAGE_LIMIT, PAYLOAD_DOWNLOAD_LIMIT
from fleet_protocol import frames, keys
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import (
    ChunkRequest,
    DatasetStats,
    Envelope,
    JobDeclined,
    JobId,
    JobPhase,
    Offline,
    StatusMessage,
    UpdateMessage,
)
from fleet_protocol.mqtt_connection import MqttMessage
from fleet_protocol.topics import TopicScheme
from fleet_protocol.transfer import BLOCK_BYTES, WINDOW_BYTES, Chunk
from tests.support.evaluation_fleet import EvaluationFleet
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_samples_with_optimum

TOPICS = TopicScheme("a" * 12)
SIGNING_KEY = keys.load_signing_key(keys.generate_private_key())
SESSION_ID = "b" * 12
UNCOMPRESSED_SETTINGS = {
    "method": {"name": "fedbuff", "buffer_size": 1},
    "training": {"steps": 1},
    "compression": {"upload": "exact", "download": "exact"},
}


class IngressFilterMixin:
    """Routes a fleet's traffic through the real `IngressFilter`, as signed packets."""

    def __init__(self, *arguments, **options):
        self.ingress_filter = IngressFilter(TOPICS, self._get_public_key)
        self.key_lookup_count = 0
        self.save_count = 0
        self.flooder_download_bytes = 0
        super().__init__(*arguments, **options)

    def deliver_packet(self, name, packet):
        if decoded := self.ingress_filter.decode_message(MqttMessage(TOPICS.get_uplink_topic(name), packet), self.now):
            previous_checkpoint = self.last_checkpoint
            self.deliver_to_coordinator(DeviceFrameReceived(*decoded))
            self.save_count += self.last_checkpoint is not previous_checkpoint

    def send_as_flooder(self, *messages, session_id=SESSION_ID):
        self._receive_from_agent("flooder", Envelope(session_id=session_id, messages=messages))

    def _get_public_key(self, name):
        if name.startswith("unenrolled"):
            raise ProtocolError("it is not enrolled")
        self.key_lookup_count += 1
        return SIGNING_KEY.public_key()

    def _receive_from_agent(self, name, frame):
        self.deliver_packet(name, frames.encode_frame(frame, TOPICS.get_uplink_topic(name), SIGNING_KEY))

    def _transmit_frame(self, name, frame, deliver):
        is_uplink = deliver == self._receive_from_agent
        if is_uplink or self.ingress_filter.try_acquire_send_quota(name, frame, self.now):
            if name == "flooder" and isinstance(frame, Chunk):
                self.flooder_download_bytes += len(frame.data)
            super()._transmit_frame(name, frame, deliver)


class FilteredMemoryFleet(IngressFilterMixin, MemoryFleet):
    pass


class FilteredEvaluationFleet(IngressFilterMixin, EvaluationFleet):
    pass


@pytest.mark.parametrize(
    ("options", "method", "chunk_bytes", "update_count"),
    [
        ({"weight_count": 10}, "fedbuff", 65_536, 600),
        ({"weight_count": 10}, "scaffold", 65_536, 400),
        ({"weight_count": 600_000}, "fedbuff", 65_536, 45),
        ({"weight_count": 400_000}, "fedbuff", BLOCK_BYTES, 6),
        (
            {"weight_count": 100_000, "drop_probability": 0.2, "duplicate_probability": 0.2, "max_delay_s": 0.5},
            "fedbuff",
            8192,
            30,
        ),
        pytest.param({"weight_count": 11_000_000}, "fedbuff", 65_536, 40, marks=pytest.mark.full),
    ],
)
def test_honest_device_is_not_limited_at_10000_jobs_per_second(options, method, chunk_bytes, update_count, caplog):
    """On a lossless network, each case exceeds the burst size and leaves the token buckets no time to refill."""
    method_settings = {"method": {"name": method}} if method == "scaffold" else {}
    fleet = FilteredMemoryFleet(
        UNCOMPRESSED_SETTINGS | method_settings | {"stop": {"versions": update_count}}, **options
    )
    fleet.chunk_size = chunk_bytes
    fleet.add_device("pi", make_samples_with_optimum(1), job_duration_s=0.0001)
    assert fleet.run().core.state.update_count == update_count
    assert not caplog.text


def test_device_that_evaluates_every_version_and_restarts_often_is_not_limited(caplog):
    fleet = FilteredEvaluationFleet({"evaluation": {"every_seconds": 0.001}, "stop": {"seconds": 1000}})
    for session_index in range(150):
        fleet.add_device(
            "pi",
            make_samples_with_optimum(1, 20),
            job_duration_s=0.02 if session_index < 3 else 1,
            evaluation_duration_s=0.001,
        ).run(duration_s=3)
        fleet.disconnect_device("pi")
        fleet.disconnected_devices.clear()
    assert fleet.core.state.update_count > 300
    assert not caplog.text


def make_status(**fields):
    return StatusMessage(**{"sample_count": 1, "phase": JobPhase.IDLE} | fields)


def get_flooder_job(fleet):
    return next(
        message for name, message in reversed(fleet.sent_messages) if (name, message.kind) == ("flooder", "job")
    )


def make_stale_update(fleet, era):
    job = get_flooder_job(fleet)
    return UpdateMessage(
        job_id=JobId(run_id=job.id.run_id, number=0),
        base_version=0,
        base_digest=job.weights.digest,
        step_count=1,
        sample_count=1,
        loss=0,
        era=era,
        payload=job.weights,
    )


CHURN_SENDERS = {
    "sessions": lambda fleet, index: fleet.send_as_flooder(
        ChunkRequest(digest="0" * 64, byte_ranges=()), session_id=f"{index:012x}"
    ),
    "disconnects": lambda fleet, index: fleet.send_as_flooder(Offline() if index % 2 else make_status()),
    "samples": lambda fleet, index: fleet.send_as_flooder(make_status(sample_count=index + 1)),
    "availability": lambda fleet, index: fleet.send_as_flooder(make_status(unavailable_reason=str(index))),
    "eras": lambda fleet, index: fleet.send_as_flooder(make_status(dataset_stats=DatasetStats(era=index))),
    "stale updates": lambda fleet, index: fleet.send_as_flooder(make_stale_update(fleet, index)),
    "declines": lambda fleet, index: fleet.send_as_flooder(
        make_status(), JobDeclined(job_id=get_flooder_job(fleet).id, reason=""), session_id=f"{index:012x}"
    ),
}


@pytest.fixture
def fleet():
    fleet = FilteredMemoryFleet(UNCOMPRESSED_SETTINGS, weight_count=WINDOW_BYTES // 4)
    fleet.send_as_flooder(make_status())
    return fleet.run(duration_s=1)


def is_limit_logged_once(log_records):
    return [record.getMessage().split(",")[0] for record in log_records] == ["flooder is being limited"]


@pytest.mark.parametrize("churn", CHURN_SENDERS)
def test_churn_writes_and_log_lines_are_bounded_by_message_limit(fleet, churn, caplog):
    for index in range(600):
        CHURN_SENDERS[churn](fleet.run(duration_s=0.005), index)
    # Each download of the model also adds one message token per 32 KiB.
    max_message_count = MESSAGE_LIMIT.burst + 4 * MESSAGE_LIMIT.refill_per_s + fleet.flooder_download_bytes / 2**15
    assert max(fleet.save_count, len(fleet.log_messages)) <= max_message_count
    assert is_limit_logged_once(caplog.records)


def test_repeated_downloads_are_bounded_by_download_limit(fleet, caplog):
    weights = get_flooder_job(fleet).weights
    for _ in range(100):
        fleet.run(duration_s=0.1).send_as_flooder(
            ChunkRequest(digest=weights.digest, byte_ranges=((0, weights.size_bytes),))
        )
    download_count = fleet.flooder_download_bytes / weights.size_bytes
    assert 30 < download_count <= PAYLOAD_DOWNLOAD_LIMIT.burst + 11 * PAYLOAD_DOWNLOAD_LIMIT.refill_per_s
    assert is_limit_logged_once(caplog.records)


@pytest.fixture(
    params=[Envelope(session_id=SESSION_ID, messages=()), Chunk("0" * 64, 0, bytes(60_000))], ids=["envelope", "chunk"]
)
def flooded_fleet(fleet, request):
    packet = frames.encode_frame(request.param, TOPICS.get_uplink_topic("flooder"), SIGNING_KEY)
    for _ in range(3000):
        fleet.deliver_packet("flooder", packet)
    return fleet


def test_flood_is_dropped_before_signature_verification(flooded_fleet):
    assert flooded_fleet.key_lookup_count <= MESSAGE_LIMIT.burst + 2


def test_flooding_sender_is_logged_and_blocked_temporarily(flooded_fleet, caplog):
    assert is_limit_logged_once(caplog.get_records("setup"))
    assert flooded_fleet.ingress_filter.get_blocked_senders(flooded_fleet.now) == {"flooder"}
    assert not flooded_fleet.ingress_filter.get_blocked_senders(flooded_fleet.now + BLOCK_DURATION_S)


def test_flood_does_not_affect_other_devices(flooded_fleet):
    flooded_fleet.add_device("pi", make_samples_with_optimum(1))
    assert flooded_fleet.run(duration_s=3.5).core.state.update_count == 3


def test_distinct_errors_of_one_device_log_at_most_8_lines(fleet, caplog):
    for protocol_version in range(2, 100):
        fleet.deliver_packet("flooder", bytes([protocol_version]) + b"E")
    assert len(caplog.records) == 8


def test_unenrolled_senders_share_one_log_limit_and_one_rate_limiter(fleet, caplog):
    for index in range(3000):
        fleet.deliver_packet(f"unenrolled-{index}", b"invalid")
    assert len(caplog.records) == 1024
    assert fleet.ingress_filter.get_blocked_senders(fleet.now) == {UNENROLLED_SENDER}
