"""Builds element-wise and matrix products so that onnxruntime makes few passes over large tensors."""

import math
from dataclasses import dataclass, replace

import numpy as np

from coordinator.export.ir.graph_builder import FLOAT
from coordinator.export.ir.graph_value import GraphValue, to_graph_value
from coordinator.export.ir.symbolic_sizes import evaluate_size, is_batch_dependent

_MIN_FUSED_CHANNEL_SIZE = 256
"""Below this number of elements per channel, setting up one fused pass costs more than a second pass."""
_EPSILON = 2.0**-10
"""Any value works for which `(1 - epsilon) + epsilon` is exactly 1. cuDNN may reject zero."""


@dataclass(frozen=True)
class ProductOrigin:
    """Marks an element-wise product, so that a following addition can be fused with it."""

    x: GraphValue
    scale: GraphValue

    @staticmethod
    def multiply(x: GraphValue, scale: GraphValue) -> GraphValue:
        return replace(x * scale, origin=ProductOrigin(x, scale))


def scale_and_shift(x: GraphValue, scale: GraphValue, shift: GraphValue) -> GraphValue:
    """Return `x * scale + shift`, in one pass if both are per channel and the channels are stored outermost."""
    non_unit_axes = [axis for axis in x.storage_order if x.shape[axis] != 1]
    channel_shape = tuple(size if [axis] == non_unit_axes[:1] else 1 for axis, size in enumerate(x.shape))
    is_per_channel = all(
        operand.rank <= x.rank and operand.unsqueeze_to_rank(x.rank).shape == channel_shape
        for operand in (scale, shift)
    )
    channel_count = math.prod(channel_shape)
    if (
        not is_per_channel
        or x.graph.is_portable
        or x.type != FLOAT
        or x.broadcast_source
        or is_batch_dependent(channel_count)
    ):
        return x * scale + shift
    if evaluate_size(x.size, x.graph.batch_size) <= _MIN_FUSED_CHANNEL_SIZE * channel_count:
        return x * scale + shift
    permuted = x.permute(*x.storage_order)
    mean_and_variance = (to_graph_value(x.graph, np.full(channel_count, value)) for value in (0, 1 - _EPSILON))
    inputs = (
        permuted.reshape(1, channel_count, 1, -1),
        scale.reshape(channel_count),
        shift.reshape(channel_count),
        *mean_and_variance,
    )
    name = x.graph.add_node("BatchNormalization", *(operand.materialise() for operand in inputs), epsilon=_EPSILON)
    return x.wrap_node_output(x.graph.reshape(name, inputs[0].shape, permuted.shape))


def matmul(left: GraphValue, right: GraphValue, bias: GraphValue | None = None) -> GraphValue:
    """Return a plain or batched matrix product, plus `bias`. Transposed operands are read without being copied."""
    graph = left.graph
    batch_shape = left.shape[:-2] if left.rank >= right.rank else right.shape[:-2]
    shape = (*batch_shape, left.shape[-2], right.shape[-1])
    if batch_shape and math.prod(batch_shape) == 1:
        left = left.reshape(*left.shape[-2:])
        right = right.reshape(*right.shape[-2:])
        return matmul(left, right, bias and bias.reshape(*bias.shape[-2:])).reshape(*shape)
    transpose_flags = [
        _is_stored_transposed(value) and not (batch_shape and graph.is_portable) for value in (left, right)
    ]
    if not batch_shape and not graph.is_portable and transpose_flags[1] and _is_swap_faster(left, right):
        return matmul(right.swap_axes(), left.swap_axes(), bias and bias.unsqueeze_to_rank(2).swap_axes()).swap_axes()
    names = [
        (value.swap_axes() if is_transposed else value).materialise()
        for value, is_transposed in zip((left, right), transpose_flags, strict=True)
    ]
    attributes = {
        attribute: 1
        for attribute, is_transposed in zip(("transA", "transB"), transpose_flags, strict=True)
        if is_transposed
    }
    if not batch_shape:
        name = graph.add_node("Gemm", *names, *([bias.materialise()] if bias else []), **attributes)
        return GraphValue.from_contiguous(graph, name, shape)
    name = graph.add_node("FusedMatMul" if attributes else "MatMul", *names, **attributes)
    product = GraphValue.from_contiguous(graph, name, shape)
    return product + bias if bias else product


def _is_stored_transposed(matrix: GraphValue) -> bool:
    return 1 not in matrix.shape[-2:] and matrix.get_storage_axis(-1) < matrix.get_storage_axis(-2)


def _is_swap_faster(left: GraphValue, right: GraphValue) -> bool:
    """Return whether `(right.T @ left.T).T` is faster than `left @ right`.

    onnxruntime repacks the right operand on every call, most slowly when it is transposed. However, a swap transposes
    the result. That suits a layer's output, whose batch is then last, but a weight gradient must be transposed back.
    """
    row_count, inner_size, column_count = (
        evaluate_size(size, left.graph.batch_size) for size in (*left.shape, right.shape[1])
    )
    return row_count < column_count and (is_batch_dependent(left.shape[0]) or 4 * row_count < inner_size)
