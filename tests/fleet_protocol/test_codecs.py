"""Tests update compression and weight patches."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.core.aggregation.version_store import MAX_RECENT_VERSION_COUNT, ModelVersionStore
from coordinator.methods.recipe import CompressionConfig
from fleet_protocol import codecs, tensors
from fleet_protocol.errors import ProtocolError
from fleet_protocol.plans import UploadCodec
from model_runtime.spec import TensorSpec
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_quadratic_spec, make_samples_with_optimum

EMPTY_VECTOR = np.zeros(0, np.float32)
CODEC = UploadCodec(relative_step_size=1)

seeds = st.integers(0, 2**32)
sizes = st.lists(st.integers(1, 3) | st.integers(1, 400), min_size=1, max_size=4)
scales = st.integers(-8, 4).map(lambda power: 10.0**power)
# `st.builds` reads the signature of a pydantic model, in which fields have their aliases.
any_codec = st.builds(UploadCodec, coarseness=st.floats(0.01, 3), keep=st.sampled_from([0.05, 0.3, 1.0]))


def generate_noise(rng, count, scale=1.0):
    return (scale * rng.standard_normal(count)).astype(np.float32)


def round_trip(delta, sizes, codec):
    payload, residual = codecs.encode_update(delta.copy(), EMPTY_VECTOR, sizes, codec)
    assert payload.ref.size_bytes <= codecs.compute_max_update_bytes(sizes, 0)
    return codecs.decode_update(payload.data, sizes, 0, codec)[0], residual


@given(seeds, sizes, scales, any_codec)
def test_decoded_update_plus_residual_equals_delta(seed, sizes, scale, codec):
    delta = generate_noise(np.random.default_rng(seed), sum(sizes), scale)
    received, residual = round_trip(delta, sizes, codec)
    np.testing.assert_allclose(received + residual, delta, atol=1e-6 * scale)
    assert all(
        np.linalg.norm(residual[tensor_slice]) < np.linalg.norm(delta[tensor_slice])
        for tensor_slice in codecs.iter_tensor_slices(sizes)
    )


@settings(max_examples=25)
@given(seeds, sizes, any_codec)
def test_error_feedback_residual_stays_bounded(seed, sizes, codec):
    """The residual stays bounded although all updates share a direction, so its relative size tends to zero."""
    rng = np.random.default_rng(seed)
    round_count = 200
    direction = np.sign(generate_noise(rng, sum(sizes)))
    total_delta = np.zeros(sum(sizes))
    received = np.zeros(sum(sizes))
    residual = np.zeros(sum(sizes), np.float32)
    for _ in range(round_count):
        delta = direction + generate_noise(rng, sum(sizes), 0.1)
        sent, residual = round_trip(delta + residual, sizes, codec)
        total_delta = total_delta + delta
        received = received + sent
    np.testing.assert_allclose(received + residual, total_delta, atol=0.01)
    assert np.abs(residual).max() < 3 / codec.top_k_fraction + 10


def test_agent_adds_residual_to_next_update():
    # Every job moves all 100 weights by 0.001, and sends five of them.
    method = {"name": "fedbuff", "buffer_size": 1}
    training = {"steps": 1, "learning_rate": 1e-9}
    compression = {"upload": "top-k", "keep": 0.05, "coarseness": 0.1, "download": "exact"}
    settings = {"method": method, "training": training, "compression": compression, "stop": {"versions": 200}}
    fleet = MemoryFleet(settings, weight_count=100)
    fleet.add_device("pi", make_samples_with_optimum(1e6))
    # Each weight is sent once every 20 jobs.
    assert all(0.2 - 0.021 < weight < 0.2 + 0.002 for weight in fleet.run().weights)


def test_top_k_sends_largest_values_of_each_tensor():
    delta = np.float32([1, -9, 2, 3, 0.01, 0.02, -0.01, 0.04])
    received, _ = round_trip(delta, [4, 4], UploadCodec(relative_step_size=1, top_k_fraction=0.25))
    assert list(received) == list(np.float32([0, -9, 0, 0, 0, 0, 0, 0.04]))


def test_zero_update_round_trips():
    received, residual = round_trip(np.zeros(5, np.float32), [2, 3], CODEC)
    assert not received.any() and not residual.any()


def create_version_store(sizes, statistics=0):
    spec = make_quadratic_spec(statistics=(TensorSpec(name="mean", shape=(statistics,)),)).model_copy(
        update={"trainable": tuple(TensorSpec(name=f"w{index}", shape=(size,)) for index, size in enumerate(sizes))}
    )
    initial_blob = tensors.encode_weights(np.zeros(sum(sizes) + statistics, np.float32))
    return ModelVersionStore(spec, CompressionConfig(download="patch"), {0: initial_blob}, None)


def rebuild_latest(version_store, base_version, base_weights):
    patch, payload = version_store.get_patch(base_version)
    return tensors.view_weights(
        codecs.apply_patch(
            base_weights if patch.base_digest else None, payload.data, version_store.latest_blob.ref.size_bytes // 4
        ).data
    )


@given(seeds, sizes, st.lists(scales, min_size=2, max_size=5))
def test_patch_rebuilds_version_exactly_from_any_base(seed, sizes, scales):
    rng = np.random.default_rng(seed)
    version_store = create_version_store(sizes, statistics=3)
    for version, scale in enumerate(scales):
        version_store.record_delta(generate_noise(rng, sum(sizes), rng.choice(scales) / 100))
        version_store.publish_version(version, generate_noise(rng, sum(sizes) + 3, scale))
    for base_version in (None, *version_store.versions):
        assert (
            tensors.encode_weights(rebuild_latest(version_store, base_version, version_store.get_weights(base_version)))
            == version_store.latest_blob
        )


@pytest.mark.parametrize("seed", range(3))
def test_patches_do_not_drift_over_500_versions(seed):
    rng = np.random.default_rng(seed)
    version_store = create_version_store([300, 10])
    exact = generate_noise(rng, 310)
    base_weights = None
    base_version = None
    step_history = set()
    for version in range(500):
        delta = generate_noise(rng, 310, 0.1 * 0.99**version)
        exact = exact + delta
        version_store.record_delta(delta)
        version_store.publish_version(version, exact)
        if rng.random() < 0.4:
            base_weights = rebuild_latest(version_store, base_version, base_weights)
            base_version = version
            assert tensors.encode_weights(base_weights) == version_store.latest_blob
            assert np.abs(base_weights - exact).max() <= max(version_store.quantization_steps) / 2
        version_store.prune_versions([])
        step_history.add(tuple(version_store.quantization_steps))
    assert len(step_history) > 2


def test_evicted_base_version_gets_full_patch():
    rng = np.random.default_rng(0)
    version_store = create_version_store([5000])
    weights = np.ones(5000, np.float32)
    for version in range(MAX_RECENT_VERSION_COUNT + 1):
        weights = weights + generate_noise(rng, 5000, 0.02)
        version_store.publish_version(version, weights)
        version_store.prune_versions([])
    full_patch, full_payload = version_store.get_patch(0)
    recent_patch, recent_payload = version_store.get_patch(MAX_RECENT_VERSION_COUNT - 1)
    assert full_patch.base_digest is None and recent_patch.base_digest is not None
    assert recent_payload.ref.size_bytes < full_payload.ref.size_bytes < version_store.latest_blob.ref.size_bytes / 3
    assert tensors.encode_weights(rebuild_latest(version_store, 0, None)) == version_store.latest_blob


def build_update_payload(codes, steps=(1,)):
    return tensors.encode_arrays({"codes": codes, "steps": np.float32(steps), "statistics": EMPTY_VECTOR}).data


def build_patch_payload(codes, sizes=(4,), steps=(1,)):
    return tensors.encode_arrays(
        {"codes": codes, "sizes": np.uint32(sizes), "steps": np.float32(steps), "exact": EMPTY_VECTOR}
    ).data


def compress_zeros(count):
    return np.frombuffer(codecs.zstd.compress(bytes(count)), np.uint8)


def decode_update(data):
    return codecs.decode_update(data, [4], 0, CODEC)


def decode_patch(data):
    return tensors.view_weights(codecs.apply_patch(None, data, max_weight_count=4).data)


@pytest.mark.parametrize(
    ("decode_payload", "build_payload", "reason"),
    [
        (decode_update, lambda: build_update_payload(compress_zeros(2**26)), "not for 4 weights"),
        (decode_update, lambda: build_update_payload(compress_zeros(3)), "not for 4 weights"),
        (decode_update, lambda: build_update_payload(np.uint8([1, 2, 3, 4, 5, 6])), "cannot be decompressed"),
        (decode_update, lambda: build_update_payload(compress_zeros(4), steps=(1, 1)), "shape"),
        (decode_update, lambda: (2**40).to_bytes(8, "little") + b"{}", "not a safetensors file"),
        (decode_patch, lambda: build_patch_payload(compress_zeros(2**26)), "not for 4 weights"),
        (decode_patch, lambda: build_patch_payload(compress_zeros(2**26), sizes=(2**26,)), "do not match"),
        (
            decode_patch,
            lambda: build_patch_payload(compress_zeros(4), sizes=(2**32 - 1, 5), steps=(1, 1)),
            "do not match",
        ),
        (decode_patch, lambda: build_patch_payload(compress_zeros(4), steps=()), "do not match"),
    ],
)
def test_malformed_payload_is_rejected_without_large_allocation(decode_payload, build_payload, reason):
    data = build_payload()
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match=reason):
            decode_payload(data)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@given(seeds)
def test_bit_flip_is_rejected_or_keeps_shape(seed):
    rng = np.random.default_rng(seed)
    update = codecs.encode_update(generate_noise(rng, 4), EMPTY_VECTOR, [4], CODEC)[0]
    patch = codecs.create_patch(None, np.float32([1, 2, 3, 400]), [4], [1.0])
    for payload, decode_payload in ((update, lambda data: decode_update(data)[0]), (patch, decode_patch)) * 20:
        data = bytearray(payload.data)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        with contextlib.suppress(ProtocolError):
            assert decode_payload(bytes(data)).size <= 4


@pytest.mark.parametrize("size", [1, 7, 100, 123_456])
def test_weights_payload_matches_safetensors_library(size):
    weights = np.arange(size, dtype=np.float32)
    assert tensors.encode_weights(weights).ref == tensors.encode_arrays({"weights": weights}).ref
