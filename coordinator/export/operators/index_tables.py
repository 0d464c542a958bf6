"""Represents sliding windows as index tables, and provides the batch-last layout in which gathering them is fast.

With the batch as the last axis, one position of one channel is a contiguous row, so a `Gather` copies whole rows.
"""

import math
from collections.abc import Sequence

import numpy as np

from coordinator.export.ir.graph_value import GraphValue, replace_axis_length
from coordinator.export.ir.symbolic_sizes import Shape
from model_runtime.data import Array

PADDING_INDEX = -1
"""The table entry for a position in the padding. `gather_by_table` appends a row of zeros for it to select."""


def expand_per_axis(setting: Sequence[int] | int, axis_count: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * axis_count if len(values) == 1 else values


def build_window_table(
    input_length: int, window_count: int, kernel_size: int, stride: int, padding: int, dilation: int
) -> Array:
    """Return the input position that each kernel element (row) of each window (column) reads along one axis."""
    table = np.arange(kernel_size)[:, None] * dilation + np.arange(window_count) * stride - padding
    return np.where((table >= 0) & (table < input_length), table, PADDING_INDEX)


def combine_index_tables(tables: Sequence[Array], lengths: Shape) -> Array:
    """Return the table over flattened positions, given one table for each axis and the axes' `lengths`."""
    table = np.zeros((1, 1), np.int64)
    for axis_table, length in zip(tables, lengths, strict=True):
        outer = table[:, None, :, None]
        inner = axis_table[None, :, None, :]
        table = np.where((outer == PADDING_INDEX) | (inner == PADDING_INDEX), PADDING_INDEX, outer * length + inner)
        table = table.reshape(len(outer) * len(axis_table), -1)
    return table


def invert_index_table(table: Array, length: int) -> Array:
    """Return, for each of `length` positions (column), the entries of the flattened `table` that read it."""
    entries = np.flatnonzero(table != PADDING_INDEX)
    entries = entries[np.argsort(table.flat[entries], kind="stable")]
    indices = table.flat[entries]
    occurrences = np.arange(len(entries)) - np.searchsorted(indices, indices)
    result = np.full((occurrences.max(initial=0) + 1, length), PADDING_INDEX)
    result[occurrences, indices] = entries
    return result


def gather_by_table(x: GraphValue, table: Array, axis: int = 1) -> GraphValue:
    """Gather the positions in `table` along `axis`.

    Consecutive gathers are fused, or dropped if they cancel, as those of a tiled convolution and its pooling do.
    """
    graph = x.graph
    is_contiguous = x.storage_order == tuple(range(x.rank))
    previous_gather = graph.gather_sources.get((graph.get_reshape_source(x.name), x.shape, axis))
    if is_contiguous and previous_gather:
        name, shape, indices = previous_gather
        x = GraphValue.from_contiguous(graph, name, shape, x.type)
        table = np.where(table == PADDING_INDEX, PADDING_INDEX, indices[table])
    if table.size == x.shape[axis] and np.array_equal(table.ravel(), np.arange(table.size)):
        return x.reshape(*x.shape[:axis], *table.shape, *x.shape[axis + 1 :])
    result = (x.pad(axis, 0, 1) if (table == PADDING_INDEX).any() else x).take(axis, table)
    if is_contiguous:
        key = graph.get_reshape_source(result.name), replace_axis_length(x.shape, axis, table.size), axis
        graph.gather_sources[key] = x.name, x.shape, table.ravel()
    return result


def to_batch_last(x: GraphValue) -> GraphValue:
    """Convert `x` from shape (batch, channels, ...) to a contiguous (channels, positions, batch)."""
    return x.move_axis(0, -1).to_contiguous().reshape(x.shape[1], math.prod(x.shape[2:]), x.shape[0])


def to_batch_first(rows: GraphValue, shape: Shape) -> GraphValue:
    """Undo `to_batch_last` without moving any data."""
    return rows.reshape(*shape[1:], shape[0]).move_axis(-1, 0)
