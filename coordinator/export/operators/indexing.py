"""Translates the calls that create, view, concatenate and index tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from coordinator.export.ir.graph_builder import BOOL, INT
from coordinator.export.ir.graph_value import (
    GraphValue,
    Operand,
    apply_elementwise,
    compute_broadcast_shape,
    concat,
    replace_axis_length,
    to_graph_value,
    where,
)
from coordinator.export.operators.registry import OperatorCall, UnsupportedOperatorError, register_rule

_RESHAPE_OPS = (
    *("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"),
    *("alias", "detach", "clone", "lift_fresh", "_to_copy"),
)
_PERMUTATION_OPS = ("t", "transpose", "permute")
VIEW_OPS = (*_RESHAPE_OPS, *_PERMUTATION_OPS, "expand", "slice", "select")
FILL_OPS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full", "fill", "scalar_tensor", "copy"), None),
}
_ZEROS_ORIGIN = object()


@dataclass(frozen=True)
class ZeroPaddedSlices:
    """Marks a tensor that is zero outside `slices`, as a slice's gradient is. Disjoint slices add by concatenation."""

    axis: int
    length: int
    slices: tuple[tuple[int, GraphValue], ...]
    """The start index and the value of each slice."""

    def concatenate(self) -> GraphValue:
        values = []
        end = 0
        for start, part in self.slices:
            values += [self._make_zeros(start - end), part]
            end = start + part.shape[self.axis]
        return replace(concat([*values, self._make_zeros(self.length - end)], self.axis), origin=self)

    def add_if_disjoint(self, other: ZeroPaddedSlices) -> GraphValue | None:
        parts = sorted(self.slices + other.slices, key=lambda pair: pair[0])
        if (self.axis, self._make_zeros(self.length).shape) != (other.axis, other._make_zeros(other.length).shape):
            return None
        if any(start + part.shape[self.axis] > next_start for (start, part), (next_start, _) in pairwise(parts)):
            return None
        return replace(self, slices=tuple(parts)).concatenate()

    def _make_zeros(self, length: int) -> GraphValue:
        first_slice = self.slices[0][1]
        return to_graph_value(first_slice.graph, 0, first_slice.type).expand(
            *replace_axis_length(first_slice.shape, self.axis, length)
        )


@register_rule(*FILL_OPS)
def _translate_fill(call: OperatorCall, *args: Any) -> GraphValue:
    fill: Any = FILL_OPS[call.op]
    if fill is None:
        fill = args[1] if call.op == "copy" else args[-1]
    filled = call.cast_to_result_type(fill).expand(*call.shape)
    return replace(filled, origin=_ZEROS_ORIGIN) if fill == 0 else filled


def _make_range(call: OperatorCall, count: int) -> GraphValue:
    bounds = (to_graph_value(call.graph, bound, INT).name for bound in (0, count, 1))
    return GraphValue.from_contiguous(call.graph, call.graph.add_node("Range", *bounds), (count,), INT)


@register_rule("arange")
def _translate_arange(call: OperatorCall, start: Operand, stop: Operand | None = None, step: Operand = 1) -> GraphValue:
    return call.cast_to_result_type(_make_range(call, call.shape[0])) * step + (0 if stop is None else start)


@register_rule(*_RESHAPE_OPS)
def _translate_reshape(call: OperatorCall, x: GraphValue, *_: object) -> GraphValue:
    return x


@register_rule("expand")
def _translate_expand(call: OperatorCall, x: GraphValue, _: object) -> GraphValue:
    return x.expand(*call.shape)


@register_rule("t", "transpose")
def _translate_transpose(call: OperatorCall, x: GraphValue, first: int = 0, second: int = -1) -> GraphValue:
    return x.swap_axes(first, second)


@register_rule("permute")
def _translate_permute(call: OperatorCall, x: GraphValue, axes: Sequence[int]) -> GraphValue:
    return x.permute(*axes)


def _normalise_slice_bounds(length: int, start: int | None, stop: int | None) -> tuple[int, int]:
    # torch encodes an open end as the largest 64-bit integer, which is less than `SYMBOLIC_BATCH_SIZE`.
    start, stop, _ = slice(start, None if stop == 2**63 - 1 else stop).indices(length)
    return start, max(start, stop)


@register_rule("slice")
def _translate_slice(
    call: OperatorCall, x: GraphValue, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> GraphValue:
    return x.slice(axis, *_normalise_slice_bounds(x.shape[axis], start, stop), step)


@register_rule("select")
def _translate_select(call: OperatorCall, x: GraphValue, axis: int, index: int) -> GraphValue:
    index %= x.shape[axis]
    return x.slice(axis, index, index + 1)


@register_rule("slice_scatter")
def _translate_slice_scatter(
    call: OperatorCall,
    x: GraphValue,
    part: GraphValue,
    axis: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> GraphValue:
    length = x.shape[axis]
    start, stop = _normalise_slice_bounds(length, start, stop)
    if step == 1 and x.origin is _ZEROS_ORIGIN:
        return ZeroPaddedSlices(x.normalise_axis(axis), length, ((start, part),)).concatenate()
    if step == 1:
        return concat([x.slice(axis, 0, start), part, x.slice(axis, stop, length)], axis)
    sources = np.arange(length)
    sources[start:stop:step] = length + np.arange(part.shape[axis])
    return concat([x, part], axis).take(axis, sources)


@register_rule("select_scatter")
def _translate_select_scatter(call: OperatorCall, x: GraphValue, part: GraphValue, axis: int, index: int) -> GraphValue:
    index %= x.shape[axis]
    return _translate_slice_scatter(
        call, x, part.reshape(*replace_axis_length(x.shape, axis, 1)), axis, index, index + 1
    )


@register_rule("write_back")
def _translate_write_back(call: OperatorCall, base: GraphValue, part: GraphValue, view: str, *args: Any) -> GraphValue:
    """Return `base` after its view, made by the operator `view` with `args`, was overwritten with `part`."""
    if view in _RESHAPE_OPS or (view == "expand" and part.size == base.size):
        return part
    if view == "permute":
        return part.permute(*np.argsort([base.normalise_axis(axis) for axis in args[0]]).tolist())
    if view in _PERMUTATION_OPS:
        return _translate_transpose(call, part, *args)
    if view in ("slice", "select"):
        return (_translate_slice_scatter if view == "slice" else _translate_select_scatter)(call, base, part, *args)
    raise UnsupportedOperatorError(f"a write in place through {view}")


@register_rule("cat")
def _translate_cat(call: OperatorCall, parts: Sequence[GraphValue], axis: int = 0) -> GraphValue:
    return concat([call.cast_to_result_type(part) for part in parts], axis)


@register_rule("stack")
def _translate_stack(call: OperatorCall, parts: Sequence[GraphValue], axis: int = 0) -> GraphValue:
    return _translate_cat(call, [part.reshape(*replace_axis_length(call.shape, axis, 1)) for part in parts], axis)


@register_rule("repeat")
def _translate_repeat(call: OperatorCall, x: GraphValue, counts: Sequence[int]) -> GraphValue:
    sizes = x.unsqueeze_to_rank(len(counts)).shape
    interleaved = x.reshape(*(length for size in sizes for length in (1, size)))
    return interleaved.expand(*(length for pair in zip(counts, sizes, strict=True) for length in pair))


@register_rule("flip")
def _translate_flip(call: OperatorCall, x: GraphValue, axes: Sequence[int]) -> GraphValue:
    for axis in axes:
        x = x.take(axis, (x.shape[axis] - 1) - _make_range(call, x.shape[axis]))
    return x


@register_rule("constant_pad_nd")
def _translate_pad(call: OperatorCall, x: GraphValue, padding: Sequence[int], fill: float = 0) -> GraphValue:
    for index in range(len(padding) // 2):
        x = x.pad(-1 - index, padding[2 * index], padding[2 * index + 1], fill)
    return x


@register_rule("unfold")
def _translate_unfold(call: OperatorCall, x: GraphValue, axis: int, size: int, step: int) -> GraphValue:
    axis = x.normalise_axis(axis)
    return x.take(axis, np.arange(call.shape[axis])[:, None] * step + np.arange(size)).move_axis(axis + 1, -1)


@register_rule("diagonal")
def _translate_diagonal(
    call: OperatorCall, x: GraphValue, offset: int = 0, first: int = 0, second: int = 1
) -> GraphValue:
    first = x.normalise_axis(first)
    second = x.normalise_axis(second)
    x = x.permute(*(axis for axis in range(x.rank) if axis not in (first, second)), first, second)
    width = x.shape[-1]
    indices = _make_range(call, call.shape[-1]) * (width + 1) + (offset if offset >= 0 else -offset * width)
    return x.reshape(*x.shape[:-2], -1).take(-1, indices)


@register_rule("topk", "sort")
def _translate_topk(
    call: OperatorCall, x: GraphValue, *args: Any, dim: int = -1, descending: bool = False, **_: object
) -> tuple[GraphValue, GraphValue]:
    if call.op == "topk":
        args = args[1:]
        descending = True
    axis, largest = (*args, *(dim, descending)[len(args) :])[:2]
    inputs = (x.materialise(), call.graph.add_size_vector([call.shape[axis]]))
    values, indices = call.graph.add_node_with_two_outputs("TopK", *inputs, axis=axis, largest=int(largest))
    return (
        GraphValue.from_contiguous(call.graph, values, call.shape, x.type),
        GraphValue.from_contiguous(call.graph, indices, call.shape, INT),
    )


@register_rule("index_select")
def _translate_index_select(call: OperatorCall, x: GraphValue, axis: int, indices: GraphValue) -> GraphValue:
    return x.take(axis, indices)


@register_rule("embedding")
def _translate_embedding(call: OperatorCall, table: GraphValue, tokens: GraphValue, *_: object) -> GraphValue:
    return table.take(0, tokens)


@register_rule("embedding_dense_backward")
def _translate_embedding_backward(
    call: OperatorCall, grad: GraphValue, tokens: GraphValue, row_count: int, padding: int, scale_grad_by_freq: bool
) -> GraphValue:
    grad = grad.reshape(tokens.size, -1)
    tokens = tokens.reshape(-1, 1)
    if padding >= 0:
        is_padding = apply_elementwise("Equal", tokens, padding, result_type=BOOL)
        grad = grad * call.cast_to_result_type(apply_elementwise("Not", is_padding))
    total = _build_scatter(
        call.cast_to_result_type(0).expand(*call.shape), 0, tokens.expand(*grad.shape), grad, accumulate=True
    )
    if not scale_grad_by_freq:
        return total
    zeros = call.cast_to_result_type(0).expand(row_count, 1)
    ones = call.cast_to_result_type(1).expand(*tokens.shape)
    return total / apply_elementwise("Max", _build_scatter(zeros, 0, tokens, ones, accumulate=True), 1)


@register_rule("gather")
def _translate_gather(call: OperatorCall, x: GraphValue, axis: int, indices: GraphValue, **_: object) -> GraphValue:
    name = call.graph.add_node("GatherElements", x.materialise(), indices.materialise(), axis=axis)
    return GraphValue.from_contiguous(call.graph, name, indices.shape, x.type)


def _build_scatter(
    x: GraphValue, axis: int, indices: GraphValue, updates: GraphValue, *, accumulate: bool
) -> GraphValue:
    # ScatterND would be faster, but its threads race when indices repeat.
    inputs = (x.materialise(), indices.materialise(), updates.materialise())
    name = x.graph.add_node("ScatterElements", *inputs, axis=axis, reduction="add" if accumulate else "none")
    return GraphValue.from_contiguous(x.graph, name, x.shape, x.type)


@register_rule("scatter", "scatter_add")
def _translate_scatter(
    call: OperatorCall, x: GraphValue, axis: int, indices: GraphValue, source: Operand, reduce: str = ""
) -> GraphValue:
    if reduce not in ("", "add"):
        raise UnsupportedOperatorError(f"scatter with reduce={reduce!r}")
    updates = call.cast_to_result_type(source)
    for update_axis in range(updates.rank):
        updates = updates.slice(update_axis, 0, indices.shape[update_axis])
    return _build_scatter(
        x, axis, indices, updates.expand(*indices.shape), accumulate=call.op == "scatter_add" or bool(reduce)
    )


def _flatten_indexed(
    x: GraphValue, indices: Sequence[GraphValue | None]
) -> tuple[GraphValue, GraphValue, list[int], int]:
    """Merge the indexed axes of `x` into its first axis.

    Return the result, the indices into that axis, the order of the axes, and the axis at which torch puts the indices.
    """
    index_by_axis = {axis: index for axis, index in enumerate(indices) if index}
    flat_indices = to_graph_value(x.graph, 0, INT).expand(*compute_broadcast_shape(list(index_by_axis.values())))
    for axis, index in index_by_axis.items():
        flat_indices = flat_indices * x.shape[axis] + apply_elementwise("Mod", index, x.shape[axis])
    other_axes = [axis for axis in range(x.rank) if axis not in index_by_axis]
    flattened = x.permute(*index_by_axis, *other_axes).reshape(-1, *(x.shape[axis] for axis in other_axes))
    are_adjacent = max(index_by_axis) - min(index_by_axis) < len(index_by_axis)
    return flattened, flat_indices, [*index_by_axis, *other_axes], min(index_by_axis) if are_adjacent else 0


@register_rule("index", "_unsafe_index")
def _translate_index(call: OperatorCall, x: GraphValue, indices: Sequence[GraphValue | None]) -> GraphValue:
    flattened, flat_indices, _, result_axis = _flatten_indexed(x, indices)
    return flattened.move_axis(0, result_axis).take(result_axis, flat_indices)


@register_rule("index_put", "_unsafe_index_put", "_index_put_impl")
def _translate_index_put(
    call: OperatorCall,
    x: GraphValue,
    indices: Sequence[GraphValue | None],
    values: GraphValue,
    accumulate: bool = False,
    *_: bool,
) -> GraphValue:
    *skipped, mask = indices
    if mask and mask.type == BOOL:  # The tracer keeps a mask only where a scalar is assigned.
        mask = mask.reshape(*mask.shape, *[1] * (x.rank - len(skipped) - mask.rank))
        return where(mask, x + values.reshape() if accumulate else values.reshape(), x)
    flattened, flat_indices, axes, result_axis = _flatten_indexed(x, indices)
    before = flattened.shape[1 : result_axis + 1]
    after = flattened.shape[result_axis + 1 :]
    updates = (
        values.expand(*before, *flat_indices.shape, *after)
        .reshape(*before, flat_indices.size, *after)
        .move_axis(result_axis, 0)
    )
    targets = flat_indices.reshape(flat_indices.size, *[1] * (updates.rank - 1)).expand(*updates.shape)
    result = _build_scatter(flattened, 0, targets, updates, accumulate=accumulate)
    return result.reshape(*(x.shape[axis] for axis in axes)).permute(*np.argsort(axes).tolist())
