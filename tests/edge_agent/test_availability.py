"""Tests training hours and hardware reports, with the real cores in virtual time."""

import itertools
from datetime import datetime, timezone

import pytest
from pydantic import ValidationError

from edge_agent.config.training_hours import TrainingHours, is_clock_plausible
from edge_agent.core.events import FinishJobEarly, HardwarePolled
from edge_agent.system.hardware_sensors import HardwareSensors
from fleet_protocol.frames import compute_packet_sizes
from fleet_protocol.messages import Envelope, HardwareInfo, Job, JobDeclined, StatusMessage, UpdateMessage
from fleet_protocol.mqtt_connection import compute_mqtt_packet_bytes
from fleet_protocol.topics import TopicScheme
from fleet_protocol.wire_types import MAX_LABEL_CHARS
from tests.edge_agent.fake_sysfs import (
    JETSON_SYSFS,
    RASPBERRY_PI_SYSFS,
    TEMPERATURE_PATH,
    VOLTAGE_ALARM_PATH,
    write_sysfs,
)
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_samples_with_optimum

HARDWARE_INFO = HardwareInfo(
    model="Raspberry Pi 4 Model B Rev 1.4", version="0.1.0", backend="onnxruntime-cpu", temperature_c=50
)
OUTSIDE_HOURS_REASON = "it is outside its hours, 22:00-06:00 UTC"


class RecordingFleet(MemoryFleet):
    """Also records the devices' messages, the bytes transferred and the number of coordinator checkpoints."""

    def __init__(self, method="fedavg", wait_for=1, **faults):
        self.device_messages = []
        self.byte_count = 0
        self.checkpoint_count = 0
        super().__init__({"method": {"name": method}, "fleet": {"wait_for": wait_for}}, **faults)

    def join_device(self, name, reason=None, job_s=1.0):
        self.disconnected_devices.add(name)
        self.add_device(name, make_samples_with_optimum(1.0), job_s)
        self.report_hardware(name, reason)
        self.reconnect_device(name)

    def report_hardware(self, name, reason=None, **changes):
        self.deliver_to_agent(name, HardwarePolled(HARDWARE_INFO.model_copy(update=changes), reason))

    def get_device(self, name):
        return self.core.fleet.devices[name]

    def get_job_ids(self, name):
        return {message.id for device, message in self.sent_messages if device == name and isinstance(message, Job)}

    def deliver_to_coordinator(self, event):
        previous_checkpoint = self.last_checkpoint
        super().deliver_to_coordinator(event)
        self.checkpoint_count += self.last_checkpoint is not previous_checkpoint

    def _transmit_frame(self, name, frame, deliver):
        if isinstance(frame, Envelope) and name not in self.disconnected_devices:
            self.device_messages += [
                message
                for message in frame.messages
                if isinstance(message, StatusMessage | UpdateMessage | JobDeclined)
            ]
            self.byte_count += compute_mqtt_packet_bytes(
                TopicScheme("a" * 12).get_downlink_topic(name), sum(compute_packet_sizes(frame))
            )
        super()._transmit_frame(name, frame, deliver)


def make_time(hour, minute=0, year=2030):
    return datetime(year, 6, 1, hour, minute, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("text", "expected_hours"),
    [("22:00-06:00", [0, 1, 2, 3, 4, 5, 22, 23]), ("9:30 - 12:00", [10, 11]), ("21:00-24:00", [21, 22, 23])],
)
def test_hours_include_start_and_may_cross_midnight(text, expected_hours):
    hours = TrainingHours.from_string(text)
    assert [
        hour for hour in range(24) if not hours.get_unavailable_reason(make_time(hour), is_clock_set=True)
    ] == expected_hours


@pytest.mark.parametrize("text", ["22-06", "22:00", "25:00-06:00", "22:60-06:00", "06:00-06:00", "1:00-2:00,3:00-4:00"])
def test_invalid_hours_are_rejected(text):
    with pytest.raises(ValueError, match=text):
        TrainingHours.from_string(text)


def test_clock_before_enrolment_or_first_release_is_implausible(tmp_path):
    sysfs = write_sysfs(RASPBERRY_PI_SYSFS, tmp_path)
    enrolled_at = int(make_time(12).timestamp())
    assert is_clock_plausible(make_time(12), enrolled_at, sysfs)
    assert not is_clock_plausible(make_time(11), enrolled_at, sysfs)
    assert not is_clock_plausible(make_time(23, year=1970), 0, sysfs)


def test_clock_is_implausible_until_timesyncd_synchronises(tmp_path):
    sysfs = write_sysfs(RASPBERRY_PI_SYSFS, tmp_path)
    timesync_directory = tmp_path / "run/systemd/timesync"
    timesync_directory.mkdir(parents=True)
    assert not is_clock_plausible(make_time(23), 0, sysfs)
    (timesync_directory / "synchronized").touch()
    assert is_clock_plausible(make_time(23), 0, sysfs)


def test_unset_clock_makes_device_with_hours_unavailable():
    hours = TrainingHours.from_string("22:00-06:00")
    assert "clock is not set" in hours.get_unavailable_reason(make_time(23), is_clock_set=False)


@pytest.mark.parametrize("method", ["fedavg", "fedbuff"])
def test_device_outside_its_hours_gets_no_job_and_delays_no_round(method):
    baseline = RecordingFleet(method)
    fleet = RecordingFleet(method)
    fleet.join_device("night", OUTSIDE_HOURS_REASON)
    for current_fleet in (baseline, fleet):
        current_fleet.join_device("day")
        current_fleet.run(200)
    assert fleet.core.state.version == baseline.core.state.version >= 20
    assert not fleet.get_job_ids("night")
    assert sum(OUTSIDE_HOURS_REASON in text for text in fleet.log_messages) == 1
    assert (fleet.get_device("night").state, fleet.get_device("night").unavailable_reason) == (
        "unavailable",
        OUTSIDE_HOURS_REASON,
    )
    fleet.report_hardware("night")
    assert fleet.run(5).get_device("night").update_count
    assert fleet.get_device("night").unavailable_reason is None


def test_end_of_hours_uploads_current_job_and_prevents_another():
    fleet = RecordingFleet()
    fleet.join_device("night", job_s=10)
    core = fleet.run(5).agents["night"][0]
    assert FinishJobEarly(OUTSIDE_HOURS_REASON) in core.handle_event(
        HardwarePolled(HARDWARE_INFO, OUTSIDE_HOURS_REASON), fleet.now
    )
    device = fleet.run(300).get_device("night")
    assert (device.update_count, device.state, len(fleet.get_job_ids("night"))) == (1, "unavailable", 1)


@pytest.mark.parametrize("seed", range(3))
def test_toggling_availability_on_lossy_link_stalls_no_round(seed):
    fleet = RecordingFleet(drop_probability=0.1, duplicate_probability=0.1, max_delay_s=0.5, seed=seed)
    fleet.join_device("day")
    fleet.join_device("night")
    for reason in [OUTSIDE_HOURS_REASON, None] * 5:
        fleet.report_hardware("night", reason)
        fleet.run(100)
        previous_version = fleet.core.state.version
        previous_update_count = fleet.get_device("night").update_count
        assert fleet.run(100).core.state.version > previous_version
        assert (fleet.get_device("night").update_count > previous_update_count) == (reason is None)
    assert not any(isinstance(message, JobDeclined) for message in fleet.device_messages)


@pytest.mark.parametrize("send_last_will", [True, False])
def test_unavailable_device_becomes_absent_on_disconnect_after_restart(send_last_will, tmp_path):
    fleet = RecordingFleet(run_directory=tmp_path)
    fleet.join_device("night", OUTSIDE_HOURS_REASON)
    fleet.run(200).restart_coordinator()
    assert fleet.run(200).get_device("night").state == "unavailable"
    fleet.disconnect_device("night", send_last_will=send_last_will)
    assert fleet.run(200).get_device("night").state == "absent"


def test_unavailable_device_receives_run_finished():
    fleet = MemoryFleet({"stop": {"versions": 20}})
    for name in ("day", "night"):
        fleet.add_device(name, make_samples_with_optimum(1.0))
    fleet.deliver_to_agent("night", HardwarePolled(HARDWARE_INFO, OUTSIDE_HOURS_REASON))
    fleet.run()
    while fleet.process_next_event(fleet.now):
        pass
    assert fleet.finished_devices == {"day", "night"}


@pytest.mark.parametrize("reason", [None, OUTSIDE_HOURS_REASON])
def test_idle_temperature_changes_cause_little_traffic_and_few_checkpoints(reason):
    fleet = RecordingFleet(wait_for=2)
    name = "a-device-with-quite-a-long-name"
    fleet.join_device(name, reason)
    fleet.run(60)
    fleet.byte_count = fleet.checkpoint_count = 0
    for temperature_c in itertools.islice(itertools.cycle([40, 60]), 120):
        fleet.report_hardware(name, reason, temperature_c=temperature_c)
        fleet.run(30)
    assert fleet.byte_count / 60 < 1800
    assert 0 < fleet.checkpoint_count <= 30
    fleet.report_hardware(name, reason, undervoltage=True)
    assert fleet.run(30).get_device(name).hardware.undervoltage
    checkpoint_count = fleet.checkpoint_count
    for temperature_c in itertools.islice(itertools.cycle([48, 52]), 60):
        fleet.report_hardware(name, reason, undervoltage=True, temperature_c=temperature_c)
        fleet.run(30)
    assert fleet.checkpoint_count == checkpoint_count


def test_busy_device_reports_hardware_each_minute_and_on_change():
    fleet = RecordingFleet()
    fleet.join_device("pi")
    assert fleet.run(300).get_device("pi").update_count > 250
    assert sum(message.hardware_info is not None for message in fleet.device_messages) == 6
    fleet.report_hardware("pi", throttled=True)
    assert fleet.run(2).get_device("pi").hardware.throttled


def test_board_model_is_truncated_and_printable():
    board = HardwareInfo(model="\x1b[2J\n" + "x" * 9000, version="1", backend="b")
    assert board.model.isprintable()
    assert len(board.model) == MAX_LABEL_CHARS


def test_implausible_temperature_is_rejected():
    with pytest.raises(ValidationError):
        HardwareInfo(model="m", version="1", backend="b", temperature_c=10**30)


@pytest.mark.parametrize(
    ("files", "temperature_c", "throttled"),
    [
        (RASPBERRY_PI_SYSFS, 51.6, False),
        (RASPBERRY_PI_SYSFS | {TEMPERATURE_PATH: "81000\n"}, 81, True),
        (RASPBERRY_PI_SYSFS | {VOLTAGE_ALARM_PATH: "1\n"}, 51.6, True),
        (RASPBERRY_PI_SYSFS | {TEMPERATURE_PATH: "invalid"}, None, False),
        (JETSON_SYSFS, 83, False),
        (JETSON_SYSFS | {"class/thermal/cooling_device4/cur_state": "1\n"}, 83, True),
        (JETSON_SYSFS | {TEMPERATURE_PATH: "-256000\n"}, None, False),
    ],
)
def test_sensors_are_read_from_sysfs(files, temperature_c, throttled, tmp_path):
    sensors = HardwareSensors(sysfs_root=write_sysfs(files, tmp_path))
    assert (sensors.read_temperature_c(), sensors.is_throttled()) == (temperature_c, throttled)
    assert f"{sensors.board_model}\0" == files["firmware/devicetree/base/model"]
