"""Translates max pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coordinator.export.ir.graph_builder import BOOL, FLOAT
from coordinator.export.ir.graph_value import GraphValue, apply_elementwise, mask_greater_than, to_graph_value
from coordinator.export.ir.symbolic_sizes import Shape
from coordinator.export.operators.index_tables import (
    PADDING_INDEX,
    build_window_table,
    combine_index_tables,
    expand_per_axis,
    gather_by_table,
    invert_index_table,
    to_batch_first,
    to_batch_last,
)
from coordinator.export.operators.products import matmul
from coordinator.export.operators.registry import OperatorCall, register_rule
from model_runtime.data import Array

_AXIS_COUNT_BY_OP = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
# Up to this window size, a small matrix product finds the first maximum faster than a second reduction.
_MAX_MATMUL_WINDOW_SIZE = 16


@dataclass(frozen=True)
class ReluOrigin:
    """Marks the result of a ReLU. Max pooling and ReLU commute, and the ReLU is cheaper after pooling."""

    relu_input: GraphValue

    @staticmethod
    def apply_relu(x: GraphValue) -> GraphValue:
        return replace(apply_elementwise("Relu", x), origin=ReluOrigin(x))


class _MaxPool:
    def __init__(self, x: GraphValue, shape: Shape, tables: Sequence[Array]) -> None:
        self.x = x
        source = x.origin.relu_input if isinstance(x.origin, ReluOrigin) else x
        if x.rank == len(tables) + 1:  # The input has no channel axis.
            source = source.reshape(x.shape[0], 1, *x.shape[1:])
            shape = (shape[0], 1, *shape[1:])
        self._source = source
        self._shape = shape
        table = combine_index_tables(tables, source.shape[2:])
        # A padding element repeats its window's first real element, which changes neither the maximum nor its index.
        first_positions = table[(table != PADDING_INDEX).argmax(0), np.arange(table.shape[1])]
        self._table = np.where(table == PADDING_INDEX, first_positions, table)
        # The elements of each window, with shape (channels, window size, windows * batch).
        self._taps = gather_by_table(to_batch_last(source), self._table).reshape(shape[1], len(table), -1)
        self._maxima = self._taps.reduce("ReduceMax", 1)

    def build_output(self) -> GraphValue:
        maxima = to_batch_first(self._maxima, self._shape)
        return ReluOrigin.apply_relu(maxima) if isinstance(self.x.origin, ReluOrigin) else maxima

    def build_indices(self) -> GraphValue:
        mask = self._build_argmax_mask(apply_relu=isinstance(self.x.origin, ReluOrigin))
        mask = mask.reshape(self._shape[1], *self._table.shape, -1)
        return to_batch_first((mask * to_graph_value(self.x.graph, self._table[:, :, None])).sum(1), self._shape)

    def build_input_gradient(self, grad: GraphValue, *, apply_relu: bool) -> GraphValue:
        channel_count = self._shape[1]
        window_gradients = self._build_argmax_mask(apply_relu=apply_relu) * to_batch_last(
            grad.reshape(*self._shape)
        ).reshape(channel_count, 1, -1)
        rows = window_gradients.reshape(channel_count, self._table.size, -1)
        total = gather_by_table(rows, invert_index_table(self._table, math.prod(self._source.shape[2:]))).sum(1)
        return to_batch_first(total, self._source.shape).reshape(*self.x.shape)

    def _build_argmax_mask(self, *, apply_relu: bool) -> GraphValue:
        """Return 1 at the first maximum of each window, else 0. In a tie, torch gives that element the gradient."""
        windows, maxima = (
            apply_elementwise("Relu", part) if apply_relu else part for part in (self._taps, self._maxima)
        )
        window_size = len(self._table)
        if window_size <= _MAX_MATMUL_WINDOW_SIZE:
            # An element is selected if it equals the maximum and no earlier element does.
            is_maximum = apply_elementwise("Equal", windows, maxima, result_type=BOOL).cast(FLOAT)
            return apply_elementwise(
                "Relu",
                matmul(to_graph_value(self.x.graph, np.eye(window_size) - np.tri(window_size, k=-1)), is_maximum),
            )
        ranks = mask_greater_than(maxima, windows) * window_size + to_graph_value(
            self.x.graph, np.arange(window_size)[:, None]
        )
        return apply_elementwise("Relu", ranks.reduce("ReduceMin", 1) + 1 - ranks)


@dataclass(frozen=True)
class MaxPoolGradientOrigin:
    """Marks the input gradient of max pooling."""

    pool: _MaxPool
    grad: GraphValue

    def fuse_relu_backward(self, relu_output: GraphValue) -> GraphValue | None:
        """Return this gradient propagated through the ReLU of `relu_output`, or `None` unless the ReLU fed the pool."""
        if not isinstance(relu_output.origin, ReluOrigin) or relu_output != self.pool.x:
            return None
        grad = self.grad * mask_greater_than(self.pool.build_output().reshape(*self.grad.shape), 0)
        return self.pool.build_input_gradient(grad, apply_relu=False)


def _expand_settings(
    axis_count: int, kernel: Sequence[int], stride: Sequence[int] = (), padding: Any = 0, dilation: Any = 1, *_: object
) -> list[list[int]]:
    return [expand_per_axis(setting, axis_count) for setting in (kernel, stride or kernel, padding, dilation)]


def _build_adaptive_table(length: int, window_count: int) -> Array:
    starts = np.arange(window_count) * length // window_count
    stops = -(-np.arange(1, window_count + 1) * length // window_count)
    table = starts + np.arange((stops - starts).max())[:, None]
    return np.where(table < stops, table, PADDING_INDEX)


def _create_pool(op: str, x: GraphValue, shape: Shape, args: Sequence[Any]) -> _MaxPool:
    axis_count = _AXIS_COUNT_BY_OP[op]
    lengths = (x.shape[-axis_count:], shape[-axis_count:])
    if op.startswith("adaptive"):
        return _MaxPool(x, shape, list(map(_build_adaptive_table, *lengths, strict=True)))
    return _MaxPool(
        x, shape, list(map(build_window_table, *lengths, *_expand_settings(axis_count, *args), strict=True))
    )


@register_rule(*_AXIS_COUNT_BY_OP)
def _translate_max_pool(call: OperatorCall, x: GraphValue, *args: Any) -> tuple[GraphValue, GraphValue]:
    pool = _create_pool(call.op, x, call.shape, args)
    axis_count = _AXIS_COUNT_BY_OP[call.op]
    if not call.graph.is_portable:
        return pool.build_output(), pool.build_indices()
    lengths = x.shape[-axis_count:]
    window_counts = call.shape[-axis_count:]
    is_regular = True
    if call.op.startswith("adaptive"):
        sizes, remainders = np.divmod(lengths, window_counts)
        args = (sizes.tolist(),)
        is_regular = not remainders.any()
    kernel, stride, padding, dilation = _expand_settings(axis_count, *args)
    # Runtimes implement ceil_mode differently, so it is expressed as the equivalent padding.
    end_padding = [
        max(pad, (count - 1) * step + (size - 1) * spacing + 1 - length - pad)
        for length, count, size, step, pad, spacing in zip(
            lengths, window_counts, kernel, stride, padding, dilation, strict=True
        )
    ]
    if not is_regular or any(pad >= size for pad, size in zip(end_padding, kernel, strict=True)):
        return pool.build_output(), pool.build_indices()
    images = x.reshape(x.shape[0], -1, *lengths).materialise()
    name = call.graph.add_node(
        "MaxPool", images, kernel_shape=kernel, strides=stride, pads=padding + end_padding, dilations=dilation
    )
    channel_count = math.prod(x.shape[1:-axis_count])
    return GraphValue.from_contiguous(
        call.graph, name, (x.shape[0], channel_count, *window_counts)
    ), pool.build_indices()


@register_rule(*(f"{op}_backward" for op in _AXIS_COUNT_BY_OP))
def _translate_max_pool_backward(call: OperatorCall, grad: GraphValue, x: GraphValue, *args: Any) -> GraphValue:
    pool = _create_pool(call.op.removesuffix("_backward"), x, grad.shape, args)
    return replace(
        pool.build_input_gradient(grad, apply_relu=isinstance(x.origin, ReluOrigin)),
        origin=MaxPoolGradientOrigin(pool, grad),
    )
