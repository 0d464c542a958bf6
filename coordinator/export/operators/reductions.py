"""Translates reductions, softmax and normalisation."""

import math
from collections.abc import Sequence

import numpy as np

from coordinator.export.ir.graph_builder import BOOL, FLOAT, INT
from coordinator.export.ir.graph_value import (
    GraphValue,
    apply_elementwise,
    mask_greater_than,
    replace_axis_length,
    to_graph_value,
)
from coordinator.export.operators.products import scale_and_shift
from coordinator.export.operators.registry import OperatorCall, register_rule

Axes = Sequence[int] | int | None
_REDUCTION_OPS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "prod": "ReduceProd",
    "amax": "ReduceMax",
    "amin": "ReduceMin",
}


def _resolve_axes(x: GraphValue, axes: Axes) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


@register_rule(*_REDUCTION_OPS)
def _translate_reduction(call: OperatorCall, x: GraphValue, axes: Axes = None, keepdim: bool = False) -> GraphValue:
    return x.cast(INT if call.type == BOOL else call.type).reduce(_REDUCTION_OPS[call.op], *_resolve_axes(x, axes))


@register_rule("any", "all")
def _translate_any_all(call: OperatorCall, x: GraphValue, axes: Axes = None, keepdim: bool = False) -> GraphValue:
    return x.cast(BOOL).cast(FLOAT).reduce("ReduceMax" if call.op == "any" else "ReduceMin", *_resolve_axes(x, axes))


@register_rule("argmax", "argmin")
def _translate_argmax_argmin(
    call: OperatorCall, x: GraphValue, axis: int | None = None, keepdim: bool = False
) -> GraphValue:
    if axis is None:
        x = x.reshape(-1)
        axis = 0
    x = x.cast(FLOAT)
    name = call.graph.add_node("ArgMax" if call.op.endswith("max") else "ArgMin", x.name, axis=x.get_storage_axis(axis))
    return GraphValue(call.graph, name, replace_axis_length(x.shape, axis, 1), INT, x.storage_order)


@register_rule("max", "min")
def _translate_max_min(
    call: OperatorCall, x: GraphValue, axis: int | None = None, keepdim: bool = False
) -> GraphValue | tuple[GraphValue, GraphValue]:
    extremum = x.cast(INT if x.type == BOOL else x.type).reduce(_REDUCTION_OPS[f"a{call.op}"], *_resolve_axes(x, axis))
    return extremum if axis is None else (extremum, _translate_argmax_argmin(call, x, axis))


@register_rule("cumsum")
def _translate_cumsum(call: OperatorCall, x: GraphValue, axis: int) -> GraphValue:
    x = call.cast_to_result_type(x)
    return x.wrap_node_output(
        call.graph.add_node("CumSum", x.name, to_graph_value(call.graph, x.get_storage_axis(axis), INT).name)
    )


@register_rule("_softmax", "_log_softmax")
def _translate_softmax(call: OperatorCall, x: GraphValue, axis: int, _: object = None) -> GraphValue:
    op = "LogSoftmax" if call.op == "_log_softmax" else "Softmax"
    return x.wrap_node_output(call.graph.add_node(op, x.name, axis=x.get_storage_axis(axis)))


@register_rule("_safe_softmax")
def _translate_safe_softmax(call: OperatorCall, x: GraphValue, axis: int, _: object = None) -> GraphValue:
    """Return a softmax that is 0 for a query whose keys are all masked, where a plain softmax gives NaN."""
    has_unmasked_key = mask_greater_than(x.reduce("ReduceMax", axis), -math.inf)
    return (
        _translate_softmax(call, apply_elementwise("Max", x, float(np.finfo(np.float32).min)), axis) * has_unmasked_key
    )


@register_rule("_softmax_backward_data")
def _translate_softmax_backward(
    call: OperatorCall, grad: GraphValue, y: GraphValue, axis: int, _: object
) -> GraphValue:
    return y * (grad - (grad * y).sum(axis))


@register_rule("_log_softmax_backward_data")
def _translate_log_softmax_backward(
    call: OperatorCall, grad: GraphValue, y: GraphValue, axis: int, _: object
) -> GraphValue:
    return grad - apply_elementwise("Exp", y) * grad.sum(axis)


def _compute_inverse_std(variance: GraphValue, eps: float) -> GraphValue:
    return apply_elementwise("Reciprocal", apply_elementwise("Sqrt", variance + eps))


def _normalise(x: GraphValue, axes: Sequence[int], eps: float) -> tuple[GraphValue, GraphValue, GraphValue]:
    mean = x.reduce("ReduceMean", *axes)
    centred = x - mean
    inverse_std = _compute_inverse_std((centred * centred).reduce("ReduceMean", *axes), eps)
    return centred * inverse_std, mean, inverse_std


def _normalise_backward(
    grad: GraphValue, normalised: GraphValue, inverse_std: GraphValue, axes: Sequence[int]
) -> GraphValue:
    return (
        grad - grad.reduce("ReduceMean", *axes) - normalised * (grad * normalised).reduce("ReduceMean", *axes)
    ) * inverse_std


def _apply_affine(
    x: GraphValue, weight: GraphValue | None, bias: GraphValue | None, shape: Sequence[int]
) -> GraphValue:
    if weight and bias:
        return scale_and_shift(x, weight.reshape(*shape), bias.reshape(*shape))
    x = x * weight.reshape(*shape) if weight else x
    return x + bias.reshape(*shape) if bias else x


@register_rule("native_batch_norm")
def _translate_eval_batch_norm(
    call: OperatorCall,
    x: GraphValue,
    weight: GraphValue | None,
    bias: GraphValue | None,
    mean: GraphValue,
    variance: GraphValue,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[GraphValue, GraphValue, GraphValue]:
    weight = weight or call.cast_to_result_type(np.ones(mean.shape))
    bias = bias or call.cast_to_result_type(np.zeros(mean.shape))
    empty = call.cast_to_result_type(np.zeros(0))
    if call.graph.is_portable:
        inputs = (operand.materialise() for operand in (x, weight, bias, mean, variance))
        name = call.graph.add_node("BatchNormalization", *inputs, epsilon=eps)
        return GraphValue.from_contiguous(call.graph, name, x.shape), empty, empty
    channel_shape = (-1, *[1] * (x.rank - 2))
    scale = weight * _compute_inverse_std(variance, eps)
    return _apply_affine(x - mean.reshape(*channel_shape), scale, bias, channel_shape), empty, empty


@register_rule("native_layer_norm")
def _translate_layer_norm(
    call: OperatorCall,
    x: GraphValue,
    shape: Sequence[int],
    weight: GraphValue | None,
    bias: GraphValue | None,
    eps: float,
) -> tuple[GraphValue, GraphValue, GraphValue]:
    normalised, mean, inverse_std = _normalise(x, range(-len(shape), 0), eps)
    if call.graph.is_portable and weight:
        inputs = (operand.materialise() for operand in (x, weight, bias) if operand)
        name = call.graph.add_node("LayerNormalization", *inputs, axis=-len(shape), epsilon=eps)
        return GraphValue.from_contiguous(call.graph, name, x.shape), mean, inverse_std
    return _apply_affine(normalised, weight, bias, shape), mean, inverse_std


@register_rule("native_layer_norm_backward")
def _translate_layer_norm_backward(
    call: OperatorCall,
    grad: GraphValue,
    x: GraphValue,
    shape: Sequence[int],
    mean: GraphValue,
    inverse_std: GraphValue,
    weight: GraphValue | None,
    *_: object,
) -> tuple[GraphValue, GraphValue, GraphValue]:
    normalised = (x - mean) * inverse_std
    x_grad = _normalise_backward(grad * weight if weight else grad, normalised, inverse_std, range(-len(shape), 0))
    outer_axes = range(x.rank - len(shape))
    return x_grad, (grad * normalised).sum(*outer_axes), grad.sum(*outer_axes)


@register_rule("native_group_norm")
def _translate_group_norm(
    call: OperatorCall,
    x: GraphValue,
    weight: GraphValue | None,
    bias: GraphValue | None,
    batch_size: int,
    channel_count: int,
    position_count: int,
    group_count: int,
    eps: float,
) -> tuple[GraphValue, GraphValue, GraphValue]:
    normalised, mean, inverse_std = _normalise(x.reshape(batch_size, group_count, -1, position_count), (2, 3), eps)
    return (
        _apply_affine(normalised.reshape(batch_size, channel_count, position_count), weight, bias, (-1, 1)),
        mean,
        inverse_std,
    )


@register_rule("native_group_norm_backward")
def _translate_group_norm_backward(
    call: OperatorCall,
    grad: GraphValue,
    x: GraphValue,
    mean: GraphValue,
    inverse_std: GraphValue,
    weight: GraphValue | None,
    batch_size: int,
    channel_count: int,
    position_count: int,
    group_count: int,
    _: object,
) -> tuple[GraphValue, GraphValue, GraphValue]:
    grad, x = (operand.reshape(batch_size, group_count, -1, position_count) for operand in (grad, x))
    mean, inverse_std = (operand.reshape(batch_size, group_count, 1, 1) for operand in (mean, inverse_std))
    normalised = (x - mean) * inverse_std
    # All three gradients reuse these sums over the positions, after which little remains to be summed.
    slopes = (grad * normalised).sum(3)
    offsets = grad.sum(3)
    slope, offset = (
        _apply_affine(sums, weight, None, (group_count, -1, 1)).reduce("ReduceMean", 2) / position_count
        for sums in (slopes, offsets)
    )
    x_grad = (_apply_affine(grad, weight, None, (group_count, -1, 1)) - offset - normalised * slope) * inverse_std
    return x_grad, slopes.sum(0), offsets.sum(0)
