"""Sizes and counters that a peer declares are validated before any resource is allocated for them."""

from coordinator.core.events import DeviceFrameReceived
from edge_agent.core.snapshot_downloader import SnapshotDownloader
from edge_agent.core.state_machine import AgentCore
from fleet_protocol.events import Connected, LogMessage
from fleet_protocol.messages import DataConfigNotice, Envelope, Job, JobId, JobPhase, ModelSnapshot, StatusMessage
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.wire_types import BlobRef
from tests.support.memory_fleet import MemoryFleet

SESSION_ID = RUN_ID = "a" * 12
SMALL_REF = BlobRef(digest="0" * 64, size_bytes=1000)
HUGE_REF = BlobRef(digest="1" * 64, size_bytes=60_000_000)
MEMORY_ERROR = "needs 120 MB of memory, and this device has 100"


def iter_agent_responses(*messages):
    """Yield what an agent with 100 MB of memory sends and logs in response to each of `messages`."""
    core = AgentCore(
        SESSION_ID, 1, snapshot_downloader=SnapshotDownloader(memory_limit_bytes=1e8), memory_limit_bytes=1e8
    )
    core.handle_event(Connected(), 0)
    for message in messages:
        actions = core.handle_event(Envelope(session_id=SESSION_ID, messages=(message,)), 0)
        yield [response for action in actions for response in getattr(action, "messages", [action])]


def make_job(number, weights):
    plan = TrainingPlan(steps=1, batch_size=1, learning_rate=1)
    return Job(id=JobId(run_id=RUN_ID, number=number), version=0, graph=SMALL_REF, weights=weights, plan=plan)


def test_job_over_memory_limit_is_declined_without_download():
    (_, decline), (request,) = iter_agent_responses(make_job(1, HUGE_REF), make_job(2, SMALL_REF))
    assert (decline.reason, request.digest) == (f"the job {MEMORY_ERROR}", SMALL_REF.digest)


def test_snapshot_over_memory_limit_is_declined_without_download():
    snapshot = ModelSnapshot(run_id=RUN_ID, version=3, graph=SMALL_REF, weights=HUGE_REF, is_served=True)
    (log_message,), (result,) = iter_agent_responses(snapshot, snapshot)
    assert isinstance(log_message, LogMessage) and log_message.text == f"declined version 3: the model {MEMORY_ERROR}"
    assert (result.kind, result.score) == ("examined", None)


def test_oversized_data_config_makes_device_unavailable():
    ((status,),) = iter_agent_responses(DataConfigNotice(data_config_ref=HUGE_REF))
    assert (status.data_config_id, status.unavailable_reason) == (
        HUGE_REF.short_digest,
        "the run's data configuration is too large: 60,000,000 bytes",
    )


def test_reported_maximum_job_number_is_ignored():
    fleet = MemoryFleet({})
    status = StatusMessage(
        sample_count=1, phase=JobPhase.IDLE, job_id=JobId(run_id=fleet.core.state.run_id, number=2**48 - 1)
    )
    fleet.deliver_to_coordinator(DeviceFrameReceived("pi", Envelope(session_id=SESSION_ID, messages=(status,))))
    assert fleet.run(duration_s=1).core.fleet.devices["pi"].job.id.number == 1
