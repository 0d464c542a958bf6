"""Defines the interface and the geometry that all lowerings of a convolution to matrix products share."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from coordinator.export.ir.graph_value import GraphValue
from coordinator.export.ir.symbolic_sizes import Shape


class ConvolutionAxis(NamedTuple):
    """The geometry of one spatial axis, in the order of the parameters of `build_window_table`."""

    input_length: int
    output_length: int
    kernel_size: int
    stride: int
    padding: int
    dilation: int


@dataclass(frozen=True)
class ConvolutionGeometry:
    """The geometry of a convolution. A transposed convolution is lowered as the input gradient of one."""

    input_shape: Shape
    output_shape: Shape
    axes: tuple[ConvolutionAxis, ...]
    group_count: int

    @property
    def input_channels_per_group(self) -> int:
        return self.input_shape[1] // self.group_count

    @property
    def output_channels_per_group(self) -> int:
        return self.output_shape[1] // self.group_count

    @property
    def tap_count(self) -> int:
        """The number of elements in the kernel's spatial window, such as 25 for a 5x5 kernel."""
        return math.prod(axis.kernel_size for axis in self.axes)


class ConvolutionWorkload(NamedTuple):
    """The batch size of a convolution, and the gradients that the graph needs from it."""

    batch_size: int
    needs_weight_gradient: bool
    needs_input_gradient: bool


class ConvolutionLowering(Protocol):
    def estimate_cost_ns(self, workload: ConvolutionWorkload) -> float:
        """Return the estimated time for one group, in nanoseconds."""

    def forward(self, x: GraphValue, weight: GraphValue, bias: GraphValue | None) -> GraphValue: ...

    def build_weight_gradient(self, grad: GraphValue, x: GraphValue) -> GraphValue: ...

    def build_bias_gradient(self, grad: GraphValue) -> GraphValue: ...

    def build_input_gradient(self, grad: GraphValue, weight: GraphValue) -> GraphValue: ...
