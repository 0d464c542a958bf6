"""Runs the auxiliary graphs that implement a trainer's capabilities. `steering.ExtendedTrainer` defines each call."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from fleet_protocol.data_model import DataModel
from model_runtime.backbone import Backbone
from model_runtime.data import Array
from model_runtime.graph_container import FEATURES_INPUT_NAME
from model_runtime.graph_interface import (
    HEADER_METADATA_KEY,
    RandomInputSpec,
    build_weight_feed,
    get_result_output_name,
    sample_random_inputs,
    wrap_runtime_errors,
)
from model_runtime.spec import ModelSpec, Vector
from model_runtime.steering import (
    GRAPH_NAMES_BY_CAPABILITY,
    Capability,
    LayerInput,
    LayerSpec,
    LogitGradientFunction,
    create_missing_capability_error,
)

EVAL_BATCH_SIZE = 32
"""The batch size in eval mode, where samples are independent. It bounds the memory use of one call."""

GradientInjectionResult = tuple[float, dict[str, Array]]
"""The task loss and, by tensor name, the gradient of a trainable tensor or the new value of a statistic."""


class ConvolutionWindow(DataModel):
    """The geometry with which a convolution reads its input."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    def extract_patches(self, x: Array) -> Array:
        """Return the patches of `x`, with the axes (sample, *position, channel, *kernel)."""
        axis_count = len(self.kernel)
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilation, strict=True)]
        padded = np.pad(x, [(0, 0), (0, 0), *self.padding])
        windows: Array = sliding_window_view(padded, spans, tuple(range(2, 2 + axis_count)))
        steps = tuple(slice(None, None, step) for step in (1, 1, *self.stride, *self.dilation))
        return np.moveaxis(windows[steps], 1, 1 + axis_count)


class LayerInvocation(DataModel):
    """One call of a layer in the forward pass."""

    layer: LayerSpec
    window: ConvolutionWindow | None = None

    def to_input_matrix(self, x: Array) -> Array:
        """Return `x` with `layer.fan_in` columns. A grouped convolution has one row per group per patch."""
        return (self.window.extract_patches(x) if self.window else x).reshape(-1, self.layer.fan_in)


class AuxiliaryGraphHeader(DataModel):
    random_inputs: tuple[RandomInputSpec, ...] = Field(default=(), alias="noise")
    layer_invocations: tuple[LayerInvocation, ...] = Field(default=(), alias="uses")
    """For the `layer-inputs` graph, the invocation that corresponds to each output."""


class AuxiliaryGraph:
    def __init__(self, session: Any, spec: ModelSpec, backbone: Backbone | None) -> None:
        self._session = session
        self._spec = spec
        self._backbone = backbone
        self.header = AuxiliaryGraphHeader.model_validate_json(
            session.get_modelmeta().custom_metadata_map[HEADER_METADATA_KEY]
        )
        self._input_names = [node.name for node in session.get_inputs()]
        self._output_names = [node.name for node in session.get_outputs()]

    def build_input_feed(self, weights: Vector, x: Array, rng: np.random.Generator | None = None) -> dict[str, Array]:
        """Return the graph's inputs. Without `rng`, any random inputs are the same on every call."""
        x = np.ascontiguousarray(x, self._spec.data.input_type)
        feed: dict[str, Array] = build_weight_feed(self._spec, weights)
        if self.header.random_inputs:
            feed |= sample_random_inputs(self.header.random_inputs, len(x), rng or np.random.default_rng(0))
        if self._backbone and FEATURES_INPUT_NAME in self._input_names:
            with wrap_runtime_errors("A batch"):
                feed[FEATURES_INPUT_NAME] = self._backbone.get_features(x)
        return feed | {"x": x}

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        with wrap_runtime_errors("A batch"):
            results = self._session.run(None, {name: feed[name] for name in self._input_names})
        return dict(zip(self._output_names, results, strict=True))


class AuxiliaryGraphRunner:
    """Opens each auxiliary graph on first use, because each onnxruntime session uses memory."""

    def __init__(
        self, graphs: dict[str, bytes], spec: ModelSpec, backbone: Backbone | None, open_session: Callable[[bytes], Any]
    ) -> None:
        self._unopened_graphs = graphs
        self._spec = spec
        self._backbone = backbone
        self._open_session = open_session
        self._graphs: dict[str, AuxiliaryGraph] = {}
        self.capabilities = frozenset(
            capability for capability, names in GRAPH_NAMES_BY_CAPABILITY.items() if graphs.keys() >= set(names)
        )

    def compute_logits(self, weights: Vector, x: Array) -> Array:
        graph = self._get_graph("steering", "outputs")
        logits = np.empty((len(x), self._spec.data.class_count or 0), np.float32)
        for rows in _iterate_batch_slices(len(x)):
            logits[rows] = graph.run(graph.build_input_feed(weights, x[rows]))["output"]
        return logits

    def compute_injected_gradient(
        self,
        weights: Vector,
        x: Array,
        y: Array | None,
        logit_gradient_fn: LogitGradientFunction,
        rng: np.random.Generator,
    ) -> GradientInjectionResult:
        """Implement `ExtendedTrainer.compute_injected_gradient` at `weights`.

        The graph input "pull" is the gradient with respect to the logits, and "task_share" is the weight of the task
        loss.
        """
        training_graph = self._get_graph("steering", "steered")
        data_spec = self._spec.data
        feed = training_graph.build_input_feed(weights, x, rng)  # Both passes get the same random numbers.
        logits = self._get_graph("steering", "forward").run(feed)["output"]
        logit_gradient = np.ascontiguousarray(logit_gradient_fn(logits), np.float32)
        assert logit_gradient.shape == logits.shape, f"gradient {logit_gradient.shape}, logits {logits.shape}"
        labels = np.zeros((len(x), *data_spec.target_shape)) if y is None else y
        feed |= {"y": np.ascontiguousarray(labels, data_spec.target_type), "pull": logit_gradient}
        results = training_graph.run(feed | {"task_share": np.array(y is not None, np.float32)})
        updated_tensors = self._spec.trainable + (() if y is None else self._spec.statistics)
        output_names = {tensor.name: get_result_output_name(tensor.name) for tensor in updated_tensors}
        tensor_results = {name: results[output] for name, output in output_names.items() if output in results}
        return (0.0 if y is None else float(results["loss"])), tensor_results

    def compute_input_gradient(self, weights: Vector, x: Array, logit_gradient: Array) -> Array:
        graph = self._get_graph("input-gradient", "input-gradient")
        gradient = np.empty(x.shape, np.float32)
        for rows in _iterate_batch_slices(len(x)):
            feed = graph.build_input_feed(weights, x[rows])
            feed["pull"] = np.ascontiguousarray(logit_gradient[rows], np.float32)
            gradient[rows] = graph.run(feed)["gradient"]
        return gradient

    def get_layers(self) -> tuple[LayerSpec, ...]:
        invocations = self._get_graph("layer-inputs", "layer-inputs").header.layer_invocations
        return tuple({invocation.layer.weight_name: invocation.layer for invocation in invocations}.values())

    def compute_layer_inputs(self, weights: Vector, x: Array) -> Iterator[LayerInput]:
        graph = self._get_graph("layer-inputs", "layer-inputs")
        outputs = graph.run(graph.build_input_feed(weights, x))
        invocation_inputs = list(zip(graph.header.layer_invocations, outputs.values(), strict=True))
        # Patches are many times larger than their source, so only one layer's patches exist at a time.
        for layer in self.get_layers():
            matrices = [
                invocation.to_input_matrix(value)
                for invocation, value in invocation_inputs
                if invocation.layer.weight_name == layer.weight_name
            ]
            input_matrix = np.concatenate(matrices) if len(matrices) > 1 else matrices[0]
            yield LayerInput(layer.weight_name, layer.bias_name, input_matrix)

    def _get_graph(self, capability: Capability, name: str) -> AuxiliaryGraph:
        if capability not in self.capabilities:
            raise create_missing_capability_error(capability)
        if name not in self._graphs:
            self._graphs[name] = AuxiliaryGraph(
                self._open_session(self._unopened_graphs[name]), self._spec, self._backbone
            )
            del self._unopened_graphs[name]
        return self._graphs[name]


def _iterate_batch_slices(row_count: int) -> Iterator[slice]:
    return (slice(start, start + EVAL_BATCH_SIZE) for start in range(0, row_count, EVAL_BATCH_SIZE))
