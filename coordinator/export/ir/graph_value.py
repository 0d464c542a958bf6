"""Defines a tensor of the graph under construction, whose axes may be stored in any order.

A permutation adds no node, and most operators accept any storage order. Once a convolution has stored the batch last,
it stays last through activations, normalisation and pooling, and data is moved only where an operator requires it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from coordinator.export.ir.graph_builder import BOOL, FLOAT, INT, NUMPY_TYPES, GraphBuilder, GraphPort
from coordinator.export.ir.symbolic_sizes import Shape, evaluate_size, is_batch_dependent
from model_runtime.data import Array

# onnxruntime accumulates terms sequentially, so a longer sum is computed in stages to preserve precision.
_MAX_SUM_LENGTH = 2**15
_MAX_EXPANDED_RUN_LENGTH = 32
_MIN_EXPANDED_RUN_COUNT = 64


@dataclass(frozen=True)
class GraphValue:
    graph: GraphBuilder
    name: str
    shape: Shape
    type: int
    storage_order: tuple[int, ...]
    """The axes in the order in which they are stored, outermost first."""
    broadcast_source: GraphValue | None = None
    """The smaller value that this value broadcasts. Element-wise operators use it to avoid the expansion."""
    origin: object = None
    """A record of how this value was computed, which lets a later rule fuse operations."""

    @staticmethod
    def from_contiguous(graph: GraphBuilder, name: str, shape: Iterable[int], type: int = FLOAT) -> GraphValue:
        shape = tuple(shape)
        return GraphValue(graph, name, shape, type, tuple(range(len(shape))))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def normalise_axis(self, axis: int) -> int:
        return axis % max(self.rank, 1)

    def get_storage_axis(self, axis: int) -> int:
        return self.storage_order.index(self.normalise_axis(axis))

    def materialise(self, order: Sequence[int] | None = None) -> str:
        """Return the name of a tensor that stores this value's axes in `order`, which defaults to row-major order."""
        order = range(self.rank) if order is None else order
        if self._get_non_unit_axes(order) == self._get_non_unit_axes(self.storage_order):
            return self.graph.reshape(self.name, self._get_sizes(self.storage_order), self._get_sizes(order))
        if self.broadcast_source is not None:
            return self.graph.add_node(
                "Expand", self.broadcast_source.materialise(order), self.graph.add_size_vector(self._get_sizes(order))
            )
        return self.graph.add_node("Transpose", self.name, perm=[self.storage_order.index(axis) for axis in order])

    def to_contiguous(self) -> GraphValue:
        """Return this value stored in row-major order."""
        return GraphValue.from_contiguous(self.graph, self.materialise(), self.shape, self.type)

    def to_port(self) -> GraphPort:
        return GraphPort(self.materialise(), self.shape, self.type)

    def wrap_node_output(self, name: str, axis: int | None = None, length: int = 0) -> GraphValue:
        """Return the node output `name` with this value's layout, except that `axis` has size `length`."""
        shape = self.shape if axis is None else replace_axis_length(self.shape, axis, length)
        return GraphValue(self.graph, name, shape, self.type, self.storage_order)

    def permute(self, *axes: int) -> GraphValue:
        axes = tuple(map(self.normalise_axis, axes))
        source = self.broadcast_source and self.broadcast_source.permute(*axes)
        return GraphValue(
            self.graph, self.name, self._get_sizes(axes), self.type, tuple(map(axes.index, self.storage_order)), source
        )

    def swap_axes(self, first_axis: int = -2, second_axis: int = -1) -> GraphValue:
        axes = list(range(self.rank))
        if axes:
            axes[first_axis], axes[second_axis] = axes[second_axis], axes[first_axis]
        return self.permute(*axes)

    def move_axis(self, source: int, destination: int) -> GraphValue:
        axes = list(range(self.rank))
        axes.insert(self.normalise_axis(destination), axes.pop(source))
        return self.permute(*axes)

    def reshape(self, *shape: int) -> GraphValue:
        if -1 in shape:
            shape = replace_axis_length(shape, shape.index(-1), self.size // -math.prod(shape))
        if shape == self.shape:
            return self
        if self.broadcast_source is not None and self.broadcast_source.size == 1:
            return self.broadcast_source.reshape().expand(*shape)
        if self.broadcast_source is not None and [size for size in shape if size != 1] == [
            size for size in self.shape if size != 1
        ]:
            sizes = iter(self.broadcast_source._get_sizes(self._get_non_unit_axes(range(self.rank))))
            return self.broadcast_source.reshape(*(1 if size == 1 else next(sizes) for size in shape)).expand(*shape)
        order = self._find_storage_order(shape)
        if order is None:
            name = self.graph.reshape(self.materialise(), self.shape, shape)
            return GraphValue.from_contiguous(self.graph, name, shape, self.type)
        name = self.graph.reshape(self.name, self._get_sizes(self.storage_order), tuple(shape[axis] for axis in order))
        return GraphValue(self.graph, name, shape, self.type, order)

    def unsqueeze_to_rank(self, rank: int) -> GraphValue:
        return self.reshape(*(1,) * (rank - self.rank), *self.shape)

    def expand(self, *shape: int) -> GraphValue:
        if math.prod(shape) == self.size:
            return self.reshape(*shape)
        source = (self.broadcast_source or self).unsqueeze_to_rank(len(shape))
        name = self.graph.add_node(
            "Expand", source.name, self.graph.add_size_vector([shape[axis] for axis in source.storage_order])
        )
        return GraphValue(self.graph, name, shape, self.type, source.storage_order, source)

    def cast(self, type: int) -> GraphValue:
        return self if type == self.type else apply_elementwise("Cast", self, result_type=type, to=type)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> GraphValue:
        length = max(0, -((start - stop) // step))
        if length == self.shape[axis]:
            return self
        bounds = (self.graph.add_size_vector([bound]) for bound in (start, stop, self.get_storage_axis(axis), step))
        return self.wrap_node_output(self.graph.add_node("Slice", self.name, *bounds), axis, length)

    def pad(self, axis: int, before: int, after: int, fill_value: float = 0) -> GraphValue:
        if before == after == 0:
            return self
        cropped = self.slice(axis, max(0, -before), self.shape[axis] - max(0, -after))
        # Concat copies whole blocks, whereas Pad iterates over the innermost axis.
        fill = to_graph_value(self.graph, fill_value, self.type)
        left, right = (fill.expand(*replace_axis_length(self.shape, axis, max(0, count))) for count in (before, after))
        return concat([left, cropped, right], axis)

    def take(self, axis: int, indices: GraphValue | Array) -> GraphValue:
        """Gather `indices` along `axis`, which is replaced by the axes of `indices`."""
        if not isinstance(indices, GraphValue):
            indices = to_graph_value(self.graph, indices, INT)
        axis = self.normalise_axis(axis)
        name = self.graph.add_node(
            "Gather", self.name, indices.reshape(indices.size).name, axis=self.get_storage_axis(axis)
        )
        return self.wrap_node_output(name, axis, indices.size).reshape(
            *self.shape[:axis], *indices.shape, *self.shape[axis + 1 :]
        )

    def reduce(self, op: str, *axes: int) -> GraphValue:
        """Reduce each of `axes` to length 1 with the ONNX operator `op`."""
        non_unit_axes = {self.normalise_axis(axis) for axis in axes if self.rank and self.shape[axis] != 1}
        if not non_unit_axes:
            return self
        if (
            len(non_unit_axes) > 1
            and evaluate_size(math.prod(self._get_sizes(non_unit_axes)), self.graph.batch_size) > _MAX_SUM_LENGTH
        ):
            outermost = min(non_unit_axes, key=self.get_storage_axis)
            return self.reduce(op, *(non_unit_axes - {outermost})).reduce(op, outermost)
        name = self.graph.add_node(
            op, self.name, self.graph.add_size_vector(sorted(map(self.get_storage_axis, non_unit_axes)))
        )
        shape = tuple(1 if axis in non_unit_axes else size for axis, size in enumerate(self.shape))
        return GraphValue(self.graph, name, shape, self.type, self.storage_order)

    def sum(self, *axes: int) -> GraphValue:
        return self.reduce("ReduceSum", *axes)

    def __add__(self, other: Operand) -> GraphValue:
        return apply_elementwise("Add", self, other)

    def __sub__(self, other: Operand) -> GraphValue:
        return apply_elementwise("Sub", self, other)

    def __rsub__(self, other: Operand) -> GraphValue:
        return apply_elementwise("Sub", other, self)

    def __mul__(self, other: Operand) -> GraphValue:
        return self if other == 1 else apply_elementwise("Mul", self, other)

    def __truediv__(self, other: Operand) -> GraphValue:
        return self if other == 1 else apply_elementwise("Div", self, other)

    def _get_sizes(self, axes: Iterable[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def _get_non_unit_axes(self, axes: Iterable[int]) -> list[int]:
        return [axis for axis in axes if self.shape[axis] != 1]

    def _find_storage_order(self, shape: Shape) -> tuple[int, ...] | None:
        """Return the storage order in which a reshape to `shape` moves no data.

        The result is `None` if axes that the reshape merges are not adjacent in storage.
        """
        stored_axes = self._get_non_unit_axes(self.storage_order)
        old_axes = self._get_non_unit_axes(range(self.rank))
        if stored_axes == old_axes or not self.size:
            return tuple(range(len(shape)))
        new_axes = [axis for axis, size in enumerate(shape) if size != 1]
        targets_by_start = {}
        while old_axes:
            sources = [old_axes.pop(0)]
            targets = [new_axes.pop(0)]
            while difference := math.prod(self._get_sizes(sources)) - math.prod(shape[axis] for axis in targets):
                if difference < 0:
                    sources.append(old_axes.pop(0))
                else:
                    targets.append(new_axes.pop(0))
            start = stored_axes.index(sources[0])
            if stored_axes[start : start + len(sources)] != sources:
                return None
            targets_by_start[start] = targets
        unit_axes = [axis for axis, size in enumerate(shape) if size == 1]
        return (*unit_axes, *(axis for start in sorted(targets_by_start) for axis in targets_by_start[start]))


Operand = GraphValue | float


def replace_axis_length(shape: Shape, axis: int, length: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = length
    return tuple(sizes)


def to_graph_value(graph: GraphBuilder, content: Operand | Array, type: int = FLOAT) -> GraphValue:
    """Convert a number, an array or a symbolic size to a value of the element type `type`."""
    if isinstance(content, GraphValue):
        return content.cast(type)
    if isinstance(content, int) and is_batch_dependent(content):
        return GraphValue.from_contiguous(graph, graph.add_size_vector([content]), (1,), INT).reshape().cast(type)
    array = np.asarray(content, NUMPY_TYPES[type])
    return GraphValue.from_contiguous(graph, graph.add_constant(array), array.shape, type)


def apply_elementwise(op: str, *operands: Operand, result_type: int | None = None, **attributes: Any) -> GraphValue:
    """Apply the element-wise operator `op` with broadcasting. Numbers take the type of the last tensor operand."""
    last_tensor = [operand for operand in operands if isinstance(operand, GraphValue)][-1]
    graph = last_tensor.graph
    values = [
        operand if isinstance(operand, GraphValue) else to_graph_value(graph, operand, last_tensor.type)
        for operand in operands
    ]
    sources = [value.broadcast_source or value for value in values]
    shape = compute_broadcast_shape(sources + values)
    sources = [source.unsqueeze_to_rank(len(shape)) if source.rank else source for source in sources]
    order = _select_reference_operand(sources).storage_order
    result_shape = compute_broadcast_shape(sources)
    name = graph.add_node(op, *(_materialise_operand(source, result_shape, order) for source in sources), **attributes)
    return GraphValue(graph, name, result_shape, result_type or last_tensor.type, order).expand(*shape)


def _materialise_operand(operand: GraphValue, shape: Shape, order: tuple[int, ...]) -> str:
    """Return the name of `operand` stored in `order`.

    onnxruntime broadcasts one contiguous run at a time, so a short run with many repeats is faster if expanded first.
    """
    if not operand.rank:
        return operand.name
    axes_from_innermost = [axis for axis in reversed(order) if shape[axis] != 1]
    run_axes = list(takewhile(lambda axis: operand.shape[axis] != 1, axes_from_innermost))
    repeated_axes = list(takewhile(lambda axis: operand.shape[axis] == 1, axes_from_innermost[len(run_axes) :]))
    run_length = evaluate_size(math.prod(shape[axis] for axis in run_axes), operand.graph.batch_size)
    run_count = evaluate_size(math.prod(shape[axis] for axis in repeated_axes), operand.graph.batch_size)
    if (
        operand.graph.is_portable
        or not run_axes
        or run_length > _MAX_EXPANDED_RUN_LENGTH
        or run_count < _MIN_EXPANDED_RUN_COUNT
    ):
        return operand.materialise(order)
    return operand.graph.add_node(
        "Expand", operand.materialise(order), operand.graph.add_size_vector([shape[axis] for axis in order])
    )


def mask_greater_than(x: GraphValue, threshold: Operand) -> GraphValue:
    """Return 1 where `x > threshold`, else 0. In onnxruntime, multiplying by it is faster than `Where` or `Sign`."""
    if threshold == 0 and x.type == FLOAT:
        # This takes one pass instead of two. Only denormal numbers give a result between 0 and 1.
        return apply_elementwise("HardSigmoid", x, alpha=2.0**126, beta=0.0)
    return apply_elementwise("Greater", x, threshold, result_type=BOOL).cast(FLOAT)


def where(condition: GraphValue, if_true: GraphValue, if_false: GraphValue) -> GraphValue:
    if if_true.type == BOOL:  # onnxruntime's Where takes no booleans.
        return where(condition, if_true.cast(INT), if_false.cast(INT)).cast(BOOL)
    return apply_elementwise("Where", condition, if_true, if_false)


def concat(values: Sequence[GraphValue], axis: int) -> GraphValue:
    values = [value for value in values if value.size] or values[:1]
    if len(values) == 1:
        return values[0]
    reference = _select_reference_operand([value for value in values if value.broadcast_source is None] or values)
    name = reference.graph.add_node(
        "Concat",
        *(value.materialise(reference.storage_order) for value in values),
        axis=reference.get_storage_axis(axis),
    )
    return reference.wrap_node_output(name, axis, sum(value.shape[axis] for value in values))


def compute_broadcast_shape(values: Sequence[GraphValue]) -> Shape:
    rank = max(value.rank for value in values)
    shapes = [(1,) * (rank - value.rank) + value.shape for value in values]
    return tuple(max(sizes) if min(sizes) else 0 for sizes in zip(*shapes, strict=True))


def _select_reference_operand(values: Sequence[GraphValue]) -> GraphValue:
    """Return the operand whose storage order is kept: the largest, and among equals one that has the batch last."""

    def get_priority(value: GraphValue) -> tuple[int, int, bool]:
        non_unit_axes = [axis for axis in value.storage_order if value.shape[axis] != 1]
        return value.rank, value.size, bool(non_unit_axes) and is_batch_dependent(value.shape[non_unit_axes[-1]])

    return max(values, key=get_priority)
