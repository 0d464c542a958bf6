"""Builds an ONNX graph, with common subexpression elimination and dead code elimination."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from coordinator.export.ir.symbolic_sizes import (
    SYMBOLIC_BATCH_SIZE,
    Shape,
    get_polynomial_coefficients,
    is_batch_dependent,
)
from model_runtime.data import Array
from model_runtime.graph_interface import Distribution, RandomInputSpec

FLOAT = onnx.TensorProto.FLOAT
INT = onnx.TensorProto.INT64
BOOL = onnx.TensorProto.BOOL
NUMPY_TYPES: dict[int, Any] = {FLOAT: np.float32, INT: np.int64, BOOL: np.bool_}
# onnxruntime 1.23 supports both versions.
_OPSET_VERSION = 18
_IR_VERSION = 8
_DOMAIN_BY_OP = {"FusedMatMul": "com.microsoft"}


@dataclass(frozen=True)
class GraphPort:
    """An input or output of a graph."""

    name: str
    shape: Shape
    type: int


@dataclass(frozen=True)
class _GraphNode:
    op: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


class GraphBuilder:
    def __init__(
        self,
        batch_size: int,
        *,
        is_portable: bool = False,
        generates_random_values: bool = False,
        differentiated_inputs: Iterable[str] = (),
    ) -> None:
        """`differentiated_inputs` names the inputs whose gradients the graph will compute."""
        self.batch_size = batch_size
        self.is_portable = is_portable
        """Whether to emit the operators that other tools expect, instead of the fastest ones."""
        self._generates_random_values = generates_random_values  # If false, random numbers are inputs of the graph.
        self.random_input_specs: list[RandomInputSpec] = []
        self.batch_input_name = "x"
        """The input whose first axis gives the batch size."""
        self.source_location = ""
        """The location in the user's model to which the next nodes are attributed."""
        self.gather_sources: dict[tuple[str, Shape, int], tuple[str, Shape, Array]] = {}
        """Maps a gather's result name, shape and axis to its source's name and shape, and the gathered indices."""
        self._names_with_gradient = set(differentiated_inputs)
        self._source_locations: dict[str, str] = {}
        self._inputs: list[GraphPort] = []
        self._nodes: dict[_GraphNode, str] = {}
        self._second_outputs: dict[str, str] = {}
        self._constants: dict[str, Array] = {}
        self._reshape_sources: dict[str, tuple[str, Shape]] = {}

    def add_input(self, port: GraphPort) -> str:
        self._inputs.append(port)
        return port.name

    def add_random_tensor(self, distribution: Distribution, element_count: int) -> str:
        spec = RandomInputSpec(
            name=f"noise/{len(self.random_input_specs)}",
            distribution=distribution,
            length_coefficients=get_polynomial_coefficients(element_count),
        )
        self.random_input_specs.append(spec)
        if self._generates_random_values:
            template = self.add_node("ConstantOfShape", self.add_size_vector([element_count]))
            return self.add_node(
                f"Random{distribution.title()}Like", template, seed=float(len(self.random_input_specs))
            )
        return self.add_input(GraphPort(spec.name, (element_count,), FLOAT))

    def add_node(self, op: str, *inputs: str, **attributes: Any) -> str:
        hashable_attributes = tuple(
            (key, tuple(value) if isinstance(value, list) else value) for key, value in attributes.items()
        )
        name = self._nodes.setdefault(_GraphNode(op, inputs, hashable_attributes), f"{op.lower()}_{len(self._nodes)}")
        self._source_locations.setdefault(name, self.source_location)
        if not self._names_with_gradient.isdisjoint(inputs):
            self._names_with_gradient.add(name)
        return name

    def has_gradient(self, name: str) -> bool:
        """Return whether the backward pass is likely to reach the value `name`."""
        return name in self._names_with_gradient

    def find_source_location(self, error_message: str) -> str:
        """Return the source location of the last node that `error_message` names, since it also names inputs."""
        identifiers = set(re.findall(r"\w+", error_message))
        return next(
            (location for name, location in reversed(self._source_locations.items()) if name in identifiers),
            "the model",
        )

    def add_node_with_two_outputs(self, op: str, *inputs: str, **attributes: Any) -> tuple[str, str]:
        name = self.add_node(op, *inputs, **attributes)
        return name, self._second_outputs.setdefault(name, f"{name}_second")

    def add_constant(self, array: Array) -> str:
        name = compute_constant_name(array)
        self._constants[name] = array
        return name

    def add_size_vector(self, values: Sequence[int]) -> str:
        """Add a vector of `values`. Those that depend on the batch size are computed from the shape of an input."""
        if not any(map(is_batch_dependent, values)):
            return self.add_constant(np.array(values, np.int64))
        polynomials = [get_polynomial_coefficients(value) for value in values]
        batch_size = self.add_node("Shape", self.batch_input_name, end=1)
        result = ""
        for power in reversed(range(max(map(len, polynomials)))):  # Horner's rule
            factors = [coefficients[power] if power < len(coefficients) else 0 for coefficients in polynomials]
            if not result:
                result = self.add_size_vector(factors)
                continue
            result = self.add_node("Mul", result, batch_size)
            if any(factors):
                result = self.add_node("Add", result, self.add_size_vector(factors))
        return result

    def get_reshape_source(self, name: str) -> str:
        return self._reshape_sources[name][0] if name in self._reshape_sources else name

    def reshape(self, name: str, old_shape: Shape, new_shape: Shape) -> str:
        name, old_shape = self._reshape_sources.get(name, (name, old_shape))
        if old_shape == new_shape:
            return name
        if sum(map(is_batch_dependent, new_shape)) == 1 and 0 not in new_shape:
            sizes = [-1 if is_batch_dependent(size) else size for size in new_shape]
            result = self.add_node("Reshape", name, self.add_size_vector(sizes))
        else:
            result = self.add_node("Reshape", name, self.add_size_vector(new_shape), allowzero=1)
        self._reshape_sources[result] = (name, old_shape)
        return result

    def serialise_model(
        self,
        outputs: Mapping[str, GraphPort],
        metadata: Mapping[str, str] | None = None,
        optional_inputs: Sequence[str] = (),
        retained_constants: Sequence[Array] = (),
    ) -> bytes:
        """Return the ONNX model. Unused `optional_inputs` are omitted, and `retained_constants` are always kept."""
        required_names = {port.name for port in outputs.values()} | set(map(self.add_constant, retained_constants))
        live_nodes = []
        for node, name in reversed(self._nodes.items()):
            if name in required_names or self._second_outputs.get(name) in required_names:
                required_names.update(node.inputs)
                live_nodes.append((node, name))
        # A node writes directly to an output buffer where possible. Otherwise an Identity node copies its value.
        computed_names = {name for _, name in live_nodes}
        output_names = {port.name: output_name for output_name, port in outputs.items() if port.name in computed_names}
        live_nodes.reverse()
        live_nodes += [
            (_GraphNode("Identity", (port.name,), ()), output_name)
            for output_name, port in outputs.items()
            if output_names.get(port.name) != output_name
        ]
        nodes = [
            helper.make_node(
                node.op,
                [output_names.get(source, source) for source in node.inputs],
                [output_names.get(name, name), *filter(None, [self._second_outputs.get(name)])],
                name=name,
                domain=_DOMAIN_BY_OP.get(node.op),
                **dict(node.attributes),
            )
            for node, name in live_nodes
        ]
        graph = helper.make_graph(
            nodes,
            "covey",
            [
                _make_value_info(port.name, port)
                for port in self._inputs
                if port.name in required_names or port.name not in optional_inputs
            ],
            [_make_value_info(output_name, port) for output_name, port in outputs.items()],
            [
                onnx.numpy_helper.from_array(array, name)
                for name, array in self._constants.items()
                if name in required_names
            ],
        )
        opsets = {"": _OPSET_VERSION} | {node.domain: 1 for node in nodes if node.domain}
        model = helper.make_model(
            graph,
            producer_name="covey",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        helper.set_model_props(model, dict(metadata or {}))
        return bytes(model.SerializeToString())


def compute_constant_name(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
    return f"constant_{digest[:16]}"


def _make_value_info(output_name: str, port: GraphPort) -> onnx.ValueInfoProto:
    shape = [
        "batch" if size == SYMBOLIC_BATCH_SIZE else None if is_batch_dependent(size) else size for size in port.shape
    ]
    return helper.make_tensor_value_info(output_name, port.type, shape)
