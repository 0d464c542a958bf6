"""Verifies the exported graphs against eager torch, and names the layer that causes a mismatch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from coordinator.export.ir.graph_builder import GraphBuilder
from coordinator.export.ir.program import make_translation_error
from model_runtime.data import Array
from model_runtime.errors import ModelError
from model_runtime.graph_container import FEATURES_INPUT_NAME
from model_runtime.graph_interface import build_weight_feed, sample_random_inputs
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.sessions import open_backbone_and_head
from model_runtime.spec import Vector
from model_runtime.torch_backend.determinism import SeededRandomMode
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.outputs import copy_to_tensor
from model_runtime.torch_backend.verification import (
    NamedResults,
    find_mismatch,
    generate_verification_cases,
    run_graph_training_step,
    run_torch_training_step,
)


def verify_training_graph(model: TorchModel, graph: bytes, builder: GraphBuilder) -> None:
    with wrap_onnxruntime_errors(builder):
        trainer = GraphTrainer(graph)
    for weights, x, y in generate_verification_cases(model, builder.batch_size):
        with wrap_onnxruntime_errors(builder):
            actual = run_graph_training_step(model, trainer, weights, x, y)
        raise_on_mismatch(find_mismatch(model, actual, run_torch_training_step, weights, x, y), len(x))


def verify_evaluation_graph(model: TorchModel, graph: bytes, builder: GraphBuilder, batch_size: int) -> None:
    with wrap_onnxruntime_errors(builder):
        backbone, session = open_backbone_and_head(graph)
    for weights, x, y in generate_verification_cases(model, batch_size):
        feed = {"x": x, "y": y} | sample_random_inputs(builder.random_input_specs, len(x), np.random.default_rng(0))
        feed |= build_weight_feed(model.spec, weights)
        with wrap_onnxruntime_errors(builder):
            if backbone:
                feed[FEATURES_INPUT_NAME] = backbone.get_features(x)
            results = session.run(None, {port.name: feed[port.name] for port in session.get_inputs()})
        actual = {
            f"the {port.name} in eval mode": value for port, value in zip(session.get_outputs(), results, strict=True)
        }
        raise_on_mismatch(find_mismatch(model, actual, _evaluate_in_torch, weights, x, y), len(x))


@contextmanager
def wrap_onnxruntime_errors(builder: GraphBuilder) -> Iterator[None]:
    """Convert an exception of onnxruntime to a `ModelError` that names the layer of the rejected node."""
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions share no narrower base.
        cause = str(error.__cause__ or error)
        raise make_translation_error(
            builder.find_source_location(cause), f"something that onnxruntime rejects ({cause[:300]})"
        ) from error


def _evaluate_in_torch(model: TorchModel, weights: Vector, x: Array, y: Array) -> NamedResults:
    model.set_weights(weights)
    with model.use_mode(training=False), SeededRandomMode():
        output, loss = model.compute_output_and_loss(copy_to_tensor(x), copy_to_tensor(y))
    return {"the output in eval mode": output.detach().numpy(), "the loss in eval mode": loss.detach().numpy()}


def raise_on_mismatch(mismatch_description: str | None, batch_size: int) -> None:
    if mismatch_description:
        raise ModelError(
            f"The exported model does not match torch on a batch of {batch_size}: {mismatch_description}.",
            hint="Check that layer and the later ones for anything that depends on Python state, NumPy or the batch "
            "size, and replace it with torch operations.",
        )
