"""Translates average pooling, interpolation, and reflection and replication padding.

Each is a fixed linear map along each axis in turn. The matrices are measured from the impulse responses of torch's
kernel, so every option has the same meaning as in torch, and the gradient applies their transposes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from coordinator.export.ir.graph_value import GraphValue, to_graph_value
from coordinator.export.ir.symbolic_sizes import Shape
from coordinator.export.operators.index_tables import (
    PADDING_INDEX,
    expand_per_axis,
    gather_by_table,
    invert_index_table,
    to_batch_first,
    to_batch_last,
)
from coordinator.export.operators.registry import OperatorCall, register_rule
from model_runtime.data import Array

_AXIS_COUNT_BY_OP = {
    **{f"{op}{axis_count}d": axis_count for op in ("avg_pool", "_adaptive_avg_pool") for axis_count in (2, 3)},
    **{f"{op}{axis_count}d": axis_count for op in ("reflection_pad", "replication_pad") for axis_count in (1, 2, 3)},
    **{
        f"{op}{axis_count}d": axis_count
        for op in ("upsample_nearest", "_upsample_nearest_exact")
        for axis_count in (1, 2, 3)
    },
    **dict.fromkeys(("upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa"), 2),
    "upsample_linear1d": 1,
    "upsample_trilinear3d": 3,
}
_PROBE_CHUNK_SIZE = 256


@dataclass(frozen=True)
class _SparseMatrix:
    """A sparse matrix: output `targets[i]` gets `weights[i]` times input `sources[i]`."""

    sources: Array
    targets: Array
    weights: Array

    def transpose(self) -> _SparseMatrix:
        return _SparseMatrix(self.targets, self.sources, self.weights)

    def apply_along_axis(self, x: GraphValue, axis: int, length: int) -> GraphValue:
        entries = invert_index_table(self.targets, length)
        weights = np.where(entries == PADDING_INDEX, 0, self.weights[entries])
        terms = gather_by_table(x, self.sources[entries], axis)
        if (weights == weights.flat[0]).all():
            total = terms.sum(axis) * float(weights.flat[0])
        else:
            broadcast_weights = weights.reshape(weights.shape + (1,) * (x.rank - axis - 1))
            total = (terms * to_graph_value(x.graph, broadcast_weights)).sum(axis)
        return total.reshape(*x.shape[:axis], length, *x.shape[axis + 1 :])


@lru_cache(maxsize=64)
def _probe_matrices(op: str, lengths: Shape, args: tuple[Any, ...]) -> list[_SparseMatrix]:
    def run_kernel(images: torch.Tensor) -> Any:
        return getattr(torch.ops.aten, op)(images[:, None], *args)[:, 0].numpy()

    # Probing one axis with the others held at 1 scales its matrix by their gain, which all but the first divide out.
    gain = run_kernel(torch.ones(1, *lengths, dtype=torch.float64)).flat[0]
    matrices = []
    for axis, length in enumerate(lengths):
        chunks = []
        for probe_indices in torch.arange(length).split(_PROBE_CHUNK_SIZE):
            impulses = (probe_indices[:, None] == torch.arange(length)).double()
            impulses = impulses.reshape(
                -1, *(length if other_axis == axis else 1 for other_axis in range(len(lengths)))
            )
            responses = np.moveaxis(run_kernel(impulses.expand(-1, *lengths).contiguous()), axis + 1, 1)
            responses = responses.reshape(*responses.shape[:2], -1)[:, :, 0] / (gain if axis else 1)
            sources, targets = np.nonzero(responses)
            chunks.append((probe_indices.numpy()[sources], targets, responses[sources, targets]))
        matrices.append(_SparseMatrix(*map(np.concatenate, zip(*chunks, strict=True))))
    return matrices


def _resample(x: GraphValue, matrices: Sequence[_SparseMatrix], shape: Shape) -> GraphValue:
    if not x.graph.is_portable:
        x = to_batch_first(to_batch_last(x), x.shape)
    for axis, matrix in enumerate(matrices, x.rank - len(matrices)):
        x = matrix.apply_along_axis(x, axis, shape[axis])
    return x


def _build_average_pool_node(
    call: OperatorCall,
    x: GraphValue,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> GraphValue | None:
    axis_count = _AXIS_COUNT_BY_OP[call.op]
    if ceil_mode or divisor or x.rank != axis_count + 2:
        return None
    name = call.graph.add_node(
        "AveragePool",
        x.materialise(),
        kernel_shape=expand_per_axis(kernel, axis_count),
        strides=expand_per_axis(stride or kernel, axis_count),
        pads=expand_per_axis(padding, axis_count) * 2,
        count_include_pad=int(count_padding),
    )
    return GraphValue.from_contiguous(call.graph, name, call.shape)


@register_rule(*_AXIS_COUNT_BY_OP)
def _translate_resampling(call: OperatorCall, x: GraphValue, *args: Any) -> GraphValue:
    if (
        call.graph.is_portable
        and call.op.startswith("avg_pool")
        and (pooled := _build_average_pool_node(call, x, *args))
    ):
        return pooled
    return _resample(x, _probe_matrices(call.op, x.shape[-_AXIS_COUNT_BY_OP[call.op] :], args), call.shape)


@register_rule(*(f"{op}_backward" for op in _AXIS_COUNT_BY_OP))
def _translate_resampling_backward(call: OperatorCall, grad: GraphValue, first_arg: Any, *args: Any) -> GraphValue:
    op = call.op.removesuffix("_backward")
    axis_count = _AXIS_COUNT_BY_OP[op]
    if "upsample" in op:
        args = (first_arg, *args[1:])  # The input's shape comes between the forward call's arguments.
    elif "adaptive" in op:
        args = (grad.shape[-axis_count:],)
    return _resample(
        grad, [matrix.transpose() for matrix in _probe_matrices(op, call.shape[-axis_count:], args)], call.shape
    )
