"""Compress updates and models: quantize each tensor with its own step size, then entropy-code the integers.

Update compression is lossy, and the device adds the residual to its next update (error feedback). A patch is lossless:
a published version is already quantized, so the device rebuilds it bit for bit from any base weights, and verifies its
hash.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleet_protocol import tensors
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.plans import UploadCodec
from fleet_protocol.tensors import Float32Array
from fleet_protocol.transfer import Blob, BytesLike

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_QUANTIZATION_LEVEL = 16_000
"""The largest magnitude of a weight in quantization steps, so that the difference of two fits in 16 bits."""

BLOCK_ELEMENT_COUNT = 2**16

_FRAMING_BYTES = 1024
_MIN_STEP = 1e-30
_ALWAYS_ALLOWED_GRAPH_BYTES = 2**26
_MAX_COMPRESSION_RATIO = 32
_PADDING_FRAME = b"\x50\x2a\x4d\x18"
# Quantized noise has few repeated sequences, so the match search is reduced to a minimum.
_COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.hash_log: 6,
}
_DECOMPRESSION_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}


def iter_tensor_slices(tensor_sizes: Sequence[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(tensor_sizes, initial=0)))


def iter_block_slices(start: int, end: int) -> Iterator[slice]:
    """Split a range into blocks that fit the CPU cache across several passes and need no model-sized buffer."""
    return (slice(offset, min(offset + BLOCK_ELEMENT_COUNT, end)) for offset in range(start, end, BLOCK_ELEMENT_COUNT))


def get_precision_factor(tensor_size: int) -> int:
    """Return the divisor of a tensor's quantization step.

    A small tensor's rounding errors do not average out, and a finer step costs it only a few bytes.
    """
    return 64 if tensor_size < 128 else 1


def compute_rms(values: Float32Array) -> float:
    return math.sqrt(float(np.dot(values, values)) / max(1, values.size))


def encode_update(
    delta: Float32Array, statistics: Float32Array, tensor_sizes: Sequence[int], codec: UploadCodec | None
) -> tuple[Blob, Float32Array | None]:
    """Return the payload and the compression residual, which overwrites `delta`.

    Without `codec`, the residual is `None`.
    """
    if codec is None:
        return tensors.encode_arrays({"delta": delta, "statistics": statistics}), None
    codes = np.empty(delta.size, np.int8)
    steps = np.empty(len(tensor_sizes), np.float32)
    scratch = np.empty(min(BLOCK_ELEMENT_COUNT, delta.size), np.float32)
    for index, tensor_slice in enumerate(iter_tensor_slices(tensor_sizes)):
        residual = delta[tensor_slice]
        sent_values = _keep_top_k(residual, codec.top_k_fraction)
        sent_count = max(1, math.ceil(codec.top_k_fraction * sent_values.size))
        sent_rms = compute_rms(sent_values) * math.sqrt(sent_values.size / sent_count)
        max_magnitude = max(np.maximum.reduce(sent_values, initial=0), -np.minimum.reduce(sent_values, initial=0))
        target_step = codec.relative_step_size / get_precision_factor(sent_values.size) * sent_rms
        # A step above `max_magnitude` could round the whole tensor to zero, however large its residual has grown.
        steps[index] = step = np.float32(max(min(target_step, max_magnitude), max_magnitude / 127, _MIN_STEP))
        for block in iter_block_slices(0, sent_values.size):
            levels = np.divide(sent_values[block], step, out=scratch[: block.stop - block.start])
            codes[tensor_slice][block] = np.rint(levels, out=levels)
            residual[block] -= np.multiply(levels, step, out=levels)
    return tensors.encode_arrays({"codes": _compress_codes(codes), "steps": steps, "statistics": statistics}), delta


def decode_update(
    data: BytesLike, tensor_sizes: Sequence[int], statistics_size: int, codec: UploadCodec | None
) -> tuple[Float32Array, Float32Array]:
    """Return the delta and the statistics, or raise `ProtocolError`."""
    if codec is None:
        arrays = tensors.decode_arrays(
            data, {"delta": ("F32", sum(tensor_sizes)), "statistics": ("F32", statistics_size)}
        )
        return arrays["delta"], arrays["statistics"]
    schema = {"codes": ("U8", None), "steps": ("F32", len(tensor_sizes)), "statistics": ("F32", statistics_size)}
    arrays = tensors.decode_arrays(data, schema)
    codes = _decompress_codes(arrays["codes"], [sum(tensor_sizes)]).view(np.int8)
    delta = np.empty(sum(tensor_sizes), np.float32)
    with np.errstate(all="ignore"):
        for tensor_slice, step in zip(iter_tensor_slices(tensor_sizes), arrays["steps"], strict=True):
            np.multiply(codes[tensor_slice], step, out=delta[tensor_slice])
    return delta, arrays["statistics"]


def compute_max_update_bytes(tensor_sizes: Sequence[int], statistics_size: int) -> int:
    return _FRAMING_BYTES + 4 * (sum(tensor_sizes) + len(tensor_sizes) + statistics_size)


def compress_graph(graph: bytes) -> bytes:
    """Compress an ONNX graph.

    Its index tables shrink tenfold, and would otherwise be a large part of a small model's traffic.
    """
    compressed = zstd.compress(graph)
    if len(graph) <= _compute_max_graph_bytes(compressed):
        return compressed
    # Padding prevents a large, highly compressible graph from being rejected as a decompression bomb.
    padding_bytes = len(graph) // _MAX_COMPRESSION_RATIO
    return compressed + _PADDING_FRAME + padding_bytes.to_bytes(4, "little") + bytes(padding_bytes)


def decompress_graph(payload: bytes, available_bytes: float = math.inf) -> bytes:
    """Raise `CoveyError` if `payload` is corrupt or declares too large a size. The output never exceeds that size."""
    try:
        size = zstd.get_frame_info(payload).decompressed_size
        # Decompression briefly holds two copies.
        if size is not None and (size > _compute_max_graph_bytes(payload) or 2 * size > available_bytes):
            raise CoveyError(f"The graph would decompress to {size / 1e6:,.0f} MB, which exceeds this device's limit.")
        decompressor = zstd.ZstdDecompressor(options=_DECOMPRESSION_OPTIONS)
        graph = decompressor.decompress(payload, (size or 0) + 1)
        if decompressor.eof and len(graph) == size:
            return graph
    except zstd.ZstdError:
        pass
    raise CoveyError("The graph cannot be decompressed.", hint="Install the same Covey here as on the coordinator.")


def quantize_weights(weights: Float32Array, tensor_sizes: Sequence[int], quantization_steps: Sequence[float]) -> Blob:
    """Quantize the tensors in `weights`, leaving the values after them exact.

    Each of `quantization_steps` must be a power of two.
    """

    def fill_weights(out: Float32Array) -> None:
        for block, step in _iter_blocks_with_steps(tensor_sizes, quantization_steps):
            levels = _round_to_levels(weights[block], step, out[block])
            levels += 0.0  # This converts -0.0 to 0.0, which a patch produces. The bytes must be identical.
            levels *= step
        out[sum(tensor_sizes) :] = weights[sum(tensor_sizes) :]

    return tensors.build_weights_blob(weights.size, fill_weights)


def create_patch(
    base_weights: Float32Array | None,
    quantized_weights: Float32Array,
    tensor_sizes: Sequence[int],
    quantization_steps: Sequence[float],
) -> Blob:
    """Return the patch from `base_weights` to `quantized_weights`. Without a base, it encodes the full model."""
    quantized_count = sum(tensor_sizes)
    target_buffer, base_buffer = np.empty((2, min(BLOCK_ELEMENT_COUNT, quantized_weights.size)), np.float32)
    low_bytes, high_bytes = codes = np.zeros((2, quantized_count), np.int8)
    needs_high_bytes = False
    for block, step in _iter_blocks_with_steps(tensor_sizes, quantization_steps):
        change = np.divide(quantized_weights[block], step, out=target_buffer[: block.stop - block.start])
        if base_weights is not None:
            change -= _round_to_levels(base_weights[block], step, base_buffer[: change.size])
        low_bytes[block] = difference = change.astype(np.int16)
        if (carry := difference - low_bytes[block]).any():
            high_bytes[block] = carry >> 8
            needs_high_bytes = True
    return tensors.encode_arrays(
        {
            "codes": _compress_codes(codes.ravel() if needs_high_bytes else low_bytes),
            "sizes": np.array(tensor_sizes, np.uint32),
            "steps": np.array(quantization_steps, np.float32),
            "exact": quantized_weights[quantized_count:],
        }
    )


def apply_patch(base_weights: Float32Array | None, data: BytesLike, max_weight_count: int) -> Blob:
    """Return the patched weights. Raise `ProtocolError` if `data` is malformed or exceeds `max_weight_count`."""
    schema = {"codes": ("U8", None), "sizes": ("U32", None), "steps": ("F32", None), "exact": ("F32", None)}
    arrays = tensors.decode_arrays(data, schema)
    sizes = arrays["sizes"].tolist()
    steps = arrays["steps"].tolist()
    exact = arrays["exact"]
    quantized_count = sum(sizes)
    if (
        quantized_count + exact.size > max_weight_count
        or (base_weights is not None and quantized_count > base_weights.size)
        or len(steps) != len(sizes)
    ):
        raise ProtocolError("the patch's tensor sizes do not match the model")
    codes = _decompress_codes(arrays["codes"], [quantized_count, 2 * quantized_count]).view(np.int8)
    low_bytes = codes[:quantized_count]
    high_bytes = codes[quantized_count:]

    def fill_weights(out: Float32Array) -> None:
        for block, step in _iter_blocks_with_steps(sizes, steps):
            change = (
                low_bytes[block] + (high_bytes[block].astype(np.int16) << 8) if high_bytes.size else low_bytes[block]
            )
            base_levels = _round_to_levels(base_weights[block], step, out[block]) if base_weights is not None else 0
            levels = np.add(base_levels, change, out=out[block])
            levels *= step
        out[quantized_count:] = exact

    with np.errstate(all="ignore"):
        return tensors.build_weights_blob(quantized_count + exact.size, fill_weights)


def _compute_max_graph_bytes(payload: bytes) -> int:
    return max(_ALWAYS_ALLOWED_GRAPH_BYTES, _MAX_COMPRESSION_RATIO * len(payload))


def _iter_blocks_with_steps(sizes: Sequence[int], steps: Sequence[float]) -> Iterator[tuple[slice, float]]:
    """Yield each block with its quantization step.

    Adjacent tensors with equal steps are merged, to reduce NumPy calls.
    """
    start = 0
    for step, group in itertools.groupby(zip(sizes, steps, strict=True), key=lambda tensor: tensor[1]):
        end = start + sum(size for size, _ in group)
        yield from ((block, step) for block in iter_block_slices(start, end))
        start = end


def _round_to_levels(weights: Float32Array, step: float, out: Float32Array) -> Float32Array:
    # Scaling by a power of two and rounding are exact, so every CPU computes the same levels.
    np.rint(np.divide(weights, step, out=out), out=out)
    return out.clip(-MAX_QUANTIZATION_LEVEL, MAX_QUANTIZATION_LEVEL, out=out)


def _keep_top_k(values: Float32Array, fraction: float) -> Float32Array:
    """Return `values` with all but the `fraction` of largest magnitude set to zero."""
    dropped_count = values.size - math.ceil(fraction * values.size)
    if dropped_count <= 0:
        return values
    sparse_values = values.copy()
    sparse_values[np.argpartition(np.abs(values), dropped_count)[:dropped_count]] = 0
    return sparse_values


def _compress_codes(codes: NDArray[np.int8]) -> NDArray[np.uint8]:
    return np.frombuffer(zstd.compress(codes.data, options=_COMPRESSION_OPTIONS), np.uint8)


def _decompress_codes(compressed: NDArray[Any], expected_lengths: Sequence[int]) -> NDArray[np.uint8]:
    """Decompress up to the expected length only, which prevents a decompression bomb."""
    try:
        codes = zstd.ZstdDecompressor(options=_DECOMPRESSION_OPTIONS).decompress(
            compressed.data, max(expected_lengths) + 1
        )
    except zstd.ZstdError:
        raise ProtocolError("the payload's codes cannot be decompressed") from None
    if len(codes) not in expected_lengths:
        raise ProtocolError(f"the payload's codes are not for {expected_lengths[0]} weights")
    return np.frombuffer(codes, np.uint8)
