"""Tests the event log that `CoordinatorCore` records, as it is read back from the run store."""

import math

import pytest

from coordinator.core.events import DeviceFrameReceived, SetPaused
from coordinator.state.checkpoint import Checkpoint
from coordinator.state.clock import RunClock
from coordinator.state.event_log import MAX_EVENT_COUNTS, EventLog, JobClosedEvent, JobOutcome, RejectionEvent
from fleet_protocol.messages import Envelope, UpdateMessage
from tests.support.quadratic_model import make_samples_with_optimum
from tests.support.stored_runs import FEDAVG_SETTINGS, create_persistent_fleet

FEDBUFF_SETTINGS = FEDAVG_SETTINGS | {"method": {"name": "fedbuff", "buffer_size": 1, "exponent": 0}}


@pytest.fixture
def create_fleet(tmp_path):
    fleets = []

    def create_fleet(settings, **job_durations):
        fleet = create_persistent_fleet(tmp_path, settings)
        fleets.append(fleet)
        for name, job_duration_s in job_durations.items():
            fleet.add_device(name, make_samples_with_optimum(1.0), job_duration_s)
        return fleet

    yield create_fleet
    for fleet in fleets:
        fleet.store.__exit__()


def test_fedavg_contribution_share_equals_sample_share(create_fleet):
    fleet = create_fleet(FEDAVG_SETTINGS)
    fleet.add_device("small", make_samples_with_optimum(1.0, 1))
    fleet.add_device("large", make_samples_with_optimum(1.0, 3))
    assert fleet.run(duration_s=5).store.read_contribution_shares() == pytest.approx({"small": 0.25, "large": 0.75})


def test_buffered_update_has_no_contribution_share(create_fleet):
    fleet = create_fleet(FEDAVG_SETTINGS, fast=1, slow=10).run(duration_s=5)
    assert fleet.core.state.update_count == 1
    assert fleet.store.read_contribution_shares() == {}
    fleet.restart_coordinator()
    assert fleet.run(duration_s=6).store.read_contribution_shares() == pytest.approx({"fast": 0.5, "slow": 0.5})


def test_job_event_has_times_outcome_and_staleness(create_fleet):
    fleet = create_fleet(FEDBUFF_SETTINGS, fast=1, slow=3.5).run(duration_s=5)
    slow_jobs = [job for job in fleet.store.read_history().jobs if job.device == "slow"]
    assert slow_jobs == [("slow", 0, pytest.approx(3.5), JobOutcome.ACCEPTED, 3)]


def test_job_is_counted_once_across_restart(create_fleet):
    fleet = create_fleet(FEDBUFF_SETTINGS, fast=1, slow=3.5).run(duration_s=5)
    fleet.restart_coordinator()
    update_count = fleet.run(duration_s=10).core.state.update_count
    assert sum(job.outcome == JobOutcome.ACCEPTED for job in fleet.store.read_history().jobs) == update_count
    expected_share = fleet.core.fleet.devices["slow"].update_count / update_count
    assert fleet.store.read_contribution_shares()["slow"] == pytest.approx(expected_share)


def test_offline_interval_is_one_event_across_restart(create_fleet):
    fleet = create_fleet(FEDBUFF_SETTINGS, steady=1, flaky=1).run(duration_s=3)
    fleet.disconnect_device("flaky")
    disconnected_at = fleet.core.state.elapsed_s
    fleet.run(duration_s=4).restart_coordinator()
    fleet.run(duration_s=4).reconnect_device("flaky")
    fleet.run(duration_s=0)
    assert fleet.store.read_history().absences == [("flaky", disconnected_at, fleet.core.state.elapsed_s, None)]


def get_job_outcomes(history):
    return {job.device: job.outcome for job in history.jobs}


def test_invalid_update_is_logged_and_has_no_contribution_share(create_fleet):
    fleet = create_fleet(FEDBUFF_SETTINGS, honest=1, faulty=1).run(duration_s=0.6)
    job = fleet.core.fleet.devices["faulty"].job
    update = UpdateMessage(
        job_id=job.id,
        payload=job.weights,
        base_version=99,
        base_digest=job.weights.digest,
        step_count=1,
        sample_count=1,
        loss=0,
    )
    envelope = Envelope(session_id=fleet.agents["faulty"][1], messages=(update,))
    fleet.deliver_to_coordinator(DeviceFrameReceived("faulty", envelope))
    history = fleet.run(duration_s=1).store.read_history()
    [rejection] = history.refusals
    assert rejection.device == "faulty"
    assert rejection.what == "sent a bad update"
    assert "in the future" in rejection.reason
    assert get_job_outcomes(history) == {"honest": JobOutcome.ACCEPTED, "faulty": JobOutcome.REFUSED}
    assert fleet.store.read_contribution_shares() == {"honest": 1}


def test_declined_job_is_logged_and_has_no_contribution_share(create_fleet):
    fleet = create_fleet(FEDBUFF_SETTINGS, honest=1)
    fleet.add_device("diverging", make_samples_with_optimum(math.nan))
    history = fleet.run(duration_s=1.6).store.read_history()
    [rejection] = history.refusals
    assert rejection.device == "diverging"
    assert rejection.what == "declined its job"
    assert rejection.reason
    assert get_job_outcomes(history) == {"honest": JobOutcome.ACCEPTED, "diverging": JobOutcome.DROPPED}
    assert fleet.store.read_contribution_shares() == {"honest": 1}


def test_paused_run_saves_no_checkpoint(create_fleet):
    fleet = create_fleet(FEDAVG_SETTINGS, a=1, b=1).run(duration_s=3)
    fleet.deliver_to_coordinator(SetPaused(True))
    save_count = fleet.run(duration_s=30).store.read_manifest().save_count
    assert fleet.run(duration_s=600).store.read_manifest().save_count == save_count


def test_event_count_is_bounded_per_type_in_memory_and_on_disk(create_fleet):
    fleet = create_fleet(FEDAVG_SETTINGS)
    checkpoint = fleet.last_checkpoint
    max_job_count = MAX_EVENT_COUNTS[JobClosedEvent]
    event_log = EventLog(RunClock())
    rejection = RejectionEvent("a", 0, "sent a bad update", "a reason")
    event_log.record_event(rejection)
    job_count = 0
    for batch_size in (37, 3 * max_job_count, *[37] * 20):
        for _ in range(batch_size):
            job_count += 1
            event_log.record_event(JobClosedEvent("a", job_count, job_count, 0, 0))
        entries = event_log.drain_entries()
        assert len(entries) <= max_job_count + 1
        fleet.store.save_checkpoint(
            Checkpoint(checkpoint.state, checkpoint.versions, checkpoint.arrays, log_entries=entries)
        )
    history = fleet.store.read_history()
    start_times = [job.began for job in history.jobs]
    assert max_job_count <= len(start_times) <= 1.01 * max_job_count
    assert start_times == list(range(job_count - len(start_times) + 1, job_count + 1))
    assert history.refusals == [rejection]


def test_one_year_of_traffic_takes_under_2000_entries():
    clock = RunClock(elapsed_s=0.0)
    event_log = EventLog(clock)
    while clock.elapsed_s < 365 * 86_400:
        clock.elapsed_s += max(0.01, clock.elapsed_s / 1000)
        event_log.record_traffic(1, 1)
    entries = event_log.drain_entries()
    assert entries[0].seconds == 0.01
    assert len(entries) < 2000
