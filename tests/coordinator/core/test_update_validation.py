"""An invalid update never affects the model, and is logged with the name of its device."""

import numpy as np
import pytest
import safetensors.numpy

from coordinator.core.aggregation.validation import UpdateValidator
from coordinator.core.events import DeviceFrameReceived
from fleet_protocol import tensors
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import Envelope, JobId, JobPhase, StatusMessage, UpdateMessage
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import Blob, Chunk
from fleet_protocol.wire_types import BlobRef
from model_runtime.spec import TensorSpec
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_quadratic_spec, make_samples_with_optimum

SESSION_ID = "a" * 12


def make_payload(delta, dtype=np.float32, **extra_arrays):
    vectors = {"delta": np.array(delta, dtype), "statistics": np.zeros(0, np.float32)}
    return Blob.from_bytes(safetensors.numpy.save(vectors | extra_arrays))


VALID_PAYLOAD = make_payload([1, 2, 3])


@pytest.fixture
def fleet():
    fleet = MemoryFleet({"method": {"name": "fedbuff", "buffer_size": 1}}, weight_count=3)
    send_message(fleet, StatusMessage(sample_count=10, phase=JobPhase.IDLE))
    return fleet.run(duration_s=1)


def send_message(fleet, message):
    fleet.deliver_to_coordinator(DeviceFrameReceived("pi", Envelope(session_id=SESSION_ID, messages=(message,))))


def upload_update(fleet, blob, chunks=None, **overrides):
    job = fleet.core.fleet.devices["pi"].job
    valid_fields = {
        "job_id": job.id,
        "base_version": job.version,
        "base_digest": job.weights.digest,
        "payload": blob.ref,
    }
    update = UpdateMessage(**valid_fields | {"step_count": 1, "sample_count": 10, "loss": 1.0} | overrides)
    send_message(fleet, update)
    for chunk in chunks or blob.get_chunks():
        fleet.deliver_to_coordinator(DeviceFrameReceived("pi", chunk))
    return update


@pytest.mark.parametrize(
    ("blob", "overrides", "reason"),
    [
        (make_payload([1, np.nan, 3]), {}, "not finite"),
        (make_payload([1, np.inf, 3]), {}, "not finite"),
        (make_payload([1, 3e38, 3]), {}, "overflow"),
        (make_payload([1, 2]), {}, "shape [2]"),
        (make_payload([1]), {}, "shape [1]"),
        (make_payload([[1, 2, 3]]), {}, "shape [1, 3]"),
        (make_payload([1, 2, 3], np.float64), {}, "type F64"),
        (make_payload([1, 2, 3], extra=np.zeros(1)), {}, "extra"),
        (Blob.from_bytes(b"\x80\x04 a pickle"), {}, "not a safetensors file"),
        (VALID_PAYLOAD, {"payload": BlobRef(digest=VALID_PAYLOAD.ref.digest, size_bytes=2**31)}, f"{2**31} bytes"),
        (VALID_PAYLOAD, {"base_version": 1}, "future"),
        (VALID_PAYLOAD, {"base_digest": "0" * 64}, "base_digest"),
        (VALID_PAYLOAD, {"step_count": 0}, "step_count is 0"),
        (VALID_PAYLOAD, {"step_count": 31}, "step_count is 31"),
    ],
)
def test_invalid_update_is_rejected_and_next_valid_update_is_accepted(fleet, blob, overrides, reason):
    upload_update(fleet, blob, **overrides)
    assert reason in fleet.update_acks["pi", 1]
    assert any(message.startswith("pi sent a bad update") and reason in message for message in fleet.log_messages)
    assert (fleet.core.state.version, fleet.core.state.rejected_update_count, list(fleet.weights)) == (0, 1, [0, 0, 0])
    upload_update(fleet.run(duration_s=2), VALID_PAYLOAD)
    assert list(fleet.weights) == [1, 2, 3]


def test_replayed_update_is_ignored(fleet):
    update = upload_update(fleet, VALID_PAYLOAD)
    upload_update(fleet, VALID_PAYLOAD, **dict(update))
    upload_update(fleet, VALID_PAYLOAD, job_id=JobId(run_id="b" * 12, number=2))
    assert (fleet.core.state.update_count, list(fleet.weights)) == (1, [1, 2, 3])


def test_corrupt_chunk_does_not_close_job(fleet):
    corrupt_chunk = Chunk(VALID_PAYLOAD.ref.digest, 0, make_payload([9, 9, 9]).data)
    upload_update(fleet, VALID_PAYLOAD, chunks=[corrupt_chunk])
    assert fleet.core.state.update_count == 0
    fleet.deliver_to_coordinator(DeviceFrameReceived("pi", VALID_PAYLOAD.get_chunks()[0]))
    assert list(fleet.weights) == [1, 2, 3]


def test_repeated_rejections_are_logged_once_a_minute():
    sources = {"parts.py": "def reject(update, run): return 'no'"}
    fleet = MemoryFleet({"method": {"name": "fedbuff", "admit": "parts.py:reject", "sources": sources}})
    fleet.add_device("pi", make_samples_with_optimum(1.0), job_duration_s=7)
    fleet.run(duration_s=100)  # The tenth update comes 63 s after the first.
    line = "pi's update was not used: no"
    assert [message for message in fleet.log_messages if line in message] == [
        line,
        f"{line} (and 8 more since the last such line)",
    ]
    assert fleet.core.state.rejected_update_count == 14


def test_negative_variance_is_rejected_but_negative_mean_is_accepted():
    names = ("bn.running_mean", "bn.running_var")
    validator = UpdateValidator(
        make_quadratic_spec(statistics=tuple(TensorSpec(name=name, shape=(1,)) for name in names))
    )

    def decode_statistics(*statistics):
        return validator.decode_payload(
            tensors.encode_arrays({"delta": np.float32([0]), "statistics": np.float32(statistics)}).data,
            TrainingPlan(steps=1, batch_size=1, learning_rate=1),
        )

    assert list(decode_statistics(-1, 1)[1]) == [-1, 1]
    with pytest.raises(ProtocolError, match="negative variance"):
        decode_statistics(1, -1)
