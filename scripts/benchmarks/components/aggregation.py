"""Times each codec, and the server side of each method that needs only updates, on random weights of two sizes."""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.methods.recipe import ClientUpdate, CompressionConfig, Recipe
from coordinator.methods.registry import GLOBAL_MODEL_PRESETS
from coordinator.methods.server_model import PublicSetScore
from coordinator.state.checkpoint import Checkpoint
from coordinator.state.fleet import Device, Fleet
from fleet_protocol import codecs, tensors
from model_runtime.spec import DataSpec, ModelSpec, TensorSpec, Vector
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.timing import generate_repeats, measure_call_ms, measure_cpu_s

_TENSOR_SIZES = {"LeNet": (150, 6, 2400, 16, 30_720, 120, 10_080, 84, 840, 10), "11 M weights": (1_100_000,) * 10}
_DEVICE_COUNT = 8
_SERVER_STEP_COUNT = 3
_MAX_UPDATE_COUNT = 100 * _SERVER_STEP_COUNT
_NO_STATISTICS = np.empty(0, np.float32)


def measure_codecs(context: SuiteContext) -> Iterator[Measurement]:
    with threadpool_limits(1):
        for model in context.select_cases(_TENSOR_SIZES):
            for label, duration_ms in _time_codecs(_TENSOR_SIZES[model]):
                yield Measurement(label, {model: duration_ms}, "Codec, CPU ms")


def measure_aggregation(context: SuiteContext) -> Iterator[Measurement]:
    with threadpool_limits(1):
        for method, model in itertools.product(context.select_cases(GLOBAL_MODEL_PRESETS), _TENSOR_SIZES):
            updates_s, steps_s = time_aggregator(GLOBAL_MODEL_PRESETS[method]().recipe(), _TENSOR_SIZES[model])
            values = {
                f"{model}: an update": 1000 * statistics.median(updates_s),
                f"{model}: a step": 1000 * statistics.median(steps_s),
            }
            yield Measurement(method, values, "Method, CPU ms")


def time_aggregator(recipe: Recipe, tensor_sizes: tuple[int, ...]) -> tuple[list[float], list[float]]:
    """Feed synthetic updates for three server steps, and return the CPU seconds of each update and step."""
    data_spec = DataSpec(input_shape=(1,), input_type="float32", target_shape=(), target_type="float32")
    trainable = tuple(TensorSpec(name=str(index), shape=(size,)) for index, size in enumerate(tensor_sizes))
    spec = ModelSpec(data=data_spec, trainable=trainable)
    devices = [Device(name=str(index), sample_count=1000, is_online=True) for index in range(_DEVICE_COUNT)]
    checkpoint = Checkpoint.from_initial_weights("0" * 12, _generate_random_weights(tensor_sizes, 0.05, seed=1))
    delta = _generate_random_weights(tensor_sizes, 1e-3, seed=0)
    aggregator = Aggregator(
        recipe,
        spec,
        Fleet(devices),
        checkpoint,
        batch_size=32,
        seed=0,
        evaluate_on_public_set=lambda _: PublicSetScore(1.0, 0.1),
    )
    run = aggregator.run
    updates_s = []
    steps_s = []
    for device in itertools.islice(itertools.cycle(devices), _MAX_UPDATE_COUNT):
        list(recipe.select(run))
        version = run.version
        checkpoint.state.elapsed_s = run.seconds + 1
        update = ClientUpdate(device.name, version, 0, 10, 10, device.sample_count, 1.0, delta.copy(), seconds=1.0)
        updates_s.append(measure_cpu_s(partial(aggregator.add_update, update, _NO_STATISTICS)))
        step_s = measure_cpu_s(aggregator.step_if_ready)
        if run.version > version:
            steps_s.append(step_s)
            aggregator.version_store.prune_versions([])
        if len(steps_s) == _SERVER_STEP_COUNT:
            return updates_s, steps_s
    raise RuntimeError(f"{_MAX_UPDATE_COUNT} updates gave {len(steps_s)} server steps; expected {_SERVER_STEP_COUNT}.")


def _generate_random_weights(tensor_sizes: tuple[int, ...], scale: float, seed: int) -> Vector:
    return np.random.default_rng(seed).standard_normal(sum(tensor_sizes), np.float32) * np.float32(scale)


def _time_codecs(tensor_sizes: tuple[int, ...]) -> Iterator[tuple[str, float]]:
    delta = _generate_random_weights(tensor_sizes, 1e-3, seed=0)
    for name in ("exact", "quantised", "top-k"):
        codec = CompressionConfig(upload=name).upload_codec
        encode = partial(codecs.encode_update, statistics=_NO_STATISTICS, tensor_sizes=tensor_sizes, codec=codec)
        # The encoder overwrites its input with the residual, so each repeat gets a copy, made outside the timing.
        durations_s = [measure_cpu_s(partial(encode, delta.copy())) for _ in generate_repeats()]
        yield f"{name}: encode", 1000 * statistics.median(durations_s)
        payload = encode(delta.copy())[0].data
        yield f"{name}: decode", measure_call_ms(partial(codecs.decode_update, payload, tensor_sizes, 0, codec))
    quantization_steps = [2.0**-10] * len(tensor_sizes)
    base_blob = codecs.quantize_weights(
        _generate_random_weights(tensor_sizes, 0.05, seed=1), tensor_sizes, quantization_steps
    )
    base_weights = tensors.view_weights(base_blob.data)
    quantize = partial(codecs.quantize_weights, base_weights + delta, tensor_sizes, quantization_steps)
    new_weights = tensors.view_weights(quantize().data)
    create_patch = partial(codecs.create_patch, base_weights, new_weights, tensor_sizes, quantization_steps)
    apply_patch = partial(codecs.apply_patch, base_weights, create_patch().data, base_weights.size)
    yield "patch: quantise", measure_call_ms(quantize)
    yield "patch: create", measure_call_ms(create_patch)
    yield "patch: apply", measure_call_ms(apply_patch)
