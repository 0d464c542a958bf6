"""Lowers a convolution to one matrix product over gathered patches, each of which yields a tile of outputs.

Neighbouring windows overlap, so a patch for 2x2 results of a 5x5 kernel holds 36 values where four windows hold 100.
The filters are spread into a banded matrix to match, whose zeros cost arithmetic. That is faster for few channels, as
in a first or a depthwise layer. A tile of one result is the usual im2col.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from coordinator.export.ir.graph_value import GraphValue, to_graph_value
from coordinator.export.operators.convolution_lowering import ConvolutionAxis, ConvolutionGeometry, ConvolutionWorkload
from coordinator.export.operators.cost_model import (
    estimate_elementwise_ns,
    estimate_gather_ns,
    estimate_matmul_ns,
    estimate_transpose_ns,
    estimate_transposed_matmul_ns,
)
from coordinator.export.operators.index_tables import (
    PADDING_INDEX,
    combine_index_tables,
    gather_by_table,
    invert_index_table,
    to_batch_first,
    to_batch_last,
)
from coordinator.export.operators.products import matmul
from model_runtime.data import Array

_MAX_TILE_LENGTH = 8
_MAX_PLACEMENT_SIZE = 2**14
"""The limit on the elements of the placement matrix, which is sent to devices as a constant of the graph."""


class _AxisTiling(NamedTuple):
    """The tiling of one spatial axis."""

    sources: Array
    """The input position that each offset (row) of each patch (column) reads."""
    targets: Array
    """The output position that each offset (row) of each tile (column) fills."""
    taps: Array
    """The kernel element that connects each offset of a tile (row) to each offset of its patch (column)."""
    overlap: int
    """The maximum number of patches that read one input position."""

    @classmethod
    def from_axis(cls, axis: ConvolutionAxis, tile_length: int) -> _AxisTiling:
        starts = np.arange(0, axis.output_length, tile_length)
        tile_offsets = np.arange(tile_length)[:, None]
        input_offsets = tile_offsets * axis.stride + np.arange(axis.kernel_size) * axis.dilation
        offsets = np.unique(input_offsets)
        kernel_indices = np.full((tile_length, len(offsets)), PADDING_INDEX)
        kernel_indices[tile_offsets, np.searchsorted(offsets, input_offsets)] = np.arange(axis.kernel_size)
        sources = offsets[:, None] + starts * axis.stride - axis.padding
        is_inside = (sources >= 0) & (sources < axis.input_length)
        # An offset that is always in the padding needs no column.
        is_kept = is_inside.any(1) | (tile_length == 1 or not is_inside.any())
        sources = np.where(is_inside, sources, PADDING_INDEX)[is_kept]
        targets = np.where(tile_offsets + starts < axis.output_length, tile_offsets + starts, PADDING_INDEX)
        return cls(sources, targets, kernel_indices[:, is_kept], len(invert_index_table(sources, axis.input_length)))


class TiledConvolution:
    def __init__(self, geometry: ConvolutionGeometry, tilings: tuple[_AxisTiling, ...]) -> None:
        self._geometry = geometry
        self._tilings = tilings
        self._tile_size = math.prod(len(tiling.targets) for tiling in tilings)
        self._patch_size = math.prod(len(tiling.sources) for tiling in tilings)
        self._tile_count = math.prod(tiling.targets.shape[1] for tiling in tilings)

    @classmethod
    def generate_candidates(cls, geometry: ConvolutionGeometry) -> Iterator[TiledConvolution]:
        choices = (
            [_AxisTiling.from_axis(axis, length + 1) for length in range(min(axis.output_length, _MAX_TILE_LENGTH))]
            for axis in geometry.axes
        )
        for tilings in itertools.product(*choices):
            candidate = cls(geometry, tilings)
            if (
                candidate._tile_size == 1
                or candidate._tile_size * candidate._patch_size * geometry.tap_count <= _MAX_PLACEMENT_SIZE
            ):
                yield candidate

    def estimate_cost_ns(self, workload: ConvolutionWorkload) -> float:
        geometry = self._geometry
        batch_size = workload.batch_size
        row_count = geometry.output_channels_per_group * self._tile_size
        inner_size = geometry.input_channels_per_group * self._patch_size
        column_count = self._tile_count * batch_size
        shared_ns = 0.0  # The forward pass and the weight gradient each have this cost.
        if self._tile_size > 1:
            # 2x2 pooling is common, and its windows coincide with 2x2 tiles, which saves a gather.
            is_pool_shaped = all(len(tiling.targets) == 2 for tiling in self._tilings)
            shared_ns = estimate_gather_ns(row_count * self._tile_count, batch_size) * (0.25 if is_pool_shaped else 1)
            shared_ns += estimate_matmul_ns(
                geometry.output_channels_per_group * geometry.input_channels_per_group,
                geometry.tap_count,
                self._tile_size * self._patch_size,
            )
            shared_ns += estimate_gather_ns(row_count * geometry.input_channels_per_group, self._patch_size)
        cost = (
            estimate_gather_ns(inner_size * self._tile_count, batch_size)
            + estimate_matmul_ns(row_count, inner_size, column_count)
            + shared_ns
        )
        if workload.needs_weight_gradient:
            cost += (
                estimate_transposed_matmul_ns(row_count, inner_size, column_count)
                + shared_ns
                + estimate_transpose_ns(row_count * inner_size)
            )
        if workload.needs_input_gradient:
            term_count = geometry.input_channels_per_group * math.prod(geometry.input_shape[2:])
            term_count *= math.prod(tiling.overlap for tiling in self._tilings)
            cost += estimate_matmul_ns(inner_size, row_count, column_count) + estimate_gather_ns(term_count, batch_size)
            cost += estimate_elementwise_ns(term_count * batch_size)
        return cost

    def forward(self, x: GraphValue, weight: GraphValue, bias: GraphValue | None) -> GraphValue:
        group_count = self._geometry.group_count
        output_shape = self._geometry.output_shape
        bias = bias and bias.reshape(-1, 1).expand(output_shape[1], self._tile_size).reshape(group_count, -1, 1)
        tiles = matmul(self._build_filters(weight), self._gather_patches(x), bias).reshape(
            output_shape[1], -1, output_shape[0]
        )
        return to_batch_first(
            gather_by_table(tiles, invert_index_table(self._output_table, math.prod(output_shape[2:]))), output_shape
        )

    def build_weight_gradient(self, grad: GraphValue, x: GraphValue) -> GraphValue:
        product = matmul(self._reshape_by_group(self._gather_tiles(grad)), self._gather_patches(x).swap_axes())
        if self._tile_size == 1:
            return product
        # Two simple transposes are several times faster than the equivalent single transpose.
        banded = (
            product.to_contiguous()
            .reshape(-1, self._tile_size, self._geometry.input_channels_per_group, self._patch_size)
            .swap_axes(1, 2)
        )
        return matmul(
            banded.reshape(-1, self._tile_size * self._patch_size),
            to_graph_value(x.graph, self._placement_matrix).swap_axes(),
        )

    def build_bias_gradient(self, grad: GraphValue) -> GraphValue:
        return self._gather_tiles(grad).sum(1, 2, 3)

    def build_input_gradient(self, grad: GraphValue, weight: GraphValue) -> GraphValue:
        input_shape = self._geometry.input_shape
        filters = self._build_filters(weight)
        tiles = self._gather_tiles(grad)
        sources = invert_index_table(self._input_table, math.prod(input_shape[2:]))
        if (sources == PADDING_INDEX).any() and filters.shape[2] > 2 * filters.shape[1]:
            # Appending a tile of zeros before the product avoids copying the much larger result to pad it.
            tiles = tiles.pad(2, 0, 1)
            sources = np.where(sources == PADDING_INDEX, self._tile_count, sources + sources // self._tile_count)
        partial_gradients = matmul(filters.swap_axes(), self._reshape_by_group(tiles))
        return to_batch_first(
            gather_by_table(partial_gradients.reshape(input_shape[1], -1, input_shape[0]), sources).sum(1), input_shape
        )

    @cached_property
    def _input_table(self) -> Array:
        return combine_index_tables([tiling.sources for tiling in self._tilings], self._geometry.input_shape[2:])

    @cached_property
    def _output_table(self) -> Array:
        return combine_index_tables([tiling.targets for tiling in self._tilings], self._geometry.output_shape[2:])

    @cached_property
    def _placement_matrix(self) -> Array:
        """The 0/1 matrix that places each kernel element in the band. Multiplying by it is faster than a gather."""
        kernel_indices = combine_index_tables(
            [tiling.taps for tiling in self._tilings], tuple(axis.kernel_size for axis in self._geometry.axes)
        )
        return np.asarray(np.arange(self._geometry.tap_count)[:, None] == kernel_indices.ravel())

    def _build_filters(self, weight: GraphValue) -> GraphValue:
        """Return `weight` with shape (groups, output channels * tile size, input channels * patch size)."""
        geometry = self._geometry
        if self._tile_size > 1:
            banded = matmul(
                weight.reshape(-1, geometry.tap_count), to_graph_value(weight.graph, self._placement_matrix)
            )
            weight = banded.reshape(-1, geometry.input_channels_per_group, self._tile_size, self._patch_size).swap_axes(
                1, 2
            )
        return weight.reshape(geometry.group_count, geometry.output_channels_per_group * self._tile_size, -1)

    def _gather_patches(self, x: GraphValue) -> GraphValue:
        return self._reshape_by_group(gather_by_table(to_batch_last(x), self._input_table))

    def _gather_tiles(self, grad: GraphValue) -> GraphValue:
        return gather_by_table(to_batch_last(grad), self._output_table)

    def _reshape_by_group(self, value: GraphValue) -> GraphValue:
        """Reshape `value` from (channels, offsets, tiles, batch) to (groups, channels * offsets, tiles * batch)."""
        return value.reshape(self._geometry.group_count, -1, math.prod(value.shape[2:]))
