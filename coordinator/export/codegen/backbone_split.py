"""Splits off the backbone: the first steps of a program, whose result for a sample is constant and can be cached.

The remaining steps are the *head*. The *boundary* is the set of values that the backbone passes to the head.
"""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coordinator.export.checks.graph_verification import wrap_onnxruntime_errors
from coordinator.export.ir.graph_builder import FLOAT, GraphBuilder, GraphPort, compute_constant_name
from coordinator.export.ir.graph_value import GraphValue, concat
from coordinator.export.ir.program import BatchDependentScalar, ResultRef, TracedProgram, TracedStep
from coordinator.export.ir.symbolic_sizes import SYMBOLIC_BATCH_SIZE, Shape, evaluate_size, is_batch_dependent
from coordinator.export.operators.indexing import FILL_OPS, VIEW_OPS
from coordinator.export.operators.translator import SOURCE_OPS, find_required_steps, translate_refs
from model_runtime.backbone import BATCH_SIZE_METADATA_KEY
from model_runtime.data import Array
from model_runtime.graph_container import FEATURES_INPUT_NAME, pack_backbone_and_head
from model_runtime.sessions import open_session
from model_runtime.torch_backend.model import TorchModel

# A cache must save more than it costs to look up a sample, to hash its input and to store its features.
_MIN_OPERATION_COUNT = 200_000
_MIN_OPERATIONS_PER_BYTE = 25
_MAX_TENSOR_ELEMENTS = 2**20
"""The size limit of a backbone's largest tensor. Running it in chunks bounds its memory at any batch size."""
_VERIFICATION_BATCH_SIZE = 7
_TOLERANCE = 1e-4
_INPUT_REF = ResultRef(0)


@dataclass(frozen=True)
class BackboneSplit:
    backbone_graph: bytes
    boundary_shapes: dict[ResultRef, Shape]
    """The shapes of the values that the backbone passes to the head, in their order within `features`."""
    boundary_digests: tuple[str, ...]
    operations_per_sample: int

    def map_to_program(self, program: TracedProgram) -> BackboneSplit | None:
        """Return this split with its references mapped to `program`, or `None` if `program` lacks those values."""
        index_by_digest = {digest: index for index, digest in enumerate(_compute_step_digests(program))}
        if not index_by_digest.keys() >= set(self.boundary_digests):
            return None
        boundary = {
            ResultRef(index_by_digest[digest], ref.result_index): self.boundary_shapes[ref]
            for digest, ref in zip(self.boundary_digests, self.boundary_shapes, strict=True)
        }
        return replace(self, boundary_shapes=boundary) if len(boundary) == len(self.boundary_shapes) else None

    def build_head_inputs(self, graph: GraphBuilder) -> dict[ResultRef, GraphValue]:
        """Add the `features` input to `graph`, and return its slice for each value on the boundary."""
        feature_count = sum(math.prod(shape) // SYMBOLIC_BATCH_SIZE for shape in self.boundary_shapes.values())
        port = GraphPort(FEATURES_INPUT_NAME, (SYMBOLIC_BATCH_SIZE, feature_count), FLOAT)
        features = GraphValue.from_contiguous(graph, graph.add_input(port), port.shape)
        graph.batch_input_name = FEATURES_INPUT_NAME
        values = {}
        start = 0
        for ref, shape in self.boundary_shapes.items():
            stop = start + math.prod(shape) // SYMBOLIC_BATCH_SIZE
            batch_axis = shape.index(SYMBOLIC_BATCH_SIZE)
            sample_shape = (*shape[:batch_axis], *shape[batch_axis + 1 :])
            batch_first = features.slice(1, start, stop).reshape(SYMBOLIC_BATCH_SIZE, *sample_shape)
            values[ref] = batch_first.move_axis(0, batch_axis)
            start = stop
        return values


def split_backbone(program: TracedProgram, model: TorchModel, batch_size: int) -> BackboneSplit | None:
    """Return the backbone of `program`, or `None` if it is too cheap to cache or mixes the samples of a batch."""
    boundary = {ref: _get_shape(program, ref) for ref in _find_boundary(program, _find_cacheable_steps(program))}
    steps = [program.steps[index] for index in find_required_steps(program, boundary)]
    operation_count = evaluate_size(
        sum(_count_operations(program, step) for step in steps if not step.constant_results), 1
    )
    bytes_per_sample = 4 * sum(
        math.prod(shape) // SYMBOLIC_BATCH_SIZE for shape in (_get_shape(program, _INPUT_REF), *boundary.values())
    )
    if operation_count < max(_MIN_OPERATION_COUNT, _MIN_OPERATIONS_PER_BYTE * bytes_per_sample):
        return None
    graph = GraphBuilder(batch_size, is_portable=True)
    values = translate_refs(program, graph, boundary)
    rows = [
        value.move_axis(value.shape.index(SYMBOLIC_BATCH_SIZE), 0).reshape(SYMBOLIC_BATCH_SIZE, -1) for value in values
    ]
    features = concat(rows, 1)
    sizes = (math.prod(step.shapes[0] or ()) for step in steps)
    max_tensor_size = max(evaluate_size(size, 1) for size in sizes if is_batch_dependent(size))
    backbone = graph.serialise_model(
        {FEATURES_INPUT_NAME: features.to_port()},
        {BATCH_SIZE_METADATA_KEY: str(max(1, _MAX_TENSOR_ELEMENTS // max_tensor_size))},
    )
    with wrap_onnxruntime_errors(graph):
        if not _is_batch_independent(backbone, model.sample_batch(_VERIFICATION_BATCH_SIZE, seed=3)[0]):
            return None
    digests = _compute_step_digests(program)
    return BackboneSplit(backbone, boundary, tuple(digests[ref.step_index] for ref in boundary), operation_count)


def attach_backbone(split: BackboneSplit | None, head_graph: bytes) -> bytes:
    return pack_backbone_and_head(split.backbone_graph, head_graph) if split else head_graph


def _get_shape(program: TracedProgram, ref: ResultRef) -> Shape:
    return program.steps[ref.step_index].shapes[ref.result_index] or ()


def _compute_step_digests(program: TracedProgram) -> list[str]:
    """Return for each step a digest of the step and of all steps that it depends on."""
    digests: list[str] = []

    def resolve_refs(arg: Any) -> Any:
        if isinstance(arg, ResultRef):
            return digests[arg.step_index], arg.result_index
        return tuple(map(resolve_refs, arg)) if isinstance(arg, tuple) else arg

    for step in program.steps:
        constant_name = (
            compute_constant_name(step.constant_results[0]) if step.op == "constant" and step.constant_results else None
        )
        description = (
            step.op,
            resolve_refs(step.args),
            resolve_refs(tuple(step.kwargs.items())),
            step.shapes,
            step.types,
            constant_name,
        )
        digests.append(hashlib.sha256(repr(description).encode()).hexdigest())
    return digests


def _find_cacheable_steps(program: TracedProgram) -> set[int]:
    """Return the steps that depend only on `x` and constants, and neither reduce the batch nor pair its samples."""
    cacheable_steps = {_INPUT_REF.step_index}
    constant_steps: set[int] = set()
    for index, step in enumerate(program.steps):
        sources = {ref.step_index for ref in step.get_input_refs()}
        if step.op in SOURCE_OPS or _has_batch_dependent_scalar((*step.args, *step.kwargs.values())):
            continue
        if sources <= constant_steps:
            constant_steps.add(index)
        elif all(source in cacheable_steps or source in constant_steps for source in sources):
            size_per_sample, remainder = divmod(math.prod(step.shapes[0] or ()), SYMBOLIC_BATCH_SIZE)
            if size_per_sample and not remainder and not is_batch_dependent(size_per_sample):
                cacheable_steps.add(index)
    return cacheable_steps


def _has_batch_dependent_scalar(arg: Any) -> bool:
    return isinstance(arg, BatchDependentScalar) or (
        isinstance(arg, tuple) and any(map(_has_batch_dependent_scalar, arg))
    )


def _find_boundary(program: TracedProgram, cacheable_steps: Collection[int]) -> list[ResultRef]:
    """Return the first cacheable values that can be stored per sample, walking back from the outputs."""
    required_refs = set(program.outputs.values())
    boundary = []
    for index, step in reversed(list(enumerate(program.steps))):
        step_refs = (ResultRef(index, result_index) for result_index in range(len(step.shapes)))
        refs = [ref for ref in step_refs if ref in required_refs and ref != _INPUT_REF]
        if refs and index in cacheable_steps and all(_is_storable(program, ref) for ref in refs):
            boundary += refs
        elif refs:
            required_refs.update(step.get_input_refs())
    return boundary[::-1]


def _is_storable(program: TracedProgram, ref: ResultRef) -> bool:
    step = program.steps[ref.step_index]
    batch_dependent_sizes = [size for size in _get_shape(program, ref) if is_batch_dependent(size)]
    if step.types[ref.result_index] != FLOAT or batch_dependent_sizes != [SYMBOLIC_BATCH_SIZE]:
        return False
    if step.op in FILL_OPS:  # An example is the empty tensor that dropout fills with its mask.
        return False
    return step.op not in VIEW_OPS or not _is_view_of_storable(program, ref)


def _is_view_of_storable(program: TracedProgram, view: ResultRef) -> bool:
    """Return whether `view` covers a storable tensor. Only that tensor is stored, as it may have many views."""
    source = program.steps[view.step_index].get_input_refs()[0]
    if math.prod(_get_shape(program, source)) > math.prod(_get_shape(program, view)):
        return False
    is_view = program.steps[source.step_index].op in VIEW_OPS
    return _is_storable(program, source) or (is_view and _is_view_of_storable(program, source))


def _count_operations(program: TracedProgram, step: TracedStep) -> int:
    size = math.prod(step.shapes[0] or ())
    if step.op in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * size * _get_shape(program, step.get_input_refs()[-2])[-1]
    if step.op == "convolution":
        input_shape = _get_shape(program, step.args[0])
        weight_shape = _get_shape(program, step.args[1])
        is_transposed = step.args[6]
        return 2 * (math.prod(input_shape) if is_transposed else size) * math.prod(weight_shape[1:])
    return 0


def _is_batch_independent(backbone: bytes, x: Array) -> bool:
    """Compare batched and separate outputs. Shapes do not reveal a softmax over the batch, or a use of its size."""
    session = open_session(backbone, low_memory=True)
    batch_features = session.run(None, {"x": x})[0].astype(np.float64)
    separate_features = np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])
    return bool(np.linalg.norm(separate_features - batch_features) <= _TOLERANCE * np.linalg.norm(batch_features))
