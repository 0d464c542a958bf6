"""Tests that neither state machine fails on arbitrary signed messages. `test_fuzzing.py` adds a memory cap."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from coordinator.core.events import DeviceFrameReceived
from edge_agent.core.events import DatasetLoaded, EvaluateModel, TrainingCompleted, TrainingRequest
from edge_agent.core.snapshot_downloader import SnapshotDownloader
from edge_agent.core.state_machine import AgentCore
from fleet_protocol import codecs, tensors
from fleet_protocol.events import Connected, Disconnected, TimerExpired
from fleet_protocol.messages import (
    ChunkRequest,
    DataConfigNotice,
    DatasetStats,
    Envelope,
    EvaluationResult,
    FeatureMoments,
    HeldOutScore,
    Job,
    JobDeclined,
    JobId,
    JobPhase,
    ModelSnapshot,
    NoJob,
    Offline,
    PersonalScore,
    RunFinished,
    StatusMessage,
    StatusRequest,
    UpdateAck,
    UpdateMessage,
    WeightPatch,
)
from fleet_protocol.plans import PersonalModelSpec, TrainingPlan
from fleet_protocol.transfer import Blob, Chunk
from fleet_protocol.wire_types import BlobRef
from tests.support.evaluation_fleet import EvaluationFleet
from tests.support.quadratic_model import make_samples_with_optimum

SESSION_ID = "a" * 12
RUN_ID = "b" * 12
MAX_COUNT = 2**48 - 1
MEMORY_LIMIT_BYTES = 2**27
BOUNDARY_COUNTS = [0, 1, 2, 100, MAX_COUNT]
BOUNDARY_FLOATS = [0.0, 5e-324, 1.0, 1e30, 1e200, 1.7e308]


class ByzantineDeviceFuzzer:
    """A device that knows its current job and model snapshot, and sends arbitrary messages about them."""

    def __init__(self, fleet, rng):
        self.fleet = fleet
        self.rng = rng
        self.session_id = SESSION_ID

    def send_random_message(self):
        rng = self.rng
        self.session_id = rng.choice([self.session_id] * 12 + [SESSION_ID, "c" * 12])
        for frame in rng.choice(
            [self._build_status] * 2
            + [self._build_update] * 4
            + [self._build_evaluation_result, self._build_other_message]
        )():
            is_chunk = isinstance(frame, Chunk)
            self.fleet.deliver_to_coordinator(
                DeviceFrameReceived(
                    "byzantine", frame if is_chunk else Envelope(session_id=self.session_id, messages=(frame,))
                )
            )

    def _find_last_received(self, kind):
        return next(
            (
                message
                for name, message in reversed(self.fleet.sent_messages)
                if (name, message.kind) == ("byzantine", kind)
            ),
            None,
        )

    def _choose_mostly(self, default, *alternatives):
        return self.rng.choice(alternatives) if self.rng.random() < 0.15 else default

    def _choose_job_id(self):
        arbitrary_id = JobId(
            run_id=self.fleet.core.state.run_id, number=self.rng.choice([*BOUNDARY_COUNTS, MAX_COUNT - 1])
        )
        job = self._find_last_received("job")
        return self._choose_mostly(job.id if job else None, arbitrary_id) or arbitrary_id

    def _choose_report_fields(self):
        notice = self._find_last_received("briefing")
        count = self.rng.choice(BOUNDARY_COUNTS)
        return {
            "data_config_id": self._choose_mostly(
                notice and notice.data_config_ref and notice.data_config_ref.short_digest, None
            ),
            "dataset_stats": self._choose_mostly(
                DatasetStats(held_out=5), None, DatasetStats(held_out=count, era=count)
            ),
            "max_weight_count": self._choose_mostly(None, *BOUNDARY_COUNTS),
            "unavailable_reason": self._choose_mostly(None, None, "", "hot"),
        }

    def _build_status(self):
        phase = self.rng.choice(list(JobPhase))
        sample_count = self._choose_mostly(10, *BOUNDARY_COUNTS)
        return [
            StatusMessage(
                sample_count=sample_count,
                phase=phase,
                job_id=self._choose_mostly(None, self._choose_job_id()),
                **self._choose_report_fields(),
            )
        ]

    def _build_update(self):
        if (job := self._find_last_received("job")) is None:
            return self._build_status()
        rng = self.rng
        returned_values = np.ones(sum((job.plan.returns or {}).values()), np.float32)
        delta = np.float32([rng.choice([0, 1e-40, 1, -1, 1e18])])
        with np.errstate(all="ignore"):
            blob = codecs.encode_update(delta, returned_values * rng.choice([0, -1, 1e18]), [1], job.plan.upload)[0]
        update = UpdateMessage(
            job_id=self._choose_job_id(),
            base_version=job.version,
            base_digest=job.weights.digest,
            step_count=self._choose_mostly(job.plan.steps, *BOUNDARY_COUNTS),
            duration_s=rng.choice(BOUNDARY_FLOATS),
            sample_count=rng.choice(BOUNDARY_COUNTS[1:]),
            era=self._choose_mostly(None, *BOUNDARY_COUNTS),
            loss=rng.choice(BOUNDARY_FLOATS) * rng.choice([1, -1]),
            loss_rms=rng.choice([None, *BOUNDARY_FLOATS]),
            payload=self._choose_mostly(blob.ref, BlobRef(digest=blob.ref.digest, size_bytes=2**31)),
            **self._choose_report_fields(),
        )
        return [update, Chunk(blob.ref.digest, self._choose_mostly(0, 1, 2**64 - 1), bytes(blob.data))]

    def _build_evaluation_result(self):
        if (snapshot := self._find_last_received("edition")) is None:
            return []
        rng = self.rng
        metrics = {"loss": rng.choice([None, -1.7e308, *BOUNDARY_FLOATS]), "accuracy": rng.choice([None, 0, 1])}
        score = HeldOutScore(
            version=rng.choice(BOUNDARY_COUNTS),
            samples=rng.choice(BOUNDARY_COUNTS[1:]),
            classes=rng.choice([None, (), ((MAX_COUNT, 0),) * 2, ((MAX_COUNT, 1),) * 2, ((1, 1),) * 256]),
            personal=rng.choice([None, PersonalScore(is_served=True, **metrics)]),
            **metrics,
        )
        return [EvaluationResult(weights_digest=snapshot.weights.digest, is_served=snapshot.is_served, score=score)]

    def _build_other_message(self):
        job = self._find_last_received("job")
        byte_ranges = ((self.rng.choice(BOUNDARY_COUNTS), self.rng.choice(BOUNDARY_COUNTS)),)
        request = ChunkRequest(digest=job.weights.digest if job else "0" * 64, byte_ranges=byte_ranges)
        alternatives = [
            Offline(),
            JobDeclined(job_id=self._choose_job_id(), reason=""),
            FeatureMoments(sample_count=MAX_COUNT),
            StatusRequest(),
            request,
        ]
        return [self.rng.choice([*alternatives, job or request])]


METHOD_NAMES = ["default", "fedavg", "fedasync", "fedbuff", "pisces", "fedcompass", "fedfix", "ca2fl", "scaffold"]


@given(st.sampled_from(METHOD_NAMES), st.randoms(use_true_random=True))
def test_coordinator_tolerates_arbitrary_device_messages(method, rng):
    fleet = EvaluationFleet({"method": {"name": method}, "training": {}, "stop": {"seconds": 1e6}})
    fuzzer = ByzantineDeviceFuzzer(fleet.add_device("honest", make_samples_with_optimum(1, 100)), rng)
    for _ in range(40):
        fuzzer.send_random_message()
        fleet.run(duration_s=rng.choice([0, 0, 0.3, 2]))
        for device in fleet.core.fleet.devices.values():
            type(device).model_validate_json(device.model_dump_json())  # Resuming a run requires this.
        type(fleet.core.state).model_validate_json(fleet.core.state.model_dump_json())
    assert np.isfinite(fleet.weights).all()


WEIGHTS = np.float32([1, 2])
BLOBS = [
    tensors.encode_weights(WEIGHTS),
    codecs.create_patch(None, WEIGHTS, [2], [1.0]),
    Blob.from_bytes(b"neither weights nor a patch"),
    Blob.from_bytes(b"\xff"),
]


def generate_random_event(rng):
    def choose_ref():
        blob = rng.choice(BLOBS)
        return BlobRef(digest=blob.ref.digest, size_bytes=rng.choice([blob.ref.size_bytes] * 6 + [1, 2**31]))

    def choose_optional(value):
        return rng.choice([None, value])

    job_id = JobId(run_id=rng.choice([RUN_ID, RUN_ID, SESSION_ID]), number=rng.choice(BOUNDARY_COUNTS))
    blob = rng.choice(BLOBS)
    attached = choose_optional({name: choose_ref() for name in rng.sample("abc", 2)})
    plan = TrainingPlan(steps=1, batch_size=1, learning_rate=1, attached=attached)
    patch = choose_optional(WeightPatch(base_digest=choose_optional(choose_ref().digest), payload=choose_ref()))
    personal = choose_optional(
        PersonalModelSpec(
            local_model_graphs=(choose_ref(),),
            start_weights=choose_optional(choose_ref()),
            plan=choose_optional(plan),
            training_graph=choose_optional(choose_ref()),
        )
    )
    messages = [
        *[Job(id=job_id, version=1, graph=choose_ref(), weights=choose_ref(), patch=patch, plan=plan)] * 4,
        ModelSnapshot(
            run_id=RUN_ID,
            version=job_id.number,
            graph=choose_ref(),
            weights=choose_ref(),
            is_served=True,
            personal_model_spec=personal,
        ),
        DataConfigNotice(data_config_ref=choose_optional(choose_ref())),
        ChunkRequest(digest=blob.ref.digest, byte_ranges=((rng.choice(BOUNDARY_COUNTS), rng.choice(BOUNDARY_COUNTS)),)),
        UpdateAck(job_id=job_id, rejection_reason=choose_optional("no")),
        NoJob(last_closed_job_id=job_id),
        RunFinished(run_id=job_id.run_id),
        StatusRequest(),
        Offline(),
    ]
    chunk = Chunk(blob.ref.digest, rng.choice([0] * 6 + [1024]), rng.choice([bytes(blob.data)] * 6 + [bytes(1024)]))
    envelope = Envelope(session_id=SESSION_ID, messages=(rng.choice(messages),))
    return rng.choice([*[chunk] * 12, *[envelope] * 5, TimerExpired(), Connected(), Disconnected("cut")])


@given(st.randoms(use_true_random=True))
def test_agent_tolerates_arbitrary_coordinator_messages(rng):
    core = AgentCore(
        SESSION_ID,
        1,
        snapshot_downloader=SnapshotDownloader(memory_limit_bytes=MEMORY_LIMIT_BYTES),
        memory_limit_bytes=MEMORY_LIMIT_BYTES,
    )
    pending_events = [DatasetLoaded(1)]
    for now in range(200):
        event = pending_events.pop(0) if pending_events and rng.random() < 0.3 else generate_random_event(rng)
        for action in core.handle_event(event, now):
            if isinstance(action, TrainingRequest):
                pending_events.append(
                    TrainingCompleted(job_id=action.job.id, payload=BLOBS[0], step_count=1, loss=1.0, duration_s=1.0)
                )
            elif isinstance(action, EvaluateModel):
                pending_events.append(EvaluationResult(weights_digest=action.snapshot.weights.digest, is_served=True))
    assert any(isinstance(action, Envelope) for action in core.handle_event(Connected(), 200))
