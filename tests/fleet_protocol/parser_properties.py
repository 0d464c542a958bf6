"""Tests that parsers reject invalid input with Covey's own errors. `test_fuzzing.py` runs these with a memory cap."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fleet_protocol import codecs, frames, keys, tensors
from fleet_protocol.bundle import (
    BrokerConnectionConfig,
    DeviceBundle,
    FleetBundle,
    TlsCredentials,
    TlsTrustStore,
    read_bundle,
)
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.messages import (
    ChunkRequest,
    DatasetStats,
    Envelope,
    EvaluationResult,
    FeatureMoments,
    HardwareInfo,
    HeldOutScore,
    Job,
    JobId,
    JobPhase,
    ModelSnapshot,
    StatusMessage,
    UpdateMessage,
    WeightPatch,
)
from fleet_protocol.plans import PersonalModelSpec, TrainingPlan, UploadCodec
from fleet_protocol.provisioning_messages import (
    AgentRelease,
    DeviceConfigUpdate,
    DeviceReport,
    EnrollRequest,
    ProvisioningEnvelope,
    UpgradeState,
)
from fleet_protocol.transfer import WINDOW_BYTES, Blob, BlobDownload, Chunk
from model_runtime.data_config import DataConfig, decode_feature_moments
from model_runtime.layout import Layout
from model_runtime.scaling import FeatureScaling
from tests.fleet_protocol.mutation_strategies import mutate_bytes, mutate_json, mutate_safetensors
from tests.support.quadratic_model import make_quadratic_spec

PRIVATE_KEY = keys.generate_private_key()
TOPIC = "covey/up"
IDENTIFIER = "a" * 12
SIGNING_KEY = keys.load_signing_key(PRIVATE_KEY)
BLOB = Blob.from_bytes(bytes(range(250)) * 20)
JOB_ID = JobId(run_id=IDENTIFIER, number=1)
BLOB_REF = BLOB.ref
CODEC = UploadCodec(relative_step_size=1)
PLAN = TrainingPlan(steps=1, batch_size=1, learning_rate=1, upload=CODEC, attached={"a": BLOB_REF}, returns={"r": 1})
DEVICE_REPORT_FIELDS = {
    "hardware_info": HardwareInfo(model="m", version="1", backend="b", temperature_c=1),
    "dataset_stats": DatasetStats(skipped={"rows": 1}),
}
MESSAGES = [
    StatusMessage(sample_count=1, phase=JobPhase.IDLE, job_id=JOB_ID, unavailable_reason="hot", **DEVICE_REPORT_FIELDS),
    UpdateMessage(
        job_id=JOB_ID,
        base_version=0,
        base_digest=BLOB_REF.digest,
        step_count=1,
        sample_count=1,
        loss=1,
        payload=BLOB_REF,
        **DEVICE_REPORT_FIELDS,
    ),
    ChunkRequest(digest=BLOB_REF.digest, byte_ranges=((0, 1),)),
    FeatureMoments(sample_count=1, values=bytes(8)),
    EvaluationResult(
        weights_digest=BLOB_REF.digest, is_served=True, score=HeldOutScore(version=1, samples=1, classes=((1, 1),))
    ),
    Job(id=JOB_ID, version=1, graph=BLOB_REF, weights=BLOB_REF, patch=WeightPatch(payload=BLOB_REF), plan=PLAN),
    ModelSnapshot(
        run_id=IDENTIFIER,
        version=1,
        graph=BLOB_REF,
        weights=BLOB_REF,
        personal_model_spec=PersonalModelSpec(local_model_graphs=(BLOB_REF,), plan=PLAN),
    ),
]
PROVISIONING_MESSAGES = [
    DeviceReport(certificate_digest=BLOB_REF.digest, upgrade_state=UpgradeState(failure_reason="why")),
    EnrollRequest(public_key=PRIVATE_KEY, tls_public_key="pem"),
    DeviceConfigUpdate(
        addresses=("mqtts://h:1",),
        release=AgentRelease(project=IDENTIFIER, sequence_number=1, version="1", wheel=BLOB_REF),
    ),
]
HEADER_BODY_PAIRS = [(b"\1E", Envelope(session_id=IDENTIFIER, messages=(message,))) for message in MESSAGES]
HEADER_BODY_PAIRS += [
    (b"\1L", ProvisioningEnvelope(session_id=IDENTIFIER, message=message)) for message in PROVISIONING_MESSAGES
]
WEIGHT_VALUES = np.float32([1, -2, 300, 4, 0.5])
TENSOR_SIZES = [3, 1]
offsets = st.sampled_from([0, 1, 1024, 4096, 5000, 2**31, 2**48 - 1]) | st.integers(0, 6000)


def suppress_expected_errors():
    return contextlib.suppress(ProtocolError, CoveyError)


@given(st.sampled_from(HEADER_BODY_PAIRS), st.data())
def test_mutated_signed_envelope_is_rejected_or_round_trips(header_and_envelope, data):
    header, envelope = header_and_envelope
    body = data.draw(mutate_json(envelope.model_dump_json(exclude_none=True)))
    with suppress_expected_errors():
        frame = frames.decode_frame(
            header + SIGNING_KEY.sign(header + TOPIC.encode() + b"\0" + body) + body, TOPIC, SIGNING_KEY.public_key()
        )
        assert (
            frames.decode_frame(frames.encode_frame(frame, TOPIC, SIGNING_KEY), TOPIC, SIGNING_KEY.public_key())
            == frame
        )


@given(
    st.sampled_from([HEADER_BODY_PAIRS[0][1], HEADER_BODY_PAIRS[-1][1], Chunk(BLOB_REF.digest, 0, b"data")]), st.data()
)
def test_mutated_packet_never_decodes_to_different_envelope(frame, data):
    with suppress_expected_errors():
        decoded = frames.decode_frame(
            data.draw(mutate_bytes(frames.encode_frame(frame, TOPIC, SIGNING_KEY))), TOPIC, SIGNING_KEY.public_key()
        )
        assert isinstance(decoded, Chunk) or decoded == frame


@given(st.lists(st.tuples(offsets, st.sampled_from([1, 904, 1024, 4096, 5000, 65_536]), st.booleans()), max_size=20))
def test_arbitrary_chunks_never_complete_wrong_blob(chunk_specs):
    download = BlobDownload(BLOB_REF, 0, is_first_window_pushed=False)
    for now, (offset, length, is_genuine) in enumerate(chunk_specs):
        content = BLOB.data[offset : offset + length] if is_genuine else bytes(length)
        with suppress_expected_errors():
            if completed_blob := download.receive_chunk(Chunk(BLOB_REF.digest, offset, content or b"x"), now):
                assert completed_blob.data == BLOB.data
                return
        if request := download.build_next_request(now):
            assert all(0 <= start < end <= BLOB_REF.size_bytes for start, end in request.byte_ranges)


@given(st.lists(st.tuples(offsets, offsets), max_size=64))
def test_arbitrary_byte_ranges_stay_within_blob_and_window(byte_ranges):
    blob = Blob(BLOB_REF.model_copy(update={"size_bytes": 3 * WINDOW_BYTES}), bytes(3 * WINDOW_BYTES))
    chunks = blob.get_chunks(byte_ranges)
    assert sum(len(chunk.data) for chunk in chunks) <= WINDOW_BYTES
    assert all(0 < len(chunk.data) <= blob.ref.size_bytes - chunk.offset for chunk in chunks)


@given(mutate_safetensors(tensors.encode_weights(WEIGHT_VALUES).data))
def test_mutated_weights_are_rejected_or_keep_shape(data):
    schema = {"weights": ("F32", 5)}
    with suppress_expected_errors():
        assert tensors.view_weights(data).nbytes <= len(data)
    with suppress_expected_errors():
        assert tensors.decode_arrays(data, schema)["weights"].shape == (5,)
    for content in (data, hashlib.sha256(data).digest() + data):
        with suppress_expected_errors():
            assert tensors.decode_with_checksum(content, schema)["weights"].shape == (5,)


@given(st.sampled_from([None, CODEC]), st.data())
def test_mutated_update_is_rejected_or_keeps_shape(codec, data):
    payload = codecs.encode_update(WEIGHT_VALUES[:4].copy(), WEIGHT_VALUES[4:], TENSOR_SIZES, codec)[0]
    with suppress_expected_errors():
        delta, statistics = codecs.decode_update(data.draw(mutate_safetensors(payload.data)), TENSOR_SIZES, 1, codec)
        assert (delta.shape, statistics.shape) == ((4,), (1,))


@given(st.sampled_from([None, WEIGHT_VALUES, WEIGHT_VALUES[:2]]), st.data())
def test_mutated_patch_is_rejected_or_respects_weight_limit(base_weights, data):
    patch = codecs.create_patch(None, WEIGHT_VALUES, TENSOR_SIZES, [1.0, 2.0]).data
    arrays = tensors.decode_arrays(
        patch, {"codes": ("U8", None), "sizes": ("U32", 2)} | dict.fromkeys(("steps", "exact"), ("F32", None))
    )
    sizes = st.lists(st.sampled_from([0, 1, 2, 3, 4, 2**32 - 1]), max_size=3).map(np.uint32)
    floats = st.lists(st.floats(width=32), max_size=3).map(np.float32)
    replacements = st.fixed_dictionaries({}, optional={"sizes": sizes, "steps": floats, "exact": floats})
    mutated_patches = mutate_safetensors(patch) | replacements.map(
        lambda changes: tensors.encode_arrays(arrays | changes).data
    )
    with suppress_expected_errors():
        assert tensors.view_weights(codecs.apply_patch(base_weights, data.draw(mutated_patches), 5).data).size <= 5


@given(mutate_bytes(codecs.compress_graph(BLOB.data)))
def test_mutated_graph_is_rejected_or_respects_size_limit(data):
    with suppress_expected_errors():
        assert len(codecs.decompress_graph(data)) <= 2**26


DATA_CONFIG = DataConfig(
    data_spec=make_quadratic_spec().data,
    layout=Layout(columns=("a",), label="b", classes=("c", "d"), window=2, time="t", gap_seconds=1),
    held_out_fraction=0.1,
    scaling=FeatureScaling(mean=(0,), std=(1,)),
    disclosures=("x",),
)


@given(mutate_json(DATA_CONFIG.model_dump_json()) | mutate_bytes(DATA_CONFIG.to_bytes()))
def test_mutated_data_config_is_rejected_or_valid(data):
    with suppress_expected_errors():
        assert 0 <= DataConfig.from_bytes(data).held_out_fraction < 1


@given(st.sampled_from([0, 1, 2**48 - 1]), st.binary(max_size=9) | st.binary(min_size=8, max_size=8))
def test_decoded_feature_moments_are_finite(count, values):
    if moments := decode_feature_moments(FeatureMoments(sample_count=count, values=values), make_quadratic_spec().data):
        assert np.isfinite([moments.mean, moments.variance]).all()


BROKER_CONFIG = BrokerConnectionConfig(
    url="mqtts://h:1",
    fallback_urls=("wss://h/mqtt",),
    tls_credentials=TlsCredentials(ca_certificate="a", certificate="c", private_key="k"),
    trust_store=TlsTrustStore(ca_certificates="a", use_system_certificates=False),
    username="u",
    password="p",
)
COMMON_BUNDLE_FIELDS = {
    "project": IDENTIFIER,
    "private_key": PRIVATE_KEY,
    "coordinator_key": PRIVATE_KEY,
    "broker": BROKER_CONFIG,
}


@given(
    st.sampled_from(
        [DeviceBundle(device="pi", **COMMON_BUNDLE_FIELDS), FleetBundle(token=IDENTIFIER, **COMMON_BUNDLE_FIELDS)]
    ),
    st.data(),
)
def test_mutated_bundle_is_rejected_or_usable(bundle, data):
    text = bundle.model_dump_json()
    with tempfile.TemporaryDirectory() as directory, contextlib.suppress(CoveyError):
        path = Path(directory, "bundle")
        path.write_bytes(data.draw(mutate_json(text) | mutate_bytes(text.encode())))
        parsed_bundle = read_bundle(path)
        keys.load_signing_key(parsed_bundle.private_key)
        keys.load_verification_key(parsed_bundle.coordinator_key)
        assert all(address.host and 0 < address.port < 2**16 for address in parsed_bundle.broker.split_by_url())
        parsed_bundle.broker.create_tls_context()
