"""Tests which frames `SendQueue` delays, merges or releases before the checkpoint is saved."""

import math

from coordinator.core.events import SendToDevice
from coordinator.server.scheduling import MAX_SEND_DELAY_S, SendQueue
from fleet_protocol.messages import ChunkRequest, Envelope, Job, JobId, NoJob, UpdateAck
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import Chunk
from fleet_protocol.wire_types import BlobRef

JOB_ID = JobId(run_id="0" * 12, number=1)
PAYLOAD = BlobRef(digest="0" * 64, size_bytes=1)
ACK_AND_NO_JOB = UpdateAck(job_id=JOB_ID), NoJob(last_closed_job_id=JOB_ID)
JOB = Job(
    id=JOB_ID, version=1, graph=PAYLOAD, weights=PAYLOAD, plan=TrainingPlan(steps=1, batch_size=1, learning_rate=1)
)
CHUNK = SendToDevice("pi", Chunk(PAYLOAD.digest, 0, b"x"))


def make_send(device_name, *messages):
    return SendToDevice(device_name, Envelope(messages=messages))


def test_replies_without_a_job_are_due_at_deadline_of_first():
    queue = SendQueue()
    queue.enqueue(make_send("pi", *ACK_AND_NO_JOB), 10.0)
    queue.enqueue(make_send("other", *ACK_AND_NO_JOB), 10.2)
    queue.schedule_save(10.2)
    assert queue.due_at == 10 + MAX_SEND_DELAY_S
    assert not queue.drain_transfers()
    assert queue.drain_all() == [make_send("pi", *ACK_AND_NO_JOB), make_send("other", *ACK_AND_NO_JOB)]


def test_drain_all_resets_queue():
    queue = SendQueue()
    queue.enqueue(make_send("pi", *ACK_AND_NO_JOB), 10.0)
    queue.drain_all()
    assert queue.due_at == math.inf
    assert not queue.drain_all()


def test_job_is_due_immediately_in_one_envelope_with_delayed_ack():
    queue = SendQueue()
    queue.enqueue(make_send("pi", *ACK_AND_NO_JOB), 10.0)
    queue.enqueue(make_send("pi", JOB), 10.1)
    queue.enqueue(CHUNK, 10.1)
    assert queue.due_at == 10.1
    assert queue.drain_all() == [make_send("pi", ACK_AND_NO_JOB[0], JOB), CHUNK]


def test_transfer_is_released_without_save_and_without_delayed_ack():
    queue = SendQueue()
    chunk_request = make_send("pi", ChunkRequest(digest=PAYLOAD.digest, byte_ranges=((0, 1),)))
    for send in (make_send("pi", *ACK_AND_NO_JOB), chunk_request, CHUNK):
        queue.enqueue(send, 10.0)
    assert queue.due_at == 10 + MAX_SEND_DELAY_S
    assert queue.drain_transfers() == [chunk_request, CHUNK]
