"""Encode and decode payloads of named one-dimensional arrays in the safetensors format."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fleet_protocol.errors import ProtocolError
from fleet_protocol.transfer import Blob, BytesLike

Float32Array = NDArray[np.float32]
PayloadSchema = Mapping[str, tuple[str, int | None]]
"""Maps each array name to its safetensors dtype and its length, which is `None` if any length is valid."""

_HASH_BYTES = 32
_MAX_HEADER_BYTES = 2**16
_DTYPES = {"F32": np.float32, "U32": np.uint32, "U8": np.uint8}


def encode_arrays(arrays: Mapping[str, NDArray[Any]]) -> Blob:
    return Blob.from_bytes(safetensors.numpy.save(dict(arrays)))


def decode_arrays(data: BytesLike, schema: PayloadSchema) -> dict[str, NDArray[Any]]:
    """Return the arrays in `data`. Raise `ProtocolError` unless their names, dtypes and lengths match `schema`."""
    if _read_header_length(data) > _MAX_HEADER_BYTES:  # safetensors would parse up to 100 MB of JSON.
        raise ProtocolError("the payload is not a safetensors file")
    try:
        tensors = dict(safetensors.deserialize(bytes(data)))
    except safetensors.SafetensorError:
        raise ProtocolError("the payload is not a safetensors file") from None
    if tensors.keys() != schema.keys():
        raise ProtocolError(f"the payload holds {sorted(tensors)!r:.120}, not {sorted(schema)}")
    for name, tensor in tensors.items():
        dtype_name, length = schema[name]
        if tensor["dtype"] != dtype_name or len(tensor["shape"]) != 1 or length not in (None, tensor["shape"][0]):
            raise ProtocolError(
                f"array {name} has type {tensor['dtype']} and shape {tensor['shape']!r:.60}, not {dtype_name} "
                f"[{length or ''}]"
            )
    return {name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]) for name, tensor in tensors.items()}


def encode_with_checksum(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Return a SHA-256 digest followed by the payload, so that storage corruption is detected."""
    blob = encode_arrays(arrays)
    return bytes.fromhex(blob.ref.digest) + blob.data


def decode_with_checksum(content: bytes, schema: PayloadSchema) -> dict[str, NDArray[Any]]:
    body = content[_HASH_BYTES:]
    if hashlib.sha256(body).digest() != content[:_HASH_BYTES]:
        raise ProtocolError("the checksum does not match the content")
    return decode_arrays(body, schema)


def concatenate(vectors: Iterable[NDArray[Any]]) -> Float32Array:
    return np.concatenate([np.zeros(0, np.float32), *map(np.ravel, vectors)], dtype=np.float32)


def split_by_lengths(values: Float32Array, lengths: Mapping[str, int]) -> dict[str, Float32Array]:
    """Return named views of `values`. This is the inverse of `concatenate`."""
    bounds = itertools.pairwise(itertools.accumulate(lengths.values(), initial=0))
    return {name: values[start:end] for name, (start, end) in zip(lengths, bounds, strict=True)}


def build_array_blob(name: str, dtype_name: str, element_count: int, fill: Callable[[NDArray[Any]], object]) -> Blob:
    """Return the same blob as `encode_arrays` for one array of 32-bit values, which `fill` writes in place.

    The safetensors library would copy the array twice.
    """
    header = _build_header(name, dtype_name, element_count)
    content = np.empty(len(header) + 4 * element_count, np.uint8)
    content[: len(header)] = np.frombuffer(header, np.uint8)
    fill(content[len(header) :].view(_DTYPES[dtype_name]))
    content.flags.writeable = False
    return Blob.from_bytes(content.data)


def build_weights_header(weight_count: int) -> bytes:
    """Return the bytes that precede the values in a weights payload."""
    return _build_header("weights", "F32", weight_count)


def build_weights_blob(weight_count: int, fill: Callable[[Float32Array], object]) -> Blob:
    """Return a weights payload. Its digest identifies the model version, however the weights were transferred."""
    return build_array_blob("weights", "F32", weight_count, fill)


def encode_weights(weights: Float32Array) -> Blob:
    return build_weights_blob(weights.size, lambda out: np.copyto(out, weights))


def view_weights(data: BytesLike) -> Float32Array:
    """Return a read-only view of the array in a verified weights payload."""
    start = 8 + _read_header_length(data)
    if start > len(data) or (len(data) - start) % 4:
        raise ProtocolError("the payload is not a model's weights")
    return np.frombuffer(data, np.float32, offset=start)


def _build_header(name: str, dtype_name: str, element_count: int) -> bytes:
    entry = f'"dtype":"{dtype_name}","shape":[{element_count}],"data_offsets":[0,{4 * element_count}]'
    text = f'{{"{name}":{{{entry}}}}}'.encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _read_header_length(data: BytesLike) -> int:
    return int.from_bytes(data[:8], "little")
