"""Traces a model at two batch sizes, to get a program for any batch size."""

from collections.abc import Mapping

from torch import Tensor

from coordinator.export.ir.program import TRACE_BATCH_SIZES, TracedProgram, merge_traces
from coordinator.export.tracing.eager_model import EagerModel, make_parameter_mutation_error
from coordinator.export.tracing.tracer import AtenTracer
from model_runtime.graph_interface import get_result_output_name, get_weight_input_name
from model_runtime.torch_backend.outputs import copy_to_tensor


def trace_model(model: EagerModel, *, training: bool) -> TracedProgram:
    """Return the program of a training or evaluation step. Its first step is the input `x`."""
    return merge_traces(*(_trace_batch(model, size, training=training) for size in TRACE_BATCH_SIZES))


def create_tracer(model: EagerModel, inputs: Mapping[str, Tensor]) -> AtenTracer:
    """Reset `model` to its initial weights, and return a tracer whose inputs are `inputs` and those weights."""
    model.set_weights(model.initial_weights)
    tracer = AtenTracer(model.user_model)
    tensors = model.get_named_tensors()
    weights = {
        get_weight_input_name(tensor.name): tensors[tensor.name]
        for tensor in model.spec.trainable + model.spec.statistics
    }
    for name, tensor in {**inputs, **weights}.items():
        tracer.add_input(name, tensor)
    return tracer


def _trace_batch(model: EagerModel, batch_size: int, *, training: bool) -> TracedProgram:
    x, y = map(copy_to_tensor, model.sample_batch(batch_size, seed=batch_size))
    tracer = create_tracer(model, {"x": x, "y": y})
    tensors = model.get_named_tensors()
    parameter_refs = {tensor.name: tracer.get_ref(tensors[tensor.name]) for tensor in model.spec.trainable}
    with model.use_mode(training=training), tracer.trace_calls():
        output, loss = model.compute_output_and_loss(x, y)
        gradients = model.compute_gradients(loss) if training else ()
    tracer.add_output("loss", loss)
    if not training:
        tracer.add_output("output", output)
        return tracer.program
    tensors = model.get_named_tensors()
    for (name, ref), gradient in zip(parameter_refs.items(), gradients, strict=True):
        if tracer.get_ref(tensors[name]) != ref:
            raise make_parameter_mutation_error(model.describe_tensor_layer(name), name)
        tracer.add_output(get_result_output_name(name), gradient)
    for tensor in model.spec.statistics:
        tracer.add_output(get_result_output_name(tensor.name), tensors[tensor.name])
    return tracer.program
