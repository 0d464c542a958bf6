"""Builds and verifies a model's training, evaluation and inference graphs."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from coordinator.export.checks.graph_verification import verify_evaluation_graph, verify_training_graph
from coordinator.export.codegen.backbone_split import BackboneSplit, attach_backbone, split_backbone
from coordinator.export.ir.graph_builder import GraphBuilder, compute_constant_name
from coordinator.export.ir.program import TracedProgram
from coordinator.export.operators.translator import translate_program
from coordinator.export.request import ExportRequest
from coordinator.export.tracing.eager_model import EagerModel
from coordinator.export.tracing.model_tracing import trace_model
from coordinator.export.tracing.tracer import convert_to_array
from model_runtime import evaluator
from model_runtime.data import Array
from model_runtime.graph_container import read_initializers
from model_runtime.graph_interface import (
    FROZEN_METADATA_KEY,
    HEADER_METADATA_KEY,
    SEED_METADATA_KEY,
    FrozenLayerMetadata,
    GraphHeader,
    get_weight_input_name,
)
from model_runtime.torch_backend.model_loader import open_user_model


def build_training_graph(
    model: EagerModel, request: ExportRequest, loaded_tensor_ids: Collection[int], frozen_layers: tuple[str, ...]
) -> tuple[bytes, BackboneSplit | None]:
    """Return the training graph and its backbone. `loaded_tensor_ids` identifies tensors from `[model] weights`."""
    program = trace_model(model, training=True)
    split = split_backbone(program, model, request.batch_size)
    builder = GraphBuilder(
        request.batch_size,
        differentiated_inputs=[get_weight_input_name(tensor.name) for tensor in model.spec.trainable],
    )
    outputs = translate_program(program, builder, program.outputs, split.build_head_inputs(builder) if split else {})
    weight_names = {tensor.name for tensor in model.spec.trainable + model.spec.statistics}
    frozen_tensors = {name: tensor for name, tensor in model.get_named_tensors().items() if name not in weight_names}
    metadata = {
        HEADER_METADATA_KEY: GraphHeader(
            spec=model.spec, random_inputs=tuple(builder.random_input_specs)
        ).model_dump_json()
    }
    built_tensors = {name: tensor for name, tensor in frozen_tensors.items() if id(tensor) not in loaded_tensor_ids}
    if request.seed and _depends_on_seed(model, built_tensors):
        metadata[SEED_METADATA_KEY] = str(request.seed)
    loaded_values = _select_used_tensors(
        program, {name: tensor for name, tensor in frozen_tensors.items() if id(tensor) in loaded_tensor_ids}
    )
    frozen_entries = {name: (compute_constant_name(value), str(value.dtype)) for name, value in loaded_values.items()}
    if frozen_layers or frozen_entries:
        metadata[FROZEN_METADATA_KEY] = FrozenLayerMetadata(
            layers=frozen_layers, tensors=frozen_entries
        ).model_dump_json()
    # Nearly all loaded tensors are already constants of the backbone or the head. The rest, such as those of weight
    # norm, were removed by constant folding.
    backbone_constants = read_initializers(split.backbone_graph) if split else {}
    retained_constants = [
        value for name, value in loaded_values.items() if frozen_entries[name][0] not in backbone_constants
    ]
    graph = attach_backbone(
        split, builder.serialise_model(outputs, metadata, ["x"] if split else [], retained_constants)
    )
    verify_training_graph(model, graph, builder)
    return graph, split


def build_evaluation_graphs(
    model: EagerModel, batch_size: int, training_split: BackboneSplit | None
) -> tuple[bytes, bytes]:
    """Return the evaluation graph, which computes output and loss, and the portable inference graph for users."""
    program = trace_model(model, training=False)
    # Without dropout the backbone could be longer, but a device would then hold two backbones and two caches.
    split = (training_split and training_split.map_to_program(program)) or split_backbone(program, model, batch_size)
    return (
        _build_evaluation_graph(model, program, split, batch_size, is_portable=False),
        _build_evaluation_graph(model, program, None, batch_size, is_portable=True),
    )


def _build_evaluation_graph(
    model: EagerModel, program: TracedProgram, split: BackboneSplit | None, batch_size: int, *, is_portable: bool
) -> bytes:
    def serialise_graph(builder: GraphBuilder) -> bytes:
        head_inputs = split.build_head_inputs(builder) if split else {}
        outputs = translate_program(program, builder, ["output"] if is_portable else ["output", "loss"], head_inputs)
        optional_inputs = ["y"] if is_portable else ["x"] if split else []
        return attach_backbone(split, builder.serialise_model(outputs, optional_inputs=optional_inputs))

    builder = GraphBuilder(evaluator.EVAL_BATCH_SIZE, is_portable=is_portable)
    graph = serialise_graph(builder)
    verify_evaluation_graph(model, graph, builder, batch_size)
    if not builder.random_input_specs:
        return graph
    # The model samples in eval mode, as a variational autoencoder does. Only verification passes noise as an input.
    return serialise_graph(
        GraphBuilder(evaluator.EVAL_BATCH_SIZE, is_portable=is_portable, generates_random_values=True)
    )


def _select_used_tensors(program: TracedProgram, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    if not tensors:
        return {}
    used_constant_names = {
        compute_constant_name(step.constant_results[0])
        for step in program.steps
        if step.op == "constant" and step.constant_results
    }
    values = {name: convert_to_array(tensor, copy=False) for name, tensor in tensors.items()}
    return {name: value for name, value in values.items() if compute_constant_name(value) in used_constant_names}


def _depends_on_seed(model: EagerModel, tensors: Mapping[str, Tensor]) -> bool:
    """Return whether `tensors` differ under seed 0, which a torch trainer assumes unless the graph records a seed."""
    if not tensors:
        return False
    with open_user_model(model.user_model.file, seed=0) as default_model:
        default_tensors = {
            **dict(default_model.module.named_parameters()),
            **dict(default_model.module.named_buffers()),
        }
    return any(
        name not in default_tensors
        or torch.nn.parameter.is_lazy(default_tensors[name])
        or not torch.equal(default_tensors[name], tensor)
        for name, tensor in tensors.items()
    )
