"""Lowers a convolution by treating its first spatial axis separately, which suits layers with many channels.

Gathering whole windows copies the input once for each kernel element: 25 times for a 5x5 kernel. Here the input is
gathered along the other axes only, and the gradient along the first only, which makes five copies of each. The product
of the two is still the gradient of all 25 kernel elements.

A *line* is the slice of an image at one index of the first spatial axis.
"""

import math
from collections.abc import Iterator

import numpy as np

from coordinator.export.ir.graph_value import GraphValue
from coordinator.export.operators.convolution_lowering import ConvolutionGeometry, ConvolutionWorkload
from coordinator.export.operators.cost_model import (
    estimate_elementwise_ns,
    estimate_gather_ns,
    estimate_matmul_ns,
    estimate_transpose_ns,
    estimate_transposed_matmul_ns,
)
from coordinator.export.operators.index_tables import (
    PADDING_INDEX,
    build_window_table,
    combine_index_tables,
    gather_by_table,
    invert_index_table,
    to_batch_first,
    to_batch_last,
)
from coordinator.export.operators.products import matmul


class SplitConvolution:
    def __init__(self, geometry: ConvolutionGeometry) -> None:
        self._geometry = geometry
        self._first_axis_table, *tables = [build_window_table(*axis) for axis in geometry.axes]
        self._other_axes_table = combine_index_tables(tables, geometry.input_shape[3:])
        self._height = geometry.input_shape[2]
        self._width = math.prod(geometry.input_shape[3:])

    @classmethod
    def generate_candidates(cls, geometry: ConvolutionGeometry) -> Iterator[SplitConvolution]:
        first_axis = geometry.axes[0]
        has_full_output = (
            first_axis.input_length + 2 * first_axis.padding - first_axis.dilation * (first_axis.kernel_size - 1)
            == first_axis.output_length
        )
        if first_axis.kernel_size > 1 and first_axis.stride == 1 and has_full_output:
            yield cls(geometry)

    def estimate_cost_ns(self, workload: ConvolutionWorkload) -> float:
        geometry = self._geometry
        batch_size = workload.batch_size
        channel_count = geometry.output_channels_per_group
        row_count = channel_count * len(self._first_axis_table)
        inner_size = geometry.input_channels_per_group * len(self._other_axes_table)
        line_size = self._other_axes_table.shape[1] * batch_size
        plane_size = self._height * line_size
        transpose_ns = estimate_transpose_ns(row_count * inner_size)
        cost = (
            estimate_gather_ns(inner_size * self._height * self._other_axes_table.shape[1], batch_size) + transpose_ns
        )
        window_size = inner_size * len(self._first_axis_table)
        column_count = geometry.output_shape[2] * line_size
        im2col_ns = 0.6 * estimate_elementwise_ns(window_size * column_count)
        cost += estimate_matmul_ns(channel_count, window_size, column_count) + im2col_ns
        if workload.needs_weight_gradient:
            cost += estimate_gather_ns(row_count * self._height, line_size) + estimate_elementwise_ns(
                channel_count * plane_size
            )
            cost += estimate_transposed_matmul_ns(row_count, inner_size, plane_size) + transpose_ns
        if workload.needs_input_gradient:
            term_count = inner_size * self._height * self._width
            cost += estimate_matmul_ns(inner_size, row_count, plane_size) + transpose_ns
            cost += estimate_gather_ns(term_count, batch_size) + 2 * estimate_elementwise_ns(term_count * batch_size)
        return cost

    def forward(self, x: GraphValue, weight: GraphValue, bias: GraphValue | None) -> GraphValue:
        output_shape = self._geometry.output_shape
        first_axis = self._geometry.axes[0]
        # onnxruntime's Conv slides along the first axis without leaving the CPU cache.
        image = self._gather_input_windows(x).reshape(1, -1, self._height, self._other_axes_table.shape[1] * x.shape[0])
        kernel = self._split_kernel_axes(weight).swap_axes().reshape(output_shape[1], -1, first_axis.kernel_size, 1)
        name = x.graph.add_node(
            "Conv",
            *(operand.materialise() for operand in (image, kernel, bias) if operand),
            pads=[first_axis.padding, 0] * 2,
            dilations=[first_axis.dilation, 1],
            group=self._geometry.group_count,
        )
        return to_batch_first(
            GraphValue.from_contiguous(x.graph, name, (1, *output_shape[1:3], image.shape[3])), output_shape
        )

    def build_weight_gradient(self, grad: GraphValue, x: GraphValue) -> GraphValue:
        product = matmul(self._gather_output_gradient(grad), self._gather_input_windows(x).swap_axes())
        return product.reshape(
            -1, len(self._first_axis_table), self._geometry.input_channels_per_group, len(self._other_axes_table)
        ).swap_axes(1, 2)

    def build_bias_gradient(self, grad: GraphValue) -> GraphValue:
        return to_batch_last(grad).sum(1, 2)

    def build_input_gradient(self, grad: GraphValue, weight: GraphValue) -> GraphValue:
        geometry = self._geometry
        window_count = self._other_axes_table.shape[1]
        sources = invert_index_table(self._other_axes_table, self._width)[:, None]
        kernel_indices, window_indices = np.divmod(sources, window_count)
        lines = kernel_indices * self._height + np.arange(self._height)[:, None]
        sources = np.where(sources == PADDING_INDEX, PADDING_INDEX, lines * window_count + window_indices)
        filters = (
            self._split_kernel_axes(weight)
            .swap_axes(1, 2)
            .reshape(geometry.group_count, -1, geometry.input_channels_per_group * len(self._other_axes_table))
        )
        partial_gradients = matmul(filters.swap_axes(), self._gather_output_gradient(grad)).reshape(
            geometry.input_shape[1], -1, grad.shape[0]
        )
        return to_batch_first(gather_by_table(partial_gradients, sources).sum(1), geometry.input_shape)

    def _split_kernel_axes(self, weight: GraphValue) -> GraphValue:
        """Return `weight` with shape (output channels, input channels, first kernel axis, other kernel axes)."""
        return weight.reshape(
            -1, self._geometry.input_channels_per_group, len(self._first_axis_table), len(self._other_axes_table)
        )

    def _gather_input_windows(self, x: GraphValue) -> GraphValue:
        """Return `x` with shape (groups, input channels * other kernel elements, lines * windows * batch)."""
        geometry = self._geometry
        other_axes_table = self._other_axes_table[:, None]
        line_starts = np.arange(self._height)[:, None] * self._width
        table = np.where(other_axes_table == PADDING_INDEX, PADDING_INDEX, line_starts + other_axes_table)
        return gather_by_table(to_batch_last(x), table).reshape(
            geometry.group_count, geometry.input_channels_per_group * len(self._other_axes_table), -1
        )

    def _gather_output_gradient(self, grad: GraphValue) -> GraphValue:
        """Return `grad` with shape (groups, output channels * first-axis kernel size, lines * windows * batch)."""
        geometry = self._geometry
        table = np.concatenate(
            [invert_index_table(positions[None], self._height) for positions in self._first_axis_table]
        )
        lines = to_batch_last(grad).reshape(*geometry.output_shape[1:3], -1)
        return gather_by_table(lines, table).reshape(
            geometry.group_count, geometry.output_channels_per_group * len(self._first_axis_table), -1
        )
