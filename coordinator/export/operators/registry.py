"""Holds the rules that translate ATen calls to ONNX nodes. The modules that `translator` imports register them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from coordinator.export.ir.graph_builder import GraphBuilder
from coordinator.export.ir.graph_value import GraphValue, Operand, to_graph_value
from coordinator.export.ir.symbolic_sizes import Shape
from model_runtime.data import Array


class UnsupportedOperatorError(Exception):
    """A rule does not cover this use of its operator. The text completes the sentence "The layer uses ..."."""


@dataclass(frozen=True)
class OperatorCall:
    """The call being translated, with the shape and type that torch gave its first result."""

    graph: GraphBuilder
    op: str
    shape: Shape
    type: int

    def cast_to_result_type(self, operand: Operand | Array) -> GraphValue:
        """Convert `operand` to the element type of the result, as torch's type promotion does."""
        return to_graph_value(self.graph, operand, self.type)


TRANSLATION_RULES: dict[str, Callable[..., Any]] = {}
"""A rule takes an `OperatorCall` and the call's arguments. Its results are reshaped and cast to match torch's."""


def register_rule[Rule: Callable[..., Any]](*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        TRANSLATION_RULES.update(dict.fromkeys(ops, function))
        return function

    return register
