"""Represents a model's computation as a list of side-effect-free ATen calls, for any batch size.

Two traces at different batch sizes are compared, and the numbers that differ are fitted as functions of the batch size.
Verification then checks the result at other batch sizes.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coordinator.export.ir.symbolic_sizes import SYMBOLIC_BATCH_SIZE, Shape
from model_runtime.data import Array
from model_runtime.errors import ModelError

TRACE_BATCH_SIZES = (3, 5)


@dataclass(frozen=True)
class ResultRef:
    """A reference to one result of an earlier step."""

    step_index: int
    result_index: int = 0


@dataclass(frozen=True)
class BatchDependentScalar:
    """The number `factor * (batch_size + shift) ** power`."""

    factor: float
    power: float
    shift: float = 0.0


@dataclass(frozen=True)
class TracedStep:
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shapes: tuple[Shape | None, ...]
    types: tuple[int | None, ...]
    source_location: str
    """The layer and the line that made the call, for error messages."""
    constant_results: tuple[Array, ...] | None = None
    """The results, if they depend on no input of the graph."""

    def get_input_refs(self) -> list[ResultRef]:
        arguments = (*self.args, *self.kwargs.values())
        items = (item for arg in arguments for item in (arg if isinstance(arg, tuple) else (arg,)))
        return [item for item in items if isinstance(item, ResultRef)]


@dataclass
class TracedProgram:
    steps: list[TracedStep] = field(default_factory=list)
    outputs: dict[str, ResultRef] = field(default_factory=dict)


def make_export_error(source_location: str, reason: str, *, hint: str) -> ModelError:
    return ModelError(f"The model cannot be exported: {source_location} {reason}", hint=hint)


def make_translation_error(source_location: str, unsupported_feature: str) -> ModelError:
    return make_export_error(
        source_location,
        f"uses {unsupported_feature}, which Covey cannot translate.",
        hint="Build that part from other operations.",
    )


def merge_traces(first: TracedProgram, second: TracedProgram) -> TracedProgram:
    """Merge the traces made at the two `TRACE_BATCH_SIZES` into a program for any batch size."""
    steps: list[TracedStep] = []
    for first_step, second_step in zip(first.steps, second.steps, strict=False):
        try:
            steps.append(_merge_steps(first_step, second_step, steps))
        except ValueError:
            raise _make_batch_dependence_error(second_step) from None
    if len(first.steps) != len(second.steps) or first.outputs != second.outputs:
        raise _make_batch_dependence_error(steps[-1])
    return TracedProgram(steps, first.outputs)


def _make_batch_dependence_error(step: TracedStep) -> ModelError:
    return make_export_error(
        step.source_location,
        "runs different operations from one batch to the next, but a graph is one fixed sequence of tensor operations.",
        hint="Remove loops over the batch, Python or NumPy computations on the data, and state that is not a "
        "registered buffer. Recurrent layers need batch_first=True.",
    )


def _merge_steps(first: TracedStep, second: TracedStep, earlier_steps: list[TracedStep]) -> TracedStep:
    if (first.op, first.types, list(first.kwargs)) != (second.op, second.types, list(second.kwargs)):
        raise ValueError
    args = _fit_to_batch_size(first.args, second.args)
    shapes = _fit_to_batch_size(first.shapes, second.shapes)
    kwargs = {key: _fit_to_batch_size(value, second.kwargs[key]) for key, value in first.kwargs.items()}
    if first.op == "constant" and first.constant_results and second.constant_results:
        a = first.constant_results[0]
        b = second.constant_results[0]
        if not np.array_equal(a, b, equal_nan=True):  # As for `torch.tensor(len(x))`. `item` rejects a non-scalar.
            return replace(
                first, op="full", args=(a.shape, _fit_to_batch_size(a.item(), b.item())), constant_results=None
            )
    is_batch_independent = (args, shapes, kwargs) == (first.args, first.shapes, first.kwargs)
    has_constant_inputs = all(earlier_steps[ref.step_index].constant_results for ref in first.get_input_refs())
    constant_results = first.constant_results if is_batch_independent and has_constant_inputs else None
    return replace(first, args=args, kwargs=kwargs, shapes=shapes, constant_results=constant_results)


def _fit_to_batch_size(a: Any, b: Any) -> Any:
    """Return the function of the batch size that is `a` and `b` at `TRACE_BATCH_SIZES`, or raise `ValueError`."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return tuple(_fit_to_batch_size(*pair) for pair in zip(a, b, strict=True))
    if a == b or (a != a and b != b):  # NaN differs from itself.
        return a
    small_batch, large_batch = TRACE_BATCH_SIZES
    if type(a) is type(b) is int:
        if a * large_batch**2 == b * small_batch**2:
            return a // small_batch**2 * SYMBOLIC_BATCH_SIZE**2
        slope, remainder = divmod(b - a, large_batch - small_batch)
        if not remainder:
            return a + slope * (SYMBOLIC_BATCH_SIZE - small_batch)
    if type(a) is type(b) is float:
        for power in (1, -1, 2, -2, 0.5, -0.5):
            if math.isclose(a / small_batch**power, b / large_batch**power, rel_tol=1e-6):
                return BatchDependentScalar(a / small_batch**power, power)
        if a * b > 0:  # As in `len(x) - 1`, and the divisor of a variance.
            power = 1 if abs(b) > abs(a) else -1
            shift = (large_batch - small_batch) / ((b / a) ** power - 1) - small_batch
            if any(math.isclose(number, round(number), rel_tol=1e-6) for number in (shift, 1 / shift)):
                return BatchDependentScalar(a / (small_batch + shift) ** power, power, shift)
    raise ValueError
