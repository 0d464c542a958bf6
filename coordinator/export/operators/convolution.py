"""Translates convolutions to matrix products with the batch last, in the lowering that is cheapest for each layer."""

from collections.abc import Sequence

from coordinator.export.ir.graph_value import GraphValue
from coordinator.export.ir.symbolic_sizes import Shape, evaluate_size
from coordinator.export.operators.convolution_lowering import (
    ConvolutionAxis,
    ConvolutionGeometry,
    ConvolutionLowering,
    ConvolutionWorkload,
)
from coordinator.export.operators.index_tables import expand_per_axis, to_batch_first, to_batch_last
from coordinator.export.operators.registry import OperatorCall, register_rule
from coordinator.export.operators.split_convolution import SplitConvolution
from coordinator.export.operators.tiled_convolution import TiledConvolution


def _select_lowering(
    x: GraphValue, weight: GraphValue, shape: Shape, settings: Sequence[Sequence[int]], transposed: bool, groups: int
) -> ConvolutionLowering:
    """Return the cheapest lowering. The forward and backward calls select the same one, and so share their gathers."""
    input_shape = shape if transposed else x.shape
    output_shape = x.shape if transposed else shape
    axis_fields = (
        input_shape[2:],
        output_shape[2:],
        weight.shape[2:],
        *(expand_per_axis(setting, x.rank - 2) for setting in settings),
    )
    spatial_axes = tuple(map(ConvolutionAxis, *axis_fields, strict=True))
    geometry = ConvolutionGeometry(input_shape, output_shape, spatial_axes, groups)
    workload = ConvolutionWorkload(
        batch_size=evaluate_size(input_shape[0], x.graph.batch_size),
        needs_weight_gradient=x.graph.has_gradient(weight.name),
        needs_input_gradient=transposed or x.graph.has_gradient(x.name),
    )
    candidates: list[ConvolutionLowering] = [
        *TiledConvolution.generate_candidates(geometry),
        *SplitConvolution.generate_candidates(geometry),
    ]
    return min(candidates, key=lambda lowering: lowering.estimate_cost_ns(workload))


@register_rule("convolution")
def _translate_convolution(
    call: OperatorCall,
    x: GraphValue,
    weight: GraphValue,
    bias: GraphValue | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> GraphValue:
    axis_count = x.rank - 2
    if call.graph.is_portable:
        name = call.graph.add_node(
            "ConvTranspose" if transposed else "Conv",
            *(operand.materialise() for operand in (x, weight, bias) if operand),
            kernel_shape=weight.shape[2:],
            strides=expand_per_axis(stride, axis_count),
            pads=expand_per_axis(padding, axis_count) * 2,
            dilations=expand_per_axis(dilation, axis_count),
            group=groups,
            output_padding=expand_per_axis(output_padding, axis_count) if transposed else None,
        )
        return GraphValue.from_contiguous(call.graph, name, call.shape)
    lowering = _select_lowering(x, weight, call.shape, (stride, padding, dilation), transposed, groups)
    if not transposed:
        return lowering.forward(x, weight, bias)
    result = lowering.build_input_gradient(x, weight)
    return result + bias.reshape(-1, *[1] * axis_count) if bias else result


@register_rule("convolution_backward")
def _translate_convolution_backward(
    call: OperatorCall,
    grad: GraphValue,
    x: GraphValue,
    weight: GraphValue,
    bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: object,
    groups: int,
    output_mask: object,
) -> tuple[GraphValue, GraphValue, GraphValue]:
    lowering = _select_lowering(x, weight, grad.shape, (stride, padding, dilation), transposed, groups)
    if not transposed:
        return (
            lowering.build_input_gradient(grad, weight),
            lowering.build_weight_gradient(grad, x),
            lowering.build_bias_gradient(grad),
        )
    bias_grad = to_batch_first(to_batch_last(grad), grad.shape).sum(0, *range(2, grad.rank))
    return lowering.forward(grad, weight, None), lowering.build_weight_gradient(x, grad), bias_grad
