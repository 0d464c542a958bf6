"""The transitions that `Fleet` makes between device statuses."""

import ast
from pathlib import Path

import pytest

import coordinator
from coordinator.state.clock import RunClock
from coordinator.state.event_log import JobClosedEvent, JobOutcome
from coordinator.state.fleet import Device, DeviceStatus, Fleet
from fleet_protocol.messages import Job, JobId
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import Blob

LIFECYCLE_FIELDS = {
    "session_id",
    "is_online",
    "offline_since",
    "offline_interval",
    "has_departed",
    "is_excluded",
    "is_revoked",
    "in_backoff",
    "phase",
    "job",
    "job_count",
    "leased_at",
    "unavailable_reason",
}
JOB = Job(
    id=JobId(run_id="0" * 12, number=1),
    version=0,
    graph=Blob.from_bytes(b"graph").ref,
    weights=Blob.from_bytes(b"weights").ref,
    plan=TrainingPlan(steps=1, batch_size=1, learning_rate=0.1, seed=0),
)
TRANSITIONS = {
    "reconnect": lambda fleet, device: fleet.mark_online(device, "first"),
    "restart": lambda fleet, device: fleet.mark_online(device, "second"),
    "open_job": lambda fleet, device: fleet.open_job(device, JOB),
    "close_job": lambda fleet, device: fleet.close_job(device),
    "start_backoff": lambda fleet, device: fleet.start_backoff(device, "out of memory"),
    "end_backoff": lambda fleet, device: fleet.end_backoff(device),
    "disconnect": lambda fleet, device: fleet.mark_offline(device, None),
    "lose_data": lambda fleet, device: fleet.mark_unavailable(device, "first", "no data"),
    "depart": lambda fleet, device: fleet.mark_departed(device, is_excluded=True),
    "revoke": lambda fleet, device: fleet.mark_revoked(device),
}


def create_idle_device(clock=None):
    device = Device(name="pi", sample_count=10, session_id="first", is_online=True)
    return Fleet([device], clock), device


@pytest.mark.parametrize(
    ("transitions", "expected_status"),
    [
        ("open_job", DeviceStatus.TRAINING),
        ("open_job close_job", DeviceStatus.IDLE),
        ("open_job disconnect", DeviceStatus.OFFLINE),
        ("open_job disconnect reconnect", DeviceStatus.TRAINING),
        ("open_job disconnect close_job", DeviceStatus.OFFLINE),
        ("start_backoff", DeviceStatus.BACKOFF),
        ("start_backoff end_backoff", DeviceStatus.IDLE),
        ("start_backoff disconnect reconnect", DeviceStatus.BACKOFF),
        ("start_backoff disconnect restart", DeviceStatus.IDLE),
        ("lose_data", DeviceStatus.UNAVAILABLE),
        ("lose_data depart", DeviceStatus.UNAVAILABLE),
        ("lose_data disconnect", DeviceStatus.OFFLINE),
        ("disconnect depart", DeviceStatus.DEPARTED),
        ("disconnect depart reconnect", DeviceStatus.IDLE),
        ("disconnect revoke", DeviceStatus.DEPARTED),
    ],
)
def test_transitions_lead_to_status(transitions, expected_status):
    fleet, device = create_idle_device()
    for name in transitions.split():
        TRANSITIONS[name](fleet, device)
    assert device.status is expected_status
    assert ("pi" in fleet.idle) == (expected_status is DeviceStatus.IDLE)
    assert ("pi" in fleet.training) == (expected_status is DeviceStatus.TRAINING)


@pytest.mark.parametrize("transition", ["open_job", "start_backoff", "disconnect", "lose_data"])
def test_only_idle_device_can_open_job(transition):
    fleet, device = create_idle_device()
    TRANSITIONS[transition](fleet, device)
    with pytest.raises(AssertionError, match="expected IDLE"):
        fleet.open_job(device, JOB)


def test_closed_job_is_logged_with_times_of_run_clock():
    clock = RunClock(elapsed_s=2.0)
    fleet, device = create_idle_device(clock)
    fleet.open_job(device, JOB)
    clock.elapsed_s = 5.0
    fleet.close_job(device)
    assert fleet.event_log.drain_entries() == [JobClosedEvent("pi", 2.0, 5.0, JobOutcome.DROPPED, None)]


def test_only_fleet_module_assigns_lifecycle_fields():
    package_directory = Path(coordinator.__file__).parent
    writer_paths = {
        path.relative_to(package_directory).as_posix()
        for path in package_directory.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in LIFECYCLE_FIELDS
    }
    assert writer_paths == {"state/fleet.py"}
