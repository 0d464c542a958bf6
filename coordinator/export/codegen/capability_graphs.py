"""Builds and verifies the auxiliary graphs that a method's capabilities need.

The graph input `pull` is the gradient that the caller injects at the logits, and `task_share` scales the task's loss.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from coordinator.export.checks.graph_verification import raise_on_mismatch, wrap_onnxruntime_errors
from coordinator.export.codegen.backbone_split import BackboneSplit, attach_backbone
from coordinator.export.codegen.layer_inputs import record_layer_inputs
from coordinator.export.ir.graph_builder import GraphBuilder
from coordinator.export.ir.program import TRACE_BATCH_SIZES, TracedProgram, merge_traces
from coordinator.export.operators.translator import translate_program
from coordinator.export.tracing.eager_model import EagerModel
from coordinator.export.tracing.model_tracing import create_tracer
from model_runtime.auxiliary_graphs import EVAL_BATCH_SIZE, AuxiliaryGraph, AuxiliaryGraphHeader, LayerInvocation
from model_runtime.data import Array
from model_runtime.errors import ModelError
from model_runtime.graph_interface import HEADER_METADATA_KEY, get_result_output_name, get_weight_input_name
from model_runtime.sessions import open_backbone_and_head
from model_runtime.spec import Vector
from model_runtime.steering import GRAPH_NAMES_BY_CAPABILITY, Capability
from model_runtime.torch_backend.determinism import SeededRandomMode
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.outputs import copy_to_tensor, get_primary_output
from model_runtime.torch_backend.verification import NamedResults, find_mismatch, generate_verification_cases

TensorsByName = Mapping[str, Tensor]


@dataclass(frozen=True)
class _GraphDefinition:
    """Defines an auxiliary graph. `compute` is traced, and is then the reference for verification."""

    compute: Callable[[TorchModel, TensorsByName], TensorsByName]
    training: bool = False
    has_injected_gradient: bool = False
    differentiates_input: bool = False


def build_capability_graphs(
    model: EagerModel, capabilities: Collection[Capability], batch_size: int, split: BackboneSplit | None
) -> dict[str, bytes]:
    if {"steering", "input-gradient"} & set(capabilities):
        _require_logits(model)
    if "input-gradient" in capabilities and model.spec.data.input_type != "float32":
        raise ModelError(
            "This method synthesises inputs by their gradient, which tokens lack.", hint="Choose another method."
        )
    names = [name for capability in sorted(capabilities) for name in GRAPH_NAMES_BY_CAPABILITY[capability]]
    return {name: _build_graph(model, _GRAPH_DEFINITIONS[name], batch_size, split) for name in names}


def _require_logits(model: EagerModel) -> None:
    with model.use_mode(training=False):
        output = _compute_outputs(model, {"x": copy_to_tensor(model.sample_batch(TRACE_BATCH_SIZES[0], seed=0)[0])})[
            "output"
        ]
    requirement = "This method works on a classifier's logits, one for each class of a sample"
    if not model.spec.data.class_count:
        raise ModelError(f"{requirement}, and this model is no classifier.", hint="Choose another method.")
    if output.shape[1:] != (model.spec.data.class_count,):
        raise ModelError(
            f"{requirement}. This model has {model.spec.data.class_count} classes and output shape "
            f"{tuple(output.shape[1:])}.",
            hint="Give it one output for each class, or choose another method.",
        )
    if output.min() >= 0 and torch.allclose(output.sum(1), torch.ones(()), atol=1e-4):
        raise ModelError(f"{requirement}, and this model gives probabilities.", hint="Move its softmax into the loss.")


def _build_graph(
    model: EagerModel, definition: _GraphDefinition, batch_size: int, split: BackboneSplit | None
) -> bytes:
    program = merge_traces(*(_trace_graph(model, definition, size) for size in TRACE_BATCH_SIZES))
    split = None if definition.differentiates_input else split and split.map_to_program(program)
    weight_names = [get_weight_input_name(tensor.name) for tensor in model.spec.trainable]
    # The two passes of a step with an injected gradient must give equal logits, so both are lowered as for training.
    differentiated_inputs = ["x"] if definition.differentiates_input else weight_names if definition.training else []
    builder = GraphBuilder(
        batch_size if definition.training else EVAL_BATCH_SIZE, differentiated_inputs=differentiated_inputs
    )
    outputs = translate_program(program, builder, program.outputs, split.build_head_inputs(builder) if split else {})
    header = AuxiliaryGraphHeader(
        random_inputs=tuple(builder.random_input_specs),
        layer_invocations=_list_layer_invocations(model) if definition.compute is _compute_layer_inputs else (),
    )
    graph = builder.serialise_model(outputs, {HEADER_METADATA_KEY: header.model_dump_json()}, optional_inputs=["x"])
    with wrap_onnxruntime_errors(builder):
        backbone, session = open_backbone_and_head(attach_backbone(split, graph))
    runner = AuxiliaryGraph(session, model.spec, backbone)
    for weights, x, y in generate_verification_cases(model, batch_size):
        with wrap_onnxruntime_errors(builder):
            actual = _label_results(
                runner.run(runner.build_input_feed(weights, x) | _make_input_arrays(model, definition, x, y))
            )
        raise_on_mismatch(find_mismatch(model, actual, partial(_run_in_torch, definition), weights, x, y), len(x))
    return graph


def _make_input_arrays(model: TorchModel, definition: _GraphDefinition, x: Array, y: Array) -> dict[str, Array]:
    inputs = {"x": x}
    if definition.has_injected_gradient or definition.differentiates_input:
        logit_gradient = np.random.default_rng(0).standard_normal(
            (len(x), model.spec.data.class_count or 0), dtype=np.float32
        )
        inputs["pull"] = logit_gradient / len(x)
    if definition.has_injected_gradient:
        inputs |= {"y": y, "task_share": np.array(0.5, np.float32)}
    return inputs


def _make_input_tensors(model: TorchModel, definition: _GraphDefinition, x: Array, y: Array) -> TensorsByName:
    tensors = {name: copy_to_tensor(array) for name, array in _make_input_arrays(model, definition, x, y).items()}
    tensors["x"].requires_grad_(definition.differentiates_input)
    return tensors


def _trace_graph(model: EagerModel, definition: _GraphDefinition, batch_size: int) -> TracedProgram:
    inputs = _make_input_tensors(model, definition, *model.sample_batch(batch_size, seed=batch_size))
    tracer = create_tracer(model, inputs)
    with model.use_mode(training=definition.training), tracer.trace_calls():
        results = definition.compute(model, inputs)
    for name, tensor in results.items():
        tracer.add_output(name, tensor)
    return tracer.program


def _run_in_torch(definition: _GraphDefinition, model: TorchModel, weights: Vector, x: Array, y: Array) -> NamedResults:
    model.set_weights(weights)
    with model.use_mode(training=definition.training), SeededRandomMode():
        results = definition.compute(model, _make_input_tensors(model, definition, x, y))
    return _label_results({name: tensor.detach().numpy().copy() for name, tensor in results.items()})


def _label_results(results: Mapping[str, Array]) -> NamedResults:
    return {f"{name!r}, which this method needs,": value for name, value in results.items()}


def _compute_outputs(model: TorchModel, inputs: TensorsByName) -> TensorsByName:
    return {"output": get_primary_output(model.user_model.module(inputs["x"]))}


def _compute_injected_gradients(model: TorchModel, inputs: TensorsByName) -> TensorsByName:
    output, loss = model.compute_output_and_loss(inputs["x"], inputs["y"])
    gradients = model.compute_gradients(inputs["task_share"] * loss + (inputs["pull"] * output).sum())
    tensors = model.get_named_tensors()
    results = dict(zip(model.trained_tensor_names, gradients, strict=True))
    results |= {tensor.name: tensors[tensor.name] for tensor in model.spec.statistics}
    return {"loss": loss} | {get_result_output_name(name): tensor for name, tensor in results.items()}


def _compute_input_gradient(model: TorchModel, inputs: TensorsByName) -> TensorsByName:
    with torch.enable_grad():
        objective = (inputs["pull"] * _compute_outputs(model, inputs)["output"]).sum()
        (gradient,) = torch.autograd.grad(objective, inputs["x"], allow_unused=True)
    if gradient is None:
        raise ModelError(
            "This method synthesises inputs by their gradient, and no gradient reaches this model's input.",
            hint="Freeze layers with [model] freeze instead of no_grad or detach, or choose another method.",
        )
    return {"gradient": gradient}


def _compute_layer_inputs(model: TorchModel, inputs: TensorsByName) -> TensorsByName:
    return {f"inputs/{index}": tensor for index, tensor in enumerate(record_layer_inputs(model, inputs["x"]).inputs)}


def _list_layer_invocations(model: TorchModel) -> tuple[LayerInvocation, ...]:
    with model.use_mode(training=False):
        x, _ = model.sample_batch(TRACE_BATCH_SIZES[0], seed=0)
        return tuple(record_layer_inputs(model, copy_to_tensor(x)).layer_invocations)


_GRAPH_DEFINITIONS = {
    "outputs": _GraphDefinition(_compute_outputs),
    "forward": _GraphDefinition(_compute_outputs, training=True),
    "steered": _GraphDefinition(_compute_injected_gradients, training=True, has_injected_gradient=True),
    "input-gradient": _GraphDefinition(_compute_input_gradient, differentiates_input=True),
    "layer-inputs": _GraphDefinition(_compute_layer_inputs),
}
