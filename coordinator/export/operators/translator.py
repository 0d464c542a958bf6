"""Translates a `TracedProgram` to an ONNX graph."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from coordinator.export.ir.graph_builder import FLOAT, GraphBuilder, GraphPort
from coordinator.export.ir.graph_value import GraphValue, apply_elementwise, to_graph_value
from coordinator.export.ir.program import (
    BatchDependentScalar,
    ResultRef,
    TracedProgram,
    TracedStep,
    make_translation_error,
)
from coordinator.export.ir.symbolic_sizes import SYMBOLIC_BATCH_SIZE
from coordinator.export.operators import arithmetic, convolution, indexing, pooling, reductions, resampling  # noqa: F401
from coordinator.export.operators.registry import TRANSLATION_RULES, OperatorCall, UnsupportedOperatorError

__all__ = ["SOURCE_OPS", "TRANSLATION_RULES", "find_required_steps", "translate_program", "translate_refs"]

SOURCE_OPS = ("input", "rand", "randn")
# Folding these to constants would duplicate a frozen tensor, or store one number many times.
_UNFOLDED_OPS = {*indexing.VIEW_OPS, *indexing.FILL_OPS}


def translate_program(
    program: TracedProgram,
    graph: GraphBuilder,
    output_names: Collection[str],
    precomputed_values: Mapping[ResultRef, GraphValue] = {},
) -> dict[str, GraphPort]:
    """Add the nodes that compute `output_names` as float32. `precomputed_values` are not computed again."""
    output_refs = [program.outputs[name] for name in output_names]
    # Unused random numbers are still drawn, so that the graph and torch can share one stream.
    source_refs = [ResultRef(index) for index, step in enumerate(program.steps) if step.op in SOURCE_OPS]
    values = translate_refs(program, graph, output_refs + source_refs, precomputed_values)
    return {name: value.cast(FLOAT).to_port() for name, value in zip(output_names, values, strict=False)}


def translate_refs(
    program: TracedProgram,
    graph: GraphBuilder,
    requested_refs: Collection[ResultRef],
    precomputed_values: Mapping[ResultRef, GraphValue] = {},
) -> list[GraphValue]:
    results: dict[int, list[GraphValue]] = {}

    def resolve_argument(arg: Any) -> Any:
        if isinstance(arg, ResultRef):
            return precomputed_values[arg] if arg in precomputed_values else results[arg.step_index][arg.result_index]
        if isinstance(arg, BatchDependentScalar):
            batch_size = to_graph_value(graph, SYMBOLIC_BATCH_SIZE)
            return apply_elementwise("Pow", batch_size + arg.shift, arg.power) * arg.factor
        return tuple(map(resolve_argument, arg)) if isinstance(arg, tuple) else arg

    for index in find_required_steps(program, requested_refs, precomputed_values):
        step = program.steps[index]
        graph.source_location = step.source_location
        if step.constant_results and _is_folded_to_constant(step):
            results[index] = [
                to_graph_value(graph, array, element_type or FLOAT)
                for array, element_type in zip(step.constant_results, step.types, strict=True)
            ]
            continue
        try:
            args = resolve_argument(step.args)
            kwargs = {key: resolve_argument(value) for key, value in step.kwargs.items()}
            results[index] = _translate_step(graph, step, args, kwargs)
        except UnsupportedOperatorError as error:
            raise make_translation_error(step.source_location, str(error)) from None
        except (TypeError, ValueError, OverflowError) as error:  # A rule may not cover every overload of its operator.
            raise make_translation_error(step.source_location, f"a form of the operation {step.op}") from error
    return list(map(resolve_argument, requested_refs))


def _is_folded_to_constant(step: TracedStep) -> bool:
    return step.constant_results is not None and step.op not in _UNFOLDED_OPS


def find_required_steps(
    program: TracedProgram, requested_refs: Collection[ResultRef], precomputed_refs: Collection[ResultRef] = ()
) -> list[int]:
    required_steps = {ref.step_index for ref in requested_refs if ref not in precomputed_refs}
    for index, step in reversed(list(enumerate(program.steps))):
        if index in required_steps and not _is_folded_to_constant(step):
            required_steps.update(ref.step_index for ref in step.get_input_refs() if ref not in precomputed_refs)
    return sorted(required_steps)


def _translate_step(
    graph: GraphBuilder, step: TracedStep, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[GraphValue]:
    if step.op not in TRANSLATION_RULES:
        raise UnsupportedOperatorError(f"the operation {step.op}")
    call = OperatorCall(graph, step.op, step.shapes[0] or (), step.types[0] or FLOAT)
    result = TRANSLATION_RULES[step.op](call, *args, **kwargs)
    values = list(result) if isinstance(result, tuple) else [result]
    for result_index, value in enumerate(values):
        shape = step.shapes[result_index]
        element_type = step.types[result_index]
        if value is not None and shape is not None and element_type is not None:
            if value.size != math.prod(shape):
                raise UnsupportedOperatorError(f"{step.op} with a result whose size does not follow the batch size")
            values[result_index] = value.reshape(*shape).cast(element_type)
    return values
